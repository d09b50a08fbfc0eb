"""`Backend.paired_scores` and bfloat16 tables, against float64."""

import pytest
import torch
from reference import SAMPLED_LOSSES, assert_near
from reference_scores import OPTIONS, check_against_formula, check_pairs, names
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fewmax
from fewmax import Head, losses, samplers


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [{}, *OPTIONS[:3], OPTIONS[-1]], ids=names)
def test_paired_scores_follow_the_formula(backend, options, dtype):
    check_pairs(options, backend, sparse=True, dtype=dtype)
    check_pairs(options, backend, sparse=False, dtype=dtype, width=1)


@pytest.mark.slow
@pytest.mark.parametrize("per_example", [False, True])
def test_a_bfloat16_table_beside_a_float32_bias(per_example):
    for sparse, loss in zip((True, False), SAMPLED_LOSSES[::4], strict=False):
        check_against_formula(loss, {}, per_example, "numba", sparse=sparse, dtype=torch.bfloat16)


class LargestTensors(TorchDispatchMode):
    """Collects the types of new dense tensors with at least `size` numbers."""

    def __init__(self, size):
        super().__init__()
        self.size, self.found = size, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_new = isinstance(result, torch.Tensor) and not function.is_view and not result.is_sparse
        if is_new and result.numel() >= self.size:
            self.found.append(result.dtype)
        return result


def test_a_bfloat16_head_starts_and_trains_without_a_float32_table(monkeypatch):
    sampler, hidden = samplers.LogUniform(5000, 8), torch.randn(4, 8)
    options = {"sampler": sampler, "loss": losses.GBCE(), "sparse": True}
    whole = Head(8, 5000, **options)
    monkeypatch.setattr("fewmax._heads.table.PIECE", 700)
    with LargestTensors(5000 * 8) as made:
        head = Head(8, 5000, dtype=torch.bfloat16, backend="numba", **options)
        head(hidden, torch.arange(8).view(4, 2)).backward()
    assert set(made.found) == {torch.bfloat16}
    assert torch.equal(head.bias, whole.bias.bfloat16())
    assert head.weight.grad.is_sparse


@pytest.mark.parametrize("loss", [losses.NCE(log_z="context"), losses.Softmax()], ids=repr)
def test_a_float32_bias_keeps_its_digits_beside_a_bfloat16_weight(loss):
    head = Head(4, 9, loss=loss, sampler=samplers.Uniform(9, 9), sparse=True, dtype=torch.bfloat16)
    head.bias = nn.Parameter(-15 + 0.05 * torch.rand(9))
    exact = Head(4, 9, loss=loss, sampler=head.sampler, dtype=torch.float64)
    exact.load_state_dict(head.state_dict())
    hidden, target = torch.randn(3, 4).bfloat16(), torch.tensor([[0, 1], [2, 3], [4, 5]])
    for method in ("log_prob", "log_partition"):
        assert_near(getattr(head, method)(hidden), getattr(exact, method)(hidden.double()), 1e-5)
    assert_near(head.topk(hidden, 3)[0], exact.topk(hidden.double(), 3)[0])
    assert_near(head.nll(hidden, target), exact.nll(hidden.double(), target))
    assert_near(head.export()[1], exact.export()[1])
    for ids in (target, target[:, 0]):
        found, expected = head(hidden, ids), exact(hidden.double(), ids)
        assert_near(found, expected)
        (found + expected).backward()
    assert_near(head.bias.grad, exact.bias.grad)
    before = head.bias.detach().clone()
    fewmax.optim.AdamW(head.parameters(), lr=1e-3, weight_decay=0).step()
    assert_near((head.bias - before)[:6].abs(), torch.full((6,), 1e-3))
