"""MkDocs hooks. The manual's pages are plain Markdown that also reads well in the repository.

The hooks add the pages that lie outside docs/, fill in the reference from the code, and turn
formulas into MathML, which a browser renders without a script.
"""

import re
from pathlib import Path
from typing import Any

import manual
from latex2mathml.converter import convert
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page
from pymdownx.slugs import slugify

ROOT = Path(__file__).parent.parent
ROOT_PAGES = ("README.md", "README.zh-CN.md", "CHANGELOG.md", "CONTRIBUTING.md")


def formula(source: str, *_: Any, **__: Any) -> str:
    spaced = re.sub(r"\\(log|exp) ", r"\\\1\\, ", source)  # or "log Z" comes out as "logZ"
    return f'<div class="formula">{convert(spaced, display="block")}</div>'


def on_config(config: MkDocsConfig) -> None:
    math = {"name": "math", "class": "formula", "format": formula}
    config.mdx_configs["pymdownx.superfences"] = {"custom_fences": [math]}
    config.mdx_configs["toc"]["slugify"] = slugify(case="lower")  # the anchors that GitHub makes


def on_files(files: Files, config: MkDocsConfig) -> None:
    for name in ROOT_PAGES:
        text = (ROOT / name).read_text("utf-8").replace("](docs/", "](")
        files.append(File.generated(config, name, content=text))

    # These pages are reached by links alone.
    unlisted = {"LICENSE.md": "# Licence\n\n" + (ROOT / "LICENSE").read_text("utf-8")}
    for path in sorted(ROOT.glob("examples/*.py")):
        name, code = f"examples/{path.name}", path.read_text("utf-8")
        unlisted[f"{name}.md"] = f"# {name}\n\n```python\n{code}```\n"
    for name, text in unlisted.items():
        files.append(
            File.generated(config, name, content=text, inclusion=InclusionLevel.NOT_IN_NAV)
        )


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    if generate := manual.PAGES.get(page.file.src_uri):
        markdown = markdown.partition(manual.MARKER)[0] + generate()
    markdown = re.sub(r"\]\((?:\.\./)?(examples/\w+\.py|LICENSE)\)", r"](\1.md)", markdown)
    markdown = re.sub(r"\]\((?:\.\./)?examples/?\)", "](examples.md)", markdown)
    markdown = re.sub(r"\]\(\.\./([\w.-]+\.md)", r"](\1", markdown)
    # GitHub needs a backslash before a | in a table's code, and Python-Markdown would show it.
    return re.sub(r"`[^`\n]*`", lambda code: code[0].replace(r"\|", "|"), markdown)
