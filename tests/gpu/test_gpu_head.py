"""A whole model on a GPU: draws, no synchronisation, graphs, the compiler and exact methods."""

import copy
import math

import pytest
import torch
from reference import assert_near
from torch import nn
from torch.utils.checkpoint import checkpoint

from fewmax import Head, lm, losses, samplers
from fewmax._core.exact import blockwise
from fewmax._kernels.reference.backend import Backend
from fewmax.optim import AdamW, RowAdagrad, clip_grad_norm_

COUNTS = torch.arange(1.0, 41) ** 2
V = len(COUNTS)
each_sharing = pytest.mark.parametrize("per_example", [False, True], ids=["shared", "own"])


@pytest.mark.parametrize("draw", ["stratified", "independent"])
@pytest.mark.parametrize(
    ("per_example", "shape"), [(0, (3, 100)), (1, (20, 2)), (0, ()), (1, (0,))]
)
def test_the_kernel_draws_what_the_definition_does(device, monkeypatch, draw, per_example, shape):
    sampler = samplers.Unigram(COUNTS, 9, draw=draw, per_example=per_example).to(device)
    target = torch.randint(-2, V + 2, shape).to(device)
    actual = sampler(target, generator=torch.Generator(device).manual_seed(1))
    monkeypatch.setattr("fewmax._kernels.gpu.backend.TritonBackend.draw", Backend.draw)
    expected = sampler(target, generator=torch.Generator(device).manual_seed(1))
    torch.testing.assert_close(vars(actual), vars(expected), rtol=0, atol=0)


@pytest.mark.parametrize("table", ["stratum_bounds", "slot_classes"])
def test_a_damaged_sampler_gives_nan_and_reads_nothing_outside(device, table):
    head = Head(4, V, loss=losses.NCE(), sampler=samplers.Uniform(V, 5), device=device)
    getattr(head.sampler, table).add_(2**30)
    assert head(torch.ones(2, 4, device=device), torch.arange(2, device=device)).isnan()


class Model(nn.Module):
    """With k = V, a stratified draw leaves nothing to chance."""

    def __init__(self, loss=None, k=V, per_example=False, sparse=True, backend="auto"):
        super().__init__()
        self.embedding = nn.Embedding(V, 8, sparse=sparse)
        self.linear = nn.Linear(8, 8)
        sampler = samplers.Unigram(COUNTS, k, per_example=per_example)
        self.head = Head(8, V, loss=loss, sampler=sampler, sparse=sparse, backend=backend)

    def forward(self, ids, target):
        return self.head(self.linear(self.embedding(ids)).tanh(), target)


def batch(device, n=3):
    ids, target = torch.randint(V, (2, n))
    target[1] = -100
    return ids.to(device), target.to(device)


def train_step(model, optimizer, *inputs):
    value = model(*inputs)
    value.backward()
    clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()
    return value.detach()


@each_sharing
@pytest.mark.parametrize(
    ("loss", "optimizer_type", "sparse"),
    [
        (losses.SampledSoftmax(), AdamW, True),
        (losses.NCE("context"), RowAdagrad, True),
        (losses.NCE(log_z=1.0), AdamW, False),
    ],
    ids=["softmax-adamw", "context-adagrad", "dense"],
)
def test_steps_never_synchronise_and_match_float64(
    device, refusing_syncs, per_example, loss, optimizer_type, sparse
):
    exact = Model(loss, per_example=per_example, sparse=sparse).double()
    model = copy.deepcopy(exact).to(device, torch.float32)
    optimizers = [optimizer_type(each.parameters(), 0.1, eps=0.01) for each in (model, exact)]
    for _ in range(2):
        inputs = batch(device)
        with refusing_syncs():
            value = train_step(model, optimizers[0], *inputs)
        assert_near(value, train_step(exact, optimizers[1], *(part.cpu() for part in inputs)))
    for actual, expected in zip(model.parameters(), exact.parameters(), strict=True):
        assert_near(actual, expected)


@pytest.mark.parametrize("z_penalty", [0, 0.1])
@pytest.mark.parametrize(("shape", "includes"), [((9,), True), ((9, 4), False), ((9, 4), True)])
def test_a_loss_that_reads_a_table_several_times_never_synchronises(
    device, refusing_syncs, shape, includes, z_penalty
):
    loss, sampler = losses.SampledSoftmax(z_penalty), samplers.Uniform(V, V)
    exact = Head(4, V, loss=loss, sampler=sampler, sparse=True).double()
    head = copy.deepcopy(exact).to(device, torch.float32)
    hidden, target, include = torch.randn(9, 4), torch.randint(V, shape), torch.randint(V, (9, 5))
    exact(hidden.double(), target, include=include if includes else None).backward()
    hidden, target, include = (each.to(device) for each in (hidden, target, include))
    with refusing_syncs():
        head(hidden, target, include=include if includes else None).backward()
    for actual, expected in zip(head.parameters(), exact.parameters(), strict=True):
        assert_near(actual.grad.to_dense(), expected.grad.to_dense())


