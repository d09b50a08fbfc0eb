"""The exact methods under torch.compile, torch.export and ONNX give the eager results."""

import pytest
import torch
from random_heads import D, V, random_head, retire_some
from torch import nn

from fewmax import losses
from fewmax._core.exact import blockwise

pytestmark = pytest.mark.filterwarnings("ignore")
BLOCK = 400
HEADS = {
    "plain": {"loss": losses.NCE("context"), "bias": False, "sparse": True},
    "corrected": {"loss": losses.GBCE(), "cosine": True, "scale": 4.0, "softcap": 3.0},
}


@pytest.fixture(autouse=True)
def _two_blocks(monkeypatch):
    monkeypatch.setattr(blockwise, "MIN_TRACED_WIDTH", BLOCK)
    torch.compiler.reset()


class Served(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.head = random_head(**HEADS[name])
        if name != "plain":
            retire_some(self.head)

    def forward(self, hidden, target, exclude, allowed):
        head = self.head
        return (
            *head.topk(hidden, 5),
            *head.topk(hidden, 5, exclude=exclude, allowed=allowed),
            head.score(hidden, target),
        )


class Evaluated(Served):
    def forward(self, hidden, target, exclude, allowed):
        head, blocked = self.head, torch.arange(300, 600)[None]
        return (
            head.nll(hidden, target, reduction="mean") + head.log_prob(hidden)[:, 3].sum(),
            head.rank(hidden, target, exclude=exclude),
            *head.topk(hidden, 5, exclude=blocked, allowed=allowed),
            *(() if head.softcap else head.export()),
        )


def batch(count):
    target, exclude = torch.randint(3, 20, (count,)), torch.randint(V, (count, count + 50))
    target[1:2], exclude[:, -1] = -100, -100
    allowed = (torch.rand(V) < 0.5) & (torch.arange(V) >= BLOCK)  # none of one block
    return torch.randn(count, D), target, exclude, allowed


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def dynamic_shapes():
    count, listed = torch.export.Dim("batch"), torch.export.Dim("listed")
    return {0: count}, {0: count}, {0: count, 1: listed}, None


@pytest.mark.slow
@pytest.mark.parametrize("name", HEADS)
def test_exact_methods_compile_to_one_graph(name):
    model = Evaluated(name)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for count in (4, 7) if name == "plain" else (4,):
        inputs = batch(count)
        leaves = [inputs[0].requires_grad_(), model.head.weight]
        found, expected = compiled(*inputs), model(*inputs)
        assert_same(found, expected)
        assert_same(*(torch.autograd.grad(each[0], leaves) for each in (found, expected)))


def test_exact_methods_export_with_a_dynamic_batch():
    model = Served("corrected").eval()
    model.head.ignore_index = 2  # a class, which `exclude` then leaves out too
    example, *batches = (
        [part.where(part != -100, 2) if part.dtype == torch.long else part for part in batch(count)]
        for count in (4, 1, 600)
    )
    program = torch.export.export(model, tuple(example), dynamic_shapes=dynamic_shapes()).module()
    for inputs in batches:
        assert_same(program(*inputs), model(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("name", HEADS)
def test_exact_methods_run_in_onnx_runtime(name, tmp_path):
    runtime, _ = map(pytest.importorskip, ("onnxruntime", "onnxscript"))
    model, path = Served(name).eval(), tmp_path / "head.onnx"
    torch.onnx.export(model, batch(4), path, dynamic_shapes=dynamic_shapes(), verbose=False)
    session = runtime.InferenceSession(path)

    def run(inputs):
        names = [each.name for each in session.get_inputs()]
        found = session.run(None, {n: x.numpy() for n, x in zip(names, inputs, strict=True)})
        return tuple(map(torch.from_numpy, found))

    for inputs in map(batch, (1, 9)):
        assert_same(run(inputs), model(*inputs))
    inputs[1][0] = 100
    assert (run(inputs)[-1][0] == -torch.inf) == model.head.retired[100]
