import pytest
import torch
from rank_pool import DEVICE
from split_model import CLASSES, DIM, assert_close, pair, random_ids, shares
from torch import distributed as dist

from fewmax import losses
from fewmax._core.exact.filters import MAX_REPEATED_LIST

pytestmark = pytest.mark.on_ranks


@pytest.mark.parametrize("step", [0, 5])
def test_each_rank_has_its_own_masks_and_lists(step):
    whole, split = (model.head for model in pair(loss=losses.NegativeSampling())[:2])
    for head in (whole, split):
        head.retire_(torch.arange(4, CLASSES, 5))
    rank, own = dist.get_rank(), shares(step)[dist.get_rank()]
    torch.manual_seed(rank)
    count = own.stop - own.start
    hidden, target = torch.randn(count, DIM).to(DEVICE), random_ids(count, 2 + rank) // 5 * 5
    target[:1, 1] = -100
    allowed = (torch.rand(CLASSES) < 0.7).to(DEVICE)
    blocked = random_ids(1, 9).repeat(1, MAX_REPEATED_LIST)
    for filters in [
        {},
        {"exclude": random_ids(count, 3 + rank), "allowed": allowed},
        {"exclude": blocked} if rank else {},
        {"exclude": (torch.rand(count, CLASSES) < 0.3).to(DEVICE).to_sparse_csr()},
    ]:
        assert split.rank(hidden, target, **filters).equal(whole.rank(hidden, target, **filters))
        for k in (3, CLASSES):
            assert_close(split.topk(hidden, k, **filters), whole.topk(hidden, k, **filters))
    with torch.no_grad():
        assert_close(split.nll(hidden, target), whole.nll(hidden, target))
        assert_close(split.log_prob(hidden), whole.log_prob(hidden))
    assert_close(split.export(), tuple(each[split.class_ids()] for each in whole.export()))
