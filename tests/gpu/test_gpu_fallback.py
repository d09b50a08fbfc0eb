"""`backend="auto"` gives right results where the kernels are missing, broken or not wanted."""

import copy
import sys
import threading

import pytest
import torch
from reference import assert_near
from reference_scores import OPTIONS

from fewmax import Head, losses, samplers
from fewmax._kernels.gpu import self_check
from fewmax.optim import AdamW, clip_grad_norm_

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")  # the interpreter's NumPy


@pytest.fixture(autouse=True)
def _first_use(monkeypatch):
    monkeypatch.setattr(self_check, "_faults", {})
    monkeypatch.setattr("fewmax._kernels.gpu.launch._builds", {})


def assert_trains_rightly(device):
    exact = Head(6, 20, loss=losses.NCE(), sampler=samplers.Uniform(20, 20), sparse=True).double()
    hidden, target, results = torch.randn(4, 6), torch.tensor([1, -100, 7, 7]), []
    for head in (copy.deepcopy(exact).to(device, torch.float32), exact):
        inputs = hidden.to(head.weight), target.to(head.weight.device)
        optimizer = AdamW(head.parameters(), lr=0.1, eps=0.01)
        for _ in range(2):
            optimizer.zero_grad()
            head(*inputs).backward()
            clip_grad_norm_(head.parameters(), 1.0)
            optimizer.step()
        results.append(head.nll(*inputs))
    assert_near(*results)


