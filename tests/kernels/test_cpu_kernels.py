"""What is particular to the Numba kernels: their arithmetic, threads, sizes and cache."""

import gc
import os
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_near, batch_losses
from torch.fx.experimental.proxy_tensor import make_fx

import fewmax
from fewmax import Candidates, losses, samplers
from fewmax._kernels.cpu import aligned, jit, reductions, tiles, vector
from fewmax._kernels.cpu.ids import group_rows
from fewmax.functional import sampled_loss


@pytest.mark.parametrize(
    ("function", "truth", "inputs", "tolerance"),
    [
        (vector.exp_nonpositive, np.exp, np.linspace(-10, 0, 5001), 6e-7),
        (vector.exp_nonpositive, np.exp, np.linspace(-60, -10, 5001), 4e-6),
        (vector.log1p_unit, np.log1p, np.geomspace(1e-26, 1, 5001), 3e-7),
        (vector.tanh, np.tanh, np.linspace(-12, 12, 5001), 4e-7),
        (vector.tanh, np.tanh, np.array([1e-30, 1e-4, 1e30, -np.inf, np.inf, np.nan]), 4e-7),
    ],
)
def test_series_are_accurate(function, truth, inputs, tolerance):
    inputs = inputs.astype(np.float32)
    call = numba.njit(lambda x: function(x))  # Python cannot call a helper
    np.testing.assert_allclose(list(map(call, inputs)), truth(inputs.astype(float)), tolerance)


largest = numba.njit(lambda start, values: vector.largest(start, values))


@given(st.lists(st.floats(width=32, allow_nan=False), min_size=1, max_size=70))
def test_largest(values):
    values = np.array(values, np.float32)
    assert largest(values[0], values[1:]) == values.max()


@given(st.data(), st.sampled_from([1, 7, 2048, 2049, 2**22 + 1, 2**40]))
def test_rows_are_grouped_by_a_stable_sort(data, num_rows):
    ids = np.array(data.draw(st.lists(st.integers(0, num_rows - 1))) * 2, np.int64)
    groups = group_rows(ids, num_rows)
    distinct, counts = np.unique(ids, return_counts=True)
    np.testing.assert_array_equal(groups.rows, distinct)
    np.testing.assert_array_equal(np.diff(groups.bounds), counts)
    np.testing.assert_array_equal(groups.positions, np.argsort(ids, kind="stable"))


@given(st.lists(st.floats(-1e4, 1e4) | st.sampled_from([-np.inf, np.inf, np.nan]), min_size=2))
def test_log_sums(values):
    values = torch.tensor([values])
    log_sums = values[:, 0].clone()
    reductions.add_to_log_sums(log_sums, values[:, 1:])
    expected = values.double().logsumexp(1).float()
    torch.testing.assert_close(log_sums, expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("count", "size", "d"), [(3, 1, 1), (7, 65, 9), (203, 131, 269)])
@pytest.mark.parametrize("options", [{}, {"scale": 4, "cosine": True, "softcap": 2}])
def test_exact_scores_with_ragged_edges(count, size, d, dtype, options):
    head = fewmax.Head(d, size, loss=losses.Softmax(), dtype=dtype, **options).requires_grad_(False)
    hidden, weight, bias = torch.randn(count, d), head.weight.normal_(), head.bias.normal_()
    factors = [hidden.double(), weight.double()]
    if options:
        factors = [each / each.norm(dim=1, keepdim=True) for each in factors]
    scores = factors[0] @ factors[1].T
    scores = (2 * (4 * scores / 2).tanh() if options else scores) + bias.double()
    assert_near(head.log_partition(hidden), scores.logsumexp(1), 1e-6)
    assert_near(head.topk(hidden, size)[0], scores.log_softmax(1).sort(descending=True)[0], 1e-6)


