"""PyTorch's own clipping on a `ShardedHead` takes the norm of the whole table."""

from unittest import mock

import pytest
import torch
from rank_pool import DEVICE
from split_model import DIM, assert_close, batch, new_head
from torch import distributed as dist
from torch import nn
from torch.nn.utils import get_total_norm  # before any hook is installed

from fewmax import Head
from fewmax.distributed import DataParallel, ShardedHead
from fewmax.distributed.sharded_table import ShardedTable

pytestmark = pytest.mark.on_ranks


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("foreach", [None, True, False])
def test_the_stock_norm_spans_the_shards(sparse, foreach):
    whole, split = new_head(Head, sparse=False), new_head(ShardedHead, sparse=sparse)
    split.load_state_dict(whole.state_dict())
    for step, order in enumerate((2, 1, torch.inf)):  # the gradients accumulate
        for head, inputs in zip((whole, split), batch(step, whole.sampler), strict=True):
            head(
                inputs.pop("inputs")[:, None].div(torch.arange(DIM).to(DEVICE) + 9), **inputs
            ).backward()
        if dist.get_rank() == 0:  # a rank can still log its own norm alone
            with torch.no_grad():
                own = torch.linalg.vector_norm(split.weight.grad, 2)
            assert_close(own, split.weight.grad.to_dense().norm())
        grads = ([p.grad for p in head.parameters()] for head in (split, whole))
        assert_close(*(get_total_norm(each, order) for each in grads))
        norms = [
            nn.utils.clip_grad_norm_(head.parameters(), 0.1, order, foreach=foreach)
            for head in (split, whole)
        ]
        assert_close(*norms)
        assert_close(split.weight.grad.to_dense(), whole.weight.grad[split.class_ids()])


def test_a_ddp_that_cannot_be_told_to_leave_the_shards_alone_is_refused():
    model = nn.ModuleList([nn.Linear(1, 1), new_head(ShardedHead)]).to(DEVICE)
    with (
        mock.patch("fewmax._torch_hooks.ddp.take_over_tables"),
        pytest.raises(RuntimeError, match="fewmax needs torch's"),
    ):
        DataParallel(model, init_sync=False)


def test_every_ranks_grad_scaler_skips_a_step_that_overflows_in_one_shard():
    head = new_head(ShardedHead, bias=False, backend="torch")
    optimizer, before = torch.optim.SGD(head.parameters(), 0.1), head.weight.detach().clone()
    scaler = torch.amp.GradScaler(DEVICE, init_scale=8.0)
    hidden, target = torch.ones(2, DIM, device=DEVICE), torch.arange(2, device=DEVICE)
    fetch = ShardedTable._fetch

    def overflowing_in_one_row(table, route):
        rows, bias = fetch(table, route)
        rows.register_hook(lambda grad: grad.masked_fill(route.ids[:, None] == 0, torch.inf))
        return rows, bias

    with (
        mock.patch.object(ShardedTable, "_fetch", overflowing_in_one_row),
        torch.autocast(DEVICE, torch.float16),
    ):
        loss = head(hidden, target)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 4
    assert head.weight.equal(before)
