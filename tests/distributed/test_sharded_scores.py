"""Score options and soft targets across ranks, against one process on the whole batch."""

import copy

import pytest
import torch
from rank_pool import DEVICE
from split_model import DIM, Model, assert_close, random_ids, train_side_by_side

import fewmax
from fewmax import losses
from fewmax.distributed import DataParallel, ShardedHead

pytestmark = pytest.mark.on_ranks
SCORES = {"cosine": True, "scale": 4, "softcap": 5, "label_smoothing": 0.1}


@pytest.mark.parametrize(
    ("kind", "loss", "margin"),
    [
        (ShardedHead, losses.SampledSoftmax(), 0),
        (ShardedHead, losses.NCE(), 0.3),
        (ShardedHead, losses.Softmax(), 0.3),
        (fewmax.Head, losses.SampledSoftmax(), 0),
    ],
)
def test_steps_and_exact_methods_match_one_process(kind, loss, margin):
    options = SCORES | {"loss": loss, "angular_margin": margin}
    whole, split = Model(**copy.deepcopy(options)), Model(kind, **options)
    split.load_state_dict(whole.state_dict())
    train_side_by_side(
        whole, split, DataParallel(split), steps=6, lists=True, extras=True, soft=True
    )
    hidden, target = torch.randn(3, DIM).to(DEVICE), random_ids(3)
    assert_close(split.head.nll(hidden, target), whole.head.nll(hidden, target))
    assert_close(split.head.topk(hidden, 4), whole.head.topk(hidden, 4))