@pytest.mark.slow
def test_without_triton(device, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(RuntimeWarning, match="Triton cannot be imported"):
        assert_trains_rightly(device)
    head = Head(6, 20, backend="triton", device=device)
    with pytest.raises(
        ValueError, match="'triton' does not support this: Triton cannot be imported"
    ):
        head(torch.ones(2, 6, device=device), torch.arange(2, device=device))


def test_when_no_kernel_builds(device, monkeypatch):
    def fail(kernel, grid):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr("triton.runtime.jit.KernelInterface.__getitem__", fail)
    with pytest.warns(RuntimeWarning, match="Failed to find C compiler") as caught:
        assert_trains_rightly(device)
    for kernels in ("draw", "loss", "merge", "update"):
        assert any(f"the {kernels} kernels failed" in str(each.message) for each in caught)


@pytest.mark.parametrize(
    ("kernel", "checks"),
    [
        ("shared._spread_upstream", {"loss"}),
        ("merge._merge", {"merge", "update"}),
        ("updates._update", {"update"}),
    ],
)
def test_when_a_kernel_gives_a_wrong_answer(device, monkeypatch, kernel, checks):
    class Spoiled:
        def __getitem__(self, grid):
            def run(*arguments, **options):
                if kernel.startswith("merge"):
                    arguments[2].fill_(-1)

            return run

    monkeypatch.setattr(f"fewmax._kernels.gpu.{kernel}", Spoiled())
    with pytest.warns(RuntimeWarning, match="wrong answer"):
        assert_trains_rightly(device)
    assert {key[0] for key, fault in self_check._faults.items() if fault} == checks


def test_deterministic_algorithms_take_the_plain_path(device):
    head = Head(6, 20, backend="triton", device=device)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert_trains_rightly(device)
        assert {key[0] for key in self_check._faults} == {"draw"}
        with pytest.raises(ValueError, match="deterministic"):
            head(torch.ones(2, 6, device=device), torch.arange(2, device=device))
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_cpu_tensor_is_refused_outside_the_interpreter(monkeypatch):
    monkeypatch.setattr(self_check, "is_interpreting", lambda: False)
    with pytest.raises(ValueError, match="needs a GPU, or TRITON_INTERPRET=1"):
        Head(6, 20, backend="triton")(torch.ones(2, 6), torch.arange(2))


@pytest.fixture
def builds(monkeypatch):
    """Triton's keys of the builds that were launched: by the checks, and by the caller."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime import jit

    checked, used, select = set(), set(), jit.KernelInterface.__getitem__
    backend = make_backend(GPUTarget("cuda", 90, 32))

    def recording(kernel, grid):
        is_real = isinstance(kernel, jit.JITFunction)
        real = kernel if is_real else jit.JITFunction(kernel.fn, **kernel.kwargs)
        bind = jit.create_function_from_signature(real.signature, real.params, backend)

        def run(*arguments, **options):
            seen = checked if "ThreadPool" in threading.current_thread().name else used
            seen.add((kernel.fn.__name__, str(bind(*arguments, **options)[1:])))
            select(kernel, grid)(*arguments, **options)

        return run

    monkeypatch.setattr(jit.KernelInterface, "__getitem__", recording)
    return checked, used


@pytest.mark.parametrize(
    ("k", "per_example", "reduction", "frozen"),
    [
        (1, False, "sum", None),
        (13, True, "none", "weight"),
        (48, False, "none", "hidden"),
        (50, False, "mean", "bias"),
        (32, True, "sum", None),
        (181, False, "mean", None),
    ],
)
def test_the_checks_build_what_then_runs(
    device, builds, monkeypatch, k, per_example, reduction, frozen
):
    monkeypatch.setattr("fewmax._kernels.gpu.score_grads.MAX_BLOCK", 64)
    monkeypatch.setattr("fewmax._kernels.gpu.backend.LARGEST_CHECKED_DRAW", 128)
    sampler = samplers.Uniform(20, k, per_example=per_example, draw="independent")
    loss = losses.NCE() if k == 50 else losses.SampledSoftmax(remove_hits=True)
    head = Head(1, 20, loss=loss, sampler=sampler, sparse=True, reduction=reduction, device=device)
    hidden, target = torch.randn(3, 1, device=device), torch.tensor([1, -100, 7], device=device)
    for name, leaf in [("hidden", hidden), *head.named_parameters()]:
        leaf.requires_grad_(name != frozen)
    head(hidden, target).sum().backward()
    clip_grad_norm_(head.parameters(), 1.0)
    AdamW(head.parameters(), torch.tensor(0.1, device=device) if frozen else 0.1).step()
    checked, used = builds
    assert {"_scores_to_grads", "_update"} <= {name for name, _ in used}
    assert not used - checked


@pytest.mark.parametrize(
    ("options", "per_example", "shape"),
    [
        (OPTIONS[0], False, (3,)),
        (OPTIONS[1] | OPTIONS[2], True, (3,)),
        (OPTIONS[1], False, (3, 2)),
    ],
)
def test_the_checks_build_what_score_options_and_lists_run(
    device, builds, options, per_example, shape
):
    sampler = samplers.Uniform(20, 5, per_example=per_example)
    head = Head(3, 20, sampler=sampler, sparse=True, device=device, **options)
    hidden = torch.randn(3, 3, device=device, requires_grad=True)
    head(hidden, torch.randint(20, shape, device=device)).backward()
    checked, used = builds
    assert ("_score_pairs" in {name for name, _ in used}) == (per_example or len(shape) > 1)
    assert used <= checked


def screened_loss(device, size=20, **options):
    """With a candidate for every class, and the cross-entropy that it then equals."""
    sampler = samplers.HardNegatives(samplers.Uniform(size, 4), num_hard=32)
    head = Head(3, size, sampler=sampler, device=device, **options)
    hidden, target = torch.randn(3, 3, device=device), torch.tensor([1, -100, 7], device=device)
    return head(hidden, target), head.nll(hidden, target, reduction="mean")


@pytest.mark.parametrize(
    "options", [{}, {"loss": losses.NCE(), "cosine": True, "scale": 2, "softcap": 3, "bias": False}]
)
def test_the_checks_build_what_screening_runs(device, builds, options):
    screened_loss(device, **options)
    checked, used = builds
    assert {"_scan", "_choose"} <= {name for name, _ in used}
    assert used <= checked


@pytest.mark.parametrize(
    ("kernel", "check"), [("scan._merge_parts", "scan"), ("choice._choose", "choose")]
)
@pytest.mark.filterwarnings("ignore:invalid value encountered")
def test_when_screening_gives_a_wrong_answer(device, monkeypatch, kernel, check):
    class Spoiled:
        def __getitem__(self, grid):
            return lambda *given, **options: [x.zero_() for x in given if torch.is_tensor(x)]

    monkeypatch.setattr(f"fewmax._kernels.gpu.{kernel}", Spoiled())
    with pytest.warns(RuntimeWarning, match=f"the {check} kernels failed"):
        assert_near(*screened_loss(device))
