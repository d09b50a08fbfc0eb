"""`Online`, `InBatch` and `Mixed`: their Q, and the distributions that training with them finds."""

import copy
import itertools
import math
import multiprocessing
import os
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numba.core.compiler_lock import global_compiler_lock
from reference import assert_near
from torch.utils.checkpoint import checkpoint

import fewmax
from fewmax import losses, samplers
from fewmax.samplers import InBatch, Mixed, Online, Uniform, Unigram

P = torch.tensor([0.7, 0.2, 0.1])
CLASSES = torch.arange(3)
SAMPLERS = {
    "online": lambda: Online(3, 2, per_example=True),
    "in-batch": lambda: InBatch(3),
    "in-batch and uniform": lambda: Mixed(InBatch(3), Uniform(3, 1, per_example=True)),
    "opposites": lambda: Mixed(
        Unigram([20, 1, 1], 1, power=1, draw="independent", per_example=True),
        Mixed(Unigram([1, 2, 20], 2, power=1, per_example=True), Online(3, 1, per_example=True)),
    ),
}
each_sampler = pytest.mark.parametrize("name", SAMPLERS)


def trained(name):
    sampler = SAMPLERS[name]()
    sampler(CLASSES.repeat_interleave((P * 1000).round().long()))
    return sampler.eval()


def batches_for(name):
    """Batches of targets, with weights. In-batch draws get every batch of three, by its chance."""
    if "in-batch" not in name:
        yield CLASSES.repeat_interleave((P * 20_000).round().long()), 1.0
        return
    for batch in itertools.product(range(3), repeat=3):
        chance = float(P[list(batch)].prod())
        repeats = 1 if name == "in-batch" else math.ceil(1000 * chance)
        yield from [(torch.tensor([-100, *batch]), chance / repeats)] * repeats


@each_sampler
def test_training_finds_the_known_distribution(name):
    sampler, parts = trained(name), []
    for target, weight in batches_for(name):
        drawn, weights = sampler(target), torch.full(target.shape, weight)
        each = [part.expand(len(target), -1) for part in (drawn.ids, drawn.log_q)]
        parts.append([target, weights, *each, drawn.target_log_q, drawn.replaces, drawn.removed])
    target, chances, *fields = (
        None if f[0] is None else torch.cat(f) for f in zip(*parts, strict=True)
    )
    options = {"candidates": fewmax.Candidates(*fields), "weights": chances}
    for loss in (losses.SampledSoftmax(), losses.NCE()):
        head = fewmax.Head(1, 3, loss=loss, sampler=sampler, dtype=torch.float64)
        optimizer = torch.optim.LBFGS([head.bias], max_iter=30, line_search_fn="strong_wolfe")

        def expected_loss(head=head):
            head.zero_grad()
            value = head(torch.zeros(len(target), 1), target, **options)
            value.backward()
            return value

        optimizer.step(expected_loss)
        found = head.log_prob(torch.zeros(1)) if loss.log_z is None else head.bias
        assert_near(found.exp(), P, 1e-4 if name == "in-batch" else 0.02)


def test_a_mixture_without_the_targets_place_is_biased():
    """Two parts of one draw each: every outcome, by its chance."""
    noises = torch.tensor([[0.9, 0.05, 0.05], [0.05, 0.05, 0.9]])
    sampler = Mixed(*(Unigram(q, 1, power=1, draw="independent") for q in noises))
    target = CLASSES.repeat(20_000)
    places = sampler(target).replaces.view(-1, 3).float().mean(0)
    assert_near(places, noises[1] / noises.sum(0), 0.01)

    target, first, second, place = torch.cartesian_prod(CLASSES, CLASSES, CLASSES, CLASSES[:2]).T
    ids, share = torch.stack([first, second], 1), (noises / noises.sum(0))[place, target]
    chances = P[target] * noises[0, first] * noises[1, second] * share
    drawn = fewmax.Candidates(ids, sampler.log_q(ids), sampler.log_q(target), place)
    gradients = []
    for remove_hits in (None, False):
        head = fewmax.Head(1, 3, loss=losses.SampledSoftmax(remove_hits=remove_hits))
        head.bias.data = P.log()
        head(torch.zeros(len(ids), 1), target, candidates=drawn, weights=chances).backward()
        gradients.append(float(head.bias.grad.abs().max()))
    assert gradients[0] < 1e-6 < 1e-2 < gradients[1]


@given(
    st.integers(1, 9), st.lists(st.lists(st.sampled_from([-100, 0, 1, 4]), max_size=9), max_size=8)
)
def test_online_follows_the_last_targets(memory, batches):
    sampler, seen = Online(5, 8, memory=memory), []
    for batch in batches:
        before = sampler.log_q(torch.arange(5))
        drawn = sampler(torch.tensor(batch, dtype=torch.long))
        assert_near(drawn.log_q, before[drawn.ids])
        seen += [target for target in batch[-memory:] if target >= 0]
    counts = torch.tensor(seen[-memory:], dtype=torch.long).bincount(minlength=5)
    expected = 0.75 * counts / counts.sum() + 0.05 if seen else torch.full((5,), 0.2)
    assert_near(sampler.log_q(torch.arange(5)).exp(), 8 * expected)