def test_the_check_for_synchronisation_catches_the_plain_path(device, refusing_syncs):
    model = Model().to(device, torch.float64)
    optimizer, inputs = AdamW(model.parameters()), batch(device)
    with pytest.raises(RuntimeError, match="synchronizing"), refusing_syncs():
        train_step(model, optimizer, *inputs)


def test_float16_with_accumulation_and_a_grad_scaler_never_synchronises(device, refusing_syncs):
    """The first scale overflows float16, so that step is skipped."""
    model, inputs = Model(k=8).to(device), batch(device)
    optimizer = AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**30, backoff_factor=2.0**-22)
    before = model.head.weight.detach().clone()
    for skipped in (True, False):
        with refusing_syncs():
            for _ in range(2):
                with torch.autocast(device.type, torch.float16):
                    value = model(*inputs)
                scaler.scale(value).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert torch.equal(model.head.weight, before) == skipped
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.card
@each_sharing
@pytest.mark.parametrize("optimizer_type", [AdamW, RowAdagrad])
def test_a_cuda_graph_replays_what_eager_steps_do(device, per_example, optimizer_type):
    models = [Model(per_example=per_example).to(device)]
    models.append(copy.deepcopy(models[0]))
    rate = torch.tensor(0.1, device=device)
    optimizers = [optimizer_type(model.parameters(), rate, eps=0.01) for model in models]
    inputs, graph, side = batch(device, 16), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for model, optimizer in zip(models, optimizers, strict=True):
            train_step(model, optimizer, *inputs)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        value = train_step(models[0], optimizers[0], *inputs)
    for _ in range(5):
        for static, fresh in zip(inputs, batch(device, 16), strict=True):
            static.copy_(fresh)
        rate.mul_(0.5)
        graph.replay()
        assert_near(value, train_step(models[1], optimizers[1], *inputs))
    for actual, expected in zip(*(model.parameters() for model in models), strict=True):
        assert_near(actual, expected)


