"""The lesson's code shows what its text says, in both languages."""

import ast
import re
import runpy

import pytest
import torch
from doc_examples import PAGES, ROOT

pytestmark = pytest.mark.commands

ENGLISH, CHINESE = (PAGES[ROOT / "docs" / name] for name in ("lesson.md", "lesson.zh-CN.md"))
CODE = re.compile(r"```python\n(.*?)```", re.S)


def test_both_languages_have_the_same_code_figures_formulas_and_pictures():
    def parts(page):
        code = CODE.findall(page)
        return (
            [ast.dump(ast.parse(block)) for block in code],
            [re.findall(r"\d+(?:\.\d+)?", block) for block in code],  # those of comments too
            re.findall(r"```math\n(.*?)```", page, re.S),
            re.findall(r"\(lesson/(.*?)\)", page),
        )

    assert all(parts(ENGLISH))
    assert parts(ENGLISH) == parts(CHINESE)


@pytest.mark.slow
def test_the_lesson_shows_what_it_says(tmp_path):
    lesson = runpy.run_path(str(ROOT / "docs/lesson/run.py"))
    run = lesson["main"](tmp_path)
    drawn = sorted(path.name for path in tmp_path.iterdir())
    assert drawn == re.findall(r"\(lesson/(.*?)\)", ENGLISH)

    def distance(model, expected=run.p):
        return (model - expected).abs().sum() / expected.sum()

    assert (run.gradient > 0).sum() == 49
    assert run.gradient[20] < 0

    z, unnormalised = run.x[2].exp(), run.bell(run.x).exp()
    assert [z, unnormalised.sum()] == pytest.approx([15, 15], rel=0.03)
    assert run.rigid.sum() > 5
    assert run.rigid.max() / run.rigid.sum() > 1.5 * run.p.max()  # too narrow, too

    expected = run.k * run.q
    right = (run.full, unnormalised / z, run.free, run.as_nce, run.ratio * expected, run.corrected)
    assert max(map(distance, right)) < 0.04
    ratio = run.p / expected
    assert distance(run.ratio, ratio) < 0.05
    assert distance(run.uncorrected, ratio / ratio.sum()) < 0.05
    assert run.ratio.sum() == pytest.approx(9, abs=0.5)
    centres = torch.stack([run.corrected, run.uncorrected]) @ run.words.float()
    assert centres.tolist() == pytest.approx([20, 23.6], abs=0.15)

    assert torch.special.entr(run.liking).sum().exp() == pytest.approx(5, abs=0.05)
    assert run.rivals[0] == pytest.approx(0.02, abs=0.03)
    assert run.rivals[1] == pytest.approx(7, abs=0.6)
    assert run.perplexity == pytest.approx([12, 6], rel=0.15)
    static, hard = (lesson["on_own_shelf"](run, head) for head in (run.static, run.hard))
    assert static.sum(1).mean() > 0.5
    assert (static - run.liking).abs().sum() > 1.8 * (hard - run.liking).abs().sum()
