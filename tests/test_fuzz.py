"""A few of the cases that `fuzz.py` runs by the thousand."""

import fuzz
import pytest


@pytest.mark.parametrize(
    ("name", "count"), [("text", 200), ("vectors", 300), ("fasttext", 300), ("model", 60)]
)
def test_damaged_files_are_read_or_refused(name, count, tmp_path):
    assert {fuzz.run_case(name, tmp_path, seed) for seed in range(count)} == {"read", "refused"}


@pytest.mark.parametrize(("name", "seed"), [("model", 2123), ("model", 3093), ("vectors", 37149)])
def test_impossible_step_counts_and_a_row_without_fields(name, seed, tmp_path):
    assert fuzz.run_case(name, tmp_path, seed) in ("read", "refused")
