"""Write the manual's pages that come from the code, and pin any new public names.

python tools/manual.py
"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import surface

ROOT = Path(__file__).parent.parent
PINNED = ROOT / "tests/samples/public-names.txt"
NOTICE = "<!-- `make docs` writes this page from the code. -->"
# Private bases, whose members are shown under the public class.
HIDDEN_BASES = {"Head": ("HeadBase", "ExactMethods", "Catalogue"), "SampledLoss": ("Loss",)}

API_OPENING = """# API

These names are public, and a program that uses them keeps working in later releases. Any other
module or name may change. [The library](library.md) has the rules that span them."""

COMMANDS_OPENING = """# Commands

`python -m fewmax` is the same command. Results go to standard output, and progress and warnings
to standard error. A mistake gets one message and a non-zero exit status.
[Language models](language-models.md) and [word vectors](word-vectors.md) explain what they do.

| variable | effect |
|---|---|
| `OMP_NUM_THREADS` | the threads of `lm` on a CPU |
| `TMPDIR` | where a text's ids are kept during training |
| `NUMBA_CACHE_DIR` | where compiled kernels are kept |
| `FEWMAX_NO_TRITON` | 1 turns off [every Triton kernel](gpu.md#when-plain-pytorch-takes-over) |
| `FEWMAX_TIMEOUT` | under `torchrun`, the seconds that a rank waits for another: 120 |"""


def escaped(text: str) -> str:
    """Markdown would take `<unk>` for a tag."""
    return re.sub(r"(`[^`]*`)|<(?=[\w/])", lambda found: found[1] or "&lt;", text)


def as_markdown(docstring: str) -> str:
    blocks = []
    for block in re.split(r"\n\n+", docstring):
        title, _, body = block.partition("\n")
        body = textwrap.dedent(body)
        if title in ("Args:", "Attributes:", "Raises:"):
            entries = (
                " ".join(each.split()).split(": ", 1) for each in re.split(r"\n(?=\S)", body)
            )
            items = [f"- `{name}`: {escaped(text)}" for name, text in entries]
            blocks += [title] * (title != "Args:") + ["\n".join(items)]
        elif title == "Returns:":
            blocks.append(f"Returns: {escaped(body)}")
        elif title == "Example:" or title.startswith(">>>"):
            blocks.append(f"```pycon\n{body if title == 'Example:' else block}\n```")
        elif block.startswith("    "):
            blocks.append(f"```text\n{textwrap.dedent(block)}\n```")
        else:
            blocks.append(escaped(block))
    return "\n\n".join(blocks)


def describe(name: str, value: Any) -> list[str]:
    call = name + ("" if name in ("LanguageModel", "DecoderState") else surface.signature(value))
    call = textwrap.fill(call, 100, subsequent_indent="    ")
    return [f"### `{name}`", f"```text\n{call}\n```", as_markdown(inspect.cleandoc(value.__doc__))]


def describe_members(name: str, kind: Any) -> Iterator[str]:
    for member, value in surface.members(kind):
        is_documented = (callable(value) or isinstance(value, property)) and value.__doc__
        home = getattr(value, "fget", value).__qualname__.partition(".")[0] if is_documented else ""
        if home in (name, *HIDDEN_BASES.get(name, ())):
            text = as_markdown(inspect.cleandoc(value.__doc__))
            yield f"**`{name}.{member}{surface.signature(value)}`** {text}"


def api() -> str:
    modules = surface.modules()
    links = (f"[`{each.__name__}`](#{each.__name__.replace('.', '')})" for each in modules)
    parts = [NOTICE, API_OPENING, " · ".join(links)]
    for module in modules:
        parts += [f"## `{module.__name__}`", as_markdown(inspect.cleandoc(module.__doc__ or ""))]
        for name, value in surface.exports(module):
            name = name.rpartition(".")[2]
            parts += [*describe(name, value), *describe_members(name, value)]
    return "\n\n".join(parts) + "\n"


def commands() -> str:
    parts = [NOTICE, COMMANDS_OPENING]
    for name, command in surface.commands():
        if hasattr(command, "commands"):
            continue
        rows = ["| | default | meaning |", "|---|---|---|"]
        for each in command.params:
            label = each.opts[0] if each.param_type_name == "option" else each.metavar
            is_unset = each.default is None or each.default is False or each.default == ""
            default = "required" if each.required else "" if is_unset else f"`{each.default}`"
            rows.append(f"| `{label}` | {default} | {escaped(each.help or '')} |")
        parts += [f"## `{name}`", escaped(inspect.cleandoc(command.help)), "\n".join(rows)]
    return "\n\n".join(parts) + "\n"


PAGES = {"api.md": api, "commands.md": commands}

if __name__ == "__main__":
    for page, write in PAGES.items():
        (ROOT / "docs" / page).write_text(write(), "utf-8")
    # Lines are only ever added: each old one stands for programs that must go on working.
    pinned = PINNED.read_text("utf-8").splitlines()
    PINNED.write_text("\n".join(sorted({*pinned, *surface.lines()})) + "\n", "utf-8")
