"""A few of the cases that `fuzz.py` and `fuzz_lm.py` run by the thousand."""

import fuzz
import fuzz_lm
import pytest

from fewmax import InputError, vectors

COUNTS = {"text": 200, "vectors": 300, "fasttext": 300, "model": 60}


@pytest.mark.parametrize(("name", "count"), (COUNTS | dict.fromkeys(fuzz_lm.CASES, 40)).items())
def test_damaged_files_are_read_or_refused(name, count, tmp_path):
    """Any other exception fails. Without both outcomes, the damage is too mild or too harsh."""
    assert {fuzz.run_case(name, tmp_path, seed) for seed in range(count)} == {"read", "refused"}


@pytest.mark.parametrize("seed", [2123, 3093])
def test_a_checkpoint_with_an_impossible_step_is_refused(seed, tmp_path):
    assert fuzz.run_case("model", tmp_path, seed) == "refused"


def test_a_row_without_fields_is_refused(tmp_path):
    (tmp_path / "vectors").write_text("3 2\na 1 2\n\x1f\nb 3 4\n")
    with pytest.raises(InputError):
        vectors.load(tmp_path / "vectors")
