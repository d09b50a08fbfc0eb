"""Every GPU test and benchmark, in parts that are each stopped after 8 minutes.

    python benchmarks/gpu_all.py OUT [--only PART...] [--list] [--minutes 8]
        [--wikitext TRAIN VALID] [--vectors TEXT SET...]

It runs the source tree, and installs nothing. Tables go to standard output, and the picture and
the language models to the folder OUT.
"""

import argparse
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
TEST_PARTS = 8  # most of a test's time on a GPU goes into building kernels
TEST_PACKAGES = ("pytest", "hypothesis", "scipy")


class Part(NamedTuple):
    command: list[object]
    packages: tuple[str, ...] = ()
    environment: tuple[tuple[str, str], ...] = ()


def list_parts(out: Path, wikitext: list[Path], vectors: list[Path]) -> dict[str, Part]:
    pytest, tests, parts = ["-m", "pytest", "-q"], HERE.parent / "tests", {}
    workers = ["-n", "4"] if find_spec("xdist") else []
    for number in range(1, TEST_PARTS + 1):
        share = (("FEWMAX_TEST_PART", f"{number}/{TEST_PARTS}"),)
        parts[f"tests-{number}"] = Part([*pytest, *workers, tests / "gpu"], TEST_PACKAGES, share)
    for path in sorted((tests / "distributed").glob("test_*.py")):
        if "on_ranks" in path.read_text("utf-8"):
            name = path.stem.replace("test", "nccl", 1).replace("_", "-")
            parts[name] = Part([*pytest, "-m", "on_ranks", path], TEST_PACKAGES)
    for name in ("default", "scaling", "per-example", "shared", "profile", "exact"):
        parts[name] = Part(["-m", "benchmarks.gpu.step", name])
    picture = ["-m", "benchmarks.library.step_against_classes", out / "step-against-classes.png"]
    parts["picture"] = Part([*picture, "--device", "cuda"], ("matplotlib",))
    for loss in ("nce", "sampled-softmax", "softmax") if wikitext else ():
        options = ["--device", "cuda", "--only", loss]
        quality = ["-m", "benchmarks.language_models.quality"]
        parts[f"lm-{loss}"] = Part([*quality, *wikitext, out, *options])
    if vectors:
        parts["vectors"] = Part(["-m", "benchmarks.vectors.words", *vectors, "--only", "gpu"])
    return parts


def run_part(part: Part, minutes: float) -> str:
    """What went wrong, if anything."""
    if missing := [name for name in part.packages if not find_spec(name)]:
        return f"needs {' and '.join(missing)}"
    command, environment = [sys.executable, *map(str, part.command)], dict(part.environment)
    try:
        status = subprocess.call(command, env=os.environ | environment, timeout=60 * minutes)
    except subprocess.TimeoutExpired:
        return f"was stopped after {minutes:g} minutes"
    return "failed" if status else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", metavar="PART")
    parser.add_argument("--list", action="store_true", help="name the parts, and run none")
    parser.add_argument("--minutes", type=float, default=8, help="the limit for each part")
    parser.add_argument("--wikitext", nargs=2, type=Path, metavar=("TRAIN", "VALID"))
    parser.add_argument("--vectors", nargs="+", type=Path, metavar=("TEXT", "SET"))
    arguments = parser.parse_args()
    parts = list_parts(arguments.out, arguments.wikitext, arguments.vectors)
    if arguments.list:
        print(*parts, sep="\n")
        return
    if unknown := set(arguments.only or ()) - set(parts):
        parser.error(f"unknown part: {', '.join(sorted(unknown))}; there are {', '.join(parts)}")

    import torch

    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU; without one, `make test` runs Triton's interpreter")
    for flag, what in (("wikitext", "language models"), ("vectors", "word vectors")):
        if not (arguments.only or getattr(arguments, flag)):
            print(f"The {what} are left out: they need --{flag}.")
    arguments.out.mkdir(parents=True, exist_ok=True)
    paths = (str(HERE.parent / "src"), str(HERE.parent), os.environ.get("PYTHONPATH"))
    os.environ |= {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "FEWMAX_TEST_DEVICE": "cuda",
        "FEWMAX_TEST_RANKS": str(torch.cuda.device_count()),
    }
    problems = []
    for name in arguments.only or parts:
        print(f"\n## {name}\n", flush=True)
        began, problem = time.perf_counter(), run_part(parts[name], arguments.minutes)
        print(f"{name} {problem or 'passed'} ({time.perf_counter() - began:.0f} s)", flush=True)
        if problem:
            problems.append(f"{name} {problem}")
    if problems:
        sys.exit("; ".join(problems))


if __name__ == "__main__":
    main()
