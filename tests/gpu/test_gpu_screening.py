"""Screening in Triton and in stock PyTorch against float64, and the head that runs it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import pytest
import torch
from scipy import stats
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import fewmax
from fewmax import losses, samplers
from fewmax._kernels import backends
from fewmax._kernels.problem import Factors
from fewmax._kernels.reference.backend import Backend
from fewmax._kernels.reference.scores import ScoreTransform
from fewmax._kernels.strata import NONE, Pool, Strata

WIDTH = 16
ROUNDING = 0.04  # of a score near 1 in bfloat16. The interpreter truncates, where a card rounds
NOTHING = torch.zeros(1, 0, dtype=torch.long)


def moved(record, device):
    tensors = {name: x.to(device) for name, x in vars(record).items() if torch.is_tensor(x)}
    return replace(record, **tensors)


@dataclass
class Screen:
    """Runs a back end on the device, where it may not synchronise. Results come to the CPU."""

    backend: Backend
    device: torch.device
    refusing_syncs: Callable

    def scan(self, hidden, weight, bias, transform=None, seed=1, width=WIDTH, **lists):
        """The strata, and the log û of the probes, which are by default every class."""
        count, size = len(hidden), len(weight)
        probes = lists.pop("probes") if "probes" in lists else torch.arange(size)
        skipped = lists.pop("skipped", NOTHING).expand(count, -1)
        lists.setdefault("visits", torch.zeros(count, 1).long())
        lists.update(skipped=skipped, probes=probes.expand(count, -1))
        pool = Pool(width=width, **{name: x.to(self.device) for name, x in lists.items()})
        factors = Factors(hidden=hidden, weight=weight, bias=bias, transform=transform)
        factors, seed = moved(factors, self.device), torch.tensor(seed).to(self.device)
        with self.refusing_syncs():
            strata, probed = self.backend.scan(factors, pool, seed)
        assert 0 <= strata.winners.min() <= strata.winners.max() < size
        return moved(strata, "cpu"), probed.cpu().double()

    def choose(self, strata, count, asked=NOTHING):
        asked = asked.expand(len(strata.masses), -1).to(self.device)
        strata, seed = moved(strata, self.device), torch.tensor(5).to(self.device)
        with self.refusing_syncs():
            chosen = self.backend.choose(strata, count, asked, seed)
        return moved(chosen, "cpu")


@pytest.fixture(params=["triton", "torch"])
def screen(request, device, refusing_syncs):
    return Screen(backends.select(NOTHING, request.param), device, refusing_syncs)


def tables(count=5, dim=8, size=300):
    return torch.randn(count, dim), torch.randn(size, dim) / dim**0.5, torch.randn(size)


def exact_scores(hidden, weight, bias, scale=1, softcap=None, cosine=False, inner_bias=False):
    hidden, weight = hidden.double(), weight.double()
    bias = 0 if bias is None else bias.double()
    if cosine:
        hidden, weight = F.normalize(hidden), F.normalize(weight)
    scores = scale * (hidden @ weight.T + (bias if inner_bias else 0))
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    return scores if inner_bias else scores + bias


def assert_strata_follow(strata, scores, atol=1e-4):
    """The masses are those of `scores`, and each winner's chance is its share of its stratum."""
    width = strata.masses.shape[1]
    padded = F.pad(scores, (0, -scores.shape[1] % width), value=-math.inf)
    expected = padded.unflatten(1, (-1, width)).logsumexp(1)
    found = strata.levels.double() + strata.masses.log()
    torch.testing.assert_close(found, expected, rtol=0, atol=atol)
    is_filled, winners = expected.isfinite(), strata.winners.long()
    assert (winners % width == torch.arange(width))[is_filled].all()
    shares = (scores.gather(1, winners) - expected)[is_filled]
    torch.testing.assert_close(strata.chances.double().log()[is_filled], shares, rtol=0, atol=atol)


def assert_scans_rightly(screen, hidden, weight, bias, width=WIDTH, **options):
    strata, probed = screen.scan(hidden, weight, bias, ScoreTransform(**options), width=width)
    expected = exact_scores(hidden, weight, bias, **options)
    torch.testing.assert_close(probed, expected, rtol=0, atol=ROUNDING)
    assert_strata_follow(strata, probed)


