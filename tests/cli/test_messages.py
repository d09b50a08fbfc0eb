"""An error names a setting as its caller typed it."""

import ast
import re
from pathlib import Path

import pytest

import fewmax as package
from fewmax import InputError, lm, vectors


def test_no_message_outside_the_command_line_spells_out_a_flag():
    root, found = Path(package.__file__).parent, []
    for path in set(root.rglob("*.py")) - set(root.glob("cli/*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        found += [
            f"{path}:{node.lineno}: use `option` of _errors.py"
            for node in nodes
            if isinstance(node, ast.Constant) and node not in docstrings
            if isinstance(node.value, str) and re.search(r"(?<![\w-])--[a-z]", node.value)
        ]
    assert not found


def test_python_hears_of_arguments_and_the_command_of_flags(fewmax, tmp_path):
    text = tmp_path / "`min_count` --min-count"
    text.write_text("two words")
    shown = fewmax("vectors", "train", text, "--out", tmp_path / "out", status=1).err
    assert f"{text}; give more text, or lower --min-count\n" in shown
    with pytest.raises(InputError) as raised:
        vectors.train(text)
    assert str(raised.value).endswith(f"{text}; give more text, or lower `min_count`")


@pytest.mark.parametrize("kind", [lm.Settings, vectors.Settings])
def test_a_min_count_of_0_is_1(kind):
    assert kind(min_count=0) == kind(min_count=1)
    for bad in (-1, False, 0.0):
        with pytest.raises(InputError, match="`min_count` must be"):
            kind(min_count=bad)
