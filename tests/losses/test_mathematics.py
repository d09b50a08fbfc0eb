"""Each claim of docs/mathematics.md, on problems small enough to solve exactly.

Most tests enumerate every target and every possible draw, so the expected loss has no sampling
noise, and its minimum is the point that training converges to.
"""

import itertools
import math

import mutate
import pytest
import torch
from reference import assert_near

import fewmax
from fewmax import Candidates, losses, samplers
from fewmax.functional import sampled_loss

P = torch.tensor([0.5, 0.25, 0.15, 0.07, 0.03], dtype=torch.float64)
NOISE = torch.tensor([1.0, 2.0, 12.0, 3.0, 5.0], dtype=torch.float64)
V = len(P)


def every_outcome(sampler):
    """Each (target, draw) as one example, with its probability."""
    classes = torch.arange(V)
    known = sampler(classes)
    expected_counts, k = known.target_log_q.double().exp(), sampler.num_samples
    if known.replaces is None:
        draws, chances = torch.cartesian_prod(*[classes] * k), expected_counts / k
    else:
        draws = torch.cartesian_prod(*[classes[known.replaces == j] for j in range(k)])
        chances = expected_counts
    target, ids = classes.repeat_interleave(len(draws)), draws.repeat(V, 1)
    replaces = None if known.replaces is None else known.replaces[target]
    candidates = Candidates(ids, sampler.log_q(ids), sampler.log_q(target), replaces)
    return target, candidates, P[target] * chances[ids].prod(1)


def converged_head(
    loss, draw="stratified", spoil=lambda value, *_: value, noise=NOISE, k=3, **settings
):
    sampler = samplers.Unigram(noise, k, power=1, draw=draw)
    head = fewmax.Head(
        1, V, loss=loss, sampler=sampler, reduction="none", dtype=torch.float64, **settings
    )
    outcomes = target, candidates, chances = every_outcome(sampler)
    assert float(chances.sum()) == pytest.approx(1, abs=1e-6)
    options = {"candidates": candidates} if isinstance(loss, losses.SampledLoss) else {}
    optimizer = torch.optim.LBFGS(
        head.parameters(), max_iter=200, tolerance_change=1e-15, line_search_fn="strong_wolfe"
    )

    def expected_loss():
        optimizer.zero_grad()
        each = head(torch.ones(len(target), 1).double(), target, **options)
        value = spoil(each, head, outcomes) @ chances
        value.backward()
        return value

    optimizer.step(expected_loss)
    return head.requires_grad_(False)


CONTEXT = torch.ones(1).double()


def raw_scores(head):
    return head.weight @ CONTEXT + head.bias


def distance_from_p(head):
    return float((head.log_prob(CONTEXT) - P.log()).abs().max())


@pytest.mark.parametrize("draw", ["stratified", "independent"])
@pytest.mark.parametrize(
    "loss",
    [
        losses.Softmax(),
        losses.NCE(),
        losses.NCE(log_z=2.0),
        losses.NCE(log_z="learned"),
        losses.NCE(log_z="context"),
        losses.NegativeSampling(),
        losses.SampledLogistic(),
        losses.FullLogistic(),
        losses.SampledSoftmax(),
        losses.BlackOut(),
        losses.GBCE(),
    ],
    ids=repr,
)
def test_every_loss_recovers_the_distribution(loss, draw):
    head = converged_head(loss, draw)
    assert distance_from_p(head) < 1e-4
    is_normalised = abs(float(head.log_partition(CONTEXT))) < 1e-4
    assert is_normalised == head.self_normalized


@pytest.mark.parametrize(
    ("loss", "limit"),
    [
        (losses.NCE(), lambda log_q: P.log()),
        (losses.NCE(log_z=2.0), lambda log_q: P.log() + 2),
        (losses.NegativeSampling(), lambda log_q: P.log() - log_q),
        (losses.SampledLogistic(), lambda log_q: P.logit()),
        (losses.FullLogistic(), lambda log_q: P.logit()),
        (losses.GBCE(calibration=1), lambda log_q: P.logit()),
        (losses.GBCE(calibration=0), lambda log_q: P.logit() - log_q),
    ],
    ids=["nce", "nce-z", "negative", "sampled-logistic", "full-logistic", "gbce-1", "gbce-0"],
)
def test_what_raw_scores_converge_to(loss, limit):
    head = converged_head(loss)
    assert_near(raw_scores(head), limit(head.sampler.log_q(torch.arange(V))), 1e-4)


