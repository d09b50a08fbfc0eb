"""The manual's distributed program runs, as it says, under torchrun."""

import json
import subprocess
import sys

import doc_examples
import pytest


# The frameworks' recipes run in `test_recipes.py`.
@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in doc_examples.for_ranks() if "frameworks" not in n])
def test_example_runs_on_two_ranks(name, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [*torchrun, "--nproc-per-node", "2", doc_examples.__file__, name]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    if "distributed.save" in doc_examples.for_ranks()[name]:
        assert json.loads(next(tmp_path.glob("*/checkpoint.json")).read_text())["extra"]
