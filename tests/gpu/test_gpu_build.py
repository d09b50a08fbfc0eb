"""The compiler is stricter than the interpreter, so every kernel is also built for real cards."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fewmax


@pytest.mark.slow
def test_every_kernel_compiles_for_sm_90_with_few_spills():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_DEFAULT_FP_FUSION"] = "0"  # the default from Triton 3.10 on
    command = [sys.executable, Path(__file__).with_name("offline.py"), "90"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    sources = Path(fewmax.__file__).parent.rglob("gpu/*.py")
    launch = re.compile(r"launch(?:_rows|_examples)?\(\s*(_\w+)")
    launched = {name for path in sources for name in launch.findall(path.read_text())}
    built = {tuple(line.split()[:2]) for line in result.stdout.splitlines()}
    assert built == {(name, "sm_90a") for name in launched}
