"""`Head`: its exact methods, its first state, and its place among PyTorch's tools."""

import copy
import itertools
import math
import shutil

import pytest
import torch
from allocations import LargestResult
from marks import slow_where
from reference import EVERY_LOSS, assert_near
from torch import nn
from torch.nn import functional as F

import fewmax
from fewmax import Candidates, Head, losses, samplers
from fewmax._core.exact import blockwise

each_loss = pytest.mark.parametrize("loss", EVERY_LOSS, ids=repr)
COUNTS = torch.arange(1.0, 54) ** 2
V = len(COUNTS)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blockwise, "CPU_BLOCK", (4, 7))


def random_head(loss, **options):
    head = Head(6, V, loss=loss, sampler=samplers.Unigram(COUNTS, 9), **options)
    for parameter in head.parameters():
        nn.init.normal_(parameter)
    return head


def corrected_scores(head, hidden):
    """The table of docs/mathematics.md, in float64."""
    hidden, loss = hidden.double(), head.loss
    scores = hidden @ head.weight.double().T + (0 if head.bias is None else head.bias)
    if isinstance(loss, losses.NegativeSampling):
        return scores + head.sampler.log_q(torch.arange(V))
    if isinstance(loss, losses.GBCE):
        q = head.sampler.log_q(torch.arange(V)).double().exp()
        return (scores + (q / (1 - loss.calibration * (1 - q))).log()).sigmoid().log()
    if isinstance(loss, losses.SampledLogistic | losses.FullLogistic):
        return scores.sigmoid().log()
    if loss.log_z == "context":
        return scores - (hidden @ head.log_z_weight.double() + head.log_z_bias)[..., None]
    return scores - (head.log_z_bias if loss.log_z == "learned" else loss.log_z or 0)


@each_loss
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.usefixtures("small_blocks")
def test_exact_methods(loss, bias):
    head, hidden = random_head(loss, bias=bias), torch.randn(2, 5, 6, requires_grad=True)
    target = torch.randint(V, (2, 5))
    scores = corrected_scores(head, hidden)
    log_probs = scores.log_softmax(-1)
    nll = -log_probs.gather(-1, target[..., None])[..., 0]
    assert_near(head.log_prob(hidden), log_probs)
    assert_near(head.log_partition(hidden), scores.logsumexp(-1))
    assert_near(head.score(hidden, target), scores.gather(-1, target[..., None])[..., 0])
    assert_near(head.nll(hidden, target), nll)
    for k in (1, 10, V):
        best, indices = head.topk(hidden, k)
        assert_near(best, log_probs.topk(k).values)
        assert_near(log_probs.gather(-1, indices), best)
        assert (indices.sort().values.diff() > 0).all()

    inputs, upstream = [hidden, *head.parameters()], torch.randn(2, 5)
    actual = torch.autograd.grad(head.nll(hidden, target), inputs, upstream)
    for grad, expected in zip(actual, torch.autograd.grad(nll, inputs, upstream), strict=True):
        assert_near(grad, expected)


@each_loss
def test_export_gives_the_score(loss):
    head, hidden = random_head(loss), torch.randn(4, 6)
    weight, bias = head.export()
    assert_near(loss.link(hidden @ weight.T + bias), corrected_scores(head, hidden))
    assert weight.data_ptr() != head.weight.data_ptr()


def test_a_padded_list_of_targets_is_scored():
    head, hidden = random_head(losses.NegativeSampling()), torch.randn(2, 6)
    target = torch.tensor([[3, 5, -100], [-100, 0, 0]])
    for method, table in [
        (head.score, corrected_scores(head, hidden)),
        (head.nll, -head.log_prob(hidden)),
    ]:
        assert_near(method(hidden, target), table.gather(1, target.clamp(min=0)) * (target >= 0))


@pytest.mark.parametrize("shape", [(), (0,), (2, 0)])
def test_batches_of_one_and_of_none(shape):
    head, hidden, target = (
        random_head(losses.NCE()),
        torch.randn(*shape, 6),
        torch.zeros(shape).long(),
    )
    assert head(hidden, target).isfinite()
    assert head.nll(hidden, target).shape == head.log_partition(hidden).shape == shape
    assert head.topk(hidden, 3)[1].shape == (*shape, 3)


