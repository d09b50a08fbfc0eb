"""NaN in padding, tensors whose shapes change, and operations that some devices lack."""

import pytest
import torch
from reference import assert_near
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fewmax import Candidates, Head, TwoTowerHead, _checks, diagnose, functional, losses, samplers

V = 11
TARGETS = {"single": [3, -100, 5], "lists": [[3, 4], [-100, -100], [-100, 5]]}


class ByContext(samplers.Sampler):
    def forward(self, target, *, hidden=None, generator=None):
        ids = hidden.detach().sum().expand(V).softmax(0).multinomial(4, True)
        return Candidates(ids, self.log_q(ids), self.log_q(target))

    def log_q(self, ids):
        return torch.full(ids.shape, 4 / V).log()


def towers(**options):
    return TwoTowerHead(2, V, nn.Embedding(V, 2), **options)


HEADS = {
    "default": lambda: Head(2, V),
    "torch": lambda: Head(2, V, backend="torch"),
    "context": lambda: Head(2, V, loss=losses.NCE("context")),
    "blackout": lambda: Head(2, V, loss=losses.BlackOut()),
    "full": lambda: Head(2, V, loss=losses.FullLogistic()),
    "own sampler": lambda: Head(2, V, sampler=samplers.Mixed(ByContext(V, 4))),
    "towers": lambda: towers(loss=losses.NCE("context")),
    "full towers": lambda: towers(loss=losses.Softmax()),
    "encoded": lambda: towers().to_head().requires_grad_(),
}


def assert_padding_has_no_effect(call, parameters, bad):
    """`call` takes two tensors of (3, 2), whose middle rows are padding."""
    results = []
    for filling in (0.5, bad):
        torch.manual_seed(0)
        inputs = torch.rand(2, 3, 2).index_fill(1, torch.tensor(1), filling).requires_grad_()
        value = call(*inputs)
        grads = torch.autograd.grad(value.sum(), [inputs, *parameters], materialize_grads=True)
        results.append([value, *grads])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_padding_has_no_effect(name, target, bad):
    head, target = HEADS[name](), torch.tensor(TARGETS[target])
    calls = [lambda x, y: head(x, target), lambda x, y: head(x, target, weights=y[:, 0])]
    if isinstance(head, Head):
        calls += [lambda x, y: head.nll(x, target), lambda x, y: head.score(x, target)]
    for call in calls:
        assert_padding_has_no_effect(call, list(head.parameters()), bad)


@pytest.mark.parametrize("target", TARGETS)
def test_padding_has_no_effect_on_the_functions(target, backend):
    target, table = torch.tensor(TARGETS[target]), torch.randn(V, 2, requires_grad=True)
    temperature, drawn = torch.tensor(0.5, requires_grad=True), samplers.Uniform(V, 4)(target)

    def with_table(x, y):
        options = {"loss": losses.NCE("context"), "log_z": y[:, 0], "backend": backend}
        return functional.sampled_loss(x, table, target, drawn, **options)

    def with_vectors(x, y):
        vectors = y if target.dim() == 1 else y[:, None].expand(3, 2, 2)
        options = {"loss": losses.NCE(), "temperature": temperature, "backend": backend}
        in_batch = samplers.InBatch(V)(target, hidden=x)
        return functional.two_tower_loss(x, vectors, target, in_batch, **options)

    assert_padding_has_no_effect(with_table, [table], torch.nan)
    assert_padding_has_no_effect(with_vectors, [temperature], torch.nan)


def test_padding_gives_no_row_a_sparse_gradient():
    head = Head(2, V, sparse=True)
    head.score(torch.ones(3, 2), torch.tensor(TARGETS["single"])).sum().backward()
    assert head.weight.grad.coalesce().indices().tolist() == [[3, 5]]


METHODS = [
    lambda head, x: head(x, torch.arange(3)),
    lambda head, x: head.score(x, torch.arange(3)),
    lambda head, x: head.nll(x, torch.arange(3)),
    lambda head, x: head.log_prob(x),
    lambda head, x: head.log_partition(x),
    lambda head, x: head.topk(x, 2),
    lambda head, x: head.export(),
    lambda head, x: diagnose(head, x, torch.arange(3)),
]


@pytest.mark.parametrize("loss", [None, losses.Softmax()], ids=repr)
@pytest.mark.parametrize("part", ["weight", "bias", "sampler"])
@pytest.mark.parametrize("size", [1, 2 * V])
def test_parts_of_another_size_are_refused_by_every_method(loss, part, size):
    head = Head(2, V, loss=loss)
    if part == "sampler":
        head.sampler = samplers.Uniform(size, 4)
    else:
        getattr(head, part).data = torch.ones(size, *getattr(head, part).shape[1:])
    for method in METHODS:
        with pytest.raises(ValueError, match=f"{part} has"):
            method(head, torch.ones(3, 2))


@pytest.mark.parametrize("part", ["weight", "hidden"])
@pytest.mark.parametrize("call", ["single", "lists", "exact"])
def test_a_shape_that_changes_before_the_backward_pass_is_refused(part, call):
    head, hidden = Head(2, V, sparse=True), torch.ones(3, 2, requires_grad=True)
    target = torch.arange(6).view(3, 2) if call == "lists" else torch.arange(3)
    value = head.log_partition(hidden).sum() if call == "exact" else head(hidden, target)
    (hidden if part == "hidden" else head.weight).data = torch.ones(1, 2)
    with pytest.raises(RuntimeError, match=r"has shape \(1, 2\) in the backward pass"):
        value.backward()


class RefuseWhatMpsLacks(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.overloadpacket.__name__ not in ("take", "_assert_async")
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_only_cuda_needs_take_or_an_asynchronous_assertion(device):
    parts = (samplers.InBatch(V), samplers.Online(V, 2), samplers.Uniform(V, 3))
    head = Head(2, V, sampler=samplers.Mixed(*parts), backend="torch", device=device)
    hidden, target = torch.ones(3, 2, device=device), torch.arange(3, device=device)
    with RefuseWhatMpsLacks():
        assert head(hidden, target, exclude=target[None]).device.type == device
        assert head.sampler.log_q(target).shape == (3,)
        drawn = head.sampler.parts[0](target)
        functional.two_tower_loss(hidden, hidden, target, drawn, loss=head.loss, backend="torch")


def test_other_devices_check_ranges_on_the_host():
    class Elsewhere(torch.Tensor):
        is_cpu = False

    with pytest.raises(IndexError, match="target 11 is out of range"):
        _checks.check_range("target", torch.tensor([V]).as_subclass(Elsewhere), V)


def test_labels_of_minus_100_are_told_of_ignore_index():
    embedding, hidden, labels = nn.Embedding(V, 2, padding_idx=0), torch.ones(2, 2), [0, -100]
    head = Head.from_embedding(embedding)
    for method in (head, head.nll):
        with pytest.raises(IndexError, match="pass ignore_index=-100"):
            method(hidden, torch.tensor(labels))
    head = Head.from_embedding(embedding, ignore_index=-100)
    expected = nn.functional.cross_entropy(hidden @ embedding.weight.T, torch.tensor(labels))
    assert_near(head(hidden, torch.tensor(labels)), expected)