def test_online_draws_as_often_as_it_says():
    sampler = Online(4, 5, per_example=True)
    for _ in range(2):  # before any counts, and then with them
        expected = sampler.log_q(torch.arange(4)).exp()
        drawn = sampler(torch.tensor([0, 0, 0, 1]).repeat(5000))
        assert_near(drawn.ids.flatten().bincount() / 20_000, expected, 0.01)


def test_in_batch_leaves_out_an_examples_own_place_and_padding_that_is_a_class(backend):
    head = fewmax.Head(2, 6, sampler=InBatch(6), ignore_index=0, sparse=True, backend=backend)
    hidden, target = torch.randn(2, 3, 2), torch.tensor([[0, 4, 4], [2, 0, 5]])
    value = head(hidden, target)
    real = target[target > 0]
    logits = head.score(hidden[target > 0], real.expand(4, 4)) - torch.tensor([2, 2, 1, 1]).log()
    assert_near(value, -logits.log_softmax(1).diagonal().mean())
    value.backward()
    assert head.weight.grad.coalesce().indices().tolist() == [[2, 4, 5]]
    assert_near(head.sampler.log_q(torch.tensor([4, 0])).exp(), 3 * torch.tensor([2, 0.5]) / 4)


def test_a_class_that_is_never_a_target_has_only_the_other_parts_q():
    drawn = Mixed(InBatch(1000), Uniform(1000, 10))(torch.tensor([5] * 99 + [-100]))
    assert_near(drawn.log_q[100:].exp(), torch.where(drawn.ids[100:] == 5, 98.01, 0.01))
    assert_near(drawn.target_log_q[0].exp(), torch.tensor(98.01))


def test_a_compiled_head_learns_and_differentiates_as_an_eager_one():
    head = fewmax.Head(2, 9, sampler=Mixed(Online(9, 4), InBatch(9)), backend="torch")
    twin, hidden, target = copy.deepcopy(head), torch.randn(2, 5, 2), torch.randint(9, (2, 5))
    for run in (head, torch.compile(twin, backend="aot_eager_decomp_partition")):
        torch.manual_seed(1)
        (run(hidden[0], target[0]) + run(hidden[1], target[1])).backward()
    assert_near(twin.weight.grad, head.weight.grad)


def test_a_draw_that_a_checkpoint_would_repeat_is_refused():
    head = fewmax.Head(2, 9, sampler=Online(9, 4))
    value = checkpoint(head, torch.ones(3, 2), CLASSES, use_reentrant=False)
    with pytest.raises(RuntimeError, match="pass candidates="):
        value.backward()


def test_a_head_built_on_the_meta_device_gets_its_empty_counts():
    with torch.device("meta"):
        head = fewmax.Head(2, 4, sampler=Mixed(Online(4, 3), InBatch(4)))
    assert_near(head.to_empty(device="cpu").sampler.log_q(CLASSES), torch.zeros(3))


@each_sampler
@pytest.mark.parametrize("target", [[], [-100, -100], [1]], ids=str)
def test_batches_without_negatives(name, target, backend):
    head = fewmax.Head(2, 3, sampler=SAMPLERS[name](), backend=backend)
    value = head(torch.ones(len(target), 2), torch.tensor(target, dtype=torch.long))
    value.backward()
    assert value.isfinite()
    assert head.weight.grad.isfinite().all()


@each_sampler
def test_what_is_learned_is_saved_and_is_left_alone_in_eval_mode(name):
    sampler, fresh = trained(name).half(), SAMPLERS[name]().eval()
    state = copy.deepcopy(sampler.state_dict())
    fresh.load_state_dict(state)
    ours, theirs = (
        s(CLASSES, generator=torch.Generator().manual_seed(1)) for s in (sampler, fresh)
    )
    assert torch.equal(ours.ids, theirs.ids)
    assert torch.equal(ours.log_q, theirs.log_q)
    assert all(torch.equal(state[key], value) for key, value in sampler.state_dict().items())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Mixed(), "one or more samplers"),
        (lambda: Mixed([Uniform(3, 1)]), "one or more samplers"),
        (lambda: Mixed(Uniform(3, 1), InBatch(4)), r"same classes; they have \[3, 4\]"),
        (lambda: Online(3, 1, memory=0), "memory must be at least 1"),
        (lambda: samplers.InBatch(3).log_q(torch.tensor([3])), "class 3 is out of range"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("lock", [samplers.base.LOCK, global_compiler_lock], ids=["draw", "jit"])
def test_a_fork_never_inherits_a_lock_that_another_thread_holds(lock):
    is_held, is_forking = threading.Event(), threading.Event()
    os.register_at_fork(before=is_forking.set)

    def hold():
        with lock:
            is_held.set()
            is_forking.wait()

    def work():
        with lock:
            samplers.Online(9, 2, memory=8)(torch.arange(3))

    threading.Thread(target=hold).start()
    is_held.wait()
    (child := multiprocessing.get_context("fork").Process(target=work, daemon=True)).start()
    child.join(60)
    assert child.exitcode == 0
