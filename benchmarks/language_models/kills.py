"""Kill `fewmax lm train` at random moments. Each model must open, and resume to the same bytes.

    python -m benchmarks.language_models.kills TEXT [--kills 50]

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


def kill_once(text: Path, folder: Path, number: signal.Signals, delay: float) -> bool:
    """Whether the signal came before the run's end."""
    before, arguments = saved_step(folder), command(text, folder, "--checkpoint-minutes", "0")
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        while saved_step(folder) == before and process.poll() is None:
            time.sleep(0.01)
        time.sleep(delay)
        if process.poll():
            sys.exit(f"the run failed:\n{process.communicate()[1].decode()}")
        process.send_signal(number)
        process.communicate()
    return process.returncode != 0


def main(text: Path, kills: int, scratch: Path) -> None:
    whole, chance, tally = scratch / "whole", random.Random(0), Counter()
    subprocess.run(command(text, whole), check=True, capture_output=True)
    while tally["kills"] < kills:
        broken = scratch / str(tally["runs"])
        while tally["kills"] < kills:
            if not kill_once(
                text, broken, number := chance.choice(SIGNALS), chance.uniform(0, 0.5)
            ):
                break
            lm.load(broken, device="cpu").score(["the model opens"])
            tally.update(["kills", number.name, *["inside a save"] * any(broken.glob(".sav*"))])
        subprocess.run(command(text, broken), check=True, capture_output=True)
        if len({(each / "model.safetensors").read_bytes() for each in (whole, broken)}) > 1:
            sys.exit("the final weights are NOT the same as an unbroken run's")
        tally["runs"] += 1
    print("Each model opened, and each run ended with an unbroken run's bytes:", dict(tally))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--kills", type=int, default=50)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's would ignore it
    with tempfile.TemporaryDirectory() as folder:
        main(**vars(parser.parse_args()), scratch=Path(folder))