def test_memory_is_recycled_only_once_nothing_holds_it():
    size = 3 * aligned.MIN_RECYCLED
    held = torch.from_numpy(aligned.recycled(3, size)[1])[:5].fill_(7)
    other = aligned.recycled(3, size)
    other[:], address = 0, other.ctypes.data
    assert held.eq(7).all()
    del other
    assert aligned.recycled(3, size - 1).ctypes.data == address


def test_unused_memory_is_bounded():
    arrays = [aligned.recycled(aligned.MAX_KEPT // 3) for _ in range(7)]
    arrays.clear()
    kept = sum(each.size for alike in aligned._unused.values() for each in alike)
    assert 0 < kept <= aligned.MAX_KEPT


def test_the_full_softmax_through_the_kernel_is_cross_entropy(monkeypatch):
    monkeypatch.setattr("fewmax._kernels.cpu.backend.MIN_SOFTMAX_SCORES", 1)
    monkeypatch.setattr(losses.Softmax, "__call__", None)
    head = fewmax.Head(19, 2 * tiles.DEPTH + 5, loss=losses.Softmax(), sparse=True)
    hidden, target = torch.randn(70, 19, requires_grad=True), torch.randint(500, (70,))
    target[::9], inputs = -100, [hidden, head.weight, head.bias]
    value = head(hidden, target)
    scores = torch.nn.functional.linear(*(each.double() for each in inputs))
    expected = torch.nn.functional.cross_entropy(scores, target)
    assert_near(value, expected, 1e-6)
    for pair in zip(
        *(torch.autograd.grad(each, inputs) for each in (value, expected)), strict=True
    ):
        assert not pair[0].is_sparse
        assert_near(*pair, 1e-6)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_the_full_softmax_takes_the_kernel_with_exclusions_too(monkeypatch, smoothing):
    head = fewmax.Head(19, 600, loss=losses.Softmax(), label_smoothing=smoothing)
    hidden, target = torch.randn(70, 19, requires_grad=True), torch.randint(600, (70,))
    exclude = torch.cat([torch.randint(600, (70, 200)), target[:, None]], 1)
    target[::9], exclude[:, ::7], inputs = -100, -100, [hidden, head.weight, head.bias]
    expected = head(hidden, target, exclude=exclude)  # from all scores, as the batch is small
    monkeypatch.setattr("fewmax._kernels.cpu.backend.MIN_SOFTMAX_SCORES", 1)
    monkeypatch.setattr("fewmax._core.loss.full.without_excluded", None)
    assert_near(value := head(hidden, target, exclude=exclude), expected, 1e-5)
    grads = (torch.autograd.grad(loss, inputs) for loss in (value, expected))
    for pair in zip(*grads, strict=True):
        assert_near(*pair, 1e-5)


@pytest.mark.filterwarnings("ignore")
def test_a_traced_topk_is_the_eager_one():
    head, hidden = fewmax.Head(4, 10).requires_grad_(False), torch.randn(3, 4)

    def best(hidden):
        return head.topk(hidden, 2)[0]

    assert_near(make_fx(best)(0 * hidden)(hidden), best(hidden))
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none
        assert_near(torch.jit.trace(best, 0 * hidden)(hidden), best(hidden))


def test_a_step_does_not_import_torchs_compiler():
    code = """
        import sys, torch, fewmax
        head = fewmax.Head(4, 10, sparse=True)
        optimizer = fewmax.optim.AdamW(head.parameters())
        head(torch.ones(2, 4), torch.arange(2)).backward()
        optimizer.step()
        optimizer.zero_grad()
        print("torch._dynamo" in sys.modules, head.weight.grad)
    """
    assert run_python(code) == "False None\n"


def loss_and_gradients(per_example, backend="numba", dtype=torch.float32):
    """On a problem with several blocks, tiles and panels each way, and ragged edges."""
    generator = torch.Generator().manual_seed(0)
    n, d, k = 503, tiles.DEPTH + 13, 2 * tiles.DEPTH + 5
    inputs = [torch.randn(shape, generator=generator) for shape in [(n, d), (900, d), (900,)]]
    hidden, weight, bias = inputs = [(0.3 * each).to(dtype).requires_grad_() for each in inputs]
    target = torch.randint(900, (n,), generator=generator)
    sampler = samplers.LogUniform(900, 21 if per_example else k, per_example=per_example)
    options = {"loss": losses.SampledSoftmax(0.1), "reduction": "sum", "backend": backend}
    candidates = sampler(target, generator=generator)
    value = sampled_loss(hidden, weight, target, candidates, bias=bias, **options)
    return value.detach(), *torch.autograd.grad(value, inputs)


@pytest.mark.parametrize("per_example", [False, True])
def test_a_large_problem_matches_float64(per_example):
    expected = loss_and_gradients(per_example, "torch", torch.float64)
    for pair in zip(loss_and_gradients(per_example), expected, strict=True):
        assert_near(*pair, 5e-6)


@pytest.mark.parametrize("per_example", [False, True])
@pytest.mark.parametrize("threads", [1, numba.config.NUMBA_NUM_THREADS + 1])
def test_any_thread_count(per_example, threads):
    expected, usual = loss_and_gradients(per_example), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        actual = loss_and_gradients(per_example)
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(usual)
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair, 1e-6)


def test_python_threads_can_share_the_kernels():
    expected = loss_and_gradients(False)
    with ThreadPoolExecutor(3) as pool:
        for actual in pool.map(loss_and_gradients, [False] * 3):
            torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("ids", [[0, 2**21], [[0, 2**21]]], ids=["shared", "per-example"])
def test_offsets_above_32_bits(ids):
    # Untouched pages of the table take no memory.
    table = np.zeros((2**21 + 2, 1024), np.float32)
    used = torch.tensor([0, 2**21, 2**21 + 1])
    small = (0.05 * torch.randn(3, 1024)).requires_grad_()
    table[used] = small.detach()
    weight, hidden = torch.nn.Parameter(torch.from_numpy(table)), torch.randn(1, 1024)
    ids, loss = torch.tensor(ids), losses.NCE()
    candidates = Candidates(ids, torch.zeros(ids.shape), torch.zeros(1))
    value = sampled_loss(
        hidden, weight, used[2:], candidates, loss=loss, sparse=True, backend="numba"
    )
    value.backward()
    fewmax.optim.RowAdagrad([weight], 0.1).step()

    renumbered = Candidates(torch.arange(2), torch.zeros(2), torch.zeros(1))
    expected = batch_losses(loss, hidden, small, None, torch.tensor([2]), renumbered)[0]
    (grad,) = torch.autograd.grad(expected, small)
    assert_near(value, expected)
    assert_near(weight[used], small - 0.1 * grad / grad.square().mean(1, keepdim=True).sqrt())


def run_python(code, **environment):
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def copy_of_the_package(folder):
    source = Path(fewmax.__file__).parent
    return shutil.copytree(source, folder / "fewmax", ignore=lambda *_: ["__pycache__"])


@pytest.mark.parametrize("collects", [True, False])
def test_compiling_leaves_the_garbage_collector_as_it_was(collects):
    (gc.enable if collects else gc.disable)()
    try:
        broken = jit.helper(lambda: open("a file"))  # noqa: PTH123, SIM115
        with pytest.raises(numba.TypingError):
            numba.njit(lambda: broken())()
        assert gc.isenabled() == collects
    finally:
        gc.enable()


@pytest.mark.slow
def test_kernels_load_from_disk_and_leave_torchs_threads_alone():
    code = """
        import torch, fewmax
        torch.set_num_threads(1)
        head = fewmax.Head(4, 10, sampler=fewmax.samplers.Uniform(10, 10))
        head(torch.ones(2, 4), torch.arange(2)).backward()
        assert torch.get_num_threads() == 1
    """
    run_python(code)
    output = run_python(code, NUMBA_DEBUG_CACHE="1")
    assert any("data loaded" in line and "shared_losses" in line for line in output.splitlines())
    assert "data saved" not in output


@pytest.mark.slow
def test_an_install_with_nowhere_to_cache_works(tmp_path):
    # Files in the folders' places, since permissions do not stop root.
    package = copy_of_the_package(tmp_path)
    (package / "_kernels/cpu/__pycache__").touch()
    blocked = str(package / "py.typed")
    code = f"""
        import torch, fewmax
        assert fewmax.__file__.startswith({str(package)!r})
        print(len(fewmax.samplers.Uniform(10, 3)(torch.tensor([1])).ids))
    """
    places = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], blocked)
    assert run_python(code, PYTHONPATH=str(tmp_path), **places) == "3\n"