def assert_as_frequent(counts, expected):
    """Rare classes are pooled, as the χ² test needs."""
    is_rare = expected < 10
    counts, expected = (
        torch.cat([x[~is_rare], x[is_rare].sum()[None]]) for x in (counts, expected)
    )
    statistic = ((counts - expected).square() / expected.clamp(min=1)).sum()
    assert stats.chi2.sf(float(statistic), len(counts)) > 1e-4


@pytest.mark.parametrize(
    ("count", "dim", "size", "width"),
    [(1, 1, 1, 16), (3, 5, 9, 16), (130, 17, 20, 16), (2, 128, 150, 16), (2, 200, 300, 256)],
)
def test_any_shape(screen, count, dim, size, width):
    hidden, weight, bias = tables(count, dim, size)
    assert_scans_rightly(screen, hidden, weight / 2, bias, width)


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.5},
        {"scale": 3, "cosine": True},
        {"softcap": 1.5},
        {"scale": 0.5, "inner_bias": True},
        {"scale": 3, "cosine": True, "softcap": 2, "inner_bias": True},
    ],
    ids=str,
)
def test_score_options(screen, options):
    hidden, weight, bias = tables(count=8, size=150)
    hidden, weight = hidden / 2 + torch.eye(8)[0] * 2, weight / 2 + torch.eye(8)[0]  # centres
    hidden[1], weight[1] = 0, 0
    assert_scans_rightly(screen, hidden, weight, bias, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_and_strided_tables(screen, dtype):
    hidden, weight, bias = tables(size=100)
    assert_scans_rightly(screen, hidden.to(dtype) / 2, weight.to(dtype), None)
    assert_scans_rightly(screen, hidden.T.contiguous().T / 2, weight.to(dtype)[::2], bias[::2])


def test_what_the_vectors_share_costs_no_digits(screen):
    hidden, weight, bias = tables(count=8, size=100)
    hidden, weight = hidden / 2 + 9 * torch.randn(8), weight + 3 * torch.randn(8)
    assert_scans_rightly(screen, hidden, weight, bias + 15.03)


def test_an_outlier_costs_the_others_no_digits(screen):
    hidden, weight, bias = tables(count=8, size=100)
    hidden[0], weight[0] = 1e6, 1e6
    expected = exact_scores(hidden / 2, weight, bias)[1:, 1:]
    found = screen.scan(hidden / 2, weight, bias)[1][1:, 1:]
    torch.testing.assert_close(found, expected, rtol=0, atol=ROUNDING)


def test_extreme_logits_and_masked_biases(screen):
    hidden, weight, bias = tables(count=2)
    hidden = torch.eye(8)[:2] * torch.tensor([[8192.0], [-8192]])
    weight[:, :2] = torch.randint(-10, 11, (300, 2)) / 8  # bfloat16 holds these exactly
    bias[::3], bias[5::WIDTH], bias[6::WIDTH] = -math.inf, -math.inf, torch.finfo().min
    scores = exact_scores(hidden, weight, bias)
    assert scores.max() > 1e4
    strata, _ = screen.scan(hidden, weight, bias)
    assert_strata_follow(strata, scores.masked_fill(scores < -1e38, -math.inf), atol=4e-3)


@pytest.mark.parametrize("length", [1, 40])
def test_skipped_retired_and_padding(screen, length):
    hidden, weight, bias = tables()
    hidden[3], weight[0] = math.nan, math.nan
    retired, visits = torch.arange(300) % 5 == 0, torch.tensor([[0], [0], [0], [NONE], [0]])
    skipped = torch.randint(-20, 300, (5, length)).clamp(min=NONE)
    skipped[0, : 300 // WIDTH + 1] = torch.arange(2, 300, WIDTH)[:length]  # a whole stratum
    skipped[1], skipped[2, 0] = 299, NONE
    strata, probed = screen.scan(
        hidden / 2, weight, bias, skipped=skipped, retired=retired, visits=visits
    )
    scores = exact_scores(hidden / 2, weight, bias).masked_fill(retired | (visits < 0), -math.inf)
    torch.testing.assert_close(probed, scores, rtol=0, atol=ROUNDING)
    is_skipped = (skipped[..., None] == torch.arange(300)).any(1)
    assert_strata_follow(strata, probed.masked_fill(is_skipped, -math.inf))
    chosen = screen.choose(strata, 4)
    assert (chosen.ids[3] == NONE).all()
    assert (chosen.log_q[3] == 0).all()


def test_nan_spoils_only_what_it_touches(screen):
    hidden, weight, bias = tables()
    probes = torch.tensor([[NONE, 300, 3]] * 5)
    strata, probed = screen.scan(
        hidden.index_fill(0, torch.tensor(2), math.nan), weight, bias, probes=probes
    )
    assert strata.masses.isnan().sum(1).tolist() == [0, 0, WIDTH, 0, 0]
    assert (probed[:, :2] == -math.inf).all()
    chosen = screen.choose(strata, 4, probes[:, 2:])
    assert chosen.log_q.isnan().any(1).tolist() == [False, False, True, False, False]
    assert 0 <= chosen.ids.min() <= chosen.ids.max() < 300
    weight[0, 3], bias[295] = math.nan, math.nan
    strata, _ = screen.scan(hidden, weight, bias, probes=probes)
    assert strata.masses.isnan().eq(torch.isin(torch.arange(WIDTH), torch.tensor([0, 7]))).all()


def test_winners_are_as_frequent_as_their_chances(screen):
    """Over examples and seeds, for a walk in several parts."""
    count, size = 512, 20 * WIDTH
    hidden, weight, bias = tables(1, size=size)
    shares = exact_scores(hidden, weight, bias).view(-1, WIDTH).softmax(0).flatten()
    inputs = (hidden.expand(count, -1), weight, bias)
    scans = [screen.scan(*inputs, seed=seed, probes=NOTHING) for seed in (1, 2)]
    winners = torch.cat([strata.winners for strata, _ in scans]).long()
    assert_as_frequent(winners.flatten().bincount(minlength=size), 2 * count * shares)
    # Strata are independent of each other, and so are two seeds.
    parts, by_part = winners // (8 * WIDTH), F.pad(shares, (0, 4 * WIDTH)).view(3, 8, -1).sum(1)
    pairs = (3 * parts[:, 0] + parts[:, 1]).bincount(minlength=9)
    assert_as_frequent(pairs, 2 * count * by_part[:, 0].outer(by_part[:, 1]).flatten())
    agreeing = (winners[:count] == winners[count:]).sum(0)
    assert_as_frequent(agreeing, count * shares.view(-1, WIDTH).square().sum(0))


def test_chosen_classes_are_as_frequent_as_their_q(screen):
    count, size, kept = 300, 20, 6
    levels, masses = torch.linspace(0, 2, size).roll(7).expand(count, -1), torch.ones(count, size)
    masses[:, 3], masses[:, 11], masses[:, 12] = 0, 1000, 30
    winners = torch.arange(size).expand(count, -1)
    strata = Strata(
        levels=levels, masses=masses, winners=winners.int(), chances=torch.full_like(masses, 0.5)
    )
    chosen = screen.choose(strata, kept, winners)
    ids, log_q, groups = chosen.ids, chosen.log_q, chosen.groups
    q = masses * (levels - chosen.log_scales).exp()
    assert q[0, [3, 11, 12]].tolist() == pytest.approx([0, 1, 1], abs=1e-5)
    torch.testing.assert_close(q.new_zeros(count, kept).scatter_add(1, groups, q), q[:, :kept] ** 0)
    assert (groups.gather(1, ids) == torch.arange(kept)).all()
    torch.testing.assert_close(log_q.exp(), 0.5 * q.gather(1, ids))
    assert_as_frequent(ids.flatten().bincount(minlength=size), q.sum(0))


def test_more_places_than_strata_keep_every_winner(screen):
    strata, _ = screen.scan(*tables(count=2, size=11))
    chosen = screen.choose(strata, 150)
    assert chosen.ids.sort().values[:, -12:].tolist() == [[NONE, *range(11)]] * 2
    assert chosen.log_q.abs().max() < 1e-5


def test_a_small_batch_fills_a_card(device, monkeypatch):
    from fewmax._kernels.gpu import rounding
    from fewmax._kernels.gpu import scan as kernels

    grids = []
    for module in (rounding, kernels):
        monkeypatch.setattr(module, "launch", lambda kernel, grid, *_: grids.append(grid))
    with torch.device("meta"):
        visits, skipped, probes = (torch.empty(1024, *tail).long() for tail in ([1], [1, 2], [0]))
        factors = Factors(hidden=torch.empty(1024, 64), weight=torch.empty(50_000, 64))
        kernels.scan(
            factors,
            Pool(width=256, visits=visits, skipped=skipped, probes=probes),
            torch.empty(()).long(),
        )
    assert max(math.prod(grid) for grid in grids if len(grid) == 2) >= 3 * 132


def test_offsets_past_two_to_the_31(device, huge_table, monkeypatch):
    """The interpreter runs only the last programs of each kernel, whose offsets are highest."""
    from triton.runtime.interpreter import interpreter_builder as builder

    from fewmax._kernels.gpu import rounding
    from fewmax._kernels.gpu import scan as kernels

    launch, size, walked = kernels.launch, len(huge_table), []

    def launch_last(kernel, grid, tensors, *rest):
        if kernel is kernels._merge_parts:
            walked.extend(part[-1].cpu() for part in tensors[:3])
        elif device.type == "cpu":
            kept = (min(grid[0], 2), 1)
            shift = (grid[0] - kept[0], math.prod(grid[1:]) - 1)
            monkeypatch.setattr(
                builder,
                "set_grid_idx",
                lambda x, y, z: setattr(builder, "grid_idx", (x + shift[0], y + shift[1], z)),
            )
            launch(kernel, kept, tensors, *rest)
        else:
            launch(kernel, grid, tensors, *rest)

    for module in (rounding, kernels):
        monkeypatch.setattr(module, "launch", launch_last)
    monkeypatch.setattr(kernels, "PROGRAMS", 2**16)  # the last part is then the last 64 rows
    monkeypatch.setattr(kernels, "FEWEST_STEPS", 16)
    monkeypatch.setattr(kernels, "EXAMPLES", 16)
    huge_table[:: size // 32], huge_table[-64:] = 0, torch.arange(64)[:, None] / 64
    visits = torch.zeros(1, 1, dtype=torch.long, device=device)
    pool = Pool(
        width=64, visits=visits, skipped=visits.new_zeros(1, 0, 2), probes=visits + size - 1
    )
    _, probed = kernels.scan(
        Factors(hidden=huge_table.new_ones(1, 64), weight=huge_table), pool, visits[0, 0]
    )
    assert probed.item() == 63
    assert [part[0].tolist() for part in walked] == [[*range(64)], [1] * 64, [2**19] * 64]


def screened_head(device, size=600, num_hard=32, **options):
    sampler = samplers.HardNegatives(samplers.Uniform(size, 4), num_hard=num_hard)
    return fewmax.Head(8, size, sampler=sampler, device=device, **options)


def test_a_learned_scale_is_screened_as_a_fixed_one_without_synchronising(device, refusing_syncs):
    fixed, learned = (screened_head(device, cosine=True, scale=8.0) for _ in range(2))
    learned.load_state_dict(fixed.state_dict())
    learned.scale = torch.nn.Parameter(torch.tensor(8.0, device=device))
    hidden, target = torch.randn(4, 8, device=device), torch.arange(4, device=device)
    learned(hidden, target).backward()  # the self-checks synchronise
    torch.manual_seed(0)
    with refusing_syncs():
        value = learned(hidden, target)
        (slope,) = torch.autograd.grad(value, learned.scale)
    torch.manual_seed(0)
    torch.testing.assert_close(value, fixed(hidden, target), atol=1e-3, rtol=0)
    assert slope != 0


@pytest.mark.parametrize("loss", [None, losses.SampledSoftmax()], ids=repr)
def test_a_draw_of_every_class_gives_the_cross_entropy(device, refusing_syncs, loss):
    head = screened_head(device, size=30, loss=loss)
    hidden = torch.randn(4, 8, device=device, requires_grad=True)
    target, exclude = torch.tensor([3, -100, 7, 29]), torch.tensor([[4, 5], [0, 1], [7, 8], [0, 0]])
    mask = torch.zeros(4, 30).scatter(1, exclude, -math.inf)
    mask[2, 7] = 0
    target, exclude, mask = (x.to(device) for x in (target, exclude, mask))
    leaves = (hidden, head.weight, head.bias)
    head(hidden, target, exclude=exclude).backward()  # the self-checks synchronise
    with refusing_syncs():
        value = head(hidden, target, exclude=exclude)
        found = [value, *torch.autograd.grad(value, leaves)]
    value = F.cross_entropy(F.linear(*leaves) + mask, target)
    torch.testing.assert_close(found, [value, *torch.autograd.grad(value, leaves)])


def test_the_loss_estimates_the_cross_entropy_and_draws_anew(device, monkeypatch):
    monkeypatch.setattr(Backend, "scan", None)  # the kernels must take it
    head = screened_head(device, reduction="none")
    hidden, target = 3 * torch.randn(4, 8, device=device), torch.arange(4, device=device)
    exact = F.cross_entropy(F.linear(hidden, head.weight, head.bias), target, reduction="none")
    values = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        values.append(head(hidden, target))
        torch.testing.assert_close(values[-1], exact, rtol=0, atol=ROUNDING)
    assert (values[0] != values[1]).all()
    assert (values[0] == values[2]).all()


def test_clusters_estimate_the_cross_entropy_without_synchronising(
    device, monkeypatch, refusing_syncs
):
    monkeypatch.setattr("fewmax.samplers.hard_negatives.routes.MIN_GPU_CLUSTERED", 1)
    monkeypatch.setattr("fewmax.samplers.hard_negatives.upkeep.MIN_TURNS", 2)
    sampler = samplers.HardNegatives(samplers.Uniform(600, 600), num_hard=32)
    sampler.min_clustered = 1
    head = fewmax.Head(8, 600, sampler=sampler, sparse=True, reduction="none", device=device)
    hidden, target = 3 * torch.randn(4, 8, device=device), torch.arange(4, device=device)
    exclude = torch.arange(300, 600, device=device).expand(4, -1)
    head(hidden, target, exclude=exclude).sum().backward()  # the self-checks synchronise
    head.zero_grad()
    with refusing_syncs():
        (values := head(hidden, target, exclude=exclude)).sum().backward()
    scores = F.linear(hidden, head.weight, head.bias)[:, :300]
    exact = F.cross_entropy(scores, target, reduction="none")
    torch.testing.assert_close(values, exact, rtol=0, atol=0.3)
    assert not head.bias.grad.to_dense()[300:].any()
    assert sampler.state_dict()["cluster_slots"].min() >= 0


@pytest.mark.card
def test_each_replay_of_a_graph_draws_anew(device):
    head, graph = screened_head(device, reduction="none"), torch.cuda.CUDAGraph()
    hidden, target = torch.randn(4, 8, device=device), torch.arange(4, device=device)
    head(hidden, target)
    with torch.cuda.graph(graph):
        value = head(hidden, target)
    graph.replay()
    first = value.clone()
    graph.replay()
    assert (value != first).any()


class Launches(TorchDispatchMode):
    """Counts torch's kernels. Triton's do not run, so what they would fill is zeros."""

    FREE = ("empty", "sparse", "coalesced", "_values", "_indices", "detach", "_nnz", "dense_dim")
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, result = function.overloadpacket.__name__, function(*args, **(kwargs or {}))
        self.count += not function.is_view and not any(word in name for word in self.FREE)
        return result.zero_() if "empty" in name else result

    def __getitem__(self, grid):
        self.count += 1
        return lambda *arguments, **options: None


@pytest.mark.parametrize(
    ("size", "has_counts", "most"), [(10**6, False, 60), (10**6, True, 60), (1000, False, 32)]
)
def test_a_step_takes_few_launches(device, monkeypatch, refusing_syncs, size, has_counts, most):
    monkeypatch.setattr("fewmax._kernels.gpu.self_check.fault", lambda *check, **settings: "")
    monkeypatch.setattr("fewmax._kernels.gpu.launch._builds", {})
    monkeypatch.setattr(
        "triton.runtime.jit.KernelInterface.__getitem__", lambda _, grid: launches[grid]
    )
    base = samplers.Unigram(torch.arange(1, size + 1), 1024) if has_counts else None
    sampler = samplers.HardNegatives(base) if has_counts else None
    head = fewmax.Head(2, size, sampler=sampler, sparse=True, device=device)
    optimizer = fewmax.optim.AdamW(head.parameters())
    hidden, target = torch.randn(512, 2, device=device), torch.arange(512, device=device)
    for _ in range(2):
        with refusing_syncs(), Launches() as launches:
            head(hidden.detach().requires_grad_(), target).backward()
            fewmax.optim.clip_grad_norm_(head.parameters(), 1.0)
            optimizer.step()
        optimizer.zero_grad()
    assert 20 < launches.count <= most