@pytest.mark.parametrize("k", [1, 8, 9])
@pytest.mark.parametrize("layout", ["random", "rising", "flat"])
def test_topk_through_groups_of_classes(k, layout):
    head, hidden = Head(3, 5000), torch.randn(600, 3)
    if layout != "random":  # the best classes share a group, or all are tied
        nn.init.zeros_(head.weight)
        head.bias.data = torch.arange(5000.0).roll(1000) * (layout == "rising") / 100
    log_probs, (best, indices) = head.log_prob(hidden), head.topk(hidden, k)
    assert_near(best, log_probs.topk(k).values)
    assert_near(log_probs.gather(1, indices), best)
    assert (indices.sort().values.diff() > 0).all()


def test_classes_ruled_out_by_the_bias_have_no_probability(small_blocks):
    head, hidden = random_head(losses.Softmax()), torch.randn(5, 6)
    head.bias.data[:20] = -math.inf
    assert_near(head.log_partition(hidden), corrected_scores(head, hidden).logsumexp(1))


def test_exact_methods_ignore_autocast():
    head, hidden, target = random_head(losses.NCE()), torch.randn(4, 6), torch.arange(4)
    expected = head.nll(hidden, target), head.topk(hidden, 3), head.log_prob(hidden)
    with torch.autocast("cpu", torch.bfloat16):
        actual = head.nll(hidden, target), head.topk(hidden, 3), head.log_prob(hidden)
    torch.testing.assert_close(actual, expected)


@each_loss
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes(loss, dtype):
    head, hidden = random_head(loss, sparse=True).to(dtype), torch.randn(4, 6).to(dtype)
    assert_near(head.log_prob(hidden), corrected_scores(head, hidden).log_softmax(1))
    head(hidden, torch.arange(4)).backward()
    fewmax.optim.clip_grad_norm_(head.parameters(), 1.0)
    fewmax.optim.RowAdagrad(head.parameters()).step()
    assert head.nll(hidden, torch.arange(4)).isfinite().all()


@each_loss
def test_the_first_bias_predicts_the_unigram_distribution(loss):
    head = Head(6, V, loss=loss, sampler=samplers.Unigram(COUNTS, 9))
    assert_near(head.score(torch.zeros(6), torch.arange(V)), (COUNTS / COUNTS.sum()).log())


@pytest.mark.parametrize("loss", [losses.NCE(), losses.Softmax()], ids=repr)
@pytest.mark.parametrize("shift", [0.0, 5.0])
def test_a_flat_model_has_perplexity_v(loss, shift):
    head = Head(6, V, loss=loss)
    nn.init.zeros_(head.weight)
    nn.init.constant_(head.bias, shift)
    assert_near(head.nll(torch.randn(8, 6), torch.arange(8)).mean().exp(), torch.tensor(V))


@each_loss
@pytest.mark.parametrize("counts", [[0, 5, 5], [7]], ids=["unseen-target", "one-class"])
def test_degenerate_counts_train(loss, counts):
    head = Head(6, len(counts), loss=loss, sampler=samplers.Unigram(counts, 2))
    value = head(torch.randn(3, 6), torch.zeros(3).long())
    value.backward()
    assert value.isfinite()
    assert all(parameter.grad.isfinite().all() for parameter in head.parameters())


def test_softmax_is_cross_entropy():
    head, hidden = random_head(losses.Softmax()), torch.randn(4, 6)
    target = torch.tensor([1, -100, 7, 7])
    expected = F.cross_entropy(F.linear(hidden, head.weight, head.bias), target)
    torch.testing.assert_close(head(hidden, target), expected)


@each_loss
def test_state_dict_carries_the_correction(loss):
    head, hidden = random_head(loss), torch.randn(4, 6)
    other = Head(6, V, loss=loss, sampler=samplers.Unigram(torch.ones(V), 9))
    other.load_state_dict(head.state_dict())
    for twin in (other, copy.deepcopy(head)):
        torch.testing.assert_close(
            twin.score(hidden, torch.arange(4)), head.score(hidden, torch.arange(4))
        )


def test_exact_methods_never_hold_all_scores():
    head, hidden = Head(2, 30_000), torch.randn(600, 2, requires_grad=True)
    with LargestResult() as results:
        head.nll(hidden, torch.arange(600)).sum().backward()
        head.topk(hidden, 5)
    assert 0 < results.largest <= math.prod(blockwise.CPU_BLOCK)


