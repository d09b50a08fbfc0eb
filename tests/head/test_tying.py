"""Heads that share a parameter with another layer."""

import copy

import pytest
import torch
from reference import assert_near
from torch import nn
from torch.nn.utils import prune

from fewmax import Head, losses, optim, samplers


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("loss", [None, losses.NCE(log_z="context")], ids=repr)
def test_a_linear_layer_keeps_its_values_and_its_distribution(bias, loss):
    linear, hidden = nn.Linear(4, 9, bias=bias, dtype=torch.float64), torch.randn(3, 4).double()
    before = linear(hidden).log_softmax(1)
    head = Head.from_linear(linear, loss=loss, sampler=samplers.Uniform(9, 3))
    assert head.weight is linear.weight
    assert head.bias is linear.bias
    assert_near(head.log_prob(hidden), before, 1e-12)
    head(hidden, torch.arange(3)).backward()
    assert all(parameter.grad is not None for parameter in head.parameters())


@pytest.mark.parametrize("sparse", [False, True])
def test_a_tied_embedding_gets_the_gradients_of_both_uses(backend, sparse):
    embedding, ids, target = nn.Embedding(9, 4, sparse=sparse), torch.arange(3), torch.arange(3, 6)
    table = embedding.weight.detach().clone().requires_grad_()
    head = Head.from_embedding(embedding, backend=backend)  # its default draws all nine classes
    assert (head.weight is embedding.weight, head.bias, head.sparse) == (True, None, sparse)
    head(embedding(ids), target).backward()
    nn.functional.cross_entropy(table[ids] @ table.T, target).backward()
    assert embedding.weight.grad.is_sparse == sparse
    assert_near(embedding.weight.grad, table.grad)
    optim.AdamW(nn.ModuleList([embedding, head]).parameters()).step()
    assert (embedding.weight != table).all()


def test_a_tied_heads_own_bias_starts_at_the_frequencies():
    counts = torch.tensor([6.0, 3.0, 1.0])
    head = Head.from_embedding(nn.Embedding(3, 2), bias=True, sampler=samplers.Unigram(counts, 2))
    assert_near(head.log_prob(torch.zeros(2)).exp(), counts / 10)


def test_a_tied_table_is_clipped_once_and_its_padding_is_ignored():
    embedding = nn.Embedding(9, 4, padding_idx=0)
    head = Head.from_embedding(embedding)
    assert head(torch.ones(1, 4), torch.tensor([0])) == 0
    embedding.weight.grad = torch.full((9, 4), 2.0)
    assert optim.clip_grad_norm_([*embedding.parameters(), *head.parameters()], 6) == 12
    assert_near(embedding.weight.grad, torch.ones(9, 4))


@pytest.mark.parametrize("log_z", ["learned", "context"])
@pytest.mark.parametrize("make", ["linear", "embedding", "plain"])
def test_a_learned_log_z_starts_at_the_level_of_the_scores(make, log_z):
    linear, loss = nn.Linear(4, 5000), losses.NCE(log_z)
    nn.init.normal_(linear.bias, 2)
    head = {
        "linear": lambda: Head.from_linear(linear, loss=loss),
        "embedding": lambda: Head.from_embedding(nn.Embedding(5000, 4), loss=loss),
        "plain": lambda: Head(4, 5000, loss=loss, bias=False),
    }[make]()
    assert_near(head.log_partition(torch.zeros(1, 4)), torch.zeros(1))


@pytest.mark.filterwarnings("error")
def test_nce_warns_of_a_given_log_z_far_from_the_scores():
    with pytest.warns(UserWarning, match="log Z near 8.5") as caught:
        Head.from_linear(nn.Linear(4, 5000, bias=False), loss=losses.NCE(0))
    assert [each.filename for each in caught] == [__file__]
    Head.from_linear(nn.Linear(4, 5000), loss=losses.NCE(8.5))
    Head.from_embedding(nn.Embedding(5000, 4), bias=True, loss=losses.NCE())


@pytest.mark.parametrize("copied", [False, True])
def test_a_replaced_table_is_followed_and_a_resized_one_refused(copied):
    linear, hidden = nn.Linear(4, 9), torch.randn(3, 4)
    pair = (linear, Head.from_linear(linear))
    linear, head = copy.deepcopy(pair) if copied else pair
    linear.weight, linear.bias = nn.Parameter(torch.randn(9, 4)), nn.Parameter(torch.randn(9))
    assert_near(head.log_prob(hidden), linear(hidden).log_softmax(1))
    assert head.weight is linear.weight
    linear.weight = nn.Parameter(torch.randn(12, 4))
    with pytest.raises(ValueError, match="build a new head"):
        head(hidden, torch.arange(3))
    prune.identity(linear, "weight")
    with pytest.raises(ValueError, match="no longer has a plain weight"):
        head(hidden, torch.arange(3))


def test_a_head_can_be_given_a_weight_of_its_own():
    head = Head.from_embedding(nn.Embedding(9, 4))
    head.weight = nn.Parameter(torch.zeros(9, 4))
    assert_near(head.log_prob(torch.ones(4)).exp(), torch.full((9,), 1 / 9))


class Changed(nn.Linear):
    def __init__(self, change):
        super().__init__(4, 9)
        self.change, self.adapter = change, nn.Parameter(torch.zeros(4, 9))

    def forward(self, hidden):
        return self.change(self, hidden, super().forward(hidden))


def hooked(hook):
    layer = nn.Linear(4, 9)
    layer.register_forward_hook(hook)
    return layer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 9)), "weight is computed"),
        (lambda: prune.identity(nn.Linear(4, 9), "bias"), "bias is computed"),
        (lambda: prune.identity(nn.Embedding(9, 4), "weight"), "Embedding: its weight is computed"),
        (lambda: Changed(lambda _, x, y: 30 * (y / 30).tanh()), "Changed: .* its own forward"),
        (lambda: Changed(lambda self, x, y: y + x @ self.adapter), "adapter would never train"),
        (lambda: hooked(lambda _, x, y: 2 * y), "its hooks"),
        (lambda: nn.Embedding(9, 4, max_norm=1), "max_norm"),
    ],
)
def test_a_wrapped_layer_is_refused(make, message):
    layer = make()
    with pytest.raises(ValueError, match=message):
        (Head.from_embedding if isinstance(layer, nn.Embedding) else Head.from_linear)(layer)


def test_lora_is_refused():
    peft = pytest.importorskip("peft")
    model = nn.ModuleDict({"inputs": nn.Embedding(9, 4), "outputs": nn.Linear(4, 9)})
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=list(model)), model)
    for share, layer in zip((Head.from_embedding, Head.from_linear), model.values(), strict=True):
        with pytest.raises(ValueError, match="lora"):
            share(layer)


def test_wrappers_that_leave_the_scores_alone_are_shared():
    class Scaled(nn.Embedding):
        def forward(self, ids):
            return 2 * super().forward(ids)

    for layer in (Changed(lambda _, x, y: y.float()), hooked(lambda *_: None)):
        assert Head.from_linear(layer).weight is layer.weight
    assert Head.from_embedding(embedding := Scaled(9, 4)).weight is embedding.weight
