"""Screening's scan and choice, against float64 and against the frequencies of their draws."""

import math
import os
import platform
import subprocess
import sys

import pytest
import torch
from llvmlite import binding, ir

from fewmax._compat import cpu_features
from fewmax._kernels import backends
from fewmax._kernels.cpu.screening import products
from fewmax._kernels.problem import Factors
from fewmax._kernels.reference.scores import ScoreTransform, all_scores
from fewmax._kernels.strata import Pool

ROUGH = 0.12  # nats: 8-bit products, and straight lines for the exponential


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def whole_pool(count, width=32, skipped=None, probes=None, **others):
    nothing = torch.zeros(count, 0, dtype=torch.long)
    skipped = nothing if skipped is None else skipped
    probes = nothing if probes is None else probes
    return Pool(
        width=width, visits=torch.zeros(count, 1).long(), skipped=skipped, probes=probes, **others
    )


def scan(backend, factors, pool, seed=7):
    return backends.select(factors.hidden, backend).scan(factors, pool, torch.tensor(seed))


def exact_scores(factors):
    bias = None if factors.bias is None else factors.bias.double()
    return all_scores(factors.hidden.double(), factors.weight.double(), bias, factors.transform)


def by_stratum(scores, width):
    scores = torch.nn.functional.pad(scores, (0, -scores.shape[-1] % width), value=-math.inf)
    return scores.unflatten(-1, (-1, width)).logsumexp(-2)


def assert_masses(strata, expected, tolerance=ROUGH):
    found = strata.levels.double() + strata.masses.double().log()
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def random_factors(count, classes, dim, **options):
    weight = torch.randn(classes, dim) / math.sqrt(dim)
    return Factors(
        hidden=torch.randn(count, dim), weight=weight, bias=torch.randn(classes), **options
    )


@pytest.mark.parametrize(
    ("count", "classes", "dim"),
    [(1, 1, 1), (7, 45, 3), (13, 5003, 37), (5, 40_000, 8), (8, 700, 2100)],
)
def test_the_masses_are_those_of_the_strata(backend, count, classes, dim):
    factors, skipped = random_factors(count, classes, dim), torch.randint(-1, classes, (count, 4))
    retired, probes = torch.rand(classes) < 0.2, torch.randint(classes, (count, 2))
    strata, probed = scan(backend, factors, whole_pool(count, 32, skipped, probes, retired=retired))
    scores = exact_scores(factors).masked_fill(retired, -math.inf)
    torch.testing.assert_close(probed.double(), scores.gather(1, probes), rtol=0, atol=ROUGH)
    scores[(skipped[..., None] == torch.arange(classes)).any(1)] = -math.inf
    assert_masses(strata, by_stratum(scores, 32))
    is_full = strata.masses > 0
    assert (strata.winners % 32 == torch.arange(32))[is_full].all()
    assert scores.gather(1, strata.winners.long() * is_full)[is_full].isfinite().all()