@pytest.mark.parametrize("loss", [losses.NCE("context"), losses.NegativeSampling()], ids=repr)
@pytest.mark.parametrize("optimizer_type", [fewmax.optim.AdamW, fewmax.optim.RowAdagrad])
def test_a_sparse_step_and_a_score_make_nothing_of_size_v(loss, optimizer_type, backend):
    head = Head(
        4, 50_000, loss=loss, sampler=samplers.Uniform(50_000, 8), sparse=True, backend=backend
    )
    optimizer = optimizer_type(head.parameters(), weight_decay=0.1)

    def step():
        optimizer.zero_grad()
        for _ in range(2):
            head(torch.randn(5, 4), torch.arange(5)).backward()
        fewmax.optim.clip_grad_norm_(head.parameters(), 1e-3)
        optimizer.step()

    step()  # the optimizer's state comes into being
    before = head.weight.detach().clone()
    with LargestResult() as results:
        step()
        head.score(torch.randn(5, 4), torch.arange(5))
    assert 0 < results.largest < 1000
    assert 5 < (head.weight != before).any(1).sum() <= 5 + 2 * 8


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("backend", "per_example", "sparse"),
    slow_where(
        itertools.product(["torch", "numba"], [False, True], [False, True]),
        lambda *case: case not in [("torch", False, False), ("numba", True, False)],
    ),
)
def test_torch_compile_gives_the_same_gradients(sparse, per_example, backend):
    torch.compiler.reset()
    sampler = samplers.Unigram(COUNTS, 9, per_example=per_example)
    head = Head(6, V, sampler=sampler, sparse=sparse, backend=backend)
    encoder, inputs, target = nn.Linear(3, 6), torch.randn(4, 3), torch.tensor([1, -100, 7, 7])

    def model(inputs, target):
        return head(encoder(inputs).tanh(), target)

    results = []
    for run in (model, torch.compile(model, backend="aot_eager")):
        torch.manual_seed(1)
        value = run(inputs, target)
        results.append([value, *torch.autograd.grad(value, [encoder.weight, *head.parameters()])])
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected)


@each_loss
def test_off_the_cpu_nothing_reads_a_value(loss):
    """Meta tensors have no values, so any wait for the device would raise."""
    head = random_head(loss).to("meta")
    hidden, target = torch.empty(4, 6, device="meta"), torch.zeros(4, device="meta").long()
    head(hidden, target).backward()
    fewmax.optim.clip_grad_norm_(head.parameters(), 1.0)
    assert head.weight.grad.is_meta
    assert head.nll(hidden, target).shape == (4,)


def test_a_users_loss_and_sampler_work_at_once():
    class DoubledNCE(losses.NCE):
        def __call__(self, *arguments):
            return 2 * super().__call__(*arguments)

    class FirstClasses(samplers.Sampler):
        def forward(self, target, *, hidden=None, generator=None):
            ids = torch.arange(self.num_samples)
            return Candidates(ids, self.log_q(ids), self.log_q(target))

        def log_q(self, ids):
            return torch.zeros(ids.shape)

    plain, doubled = (
        Head(6, V, loss=each, sampler=FirstClasses(V, 5)) for each in (losses.NCE(), DoubledNCE())
    )
    doubled.load_state_dict(plain.state_dict())
    hidden, target = torch.randn(4, 6), torch.arange(4)
    assert_near(doubled(hidden, target), 2 * plain(hidden, target))
    with pytest.raises(ValueError, match="built-in sampled losses only"):
        Head(6, V, loss=DoubledNCE(), backend="numba")


