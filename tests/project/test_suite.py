"""The layout of the suite."""

import re
from pathlib import Path

TESTS = Path(__file__).parents[1]


def test_no_file_imports_another_test_file():
    """What two of them share belongs in tests/support."""
    imported = re.compile(r"^ *(?:from|import) (test_\w+|conftest)\b", re.M).findall
    found = {
        (path.name, module)
        for path in TESTS.rglob("*.py")
        for module in imported(path.read_text("utf-8"))
        if module != path.stem  # a test may run its own file in another process
    }
    assert not found
