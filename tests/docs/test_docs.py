"""The README and the manual are true: their code runs, and their commands and links exist."""

import functools
import re
import shlex
from types import SimpleNamespace

import doc_examples
import manual
import pytest
import surface
import torch
from doc_examples import PAGES, blocks

import fewmax
import fewmax.distributed
from fewmax import functional, lm, losses, samplers, vectors

DOCSTRINGS = doc_examples.docstrings()
ELSEWHERE = {**doc_examples.for_ranks(), **doc_examples.for_a_gpu()}  # in distributed/ and gpu/
ELSEWHERE |= doc_examples.for_recommender_libraries()
ELSEWHERE |= dict.fromkeys(name for name in blocks("python") if name.startswith("lesson."))


def test_examples_are_found():
    assert "README.md-0" in blocks("python")
    assert "head.py-0" in DOCSTRINGS
    languages = set(re.findall(r"^ *```(\w+)", "".join(PAGES.values()), re.M))
    assert not {name for name in languages if name.startswith("py")} - {"python"}


@pytest.mark.parametrize("code", ["x = 1\nif not x:\n    x = 2", "\ndef f():\n    return 1"])
def test_a_line_that_does_not_run_is_a_failure(code):
    with pytest.raises(AssertionError, match=r"lines \[3\] did not run"):
        doc_examples.run(code)


@pytest.mark.parametrize("name", [name for name in blocks("python") if name not in ELSEWHERE])
@pytest.mark.filterwarnings("error::UserWarning:example", "ignore:Sparse CSR tensor support")
def test_example_runs(name, tmp_path, monkeypatch):
    if "import gensim" in (code := blocks("python")[name]) or "from gensim" in code:
        pytest.importorskip("gensim")
    monkeypatch.chdir(tmp_path)
    doc_examples.run(code)


@pytest.fixture
def given():
    """What the examples in docstrings take for granted."""
    modules = (fewmax, samplers, losses, functional, fewmax.distributed)
    names = {name: getattr(module, name) for module in modules for name in module.__all__}
    ids, model = torch.arange(8), fewmax.Head(256, 2000, sparse=True)
    return names | {
        "torch": torch,
        "fewmax": fewmax,
        "lm": lm,
        "vectors": vectors,
        "counts": torch.arange(2000, 0, -1),
        "weight": torch.randn(2000, 256),
        "sampler": samplers.Uniform(2000, 16),
        "model": model,
        "optimizer": fewmax.optim.AdamW(model.parameters()),
        "batch": SimpleNamespace(user=ids, item=ids, item_features=ids),
        **dict.fromkeys(["hidden", "inputs"], torch.randn(8, 256)),
        **dict.fromkeys(["target", "users", "items"], ids),
        **dict.fromkeys(["num_classes", "num_items"], 2000),
        **{tower: torch.nn.Embedding(2000, 64) for tower in ("user_tower", "item_tower")},
    }


@pytest.mark.parametrize("name", DOCSTRINGS)
def test_docstring_example_runs(name, given, tmp_path, monkeypatch):
    """The distributed ones run as a group of one rank, and a GPU's table is small, on the CPU."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus.txt").write_text("the cat sat\nthe dog ran\n" * 10)
    one_rank = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    if name.startswith("distributed"):
        for variable, value in one_rank.items():
            monkeypatch.setenv(variable, value)
        start = functools.partial(torch.distributed.init_process_group, "gloo")
        monkeypatch.setattr(torch.distributed, "init_process_group", start)
        if "init_process_group" not in DOCSTRINGS[name]:
            start()
    try:
        doc_examples.run(DOCSTRINGS[name], given, {"cuda": "cpu", 100_000_000: 2000})
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def test_every_command_parses():
    """`tools/check_install.py` also runs those of the README and the first steps."""
    commands, text = dict(surface.commands()), "".join(blocks("sh").values()).replace("\\\n", "")
    found = re.findall(r"(?:^|[= ])(fewmax (?:demo|(?:lm|vectors) \w+))(.*)", text, re.M)
    assert len(found) > 20
    for name, rest in found:
        commands[name].make_context(name, shlex.split(rest.partition(" > ")[0], comments=True))


def test_every_link_leads_somewhere():
    """`make docs` also checks the links of docstrings, and of the changelog."""
    generated = {manual.ROOT / "docs" / name: write() for name, write in manual.PAGES.items()}
    pages = {page: text + generated.get(page, "") for page, text in PAGES.items()}
    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", text):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), (page.name, path)
            linked = (pages.get(target) or target.read_text("utf-8")) if anchor else ""
            headings = re.findall(r"^#+ (.*)", linked, re.M)
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert not anchor or anchor in anchors, (page.name, path, anchor)
