"""The loss in eval mode, over many blocks of scores, against a formula in float64."""

import pytest
import torch
from torch.nn import functional as F

import fewmax
from fewmax import losses
from fewmax._core.exact import blockwise

SIZE, DIM, COUNT, PADDING, RETIRED = 70, 6, 140, -100, 69

OPTIONS = {
    "plain": {},
    "smoothing": {"label_smoothing": 0.2},
    "margin": {"margin": 0.3, "scale": 2.0},
    "all three": {"margin": 0.3, "scale": 2.0, "softcap": 4.0, "label_smoothing": 0.2},
    "logistic": {"loss": losses.SampledLogistic()},
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blockwise, "CPU_BLOCK", (32, 16))


def expected_loss(head, weight, bias, hidden, targets, excluded):
    """Of one example."""
    live = [w for w in range(SIZE) if w in targets or w not in [*excluded, RETIRED]]
    places = [live.index(target) for target in targets]

    def scores(margins):
        products = head.scale * (weight[live] @ hidden - margins)
        capped = head.softcap * (products / head.softcap).tanh() if head.softcap else products
        return capped + bias[live]

    if head.loss.multi_label:
        others = [place for place in range(len(live)) if place not in places]
        return F.softplus(-scores(0)[places]).sum() + F.softplus(scores(0)[others]).sum()
    total, smoothing = 0, head.label_smoothing
    for place in places:
        log_p = scores(head.margin * torch.eye(len(live)).double()[place]).log_softmax(0)
        total -= (1 - smoothing) * log_p[place] + smoothing * log_p.sum() / (SIZE - 1)
    return total / len(targets)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_loss_and_gradients_with_exclusions(options, dtype):
    head = fewmax.Head(DIM, SIZE, reduction="none", sparse=True, dtype=dtype, **options).eval()
    head.retire_([RETIRED]).bias.data.normal_()
    hidden, upstream = torch.randn(COUNT, DIM, dtype=dtype), torch.rand(COUNT, dtype=dtype)
    target, exclude = torch.randint(RETIRED, (COUNT, 3)), torch.randint(SIZE, (COUNT, SIZE))
    exclude[:, 20:], exclude[1] = PADDING, torch.arange(SIZE)  # only its targets are left
    target[0], target[2, 0], target[3, 2] = PADDING, PADDING, target[3, 0]
    inputs = [head.weight, head.bias, hidden.requires_grad_()]
    weight, bias, queries = precise = [x.detach().double().requires_grad_() for x in inputs]

    found = head(hidden, target, exclude=exclude)
    expected = [torch.zeros((), dtype=torch.float64)]
    for query, ids, excluded in list(zip(queries, target, exclude.tolist(), strict=True))[1:]:
        targets = ids[ids != PADDING].tolist()
        expected.append(expected_loss(head, weight, bias, query, targets, excluded))
    expected = torch.stack(expected)

    torch.testing.assert_close(found, expected.to(dtype))
    grads = torch.autograd.grad(found, inputs, upstream)
    wanted = torch.autograd.grad(expected, precise, upstream.double())
    torch.testing.assert_close(grads, [grad.to(dtype) for grad in wanted])


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_no_score_of_every_class_is_kept_for_the_backward_pass(options):
    head, saved = fewmax.Head(DIM, SIZE, **options).eval(), []
    target, exclude = torch.randint(SIZE, (COUNT,)), torch.randint(SIZE, (COUNT, 5))
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        head(torch.randn(COUNT, DIM, requires_grad=True), target, exclude=exclude)
    assert max(tensor.numel() for tensor in saved) <= COUNT * DIM


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["all three", "logistic"])
def test_it_is_traced_as_one_graph(name, monkeypatch):
    monkeypatch.setattr(blockwise, "MIN_TRACED_WIDTH", 40)
    head = fewmax.Head(DIM, SIZE, **OPTIONS[name]).eval()
    hidden, target = torch.randn(9, DIM, requires_grad=True), torch.randint(SIZE, (9, 2))
    exclude = torch.randint(SIZE, (9, 30))
    compiled = torch.compile(head, fullgraph=True, backend="aot_eager")
    compiled(torch.randn(5, DIM), torch.randint(SIZE, (5, 2)))  # which makes N dynamic
    values = [model(hidden, target, exclude=exclude) for model in (compiled, head)]
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*(torch.autograd.grad(value, hidden) for value in values))
