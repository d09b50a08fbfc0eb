"""PyTorch's own clipping on sparse gradients, against the same on their dense copies."""

import importlib
import math

import pytest
import torch
from torch import nn

import fewmax
from fewmax import _compat
from fewmax._torch_hooks import install, sparse_ops

ORDERS = [2, 1, 3.5, math.inf, 0, -1, -math.inf]


@pytest.fixture(autouse=True)
def hooks():
    install()


def sparse(ids, *shape, dtype=torch.float32):
    ids = torch.tensor(ids, dtype=torch.long)
    values = torch.randn(ids.shape[1], *shape[len(ids) :]).to(dtype)
    return torch.sparse_coo_tensor(ids, values, shape, check_invariants=True)


def with_dense_twins(grads):
    def owner(grad):
        parameter = nn.Parameter(torch.zeros(grad.shape, dtype=grad.dtype))
        parameter.grad = grad
        return parameter

    return [owner(grad) for grad in grads], [owner(grad.to_dense().clone()) for grad in grads]


def every_kind():
    return with_dense_twins(
        [
            sparse([[4, 1, 1, 2, 4]], 6, 3),
            sparse([[1, 0, 1]], 2),  # no entry is zero
            sparse([[5, 5]], 6, 2, 2, dtype=torch.float64),
            sparse([[0, 2, 0], [1, 1, 1]], 3, 2),
            sparse([[]], 6, 3),
            torch.randn(4),
        ]
    )


def assert_same_gradients(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(one.grad.to_dense(), other.grad)


@pytest.mark.parametrize("foreach", [None, True, False])
@pytest.mark.parametrize("order", ORDERS)
def test_clipping_by_norm(order, foreach):
    ours, theirs = every_kind()
    for one, other in zip(ours, theirs, strict=True):
        norms = (nn.utils.get_total_norm(p.grad, order, foreach=foreach) for p in (one, other))
        torch.testing.assert_close(*norms)
    ours, theirs = every_kind()
    norms = [nn.utils.clip_grad_norm_(p, 0.3, order, foreach=foreach) for p in (ours, theirs)]
    torch.testing.assert_close(*norms)
    assert_same_gradients(ours, theirs)
    assert all(parameter.grad.is_sparse for parameter in ours[:-1])


@pytest.mark.parametrize("foreach", [True, False])
def test_clipping_by_value_bounds_the_sums_of_repeated_rows(foreach):
    ours, theirs = every_kind()
    for parameters in (ours, theirs):
        nn.utils.clip_grad_value_(parameters, 0.4, foreach)
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_a_gradient_that_shares_its_memory_is_clipped_alone(clip):
    first = sparse([[0, 1, 2]], 5, 3).clone()
    assert _compat.owns_values(_compat.sparse_parts(first)[1])
    second = _compat.row_sparse(*_compat.sparse_parts(first), (5, 3), merged=False)
    ours, theirs = with_dense_twins([first, second])  # as two summed embeddings get
    clip(ours[0], 0.2)
    clip(theirs[0], 0.2)
    assert_same_gradients(ours, theirs)


def test_the_norm_leaves_rows_merged_for_the_optimizer():
    (parameter,), _ = with_dense_twins([sparse([[4, 1, 1, 4]], 6, 3)])
    nn.utils.clip_grad_norm_(parameter, 0.1)
    assert _compat.sparse_parts(parameter.grad)[0].tolist() == [[1, 4]]


def test_unscaling_and_clipping_give_the_unscaled_step():
    def train(scaler, clip):
        torch.manual_seed(0)
        head = fewmax.Head(4, 2000, sparse=True)
        optimizer = fewmax.optim.AdamW(head.parameters(), 0.1, eps=1e-3)
        for factor in (1, math.inf if scaler.is_enabled() else None, 1):
            for _ in range(2 if factor == 1 else 0):
                scaler.scale(head(torch.randn(5, 4), torch.randint(9, (5,)))).backward()
            if factor == math.inf:
                with torch.random.fork_rng():
                    scaler.scale(factor * head(torch.ones(1, 4), torch.tensor([0]))).backward()
            if factor:
                scaler.unscale_(optimizer)
                clip(head.parameters(), 0.1)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        return head.weight

    stock = train(torch.amp.GradScaler("cpu"), nn.utils.clip_grad_norm_)
    own = train(torch.amp.GradScaler("cpu", enabled=False), fewmax.optim.clip_grad_norm_)
    torch.testing.assert_close(stock, own)


def test_a_norm_outside_of_clipping_changes_nothing():
    tensor = sparse([[4, 1, 1]], 6, 3)
    options = {"ord": 3, "dim": (-1, 0), "keepdim": True, "dtype": torch.float64}
    norms = (torch.linalg.vector_norm(each, **options) for each in (tensor, tensor.to_dense()))
    torch.testing.assert_close(*norms)
    assert _compat.sparse_parts(tensor)[0].tolist() == [[4, 1, 1]]


def test_what_would_not_be_sparse_is_refused():
    with pytest.raises(NotImplementedError, match="all its dimensions"):
        torch.linalg.vector_norm(sparse([[1]], 6, 3), dim=1)
    for bounds in ({"min": 1}, {"max": -1}):
        with pytest.raises(NotImplementedError, match="must include 0"):
            sparse([[1]], 6, 3).clamp_(**bounds)


@pytest.mark.filterwarnings("error")
def test_the_kernels_can_be_registered_again_and_cover_every_device():
    importlib.reload(sparse_ops).register()
    assert torch.linalg.vector_norm(torch.tensor([3.0, 0, -4]).to_sparse(), math.inf) == 4
    for name in ("linalg_vector_norm", "clamp_", "clamp_min_", "clamp_max_"):
        for key in ("SparseCUDA", "SparseMPS"):
            assert torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key)