@pytest.mark.parametrize("loss", [losses.NCE(), losses.Softmax()], ids=repr)
@pytest.mark.parametrize("method", ["forward", "nll", "score"])
@pytest.mark.parametrize("bad", [V, -1])
def test_a_target_out_of_range_is_named(loss, method, bad):
    with pytest.raises(IndexError, match=f"target {bad} is out of range"):
        getattr(random_head(loss), method)(torch.randn(2, 6), torch.tensor([0, bad]))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Head(4, 10, sampler=samplers.Unigram([1, 2, 3], 2)), "3 classes, but .* 10"),
        (lambda: Head(4, 10, loss="nce"), "must be a loss object"),
        (lambda: Head(4, 10, loss=losses.NCE), "must be a loss object"),
        (lambda: Head(4, 10, sampler=[1] * 10), "must be a sampler"),
        (lambda: Head(0, 10), "in_features must be at least 1"),
        (lambda: Head(4, 10, loss=losses.Softmax(), backend="numba"), "does not support this"),
        (lambda: Head(4, 10).topk(torch.zeros(4), 11), "only 10 classes"),
        (lambda: Head(4, 10).score(torch.zeros(2, 4), torch.arange(3)), r"shape \(3,\)"),
        (lambda: losses.NCE("auto"), "log_z must be"),
        (lambda: losses.NCE(math.nan), "log_z must be"),
        (lambda: losses.SampledSoftmax(-1), "z_penalty must be"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_byte_targets_are_not_taken_for_padding():
    head, hidden, target = Head(4, 256), torch.randn(2, 4), torch.tensor([155, 156])
    torch.testing.assert_close(head.nll(hidden, target.byte()), head.nll(hidden, target))


@pytest.mark.parametrize("method", ["forward", "nll"])
def test_second_derivatives_are_refused_and_never_zero(method):
    hidden = torch.randn(2, 4, requires_grad=True)
    value = getattr(Head(4, 10, sparse=True), method)(hidden, torch.arange(2)).sum()
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(value, hidden, create_graph=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("loss", [losses.NegativeSampling(), losses.GBCE()], ids=repr)
def test_a_corrected_loss_refuses_candidates_with_another_q_than_the_default_samplers(loss):
    head, hidden, target = Head(4, V, loss=loss), torch.randn(2, 4), torch.arange(2)
    assert head(hidden, target, candidates=head.sampler(target)).isfinite()
    with pytest.raises(ValueError, match="head's own sampler"):
        head(hidden, target, candidates=samplers.Unigram(COUNTS, 9)(target))


def test_initialisation_can_be_deferred():
    head = nn.utils.skip_init(Head, 6, V, sampler=samplers.Unigram(COUNTS, 9))
    head.reset_parameters()
    assert_near(head.bias.exp(), COUNTS / COUNTS.sum())
    assert head(torch.randn(2, 6), torch.arange(2)).isfinite()


@pytest.mark.filterwarnings("ignore")
def test_a_dense_head_is_one_graph_and_works_under_torch_func():
    torch.compiler.reset()
    head = Head(6, V, sampler=samplers.Uniform(V, V))  # every class, so there is no chance in it
    hidden, target = torch.randn(3, 6, requires_grad=True), torch.tensor([1, -100, 7])
    expected = head(hidden, target)
    assert_near(torch.compile(head, fullgraph=True, backend="aot_eager")(hidden, target), expected)
    assert_near(torch.func.grad(head)(hidden, target), *torch.autograd.grad(expected, hidden))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_the_default_compiler_gives_the_same_step(sparse):
    torch.compiler.reset()
    head = Head(6, V, loss=losses.NCE(), sparse=sparse)  # k ≥ V, so there is no chance in it
    hidden, target = torch.randn(3, 6), torch.tensor([1, -100, 7])
    values = [run(hidden, target) for run in (torch.compile(head), head)]
    assert_near(*values)
    assert_near(*(torch.autograd.grad(value, head.weight)[0] for value in values))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_reduced_nll_leaves_out_padding_as_cross_entropy_does(reduction):
    head, hidden, target = Head(4, 9), torch.randn(5, 4), torch.tensor([3, -100, 8, -100, 0])
    scores = hidden @ head.weight.T + head.bias
    expected = torch.nn.functional.cross_entropy(scores, target, reduction=reduction)
    assert_near(head.nll(hidden, target, reduction=reduction), expected)
    assert head.nll(hidden[1:2], target[1:2], reduction=reduction) == 0


def test_a_z_penalty_that_is_switched_on_later_counts():
    head = Head(4, 9)
    head.loss.z_penalty = 0.1
    assert head.self_normalized


@pytest.mark.parametrize("num_classes", [10, 5000])
@pytest.mark.parametrize("hidden", [torch.zeros(1, 4).numpy(), (torch.zeros(1, 4), None)])
def test_hidden_that_is_no_tensor_is_named(hidden, num_classes):
    """A server's query may be an array, and an LSTM returns a tuple."""
    head, target = Head(4, num_classes), torch.tensor([1])
    message = f"hidden must be a tensor, not {type(hidden).__name__}"
    for method in (head, head.nll, head.rank, head.score):
        with pytest.raises(TypeError, match=message):
            method(hidden, target)
    with pytest.raises(TypeError, match=message):
        head.topk(hidden, 3)
