"""One model and batch, whole in one process or split across the ranks."""

import copy
import itertools

import torch
from rank_pool import DEVICE
from torch import distributed as dist
from torch import nn

import fewmax
from fewmax import Candidates, losses, samplers
from fewmax.distributed import DataParallel, ShardedHead

CLASSES, DIM, SAMPLES = 53, 6, 7


def new_head(kind, loss=None, sampler=None, **options):
    counts = torch.arange(1.0, CLASSES + 1) ** -1
    sampler = sampler or samplers.Unigram(counts, SAMPLES)
    options = {"sparse": True, "device": DEVICE} | options
    return kind(DIM, CLASSES, loss=loss or losses.NCE(), sampler=sampler, **options)


class Model(nn.Module):
    def __init__(self, kind=fewmax.Head, loss=None, sampler=None, tied=False, **options):
        super().__init__()
        sparse = options.pop("sparse_input", True)
        self.embedding = nn.Embedding(CLASSES, DIM, sparse=sparse, device=DEVICE)
        self.layer = nn.Linear(DIM, DIM, device=DEVICE)
        self.head = new_head(kind, loss, sampler, **options)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, inputs, target, **options):
        return self.head(self.layer(self.embedding(inputs)).tanh(), target, **options)


def random_ids(*shape):
    return torch.randint(CLASSES, shape).to(DEVICE)


def shares(step):
    """Each rank's examples. They differ in number, and in some steps a rank has none."""
    sizes = [(3 * rank + 2 * step + 4) % 7 for rank in range(dist.get_world_size())]
    sizes[-1] += 2 * (sum(sizes) < 2)
    return [slice(*pair) for pair in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def batch(step, sampler, lists=False, extras=False, includes=False, soft=False):
    """The arguments of a `Model`'s call for all ranks together, and those for this rank."""
    count, own = shares(step)[-1].stop, shares(step)[dist.get_rank()]
    target = random_ids(count, 3) if lists else random_ids(count)
    target[torch.rand(target.shape) < 0.2] = -100
    if step == 3:
        target[shares(step)[0]] = -100
    target.view(-1)[-1] = 5
    whole = {"inputs": random_ids(count), "target": target}
    if extras:
        whole |= {"weights": torch.rand(count).to(DEVICE), "exclude": random_ids(count, 4)}
        if includes and step % 2:
            whole["include"] = random_ids(count, 3)
    if soft:
        whole["target_weights"] = torch.rand(target.shape).to(DEVICE)
    part = {name: each[own] for name, each in whole.items()}
    if sampler is not None:
        generator = torch.Generator(DEVICE).manual_seed(step)
        drawn = sampler(target, hidden=torch.empty(count, DIM), generator=generator)
        rows = own if drawn.ids.dim() > 1 else slice(None)
        replaces = None if drawn.replaces is None else drawn.replaces[own]
        whole["candidates"] = drawn
        part["candidates"] = Candidates(
            drawn.ids[rows], drawn.log_q[rows], drawn.target_log_q[own], replaces
        )
    return whole, part


def gathered(value):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, value.detach().cpu() if torch.is_tensor(value) else value)
    return everyone


def assert_identical_on_all_ranks(module):
    for name, value in module.state_dict().items():
        if type(value) is torch.Tensor:
            assert all(torch.equal(each, value.cpu()) for each in gathered(value)), name


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def assert_same_parameters(split, whole, read=lambda parameter: parameter.detach()):
    for (name, own), full in zip(split.named_parameters(), whole.parameters(), strict=True):
        expected = read(full)
        if name in ("head.weight", "head.bias") and hasattr(split.head, "class_ids"):
            expected = expected[split.head.class_ids()]
        assert_close({name: read(own)}, {name: expected})


def train_side_by_side(whole, split, wrapped, optimizer=None, steps=10, parts=1, **kind):
    """Losses, gradients, their norm and weights must agree at every step."""
    optimizer = optimizer or (lambda parameters: fewmax.optim.AdamW(parameters, 0.01, eps=1e-4))
    optimizers = [optimizer(model.parameters()) for model in (whole, split)]
    sampler = whole.head.sampler if isinstance(whole.head.loss, losses.SampledLoss) else None
    for step in range(steps):
        for index in range(parts):
            everything, own = batch(step + index, sampler, **kind)
            expected = whole(**everything)
            expected.backward()
            with wrapped.no_sync() if index < parts - 1 else torch.enable_grad():
                loss = wrapped(**own)
                loss.backward()
            has_target = (own["target"] != -100).view(len(own["target"]), own["target"][:1].numel())
            size = (has_target.any(1) * own.get("weights", 1)).sum()
            assert_close(sum(gathered(loss * size)) / sum(gathered(size)), expected.cpu())
        assert_same_parameters(split, whole, lambda parameter: parameter.grad.to_dense())
        assert_close(*(fewmax.optim.clip_grad_norm_(m.parameters(), 0.5) for m in (split, whole)))
        for each in optimizers:
            each.step()
            each.zero_grad()
        assert_same_parameters(split, whole)
    assert_identical_on_all_ranks(split)


def whole_state(model):
    return {
        k: v.full_tensor() if hasattr(v, "full_tensor") else v
        for k, v in model.state_dict().items()
    }


def pair(**options):
    whole, split = Model(**copy.deepcopy(options)), Model(ShardedHead, **options)
    split.load_state_dict(whole.state_dict())
    return whole, split, DataParallel(split)