CONSISTENT = [losses.Softmax(), losses.SampledSoftmax(), losses.NCE(), losses.NegativeSampling()]


@pytest.mark.parametrize("draw", ["stratified", "independent"])
@pytest.mark.parametrize("loss", CONSISTENT, ids=repr)
def test_label_smoothing_converges_to_the_smoothed_distribution(loss, draw):
    head = converged_head(loss, draw, k=2, label_smoothing=0.3)
    assert_near(head.log_prob(CONTEXT).exp(), 0.7 * P + 0.3 / V, 1e-5)


@pytest.mark.parametrize("draw", ["stratified", "independent"])
@pytest.mark.parametrize("loss", CONSISTENT, ids=repr)
def test_soft_targets_converge_to_their_mixture(loss, draw):
    def with_a_second_target(_, head, outcomes):
        target, drawn, _ = outcomes
        lists = torch.stack([target, (target + 1) % V], 1)
        known, options = head.sampler(lists), {}
        if isinstance(loss, losses.SampledLoss):
            per_target = (known.target_log_q, known.replaces)
            options["candidates"] = Candidates(drawn.ids, drawn.log_q, *per_target)
        weights = torch.tensor([0.6, 0.2]).expand(lists.shape)
        return head(torch.ones(len(lists), 1).double(), lists, target_weights=weights, **options)

    head = converged_head(loss, draw, with_a_second_target, k=2)
    assert_near(head.log_prob(CONTEXT).exp(), 0.75 * P + 0.25 * P.roll(1), 1e-5)


def test_label_smoothing_is_consistent_with_included_classes():
    def including(_, head, outcomes):
        target, drawn, _ = outcomes
        hidden = torch.ones(len(target), 1).double()
        return head(hidden, target, candidates=drawn, include=torch.tensor([[1, 4]]))

    for draw in ("stratified", "independent"):
        head = converged_head(losses.SampledSoftmax(), draw, including, label_smoothing=0.3)
        assert_near(head.log_prob(CONTEXT).exp(), 0.7 * P + 0.3 / V, 1e-5)


def test_scaled_and_capped_scores_recover_the_distribution_within_their_span():
    loss = losses.SampledSoftmax()
    assert distance_from_p(converged_head(loss, bias=False, scale=0.5, softcap=3)) < 1e-4
    narrow = converged_head(loss, bias=False, softcap=1).log_prob(CONTEXT)
    assert 1.99 < narrow.max() - narrow.min() <= 2 + 1e-12


def test_a_margin_sharpens_the_distribution_and_keeps_its_order():
    for loss in (losses.Softmax(), losses.SampledSoftmax()):
        log_p = converged_head(loss, margin=0.5).log_prob(CONTEXT)
        assert (log_p.diff() < P.log().diff()).all()
    head = fewmax.Head(1, 2, loss=losses.Softmax(), margin=0.25, scale=4, reduction="none")
    head.weight.data, head.bias.data = torch.zeros(2, 1), torch.tensor([3.0, 1.0]).log()
    odds = 3 * (1 + 3 / math.e) / (3 + 1 / math.e)  # the data's, for which the model's are 3
    (head(torch.ones(2, 1), torch.arange(2)) @ torch.tensor([odds, 1])).backward()
    assert head.bias.grad.abs().max() < 1e-6


def test_removing_hits_from_independent_draws_learns_something_else():
    assert (
        distance_from_p(converged_head(losses.SampledSoftmax(remove_hits=True), "independent"))
        > 0.2
    )


def test_importance_sampling_is_biased_until_the_draw_is_large():
    small, large, whole = (
        distance_from_p(converged_head(losses.ImportanceSampling(), k=k)) for k in (2, 4, V)
    )
    assert small > 2 * large > 0.01
    assert whole < 1e-4


def test_importance_sampling_has_the_gradient_of_its_paper():
    scores, target = torch.randn(4, 7).double().requires_grad_(), torch.tensor([0, 1, 8, 9])
    candidates = Candidates(torch.arange(6), torch.randn(6).double(), torch.randn(4).double())
    ours = losses.ImportanceSampling()(scores[:, 0], scores[:, 1:], target, candidates)
    rest = ((scores[:, 1:] - candidates.log_q).exp() * (candidates.ids != target[:, None])).sum(1)
    weights = 1 - scores[:, 0].exp() / (scores[:, 0].exp() + rest)
    papers = -weights.detach() * (scores[:, 0].exp() / rest).log()
    assert_near(*(torch.autograd.grad(each.sum(), scores)[0] for each in (ours, papers)), 1e-12)


