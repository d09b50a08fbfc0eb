"""Draws against the expected counts that samplers state."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fewmax import Head, samplers

each_draw = pytest.mark.parametrize("draw", ["stratified", "independent"])
CLASSES = torch.arange(40)
COUNTS = (1000 / (CLASSES + 1)).round()[
    torch.randperm(40, generator=torch.Generator().manual_seed(0))
]
KINDS = {
    "uniform": (lambda **options: samplers.Uniform(40, 7, **options), torch.ones(40)),
    "log-uniform": (
        lambda **options: samplers.LogUniform(40, 7, **options),
        (CLASSES + 2.0).log() - (CLASSES + 1.0).log(),
    ),
    "unigram": (lambda **options: samplers.Unigram(COUNTS, 7, **options), COUNTS**0.75),
}
each_kind = pytest.mark.parametrize(("build", "weights"), KINDS.values(), ids=KINDS)


@each_kind
@each_draw
@pytest.mark.parametrize("per_example", [False, True])
def test_frequencies_match_q(build, weights, draw, per_example):
    sampler, repeats = build(draw=draw, per_example=per_example), 50_000 if per_example else 3000
    if per_example:
        ids = sampler(torch.zeros(repeats).long()).ids
    else:
        ids = torch.stack([sampler(CLASSES).ids for _ in range(repeats)])
    assert ids.shape == (repeats, 7)
    expected = repeats * sampler.log_q(CLASSES).double().exp()
    statistic = ((ids.flatten().bincount(minlength=40) - expected) ** 2 / expected).sum()
    assert statistic < stats.chi2.isf(1e-4, 39)


@each_kind
def test_independent_q_is_k_times_the_noise(build, weights):
    actual = build(draw="independent").log_q(CLASSES).exp()
    torch.testing.assert_close(actual, 7 * weights / weights.sum())


@given(
    counts=st.lists(st.integers(1, 10**6) | st.integers(1, 5), min_size=1, max_size=60),
    k=st.integers(1, 70),
)
def test_a_stratified_draw_has_one_class_from_each_stratum(counts, k):
    classes, weights = torch.arange(len(counts)), torch.tensor(counts).double()
    drawn = samplers.Unigram(counts, k, power=1, per_example=True)(classes)
    strata, k = drawn.replaces, min(k, len(counts))
    assert (strata[drawn.ids] == torch.arange(k)).all()
    masses = torch.zeros(k).double().index_add(0, strata, weights)
    torch.testing.assert_close(drawn.target_log_q, (weights / masses[strata]).log().float())
    assert torch.equal(drawn.log_q, drawn.target_log_q[drawn.ids])
    assert (drawn.target_log_q[weights > weights.sum() / k] == 0).all()


@given(counts=st.lists(st.floats(1e-6, 1e6), min_size=1, max_size=50), k=st.integers(1, 8))
def test_alias_tables_hold_exactly_q(counts, k):
    sampler = samplers.Unigram(counts, k, power=1)
    sizes = sampler.stratum_bounds.diff()
    slot_chances = (1 / sizes.double()).repeat_interleave(sizes)
    own = (sampler.slot_thresholds.double() / 2**62).expand(len(counts))
    chances = (torch.stack([own, 1 - own], 1) * slot_chances[:, None]).flatten()
    classes = sampler.slot_classes.expand(-1, 2).flatten()
    q = torch.zeros(len(counts)).double().index_add(0, classes, chances)
    torch.testing.assert_close(q.log().float(), sampler.log_q(torch.arange(len(counts))))


def test_strata_have_about_equal_mass():
    weights = 1 / torch.arange(1.0, 5001) ** 0.75
    strata = samplers.Unigram(weights, 100, power=1)(torch.arange(5000)).replaces
    masses = torch.zeros(100).index_add(0, strata, weights)[strata.bincount() > 5]
    assert len(masses) > 50
    assert masses.max() / masses.min() < 1.2


def test_strata_are_drawn_independently_of_each_other():
    ids = samplers.Uniform(20, 2, per_example=True)(torch.zeros(20_000).long()).ids
    _, pairs = ids.unique(dim=0, return_counts=True)
    assert len(pairs) == 100
    assert stats.chisquare(pairs).pvalue > 1e-4


def test_neighbouring_ids_of_equal_weight_fall_in_different_strata():
    strata = samplers.Uniform(10_000, 100)(torch.arange(10_000)).replaces
    assert (strata.diff() == 0).double().mean() < 0.02
    torch.manual_seed(1)
    assert torch.equal(samplers.Uniform(10_000, 100)(torch.arange(10_000)).replaces, strata)


def test_tiny_probabilities_have_no_floor():
    sampler = samplers.Unigram([1, 1e-7, 1e-9], 1, power=1, draw="independent")
    log_q = sampler.log_q(torch.arange(3))
    assert float(log_q[1] - log_q[2]) == pytest.approx(math.log(100), abs=1e-5)


def test_counts_above_32_bits():
    sampler = samplers.Unigram(torch.tensor([3 << 40, 1 << 40]), 1, power=1)
    torch.testing.assert_close(sampler.log_q(torch.arange(2)).exp(), torch.tensor([0.75, 0.25]))


@pytest.mark.slow
def test_more_classes_than_float32_can_count():
    half = 2**23 + 1000
    sampler = samplers.Unigram(np.repeat([2, 1], half), 200_000, power=1, draw="independent")
    ids = sampler(torch.tensor([0])).ids
    assert float((ids >= half).double().mean()) == pytest.approx(1 / 3, abs=0.005)
    assert float((ids % 2).double().mean()) == pytest.approx(1 / 2, abs=0.005)


@pytest.mark.parametrize(
    ("counts", "stand_in"), [([0, 5, 5], [0.5, 5, 5]), ([0, 0.2, 0.8], [0.1, 0.2, 0.8])]
)
def test_a_zero_gets_the_stated_pseudo_count(counts, stand_in):
    actual, expected = (samplers.Unigram(each, 2).state_dict() for each in (counts, stand_in))
    torch.testing.assert_close(actual, expected)


@each_draw
@pytest.mark.parametrize(("counts", "k"), [([3], 1), ([3], 5), ([1, 0, 0], 2), ([1, 2, 3], 3)])
def test_degenerate_sizes(counts, k, draw):
    drawn = samplers.Unigram(counts, k, draw=draw)(torch.tensor([0]))
    assert len(drawn.ids) == (k if draw == "independent" else min(k, len(counts)))
    assert 0 <= drawn.ids.min() <= drawn.ids.max() < len(counts)
    assert drawn.log_q.isfinite().all()


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
@pytest.mark.parametrize("per_example", [False, True])
def test_shapes_with_padding(shape, per_example):
    target = torch.full(shape, -100)
    drawn = samplers.Uniform(40, 7, per_example=per_example)(target)
    assert drawn.ids.shape == drawn.log_q.shape == ((target.numel(), 7) if per_example else (7,))
    assert drawn.target_log_q.shape == drawn.replaces.shape == shape


def test_draws_follow_the_seed_or_the_generator():
    sampler = samplers.Uniform(10_000, 20)

    def draw(seed, **options):
        torch.manual_seed(seed)
        return sampler(CLASSES, **options).ids.tolist()

    assert draw(1) == draw(1) != draw(2)
    first, second = (draw(seed, generator=torch.Generator().manual_seed(5)) for seed in (1, 2))
    assert first == second


@each_draw
def test_other_devices_draw_by_the_same_rule(draw, monkeypatch):
    sampler = samplers.Unigram(COUNTS, 7, draw=draw, per_example=True)
    expected = sampler(CLASSES, generator=torch.Generator().manual_seed(1))
    monkeypatch.setattr("fewmax._kernels.cpu.backend.can_read", lambda tensor: False)
    actual = sampler(CLASSES, generator=torch.Generator().manual_seed(1))
    torch.testing.assert_close(vars(actual), vars(expected))


def test_tables_keep_their_precision_and_follow_the_device():
    sampler = samplers.Unigram(COUNTS, 7)
    before = {name: table.clone() for name, table in sampler.state_dict().items()}
    torch.testing.assert_close(sampler.half().bfloat16().state_dict(), before, rtol=0, atol=0)
    moved = sampler.to("meta", torch.float16).state_dict()
    assert all(table.is_meta and table.dtype == before[name].dtype for name, table in moved.items())


def test_state_dict_carries_the_distribution():
    source, copy = samplers.Unigram(COUNTS, 7), samplers.Unigram(torch.ones(40), 7)
    copy.load_state_dict(source.state_dict())
    drawn = [each(CLASSES, generator=torch.Generator().manual_seed(0)) for each in (source, copy)]
    torch.testing.assert_close(*map(vars, drawn))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: samplers.Unigram([1, -2], 1), r"counts\[1\] is -2"),
        (lambda: samplers.Unigram([math.nan, 1], 1), r"counts\[0\] is nan"),
        (lambda: samplers.Unigram([1, math.inf], 1), r"counts\[1\] is inf"),
        (lambda: samplers.Unigram([0, 0], 1), "every count is 0"),
        (lambda: samplers.Unigram([], 1), r"shape \(0,\)"),
        (lambda: samplers.Unigram([1], 1, power=-1), "power must be"),
        (lambda: samplers.Uniform(5, 0), "num_samples must be at least 1; got 0"),
        (lambda: samplers.Uniform(5.0, 1), "num_classes must be an integer"),
        (lambda: samplers.Uniform(2**31, 1), "the limit is"),
        (lambda: samplers.Uniform(5, 1, draw="unique"), "draw must be one of"),
        (lambda: samplers.Uniform(5, 1).log_q(torch.tensor([-1])), "class -1 is out of range"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


@each_draw
def test_the_state_of_another_k_is_refused(draw):
    state = samplers.Uniform(100, 5, draw=draw).state_dict()
    with pytest.raises(RuntimeError, match="draws 5 candidates, and this one 50"):
        samplers.Uniform(100, 50, draw=draw).load_state_dict(state)


def test_counts_follow_the_index_of_a_series():
    counts = pd.Series([3, 3, 3, 3, 0, 0, 2]).value_counts()
    expected = torch.tensor([2, 0.5, 1, 4]) / 7.5
    for series in (counts, counts.set_axis(counts.index.astype(float))):
        torch.testing.assert_close(samplers.Unigram(series, 2).log_prior().exp(), expected)
    assert Head(2, 5).retire_(counts).retired.tolist() == [False, True, True, False, True]


@pytest.mark.parametrize("index", [["a", "b"], [1, 1], [-1, 0], [0.5, 1], [0, 10**12]])
def test_a_series_whose_index_holds_no_class_ids_is_refused(index):
    with pytest.raises(ValueError, match=r"counts\.to_numpy"):
        samplers.Unigram(pd.Series([1, 2], index), 2)