def test_the_other_tile_shape_and_the_fallback_thread_pool(tmp_path):
    """That of AVX-512 or not, on generic code that runs anywhere, and without OpenMP."""
    code = f"""
        from fewmax._kernels.cpu import tiles
        assert tiles.IS_WIDE != {tiles.IS_WIDE}
        import test_cpu_kernels, torch
        test_cpu_kernels.test_exact_scores_with_ragged_edges(203, 131, 269, torch.float32, {{}})
        test_cpu_kernels.test_a_large_problem_matches_float64(per_example=False)
        test_cpu_kernels.test_python_threads_can_share_the_kernels()
        import numba
        print(numba.threading_layer())
    """
    output = run_python(
        code,
        PYTHONPATH=os.pathsep.join(sys.path),
        NUMBA_CACHE_DIR=str(tmp_path),
        NUMBA_CPU_NAME="generic",
        # fewmax sees the first, and LLVM the last.
        NUMBA_CPU_FEATURES="-avx512f" if tiles.IS_WIDE else "+avx512f,-avx512f",
        NUMBA_THREADING_LAYER="workqueue",
    )
    assert output == "workqueue\n"


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_can_train():
    loss_and_gradients(False)
    code = """
        import os, torch, fewmax
        torch.set_num_threads(1)
        head = fewmax.Head(4, 10, sparse=True)
        optimizer = fewmax.optim.AdamW(head.parameters())
        def step():
            head(torch.ones(2, 4), torch.arange(2)).backward()
            optimizer.step()
        step()
        if os.fork() == 0:
            step()
            os._exit(0)
        print(os.wait()[1])
    """
    assert run_python(code) == "0\n"