@pytest.mark.parametrize(
    "transform",
    [
        ScoreTransform(scale=4.0, cosine=True),
        ScoreTransform(softcap=1.5),
        ScoreTransform(scale=2.0, softcap=2.0, inner_bias=True),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_score_options(backend, transform, dtype):
    factors = random_factors(9, 900, 24, transform=transform)
    factors.hidden += 1
    factors.weight, factors.bias = (factors.weight + 0.1).to(dtype), factors.bias.to(dtype)
    factors.weight[5] = 0
    assert_masses(scan(backend, factors, whole_pool(9))[0], by_stratum(exact_scores(factors), 32))


def test_sums_do_not_overflow_where_every_product_is_as_large_as_can_be():
    signs = torch.randn(8, 200).sign()
    vectors = torch.cat([signs, -signs]) / 5  # their mean is 0, so centring changes nothing
    factors = Factors(hidden=vectors, weight=vectors)
    _, probed = scan("numba", factors, whole_pool(16, probes=torch.arange(16).repeat(16, 1)))
    torch.testing.assert_close(probed.double(), exact_scores(factors), rtol=0.02, atol=ROUGH)


@pytest.mark.parametrize(
    ("dim", "dtype", "transform"),
    [
        (10, torch.float32, None),
        (37, torch.float32, ScoreTransform(scale=4.0, cosine=True)),
        (32, torch.float32, ScoreTransform(softcap=1.5)),
        (24, torch.bfloat16, ScoreTransform(scale=2.0, softcap=2.0, inner_bias=True)),
    ],
)
def test_each_example_scans_the_blocks_that_it_visits(backend, dim, dtype, transform):
    factors, retired = random_factors(20, 300, dim, transform=transform), torch.rand(300) < 0.1
    factors.weight, factors.bias = factors.weight.to(dtype), factors.bias.to(dtype)
    members = torch.randint(-100, 300, (6, 48)).clamp(min=-1).int()
    visits, skipped = torch.rand(20, 6).argsort()[:, :3], torch.randint(-1, 6 * 48, (20, 30))
    visits[0], visits[1, 1:], members[2], members[3, 19:] = -1, -1, -1, -1
    scores = exact_scores(factors).masked_fill(retired, -math.inf)
    scores = scores[:, members.long()].masked_fill(members < 0, -math.inf)
    is_skipped = (skipped[..., None] == torch.arange(6 * 48)).any(1).view(20, 6, 48)
    expected = by_stratum(scores.masked_fill(is_skipped, -math.inf), 16)
    expected = torch.cat([expected, torch.full((20, 1, 16), -math.inf)], 1)
    strata, _ = scan(
        backend,
        factors,
        Pool(
            width=16,
            members=members,
            visits=visits,
            skipped=skipped,
            probes=skipped[:, :0],
            retired=retired,
        ),
    )
    assert_masses(strata, expected[torch.arange(20)[:, None], visits].flatten(1))


def outlier_columns(hidden, weight, bias):
    hidden[:, 3], weight[:, 3] = 200 + 30 * hidden[:, 3], weight[:, 3] / 30 - 0.5
    hidden[:, 7], weight[:, 7] = hidden[:, 7] / 100, 100 * weight[:, 7]


def one_huge_row(hidden, weight, bias):
    weight[0], bias[0] = 1e6 * weight[0], -math.inf


def masked_biases(hidden, weight, bias):
    bias[::3], bias[1::7], bias[2::11] = -math.inf, torch.finfo(torch.float32).min, -1e9


def far_apart(hidden, weight, bias):
    bias += 1e4 * torch.randint(-1, 2, bias.shape)


def zeros(hidden, weight, bias):
    hidden[::2], weight[::2] = 0, 0


@pytest.mark.parametrize("change", [outlier_columns, one_huge_row, masked_biases, far_apart, zeros])
def test_hard_scores_are_estimated_as_well_as_easy_ones(backend, change):
    factors = random_factors(40, 3000, 32)
    change(factors.hidden, factors.weight, factors.bias)
    strata, _ = scan(backend, factors, whole_pool(40))
    assert_masses(strata, by_stratum(exact_scores(factors), 32))


@pytest.mark.parametrize("part", ["hidden", "weight", "bias"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("members", [None, torch.arange(3008).int()[None] % 3000])
def test_a_value_that_is_not_finite_spoils_q_and_no_id(backend, part, value, members):
    factors = random_factors(8, 3000, 12)
    getattr(factors, part).view(-1)[14] = value
    strata, _ = scan(backend, factors, whole_pool(8, 16, members=members))
    none = torch.zeros(8, 0, dtype=torch.long)
    chosen = backends.select(none, backend).choose(strata, 4, none, torch.tensor(1))
    assert ((chosen.ids >= -1) & (chosen.ids < 3000)).all()
    is_spoilt, expected = (
        chosen.log_q.isnan().any(1),
        ~exact_scores(factors).logsumexp(1).isfinite(),
    )
    assert expected.any()
    assert is_spoilt[expected].all()
    assert part != "hidden" or is_spoilt.tolist() == expected.tolist()


def draws_for_one_example(backend, scores, count, repeats, width=16):
    """Its draws, and for every class the Q and the group that a target there would get."""
    classes, kernels = torch.arange(len(scores)), backends.select(scores, backend)
    factors = Factors(
        hidden=torch.zeros(repeats, 1), weight=torch.zeros(len(scores), 1), bias=scores
    )
    asked = classes[torch.arange(repeats) % len(scores), None]
    strata, probed = scan(backend, factors, whole_pool(repeats, width, probes=asked))
    chosen = kernels.choose(strata, count, asked % width, torch.tensor(3))
    return chosen, (probed - chosen.log_scales)[classes, 0].exp(), chosen.groups[classes, 0]


@pytest.mark.parametrize("classes", [90, 2500])  # a stratum of the second comes in several runs
def test_each_class_is_drawn_as_often_as_its_q_says(backend, classes):
    scores, repeats = 2 * torch.randn(classes), 30_000
    scores[:2] += 9
    chosen, q, groups = draws_for_one_example(backend, scores, 6, repeats)
    assert (chosen.ids >= 0).all()
    assert torch.equal(groups[chosen.ids], torch.arange(6).expand(repeats, 6))
    torch.testing.assert_close(torch.zeros(6).index_add(0, groups, q), torch.ones(6))
    torch.testing.assert_close(chosen.log_q, q.log()[chosen.ids], rtol=0, atol=1e-3)
    counts = chosen.ids.flatten().bincount(minlength=classes)
    assert ((counts - repeats * q).abs() < 5 * (repeats * q).sqrt() + 3).all()


def test_the_groups_draw_independently(backend):
    chosen, q, groups = draws_for_one_example(backend, torch.randn(40), 2, 60_000)
    pairs = (40 * chosen.ids[:, 0] + chosen.ids[:, 1]).bincount(minlength=1600).view(40, 40)
    expected = 60_000 * torch.outer(q * (groups == 0), q * (groups == 1))
    cells = expected > 0
    chi_square = ((pairs - expected).square() / expected)[cells].sum()
    assert abs(chi_square - cells.sum()) < 5 * math.sqrt(2 * cells.sum())


def test_fewer_classes_than_groups_are_all_certain(backend):
    chosen, q, _ = draws_for_one_example(backend, torch.tensor([0.0, -30.0, 5.0]), 8, 5)
    assert chosen.ids.sort().values.unique(dim=0).tolist() == [[-1] * 5 + [0, 1, 2]]
    torch.testing.assert_close(q, torch.ones(3), rtol=1e-4, atol=0)  # û keeps 14 bits


def test_the_number_of_threads_changes_nothing():
    factors, found = random_factors(50, 9000, 20), []
    for threads in (2, 1):
        torch.set_num_threads(threads)
        found.append([vars(scan("numba", factors, whole_pool(50, width))[0]) for width in (16, 64)])
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("index", "cpu", "instruction"),
    [
        (0, "cascadelake", "vpdpbusd"),
        (1, "skylake-avx512", "vpmaddubsw"),
        (2, "alderlake", "vpdpbusd"),
        (3, "haswell", "vpmaddubsw"),
        (4, "neoverse-n1", "sdot"),
    ],
)
def test_the_products_compile_for_each_processor(index, cpu, instruction):
    kind, module = products.CHOICES[index], ir.Module()
    words = ir.VectorType(ir.IntType(32), kind.lanes)
    function = ir.Function(module, ir.FunctionType(words, [words] * 3), "dot")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(products.emit_dot(builder, kind, *function.args))
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    triple = f"{'aarch64' if instruction == 'sdot' else 'x86_64'}-unknown-linux-gnu"
    if triple.split("-")[0] != platform.machine():
        try:
            binding.Target.from_triple(triple)
        except RuntimeError:
            pytest.skip(f"this build of LLVM has no {triple}")
    machine = binding.Target.from_triple(triple).create_target_machine(cpu)
    assert instruction in machine.emit_assembly(binding.parse_assembly(str(module)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "features",
    [
        "+avx2,+fma,+avx512f,+avx512bw,+avx512dq,+avx512vl",
        "+avx2,+fma,+avxvnni",
        "+avx2,+fma",
        "+sse2",
    ],
)
def test_the_narrower_instructions_give_the_masses_too(features, tmp_path):
    if not set(features.split(",")) <= set(cpu_features().split(",")):
        pytest.skip("this processor cannot run them")
    narrower = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k"]
    command.append("numba and (those_of_the_strata or as_often_as or that_it_visits)")
    settings = os.environ | narrower | {"NUMBA_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(command, env=settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:]