@pytest.mark.card
def test_a_cuda_graph_draws_anew_at_each_replay(device):
    sampler, target = samplers.Uniform(10_000, 16).to(device), torch.arange(4, device=device)
    graph, draws = torch.cuda.CUDAGraph(), set()
    sampler(target)
    with torch.cuda.graph(graph):
        candidates = sampler(target)
    for _ in range(3):
        graph.replay()
        draws.add(tuple(candidates.ids.tolist()))
    assert len(draws) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "backend", "sparse", "per_example"),
    [
        ("inductor", "auto", False, False),
        ("aot_eager", "auto", False, True),
        ("aot_eager", "triton", False, False),
        ("aot_eager", "auto", True, False),
        ("aot_eager", "triton", True, True),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_torch_compile_is_one_graph_if_dense_and_right_if_sparse(
    device, compiler, backend, sparse, per_example
):
    torch.compiler.reset()
    loss = losses.SampledSoftmax() if per_example else losses.NCE("context")
    exact = Model(loss, per_example=per_example, sparse=sparse).double()
    model = copy.deepcopy(exact).to(device, torch.float32)
    model.head.backend = backend
    compiled = torch.compile(model, backend=compiler, fullgraph=not sparse, dynamic=per_example)
    for n in (2, 3) if per_example else (3,):
        inputs = batch(device, n)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            value = compiled(*inputs)
        kernels = "_LossOfScores" if per_example else "SharedLoss"
        assert (kernels in {event.name for event in profile.events()}) == sparse
        expected = exact(*(part.cpu() for part in inputs))
        assert_near(value, expected)
        pairs = [(value, model), (expected, exact)]
        grads = [torch.autograd.grad(output, [*each.parameters()]) for output, each in pairs]
        for grad, expected_grad in zip(*grads, strict=True):
            assert_near(grad, expected_grad)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer_type", [AdamW, RowAdagrad])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_optimizers_step_can_be_compiled(device, optimizer_type):
    torch.compiler.reset()
    model, inputs = Model().to(device), batch(device)
    twin = copy.deepcopy(model)
    for each in (model, twin):
        each(*inputs).backward()
        step = optimizer_type(each.parameters(), 0.1, eps=0.01).step
        (step if each is model else torch.compile(step, backend="aot_eager"))()
    for actual, expected in zip(twin.parameters(), model.parameters(), strict=True):
        assert_near(actual, expected)


def test_the_first_call_may_be_inside_a_checkpoint_or_inference_mode(device, monkeypatch):
    model, inputs = Model(k=5).to(device), batch(device)

    def gradient(run):
        torch.manual_seed(1)
        return torch.autograd.grad(run(*inputs), model.linear.weight)[0]

    monkeypatch.setattr("fewmax._kernels.gpu.self_check._faults", {})
    first = gradient(lambda *inputs: checkpoint(model, *inputs, use_reentrant=False))
    assert_near(first, gradient(model))
    monkeypatch.setattr("fewmax._kernels.gpu.self_check._faults", {})
    with torch.inference_mode():
        assert model(*inputs).isfinite()


@pytest.mark.parametrize("loss", [losses.NegativeSampling(), losses.FullLogistic()], ids=repr)
def test_exact_methods(device, monkeypatch, refusing_syncs, loss):
    for block in ("CPU_BLOCK", "DEVICE_BLOCK"):
        monkeypatch.setattr(blockwise, block, (2, 4608))
    exact = Head(4, 5000, loss=loss, dtype=torch.float64)
    nn.init.normal_(exact.weight, std=3)
    exact.bias.data[:4700] = -math.inf
    head = copy.deepcopy(exact).to(device, torch.float32)
    hidden, target = torch.randn(3, 4), torch.tensor([4999, 4700, 4800])
    inputs = hidden.to(device, copy=True).requires_grad_(), target.to(device)
    with refusing_syncs():
        nll, (best, indices) = head.nll(*inputs), head.topk(inputs[0], 3)
    log_probs = exact.log_prob(hidden.requires_grad_())
    expected = -log_probs.gather(1, target[:, None])[:, 0]
    assert_near(nll, expected)
    assert_near(best, log_probs.topk(3).values)
    assert_near(log_probs.gather(1, indices.cpu()), best)
    assert_near(*torch.autograd.grad([nll.sum(), expected.sum()], [inputs[0], hidden]))


@pytest.mark.card
def test_exact_methods_in_blocks_of_their_real_size(device):
    head, hidden = Head(32, 50_000, device=device), torch.randn(5000, 32, device=device)
    log_probs = copy.deepcopy(head).double().log_prob(hidden.double()).detach()
    assert_near(head.nll(hidden, torch.arange(5000, device=device)), -log_probs.diagonal())
    assert_near(head.topk(hidden, 10)[0], log_probs.topk(10).values)


@pytest.mark.card
@pytest.mark.parametrize("loss", ["nce", "softmax"])
def test_a_language_model_trains_on_the_gpu_and_opens_on_the_cpu(device, toy_text, tmp_path, loss):
    events, valid = [], toy_text / "valid.txt"
    settings = lm.Settings(loss=loss, dim=64, learning_rate=0.01, dropout=0.0)
    model = lm.train(
        toy_text / "train.txt", tmp_path, valid=valid, settings=settings, report=events.append
    )
    on_cpu = lm.load(tmp_path, device="cpu").evaluate(valid).perplexity
    assert events[0].device == "cuda:0"
    assert on_cpu < 0.6 * events[0].unigram_perplexity
    assert model.evaluate(valid).perplexity == pytest.approx(on_cpu, rel=1e-2)


def test_learning_samplers_exclusion_and_weights_never_synchronise(device, refusing_syncs):
    parts = (samplers.InBatch(30), samplers.Online(30, 4), samplers.Uniform(30, 4))
    head = Head(6, 30, sampler=samplers.Mixed(*parts), device=device)
    hidden, target = torch.randn(5, 6, device=device), torch.tensor([3, 3, -100, 7, 9]).to(device)
    exclude, weights = torch.arange(10, 30, device=device)[None], torch.rand(5, device=device)
    head(hidden, target, exclude=exclude)  # the self-check synchronises once
    with refusing_syncs():
        head(hidden, target, weights=weights, exclude=exclude).backward()
        _, best = head.topk(hidden, 10, exclude=exclude)
    assert head.weight.grad[:10].any()
    assert not head.weight.grad[10:].any()
    assert best.sort().values.tolist() == [list(range(10))] * 5


@pytest.mark.parametrize(
    "options", [{"margin": 0.2, "label_smoothing": 0.1}, {"loss": losses.SampledLogistic()}]
)
def test_eval_mode_with_exclusions_never_synchronises(device, refusing_syncs, options):
    exact = Head(8, V, dtype=torch.float64, **options).eval()
    head = copy.deepcopy(exact).to(device, torch.float32)
    hidden, target, exclude = torch.randn(5, 8), torch.randint(V, (5, 2)), torch.randint(V, (5, 9))
    target[1] = -100
    inputs = [tensor.to(device) for tensor in (hidden, target, exclude)]
    with refusing_syncs():
        found = head(*inputs[:2], exclude=inputs[2])
    assert_near(found.cpu(), exact(hidden.double(), target, exclude=exclude))
