"""The README and the manual are true: their code runs, and their commands and links exist."""

import re
import shlex

import manual
import pytest
import surface

PAGES = {
    page: page.read_text("utf-8")
    for page in [*sorted(manual.ROOT.glob("README*.md")), *sorted(manual.ROOT.glob("docs/*.md"))]
}


def blocks(language):
    return {
        f"{page.name}-{number}": code
        for page, text in PAGES.items()
        for number, code in enumerate(re.findall(f"```{language}\n(.*?)```", text, re.S))
    }


def test_examples_are_found():
    assert "README.md-0" in blocks("python")


@pytest.mark.parametrize("name", blocks("python"))
@pytest.mark.filterwarnings("error::UserWarning:example")
def test_example_runs(name, tmp_path, monkeypatch):
    if "import gensim" in (code := blocks("python")[name]) or "from gensim" in code:
        pytest.importorskip("gensim")
    monkeypatch.chdir(tmp_path)
    exec(code, {"__name__": "example"})


def test_every_command_parses():
    """`tools/check_install.py` also runs those of the README and the first steps."""
    commands, text = dict(surface.commands()), "".join(blocks("sh").values()).replace("\\\n", "")
    found = re.findall(r"(?:^|[= ])(fewmax (?:demo|(?:lm|vectors) \w+))(.*)", text, re.M)
    assert len(found) > 20
    for name, rest in found:
        commands[name].make_context(name, shlex.split(rest, comments=True))


def test_every_link_leads_somewhere():
    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", text):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", PAGES[target.resolve()], re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert not anchor or anchor in anchors, (page.name, path, anchor)


@pytest.mark.parametrize("page", manual.PAGES)
def test_pages_from_the_code_are_current(page):
    assert PAGES[manual.ROOT / "docs" / page] == manual.PAGES[page](), "run `make docs`"
