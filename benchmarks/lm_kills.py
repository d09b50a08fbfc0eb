"""Kill `fewmax lm train` at random moments. Each model must open, and resume to the same bytes.

    python benchmarks/lm_kills.py TEXT [--kills 50]

A checkpoint follows every step, so that most kills fall inside a save.
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from fewmax import lm

SIGNALS = [signal.SIGKILL] * 8 + [signal.SIGTERM, signal.SIGINT]


def command(text: Path, out: Path, *flags: str) -> list[str]:
    options = ["--dim", "32", "--samples", "64", "--epochs", "4", "--device", "cpu", "--resume"]
    program = [sys.executable, "-m", "fewmax", "lm", "train"]
    return [*program, str(text), "--out", str(out), *options, *flags]


def saved_step(folder: Path) -> int:
    try:
        return json.loads((folder / "settings.json").read_text())["training"]["step"]
    except FileNotFoundError:
        return 0


def main(text: Path, kills: int, scratch: Path) -> None:
    whole, broken = scratch / "whole", scratch / "broken"
    chance, tally = random.Random(0), Counter()
    subprocess.run(command(text, whole), check=True, capture_output=True)
    for _ in range(kills):
        before, number = saved_step(broken), chance.choice(SIGNALS)
        arguments = command(text, broken, "--checkpoint-minutes", "0")
        with subprocess.Popen(arguments, stderr=subprocess.PIPE) as process:
            while saved_step(broken) == before and process.poll() is None:
                time.sleep(0.01)
            time.sleep(chance.uniform(0, 0.5))
            if process.poll() is not None:
                sys.exit(f"the run ended by itself:\n{process.communicate()[1].decode()}")
            process.send_signal(number)
            process.communicate()
        lm.load(broken, device="cpu").score(["the model opens"])
        tally[number.name] += 1
        tally["inside a save"] += any(broken.glob(".sav*"))
    reached = saved_step(broken)
    subprocess.run(command(text, broken), check=True, capture_output=True)
    same = len({(each / "model.safetensors").read_bytes() for each in (whole, broken)}) == 1
    print(
        f"{kills} models opened and resumed, in {reached} of {saved_step(whole)} steps",
        dict(tally),
    )
    print("the final weights are", "the same" if same else "NOT the same", "as an unbroken run's")
    sys.exit(not same)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--kills", type=int, default=50)
    with tempfile.TemporaryDirectory() as folder:
        main(**vars(parser.parse_args()), scratch=Path(folder))
