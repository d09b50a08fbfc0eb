"""An untied embedding and a `TwoTowerHead` follow a catalogue that changes."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fewmax
from fewmax import TwoTowerHead, losses, resize_embedding_, samplers

D, V, MORE = 4, 20, 26
OPTIMIZERS = {
    "Adam": (False, torch.optim.Adam),
    "SparseAdam": (True, torch.optim.SparseAdam),
    "AdamW": (True, fewmax.optim.AdamW),
    "RowAdagrad": (True, fewmax.optim.RowAdagrad),
}
SAMPLERS = {
    "default": lambda size: None,
    "unigram": lambda size: samplers.Unigram(torch.arange(1.0, size + 1), 8),
    "online": lambda size: samplers.Online(size, 8),
    "mixed": lambda size: samplers.Mixed(samplers.InBatch(size), samplers.Uniform(size, 8)),
}
FEATURES = torch.randn(MORE, 3, generator=torch.Generator().manual_seed(0))


def step(embedding, optimizer, ids):
    optimizer.zero_grad()
    (embedding(torch.tensor(ids)) - 1).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_old_rows_train_on_as_if_the_embedding_had_not_grown(name):
    sparse, kind = OPTIMIZERS[name]
    grown = nn.Embedding(V, D, padding_idx=0, sparse=sparse)
    grown.weight.data[1:] += 5
    kept = copy.deepcopy(grown)
    pairs = [(layer, kind(layer.parameters(), lr=0.1)) for layer in (grown, kept)]
    for pair in pairs:
        step(*pair, [1, 2, 2])
    resize_embedding_(grown, MORE, optimizer=pairs[0][1])
    first = grown.weight[V:].detach().clone()
    assert (first - kept.weight[1:].mean(0)).abs().max() < 0.6
    step(*pairs[0], [2, 3, MORE - 1])
    step(*pairs[1], [2, 3])
    assert grown.num_embeddings == MORE
    torch.testing.assert_close(grown.weight[:V], kept.weight)
    assert (grown.weight[-1] < first[-1]).all()


def test_bad_input_leaves_an_embedding_alone():
    embedding, other = nn.Embedding(V, D), torch.optim.Adam(nn.Linear(1, 1).parameters())
    with pytest.raises(ValueError, match="none of the embedding's"):
        resize_embedding_(embedding, MORE, optimizer=other)
    with pytest.raises(ValueError, match="or more"):
        resize_embedding_(embedding, V - 1)
    with pytest.raises(MemoryError):
        resize_embedding_(embedding, 10**14)
    with pytest.raises(TypeError, match="Linear"):
        resize_embedding_(nn.Linear(D, V), MORE)
    assert embedding.weight.shape == (V, D)


class Tower(nn.Module):
    def __init__(self, size, has_tables=True):
        super().__init__()
        self.project, self.ids = nn.Linear(3, D), nn.Embedding(size, D) if has_tables else None
        self.register_buffer("features", FEATURES[:size].clone(), persistent=has_tables)

    def forward(self, ids):
        return self.project(self.features[ids]) + (0 if self.ids is None else self.ids(ids))


def log_probs(head, hidden, retired):
    scores = 10 * F.normalize(hidden) @ F.normalize(head.encoder(torch.arange(head.num_classes))).T
    return scores.index_fill(1, torch.tensor(retired).long(), -torch.inf).log_softmax(1)


@pytest.mark.parametrize("loss", [None, losses.Softmax()], ids=repr)
def test_a_grown_head_has_the_softmax_over_its_live_classes(loss):
    head = TwoTowerHead(D, V, Tower(MORE), loss=loss).retire_([3, 4])
    hidden, target = torch.randn(3, D), torch.tensor([0, 4, MORE - 1])
    expected = log_probs(head.resize_(MORE).restore_([4]).retire_([21]), hidden, [3, 21])
    torch.testing.assert_close(head.to_head().log_prob(hidden), expected)
    for is_training in (True, False):  # the draw has every class of so few
        found = head.train(is_training)(hidden, target)
        torch.testing.assert_close(found, F.nll_loss(expected, target))
    with pytest.raises(ValueError, match="retired class"):
        head(hidden, torch.tensor([0, 1, 21]))
    with pytest.raises(ValueError, match="live class 20"):
        head.resize_(V)
    assert head.retire_(range(V, MORE)).resize_(V).retired.nonzero().tolist() == [[3]]


@pytest.mark.parametrize("retired", [[], [3]])
@pytest.mark.parametrize("has_tables", [False, True])
@pytest.mark.parametrize("name", SAMPLERS)
def test_a_state_of_fewer_classes_loads(name, has_tables, retired):
    old, new = (
        TwoTowerHead(D, size, Tower(size, has_tables), sampler=SAMPLERS[name](size))
        for size in (V, MORE)
    )
    hidden = torch.randn(3, D)
    old.retire_(retired)(hidden, torch.tensor([5, 5, 6]))
    nn.Sequential(new.retire_([9])).load_state_dict(nn.Sequential(old).state_dict())
    assert new.retired.nonzero()[:, 0].tolist() == retired
    assert new.encoder.features.equal(FEATURES)
    found = new.to_head().log_prob(hidden)[:, :V].log_softmax(1)
    torch.testing.assert_close(found, log_probs(old, hidden, retired))
    if name == "online":
        assert new.sampler.log_q(torch.tensor([5, 6, 7])).diff().max() < 0
    new(hidden, torch.arange(MORE - 3, MORE)).backward()


def test_a_checkpoint_of_fewer_classes_loads(tmp_path):
    old, new = (TwoTowerHead(D, size, Tower(size)) for size in (V, MORE))
    optimizers = [fewmax.optim.AdamW(head.parameters()) for head in (old, new)]
    old.retire_([3])(torch.randn(2, D), torch.tensor([1, 2])).backward()
    optimizers[0].step()
    fewmax.distributed.save(old, tmp_path / "run", optimizers[0])
    fewmax.distributed.load(new, tmp_path / "run", optimizers[1])
    assert new.encoder.ids.weight[:V].equal(old.encoder.ids.weight)
    assert new.retired.nonzero().tolist() == [[3]]
    new(torch.randn(2, D), torch.tensor([1, MORE - 1])).backward()
    optimizers[1].step()


def test_a_loss_whose_scores_hold_log_q_is_refused():
    old, new = (
        TwoTowerHead(D, size, Tower(size), loss=losses.NegativeSampling()) for size in (V, MORE)
    )
    for change in (
        lambda: old.resize_(MORE),
        lambda: old.retire_([1]),
        lambda: new.load_state_dict(old.state_dict()),
    ):
        with pytest.raises(ValueError, match="no bias"):
            change()