def test_an_edit_recompiles_only_the_kernels_that_import_the_file(tmp_path):
    package = copy_of_the_package(tmp_path)
    (package / "probes").mkdir()
    (package / "probes/middle.py").write_text(
        "from fewmax._kernels.cpu import jit, vector\n"
        "@jit.helper\n"
        "def power(x): return vector.exp_nonpositive(x)\n"
    )
    (package / "probes/outer.py").write_text(
        "from fewmax._kernels.cpu.jit import serial\n"
        "from fewmax.probes.middle import (\n    power,\n)\n"
        "@serial\n"
        "def is_positive(x): return power(x) > 0\n"
    )
    code = """
        import numpy as np
        from fewmax.probes.outer import is_positive
        print(is_positive(np.float32(-30)), len(is_positive.stats.cache_hits))
    """
    assert run_python(code, PYTHONPATH=str(tmp_path)) == "True 0\n"
    with (package / "_kernels/cpu/updates.py").open("a") as unrelated:
        unrelated.write("# an edit\n")
    assert run_python(code, PYTHONPATH=str(tmp_path)) == "True 1\n"
    helper = package / "_kernels/cpu/vector.py"
    helper.write_bytes(helper.read_bytes().replace(b"EXP_FLOOR = -60", b"EXP_FLOOR = -9"))
    assert run_python(code, PYTHONPATH=str(tmp_path)) == "False 0\n"
