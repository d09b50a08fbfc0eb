"""Use the installed fewmax as a newcomer does: run the README's and the first steps' code.

    python tools/check_install.py

It needs nothing but fewmax in the environment, and works in a temporary folder.
"""

import math
import random
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = ("README.md", "docs/getting-started.md")
SUBJECTS = ("the band", "a singer", "my friend", "the teacher")
PHRASES = ("plays the guitar", "plays the piano", "reads a book", "writes a letter")


def write_text(path: Path, lines: int) -> None:
    chooser = random.Random(lines)
    sentences = (f"{chooser.choice(SUBJECTS)} {chooser.choice(PHRASES)}\n" for _ in range(lines))
    path.write_text("".join(sentences))


def run(folder: Path, *command: str | Path) -> str:
    print("$", shlex.join(map(str, command)).partition("\n")[0], flush=True)
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode or not result.stdout:
        sys.exit(result.stderr or "it printed nothing")
    return result.stdout


def main(folder: Path) -> None:
    home = run(folder, sys.executable, "-c", "import fewmax; print(fewmax.__file__)")
    if not Path(home.strip()).is_relative_to(sys.prefix):
        sys.exit(f"fewmax is not installed in this environment, but comes from {home}")
    for name, lines in {"corpus.txt": 400, "test.txt": 50, "candidates.txt": 3}.items():
        write_text(folder / name, lines)
    text, outputs = "".join((ROOT / page).read_text("utf-8") for page in PAGES), {}
    for line in re.findall(r"^fewmax ((?:lm|vectors) .*?)\s*(?:#.*)?$", text, re.M):
        if line not in outputs:
            outputs[line] = run(
                folder, Path(sys.executable).with_name("fewmax"), *shlex.split(line)
            )
    run(folder, sys.executable, "-c", "\n".join(re.findall(r"```python\n(.*?)```", text, re.S)))

    # Each line is one of 16, all as likely.
    scores = map(float, outputs["lm score model candidates.txt"].split())
    if not all(abs(score + math.log(16)) < 1.5 for score in scores):
        sys.exit(f"the model did not learn its text: {outputs}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