def test_a_stratified_draw_needs_the_target_to_replace_its_stratum():
    assert distance_from_p(converged_head(losses.SampledSoftmax(remove_hits=False))) > 0.1


@pytest.mark.parametrize("draw", ["stratified", "independent"])
def test_the_penalised_estimate_of_z_is_unbiased(draw, backend):
    target, candidates, chances = every_outcome(samplers.Unigram(NOISE, 3, power=1, draw=draw))
    scores = torch.rand(V, 1) + 1  # Ẑ > 1, so the root below has the right sign
    inputs = (torch.ones(len(target), 1), scores, target, candidates)
    plain, penalised = (
        sampled_loss(*inputs, loss=losses.SampledSoftmax(weight), reduction="none", backend=backend)
        for weight in (0.0, 1.0)
    )
    assert_near((penalised - plain).sqrt().exp().double() @ chances, scores.exp().sum())


@pytest.mark.parametrize("draw", ["stratified", "independent"])
def test_z_penalty_normalises(draw):
    head = converged_head(losses.SampledSoftmax(z_penalty=0.1), draw, noise=P**0.75)
    assert head.self_normalized
    assert abs(head.log_partition(CONTEXT)) < 0.05
    assert distance_from_p(head) < 0.03


def test_penalising_the_logsumexp_distorts_more_and_misses_z():
    def with_penalised_logsumexp(each, head, outcomes):
        target, candidates, _ = outcomes
        return each + 0.1 * (each + raw_scores(head)[target] - candidates.target_log_q) ** 2

    head = converged_head(losses.SampledSoftmax(z_penalty=0.1))
    spoiled = converged_head(losses.SampledSoftmax(), spoil=with_penalised_logsumexp)
    assert distance_from_p(spoiled) > 1.3 * distance_from_p(head)
    assert abs(spoiled.log_partition(CONTEXT)) > 2 * abs(head.log_partition(CONTEXT))


@pytest.mark.parametrize("draw", ["stratified", "independent"])
def test_negative_sampling_is_nce_at_k_equal_to_v(draw, backend):
    hidden, weight, target = torch.randn(8, 4), torch.randn(20, 4), torch.randint(20, (8,))

    def gap(k):
        inputs = (hidden, weight, target, samplers.Uniform(20, k, draw=draw)(target))
        return sampled_loss(*inputs, loss=losses.NCE(), backend=backend) - sampled_loss(
            *inputs, loss=losses.NegativeSampling(), backend=backend
        )

    assert abs(gap(20)) < 1e-5
    assert abs(gap(10)) > 0.1


def nce_gradient_error(k, draw, backend):
    """How far NCE's gradient is from the likelihood's, for a normalised model."""
    generator = torch.Generator().manual_seed(1)
    scores = torch.tensor([0.1, 0.3, 0.2, 0.25, 0.15]).log()[:, None].requires_grad_()
    target = torch.arange(V)
    candidates = samplers.Unigram(NOISE, k, power=1, draw=draw)(target, generator=generator)
    each = sampled_loss(
        torch.ones(V, 1),
        scores,
        target,
        candidates,
        loss=losses.NCE(),
        reduction="none",
        backend=backend,
    )
    (grad,) = torch.autograd.grad(each, scores, P.float())
    return float((grad[:, 0] - (scores.detach().exp()[:, 0] - P)).norm())


def test_nce_gradient_tends_to_the_likelihoods_with_independent_draws_only(backend):
    errors = [nce_gradient_error(k, "independent", backend) for k in (4, 400, 400_000)]
    assert all(larger > 3 * smaller for larger, smaller in itertools.pairwise(errors))
    assert errors[-1] < 0.005
    assert nce_gradient_error(400_000, "stratified", backend) > 0.03


