"""Try the oldest releases that `pyproject.toml` allows.

    python tools/check_floors.py [--pin typer==0.17.4]
    python3.12 tools/check_floors.py --tests FOLDER [pytest's arguments]

The first runs the command line with the oldest typer and rich, and the newest click that they
accept. The second runs the tests with the oldest of everything, in environments that FOLDER keeps
for the next time. They take 6 GB, since PyPI's torch brings CUDA.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
INSTALL = ["-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
TEST_TOOLS = ("hypothesis", "pandas", "pytest", "pytest-xdist", "scipy")
NO_TESTS = 5  # pytest's status
NEEDS_TRANSFORMERS = (
    "test_hf or hf/ or hugging or accelerate or from_pretrained or lora or test_recipes"
    " or test_ranks_docs or test_examples"
)

# In one process, since each start takes a moment.
EVERY_USAGE = """
import contextlib, io, sys
import rich, typer
from fewmax import cli

folder = sys.argv[1]
assert all(module.__file__.startswith(folder) for module in (rich, typer))

def expect(words, status, text):
    sys.argv[1:], output = words, io.StringIO()
    output.isatty = lambda: True  # rich is used only for a terminal
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            cli.main()
        except SystemExit as ending:
            found = ending.code
    assert found == status and text in output.getvalue(), (words, found, output.getvalue())

def walk(command, words):
    expect([*words, "--help"], 0, "Usage:")
    expect([*words, "--no-such-flag"], 2, "No such option")
    if any(parameter.required for parameter in command.params):
        expect(words, 2, "Missing")
    for name, inner in getattr(command, "commands", {}).items():
        walk(inner, [*words, name])

walk(typer.main.get_command(cli.app), [])
cli.status.TICK = cli.status.QUIET_ON_A_TERMINAL = 0.001
expect(["vectors", "train", f"{folder}/text.txt", "--out", f"{folder}/vectors.txt"], 0, "─")
"""


def floors(requirements: list[str], chosen: list[str]) -> dict[str, str]:
    """Each requirement by name, at its lowest release unless another is `chosen`."""
    pins = {each.partition(">=")[0]: each.replace(">=", "==") for each in requirements}
    return pins | {name: each for each in chosen if (name := each.partition("==")[0]) in pins}


def check_command_line(folder: Path, chosen: list[str]) -> None:
    wanted = [floors(PROJECT["dependencies"], chosen)[name] for name in ("typer", "rich")]
    subprocess.run([sys.executable, *INSTALL, "--target", folder, *wanted], check=True)

    paths = os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": paths, "TERM": "xterm"}
    (folder / "text.txt").write_text("the band plays the guitar\n" * 200)
    if subprocess.call([sys.executable, "-c", EVERY_USAGE, folder], env=environment):
        sys.exit(f"the command line fails with {' and '.join(wanted)}")
    print(f"The command line works with {' and '.join(wanted)}.")


def environment(folder: Path, wanted: list[str], seen: Path) -> Path:
    """Its `site-packages`. It also imports from `seen`."""
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "seen.pth").write_text(f"{seen}\n{ROOT.resolve() / 'src'}\n")
    subprocess.run([folder / "bin/python", *INSTALL, *wanted], check=True)
    return packages


def run_tests(folder: Path, chosen: list[str], arguments: list[str]) -> None:
    """transformers needs newer tokenizers and safetensors, so it gets a second environment."""
    extras = dict(PROJECT["optional-dependencies"])
    tools, hf = extras.pop("dev"), extras.pop("hf")
    required = [*PROJECT["dependencies"], *(each for extra in extras.values() for each in extra)]
    wanted = [*floors(required, chosen).values(), *TEST_TOOLS]
    library = environment(folder / "library", wanted, ROOT.resolve() / "src")
    peft = [each for each in tools if each.startswith("peft")]
    environment(folder / "hf", list(floors(hf + peft, chosen).values()), library)
    statuses = {
        subprocess.call([folder / name / "bin/python", "-m", "pytest", "-k", kept, *arguments])
        for name, kept in (("library", f"not ({NEEDS_TRANSFORMERS})"), ("hf", NEEDS_TRANSFORMERS))
    }
    if statuses - {NO_TESTS} != {0}:
        sys.exit("the tests fail with the oldest releases")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--pin", action="append", default=[], help="try another release")
    parser.add_argument("--tests", type=Path, metavar="FOLDER")
    given, for_pytest = parser.parse_known_args()
    if given.tests:
        run_tests(given.tests.resolve(), given.pin, for_pytest)
    elif for_pytest:
        parser.error(f"{for_pytest[0]} needs --tests")
    else:
        with tempfile.TemporaryDirectory() as scratch:
            check_command_line(Path(scratch), given.pin)
