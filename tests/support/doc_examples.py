"""Find the examples of the manual and of docstrings, and run every line of one.

python tests/support/doc_examples.py distributed.md-0
"""

import ast
import gc
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {
    page: page.read_text("utf-8")
    for page in [*sorted(ROOT.glob("README*.md")), *sorted(ROOT.glob("docs/*.md"))]
}


def blocks(language):
    return {
        f"{page.name}-{number}": code
        for page, text in PAGES.items()
        for number, code in enumerate(re.findall(f"```{language}\n(.*?)```", text, re.S))
    }


def for_ranks():
    starts_ranks = re.compile("init_process_group|torchrun|strategy=").search
    return {name: code for name, code in blocks("python").items() if starts_ranks(code)}


def for_a_gpu():
    return {name: code for name, code in blocks("python").items() if 'device="cuda"' in code}


def for_recommender_libraries():
    return {name: code for name, code in blocks("python").items() if "class Screened" in code}


def docstrings():
    package, prompt = ROOT / "src" / "fewmax", r"^ *(?:>>>|\.\.\.) "
    return {
        f"{path.relative_to(package).as_posix()}-{number}": re.sub(prompt, "", lines, flags=re.M)
        for path in sorted(package.rglob("*.py"))
        for number, lines in enumerate(
            re.findall(f"^ *>>> .*\n(?:{prompt}.*\n)*", path.read_text("utf-8"), re.M)
        )
    }


class Marker(ast.NodeTransformer):
    """Puts a call before each statement that strikes it off `waiting`, and replaces constants."""

    def __init__(self, constants):
        self.constants, self.waiting = constants, set()

    def visit(self, node):
        self.generic_visit(node)
        if isinstance(node, ast.Constant):
            node.value = self.constants.get(node.value, node.value)
        if not isinstance(node, ast.stmt):
            return node
        self.waiting.add(place := (node.lineno, node.col_offset))
        return [ast.parse(f"_waiting.discard({place})").body[0], node]


def run(code, names=None, constants=None, every_line=True):
    """Fails unless every statement runs. `constants` maps literals to those that stand in."""
    marker = Marker(constants or {})
    program = compile(marker.visit(ast.parse(code)), "<example>", "exec")
    names = {**(names or {}), "__name__": "example", "_waiting": marker.waiting}
    exec(program, names)
    missed = sorted({line for line, _ in marker.waiting})
    assert not (missed and every_line), f"lines {missed} did not run:\n{code}"
    return names


if __name__ == "__main__":
    run(blocks("python")[sys.argv[1]]).clear()
    # Gloo's threads abort the process if they still free tensors while Python shuts down. They
    # end with their process group, which a DDP keeps alive.
    gc.collect()
