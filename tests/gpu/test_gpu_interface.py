"""The public interface on a second device, against plain PyTorch on the CPU.

Each program takes a device, and returns what it has computed. Both devices draw the same random
numbers, since the second is simulated.
"""

import copy
import multiprocessing
import os
import tempfile
import warnings
from unittest import mock

import numpy as np
import pytest
import second_device
import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import fewmax
from fewmax import Candidates, Head, TwoTowerHead, functional, losses, optim, samplers, tf_compat
from fewmax._kernels import backends
from fewmax._kernels.gpu import self_check
from fewmax._kernels.reference.backend import Backend

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU takes its place")
V, D, N, K = 40, 4, 3, 6
COUNTS = [100 // (1 + 7 * i % V) for i in range(V)]
TIMEOUT_SECONDS = 300  # for a deadlock


class Bufferless(samplers.Sampler):
    def forward(self, target, *, hidden=None, generator=None):
        ids = torch.randint(V, (K,), device=target.device, generator=generator)
        return Candidates(ids, self.log_q(ids), self.log_q(target))

    def log_q(self, ids):
        return torch.full(ids.shape, K / V, device=ids.device).log()


SAMPLERS = {
    "unigram": lambda: samplers.Unigram(COUNTS, K),
    "per-example": lambda: samplers.LogUniform(V, K, draw="independent", per_example=True),
    "online": lambda: samplers.Online(V, K, memory=20),
    "mixed": lambda: samplers.Mixed(samplers.InBatch(V, memory=20), samplers.Uniform(V, K)),
    "hard": lambda: samplers.HardNegatives(samplers.Uniform(V, K), num_hard=4),
    "default": lambda: None,
    "bufferless": lambda: Bufferless(V, K),
}
LOSSES = {name: getattr(losses, name) for name in losses.__all__ if not name.endswith("Loss")}


def new_head(device, sampler="unigram", **options):
    return Head(D, V, sampler=SAMPLERS[sampler](), device=device, **options)


def batch(device, *shape):
    hidden = torch.randn(N, D, device=device, requires_grad=True)
    return hidden, torch.randint(10, V, (N, *shape), device=device)


def gradients(value, *leaves):
    value.sum().backward()
    return [value, *(on_cpu(leaf.grad).clone() for leaf in leaves)]


def call(head, device, *shape, **options):
    hidden, target = batch(device, *shape)
    return gradients(head(hidden, target, **options), hidden, *head.parameters())


def with_loss(device, name):
    head = new_head(device, loss=LOSSES[name](), sparse=True)
    return call(head, device), call(head, device, 2), head.log_prob(batch(device)[0])


def with_sampler(device, name):
    head = new_head(device, name, loss=losses.NCE("context"))
    return call(head, device), call(head, device), head.sampler.log_prior().cpu()


def with_options(device, sparse):
    options = {"cosine": True, "scale": np.float32(4), "softcap": 9, "sparse": sparse}
    loss = losses.SampledSoftmax(z_penalty=np.float32(0.1))
    head = new_head(device, loss=loss, ignore_index=np.int64(0), **options)
    lists = {name: batch(device, 3)[1] for name in ("include", "exclude")}
    found = [call(head, device, weights=torch.rand(N, device=device), **lists)]
    head.zero_grad()
    found += [call(head, device, 2, target_weights=torch.rand(N, 2, device=device))]
    head.margin, head.angular_margin, head.label_smoothing = 0.1, 0.2, 0.1
    return found, call(copy.deepcopy(head), device)


def optimizing(device, name):
    embedding = nn.Embedding(V, D, sparse=True, device=device)
    model = nn.ModuleList([Head.from_embedding(embedding, bias=True), nn.Linear(D, D).to(device)])
    optimizer = getattr(optim, name)(model.parameters(), 0.1, eps=0.01, weight_decay=0.1)
    for clip in (optim.clip_grad_norm_, nn.utils.clip_grad_norm_):
        target = batch(device)[1]
        model[0](model[1](embedding(target - 1)), target).backward()
        norm = clip(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        optimizer.load_state_dict(pytree.tree_map(on_cpu, optimizer.state_dict()))
    return norm, model.state_dict()


def exact_methods(device, name):
    head = new_head(device, loss=LOSSES[name]()).retire_([1, 2])
    hidden, target = batch(device)
    filters = {"exclude": batch(device, 2)[1], "allowed": torch.arange(V, device=device) > 4}
    sums = head.nll(hidden, target), head.log_partition(hidden), head.log_prob(hidden)
    ranks = head.topk(hidden, 3, **filters), head.rank(hidden, target, **filters)
    return gradients(sums[0], hidden), sums, ranks, head.score(hidden, target), head.export()


def changing_catalogue(device, name):
    def build(size):
        sampler = SAMPLERS[name]().with_num_classes(size)
        loss = None if name == "hard" else losses.NegativeSampling()
        head = Head(D, size, loss=loss, sampler=sampler, sparse=name != "online", device=device)
        return head, optim.AdamW(head.parameters(), 0.1, eps=0.01)

    def step(head, optimizer):
        call(head, device)
        optimizer.step()
        optimizer.zero_grad()

    (head, optimizer), larger = build(V), build(V + 9)
    with mock.patch("fewmax.optim.base.DECAY_PERIOD", 1):
        step(head.retire_(torch.arange(3, device=device)), optimizer)
        step(head.resize_(V + 5, optimizer=optimizer).restore_([1]), optimizer)
        larger[0].load_state_dict(pytree.tree_map(on_cpu, head.state_dict()))
        larger[1].load_state_dict(pytree.tree_map(on_cpu, optimizer.state_dict()))
        step(*larger)
    return larger[0].log_prob(batch(device)[0]), larger[0].retired


def from_meta(device, name):
    head = new_head("meta", name).to_empty(device=device)
    head.reset_parameters()
    return call(head, device), call(head.cpu(), "cpu")


def towers(device, name):
    encoder, (hidden, target) = nn.Embedding(V, D, device=device), batch(device)
    head = TwoTowerHead(D, V, encoder, sampler=SAMPLERS[name]())
    drawn = samplers.InBatch(V, memory=20).to(device)(target)
    value = functional.two_tower_loss(hidden, encoder(target), target, drawn, loss=head.loss)
    return gradients(value, hidden), call(head, device), head.to_head().topk(hidden, 2)


def under_checkpointing(device, is_reentrant):
    head = Head.from_linear(nn.Linear(D, V, device=device), sparse=True)
    (hidden, target), lists = batch(device), batch(device, 2)[1]
    drawn = head.sampler(target)

    def loss(hidden):
        return head(hidden, target, candidates=drawn, include=lists)

    with mock.patch.dict(self_check._faults, clear=True):  # the checks run in the backward pass
        value = checkpoint(loss, hidden, use_reentrant=is_reentrant, preserve_rng_state=False)
        return gradients(value, hidden, head.weight)


def as_tensorflow(device, name):
    head, (hidden, labels) = new_head(device), batch(device, 2)
    drawn = tf_compat.log_uniform_candidate_sampler(labels, 2, K, True, V)
    value = getattr(tf_compat, name)(head.weight, head.bias, labels, hidden, K, V, 2, drawn)
    hits = tf_compat.compute_accidental_hits(labels, drawn[0], 2)
    fixed = tf_compat.fixed_unigram_candidate_sampler(labels, 2, K, False, V, unigrams=COUNTS)
    return gradients(value, hidden, head.weight), tuple(drawn), tuple(hits), tuple(fixed)


def diagnosing(device, name):
    found = fewmax.diagnose(new_head(device, name), *batch(device), num_samples=[3], draws=2)
    return torch.tensor([found.log_z_mean, *(trial.error for trial in found.trials)])


def serving(device, k):
    head, hidden = new_head(device), batch(device)[0].detach()
    with tempfile.TemporaryDirectory() as folder:
        head.index().save(f"{folder}/index")
        return fewmax.Index.load(f"{folder}/index", head).topk(hidden, k)


def on_default_device(device, program, argument):
    with torch.device(device):
        return program(None, argument)


PROGRAMS = [
    *((with_loss, name) for name in LOSSES),
    *((with_sampler, name) for name in SAMPLERS),
    *((program, flag) for program in (with_options, under_checkpointing) for flag in (True, False)),
    *((optimizing, name) for name in ("AdamW", "RowAdam", "RowAdagrad")),
    *((exact_methods, name) for name in ("SampledSoftmax", "GBCE")),
    *((changing_catalogue, name) for name in ("unigram", "online", "hard")),
    *((from_meta, name) for name in ("mixed", "bufferless")),
    *((as_tensorflow, name) for name in ("nce_loss", "sampled_softmax_loss")),
    *((program, "unigram") for program in (towers, diagnosing)),
    (serving, 3),
    (on_default_device, with_sampler, "mixed"),
    (on_default_device, optimizing, "AdamW"),
    (on_default_device, changing_catalogue, "unigram"),
    (on_default_device, exact_methods, "GBCE"),
]


def on_cpu(value):
    return value.detach().cpu().to_dense() if isinstance(value, torch.Tensor) else value


def run_on(device, program, *arguments):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with warnings.catch_warnings(), mock.patch.object(backends, "_NUMBA", Backend()):
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton|numpy")
        warnings.filterwarnings("error", "fewmax takes its slower")
        return pytree.tree_map(on_cpu, program(device or second_device.install(), *arguments))


def compare(*program):
    """In the process that has the second device. Returns the names of the kernels that ran."""
    second_device.launched.clear()
    results = [run_on(device, *program) for device in (None, torch.device("cpu"))]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    return set(second_device.launched)


def compare_without_triton(*program):
    with mock.patch.dict(os.environ, FEWMAX_NO_TRITON="1"):
        return compare(*program)


@pytest.fixture(scope="module")
def in_own_process():
    pools = []

    def run(function, *arguments):
        pools[:] = pools or [multiprocessing.get_context("spawn").Pool(1)]
        try:
            return pools[0].apply_async(function, arguments).get(TIMEOUT_SECONDS)
        except multiprocessing.TimeoutError:
            pools.pop().terminate()
            raise

    yield run
    for pool in pools:
        pool.terminate()


def name_of(program):
    return "-".join(getattr(part, "__name__", str(part)) for part in program)


@pytest.mark.parametrize("program", PROGRAMS, ids=name_of)
def test_a_second_device_gives_the_cpus_results(in_own_process, program):
    if "hard" in program:  # the kernels of screening have random numbers of their own
        results = pytree.tree_leaves(in_own_process(run_on, None, *program))
        assert not any(result.isnan().any() for result in results)
    in_own_process(compare_without_triton if "hard" in program else compare, *program)


def test_one_switch_turns_every_kernel_off(in_own_process):
    launched = set()
    for program in [(optimizing, "AdamW"), (with_options, True), (exact_methods, "GBCE")]:
        launched |= in_own_process(compare, *program)
        assert not in_own_process(compare_without_triton, *program)
    assert launched >= {"_draw", "_scores_to_grads", "_score_pairs", "_merge", "_update"}


def mixing_devices(device, way):
    ours, theirs = torch.arange(3, device=device), torch.arange(3)
    ways = {"add": lambda: ours + theirs, "index": lambda: theirs[ours], "numpy": ours.numpy}
    return ways.get(way, lambda: torch.rand(3, device=device, generator=torch.Generator()))()


@pytest.mark.parametrize("way", ["add", "index", "numpy", "generator"])
def test_the_second_device_refuses_what_a_gpu_does(in_own_process, way):
    with pytest.raises((RuntimeError, TypeError), match=r"two devices|another device|numpy"):
        in_own_process(compare, mixing_devices, way)
