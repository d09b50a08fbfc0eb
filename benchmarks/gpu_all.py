"""Every GPU test and benchmark, each in a process of its own.

    python benchmarks/gpu_all.py OUT [--wikitext TRAIN VALID] [--vectors TEXT SET...]

Tables go to standard output, and the picture and the language models to the folder OUT.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch

HERE = Path(__file__).parent

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--wikitext", nargs=2, type=Path, metavar=("TRAIN", "VALID"))
    parser.add_argument("--vectors", nargs="+", type=Path, metavar=("TEXT", "SET"))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU; without one, `make test` runs Triton's interpreter")
    arguments.out.mkdir(parents=True, exist_ok=True)
    os.environ |= {
        "FEWMAX_TEST_DEVICE": "cuda",
        "FEWMAX_TEST_RANKS": str(torch.cuda.device_count()),
    }
    picture = arguments.out / "step-against-classes.png"
    jobs = {
        "tests": ["-m", "pytest", "-q", "-n", "4", "--dist=loadfile", HERE.parent / "tests/gpu"],
        "tests over NCCL": ["-m", "pytest", "-q", "-m", "on_ranks", HERE.parent / "tests/ranks"],
        "steps": [HERE / "gpu_step.py"],
        "picture": [HERE / "step_against_classes.py", picture, "--device", "cuda"],
    }
    if arguments.wikitext:
        options = ["--device", "cuda", "--only", "nce", "sampled-softmax", "softmax"]
        jobs["language models"] = [
            HERE / "lm_quality.py",
            *arguments.wikitext,
            arguments.out,
            *options,
        ]
    else:
        print("The language models are left out: they need --wikitext.", flush=True)
    if arguments.vectors:
        jobs["word vectors"] = [HERE / "vectors.py", *arguments.vectors, "--only", "gpu"]
    else:
        print("The word vectors are left out: they need --vectors.", flush=True)
    if failed := [name for name, job in jobs.items() if subprocess.call([sys.executable, *job])]:
        sys.exit(f"failed: {', '.join(failed)}")
