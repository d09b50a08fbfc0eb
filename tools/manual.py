"""The manual's pages that come from the code, for `make docs`.

    python tools/manual.py

As a program, it pins any new public names.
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
MARKER = "<!-- generated -->"  # in a page, the generated text replaces all from here on
# Private bases, whose members are shown under the public class.
HIDDEN_BASES = {"SampledLoss": ("Loss",), "Head": ("HeadBase",)}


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
    """A heading, the signature and the docstring. A member, such as `Head.topk`, ranks lower."""
    parts = [f"{'####' if '.' in name else '###'} `{name}`"]
    if name not in ("LanguageModel", "DecoderState") and (call := surface.signature(value)):
        call = textwrap.fill(name + call, 80, subsequent_indent="    ", break_on_hyphens=False)
        parts.append(f"```python\n{call}\n```")
    return [*parts, as_markdown(inspect.cleandoc(value.__doc__))]


def describe_members(name: str, kind: Any) -> Iterator[str]:
    for member, value in surface.members(kind):
        is_documented = (callable(value) or isinstance(value, property)) and value.__doc__
        home = getattr(value, "fget", value).__qualname__.partition(".")[0] if is_documented else ""
        if home in (name, *HIDDEN_BASES.get(name, ())):
            yield from describe(f"{name}.{member}", value)


def api() -> str:
    modules = surface.modules()
    links = (f"[`{each.__name__}`](#{each.__name__.replace('.', '')})" for each in modules)
    parts = [" · ".join(links)]
    for module in modules:
        parts += [f"## `{module.__name__}`", as_markdown(inspect.cleandoc(module.__doc__ or ""))]
        for name, value in surface.exports(module):
            name = name.rpartition(".")[2]
            parts += [*describe(name, value), *describe_members(name, value)]
    return "\n\n".join(parts) + "\n"


def commands() -> str:
    parts = []
    for name, command in surface.commands():
        if hasattr(command, "commands"):
            continue
        items = []
        for each in command.params:
            label = each.opts[0] if each.param_type_name == "option" else each.metavar
            label = re.sub(r"[][]", "", label)
            is_unset = each.default is None or each.default is False or each.default == ""
            default = "" if is_unset else f" (default: `{each.default}`)"
            note = " (required)" if each.required else default
            items.append(f"- `{label}`{note}: {escaped(each.help or '')}")
        parts += [f"## `{name}`", escaped(inspect.cleandoc(command.help)), "\n".join(items)]
    return "\n\n".join(parts) + "\n"


def documented_lines() -> list[str]:
    """The lines of `surface` that the manual shows. It has every export, but not every member."""
    headings = set(re.findall(r"^#### `(.*)`", api(), re.MULTILINE))
    hidden = {
        f"{name}.{member}"
        for module in surface.modules()
        for name, kind in surface.exports(module)
        for member, _ in surface.members(kind)
        if f"{kind.__name__}.{member}" not in headings and not _is_in_docstring(kind, member)
    }
    return [line for line in surface.lines() if line.partition("(")[0] not in hidden]


def _is_in_docstring(kind: Any, member: str) -> bool:
    """Whether the class's text names it, or it is an operator that the class itself defines."""
    attributes = kind.__doc__.partition("Attributes:")[2]
    is_listed = re.search(rf"^ +(\w+, )*{member}(, \w+)*: ", attributes, re.MULTILINE)
    return bool(is_listed) or (member in surface.PROTOCOLS and member in vars(kind))


PAGES = {"api.md": api, "commands.md": commands}

if __name__ == "__main__":
    # Lines are only ever added: each old one stands for programs that must go on working.
    pinned = PINNED.read_text("utf-8").splitlines()
    PINNED.write_text("\n".join(sorted({*pinned, *documented_lines()})) + "\n", "utf-8")