@pytest.mark.parametrize(
    ("sampled", "exhaustive"),
    [
        (losses.SampledSoftmax(), losses.Softmax()),
        (losses.SampledLogistic(), losses.FullLogistic()),
    ],
    ids=["softmax", "logistic"],
)
def test_a_stratified_draw_of_every_class_is_the_exhaustive_loss(sampled, exhaustive, backend):
    hidden, weight, target = torch.randn(8, 4), torch.randn(V, 4), torch.randint(V, (8,))
    candidates = samplers.Unigram(NOISE, 100)(target)
    actual = sampled_loss(hidden, weight, target, candidates, loss=sampled, backend=backend)
    assert_near(actual, exhaustive(hidden @ weight.T, target).mean())


@pytest.mark.parametrize("per_example", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "loss", [losses.NCE(), pytest.param(losses.SampledSoftmax(), marks=pytest.mark.slow)], ids=repr
)
def test_real_training_recovers_a_distribution_for_each_context(loss, per_example):
    truth = torch.tensor([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]])
    sampler = samplers.Unigram([1, 3, 9], 2, power=1, per_example=per_example)
    head = fewmax.Head(2, 3, loss=loss, sampler=sampler, sparse=True, backend="numba")
    optimizer = fewmax.optim.AdamW(head.parameters(), lr=0.02, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 2000)
    hidden = torch.eye(2)[:, None].expand(2, 200, 2)
    for _ in range(2000):
        head(hidden, torch.multinomial(truth, 200, replacement=True)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    assert_near(head.log_prob(torch.eye(2)).exp(), truth, 0.03)
    if head.self_normalized:
        assert head.log_partition(torch.eye(2)).abs().max() < math.log(1.05)


@pytest.mark.parametrize("name", mutate.FAULTS)
def test_each_deliberate_fault_still_has_its_place(name):
    fault = mutate.FAULTS[name]
    assert (mutate.ROOT / "src/fewmax" / fault.file).read_text("utf-8").count(fault.right) == 1


def every_screened_outcome(backend, rough_scores, p):
    """Each (target, draw) with its probability, for a scan that saw `rough_scores`.

    A target's Q and group are the kernels' own. test_screening_kernels.py shows that the groups
    draw independently, and each class as often as that Q says.
    """
    classes = torch.arange(len(p))
    sampler, spy = samplers.HardNegatives(samplers.Uniform(len(p), 1), num_hard=3), SeesCandidates()
    zeros = torch.zeros(len(p), 1)
    options = {"bias": rough_scores, "backend": backend}
    sampled_loss(zeros, zeros, classes, sampler(classes), loss=spy, **options)
    log_q, groups = spy.drawn.target_log_q.double(), spy.drawn.replaces
    draws = torch.cartesian_prod(*[classes[groups == j] for j in range(3)])
    target, ids = classes.repeat_interleave(len(draws)), draws.repeat(len(p), 1)
    chances = p[target] * log_q[ids].sum(1).exp()
    assert float(chances.sum()) == pytest.approx(1, abs=1e-3)
    return target, Candidates(ids, log_q[ids], log_q[target], groups[target]), chances


class SeesCandidates(losses.NCE):
    def __call__(self, target_scores, noise_scores, target, candidates):
        self.drawn = candidates
        return super().__call__(target_scores, noise_scores, target, candidates)


def screened_loss_and_gradient(loss, backend, error):
    """At the true distribution, where the scan's scores are off by about `error`."""
    p = torch.tensor([30, 5, 9, 2, 12, 1, 7, 4, 6, 3], dtype=torch.float64) / 79
    rough = p.log().float() + error * torch.randn(len(p))
    target, drawn, chances = every_screened_outcome(backend, rough, p)
    bias, zeros = p.log().requires_grad_(), torch.zeros(len(target), 1).double()
    each = sampled_loss(zeros, zeros[:10], target, drawn, loss=loss, bias=bias, reduction="none")
    gradient = torch.autograd.grad(each @ chances, bias)[0]
    return each.detach(), p[target], chances, float(gradient.abs().max())


@pytest.mark.parametrize("backend", ["torch", "auto"])
@pytest.mark.parametrize("loss", [losses.SampledSoftmax(), losses.NCE()], ids=repr)
def test_screening_is_consistent_however_rough_its_scores_are(loss, backend):
    assert screened_loss_and_gradient(loss, backend, 1.0)[3] < 1e-4


@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_the_screened_estimate_of_z_is_unbiased_and_its_logarithm_is_not(backend):
    each, p, chances, gradient = screened_loss_and_gradient(losses.ImportanceSampling(), backend, 1)
    assert float((each.exp() * p) @ chances) == pytest.approx(1, abs=1e-3)
    assert gradient > 1e-3
