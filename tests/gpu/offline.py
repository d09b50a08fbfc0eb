"""Compile the kernels that a piece of code launches, for a card that is not there.

    python tests/gpu/offline.py 90

It needs a process without `TRITON_INTERPRET`. Meta tensors give it real sizes at no cost.
"""

import contextlib
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from fewmax import Candidates, losses
from fewmax._compat import row_sparse
from fewmax._kernels.gpu import backend, choice, draw, merge, scan, updates
from fewmax._kernels.problem import Factors, Problem
from fewmax._kernels.reference.backend import AliasTables
from fewmax._kernels.reference.scores import ScoreTransform
from fewmax._kernels.reference.updates import Update
from fewmax._kernels.strata import Pool
from fewmax.losses.base import fused_formula
from fewmax.vectors.training.gpu import word2vec

MAX_SHARED_BYTES = 99 * 1024  # what consumer cards give a program; only a launch would check it
MAX_SPILLED_BYTES = 128


@contextlib.contextmanager
def compiling(capability):
    """Yields the list of compiled kernels, one for each launch."""
    compiled, run = [], triton.JITFunction.run
    card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # Triton keeps its builds by device
        get_current_stream=lambda device: 0,
    )

    def build_only(kernel, *values, warmup, **options):
        compiled.append(run(kernel, *values, warmup=True, **options))

    with (
        mock.patch.object(type(triton.runtime.driver), "active", card),
        mock.patch.object(triton.JITFunction, "run", build_only),
        torch.device("meta"),
    ):
        yield compiled


def resources(kernel):
    """A thread's registers, and the bytes of stack that it spills to."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    return tuple(int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))


def leaf(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def loss_step(
    loss, n, d, classes, k, dtype, per_example=False, bias=True, reduction="mean", **options
):
    """Forward and backward, with `dtype` for hidden and the products."""
    hidden, weight = leaf(n, d, dtype=dtype), leaf(classes, d)
    target, ids = torch.empty(n).long(), torch.empty((n, k) if per_example else k).long()
    removed = torch.empty(n, k).bool() if n < 999 else None
    candidates = Candidates(ids, ids.float(), target.float(), target, removed)
    log_z = target.float() if loss.log_z else None
    problem = Problem(
        hidden=hidden,
        weight=weight,
        bias=leaf(classes) if bias else None,
        log_z=log_z,
        target=target,
        candidates=candidates,
        loss=loss,
        formula=fused_formula(loss),
        ignore_index=-100,
        reduction=reduction,
        sparse=bias or n > 999,
        **options,
    )
    value = backend.kernel_loss(problem, dtype)
    torch.autograd.grad(value.sum(), [hidden, weight, problem.bias][: 2 + bias])


def update_step(rule, shape, dtype=torch.float32, sparse=True, scaled=False, stochastic=False):
    parameter, number = torch.empty(shape, dtype=dtype), torch.empty(())
    moments = {"exp_avg": parameter.float(), "exp_avg_sq": parameter.float()}
    sums = {"sum" if rule == "adagrad" else "row_avg_sq": torch.empty(shape[:1])}
    state, grad = moments if rule == "adamw" else sums, parameter
    state["step"] = number.long()
    if dtype != torch.float32 and not stochastic:
        state["low_bits"] = parameter.short()
    if sparse:
        marks = torch.empty(shape[:1], dtype=torch.int32 if rule == "rowadam" else torch.long)
        state["last_step"] = state["last_decay"] = marks
        state["decay"] = state["step"]
        rows, values = torch.empty(1, 999).long(), parameter.new_empty(999, *shape[1:])
        grad = torch.sparse_coo_tensor(rows, values, shape, check_invariants=False)
    group = {"lr": number if scaled else 1, "betas": (0, 0.999), "eps": 1e-8, "weight_decay": 0}
    scaling = {"grad_scale": number, "found_inf": number} if scaled else {}
    updates.update_rows(
        [Update(rule=rule, parameter=parameter, grad=grad, state=state, group=group, **scaling)]
    )


def merge_step(dim):
    """A table and its bias."""
    rows, shapes = torch.empty(999).long(), [(10**7, dim), (10**7,)]
    values = [torch.empty(999, *shape[1:]) for shape in shapes]
    merge.merge_rows(
        [row_sparse(rows, *each, merged=False) for each in zip(values, shapes, strict=True)]
    )


def draw_step(stratified):
    ids = torch.empty(1000).long()
    tables = AliasTables(
        slot_classes=ids.int(),
        slot_thresholds=ids,
        stratum_bounds=ids,
        class_log_q=ids.float(),
        class_strata=ids.int(),
    )
    draw.draw(ids.view(2, -1), ids, tables, stratified)


def screening_step(n, d, classes, dtype, skipped=1, probes=0, retires=False, transform=None):
    hidden, weight = torch.empty(n, d, dtype=dtype), torch.empty(classes, d)
    visits, gone, asked = (torch.empty(n, *tail).long() for tail in ([1], [skipped], [probes]))
    retired, seed = torch.empty(classes).bool() if retires else None, torch.empty(()).long()
    factors = Factors(hidden=hidden, weight=weight, bias=torch.empty(classes), transform=transform)
    strata, _ = scan.scan(
        factors, Pool(width=256, visits=visits, skipped=gone, probes=asked, retired=retired), seed
    )
    choice.choose(strata, 32, asked, seed)


def word2vec_step(dim, is_cbow, has_offsets):
    table, numbers, ids = torch.empty(10**7, dim), torch.empty(10**7), torch.empty(999).int()
    offsets = numbers if has_offsets else None
    model = word2vec.Model(table, table, numbers, numbers, offsets, ids.long())
    plan = word2vec.Plan(tiles=19, centres=54, margin=5, samples=5.0, first_rate=0.1, last_rate=0.1)
    word2vec.train_tiles(model, word2vec.Text(ids, ids, ids), plan, numbers.double(), is_cbow, 132)


def usual_steps():
    """The common losses at the benchmarks' size."""
    for loss in (losses.SampledSoftmax(), losses.SampledSoftmax(remove_hits=True), losses.NCE()):
        loss_step(loss, 8192, 512, 10**7, 8192, torch.bfloat16, bias=False)
    for dim in (64, 512):
        screening_step(8192, dim, 10**6, torch.bfloat16)


def every_kernel():
    """Rarer options, tables past 2³¹ numbers, sizes of one, and sizes past a block."""
    half, brain, single = torch.float16, torch.bfloat16, torch.float32
    loss_step(losses.SampledSoftmax(remove_hits=True), 100, 1100, 3 * 10**9, 9000, half)
    loss_step(losses.NCE(log_z=1), 1, 1, 1, 1, single, reduction="none")
    loss_step(losses.SampledSoftmax(), 25_600, 128, 10**6, 256, single, per_example=True)
    loss_step(losses.NCE(log_z=1), 3, 5000, 3 * 10**9, 1, brain, per_example=True)
    loss_step(losses.GBCE(), 3, 1, 9, 5, half, True, bias=False, reduction="sum")
    for dim in (64, 512, 4096):
        options = ScoreTransform(scale=30.0, softcap=20.0, cosine=True)
        loss_step(losses.ImportanceSampling(), 8192, dim, 10**7, 32, brain, True, transform=options)
    for rule in ("adamw", "adagrad", "rowadam"):
        update_step(rule, (10**7, 64), brain, stochastic=True)
        update_step(rule, (10**7, 512))
        update_step(rule, (10**7, 64), half)
        update_step(rule, (8, 28672, 4096), brain, sparse=rule == "rowadam")
        update_step(rule, (1,), brain, sparse=rule == "adamw", scaled=True)
    merge_step(512)
    draw_step(stratified=True)
    draw_step(stratified=False)
    screening_step(1, 1, 1, half, skipped=0, probes=1)
    for dim in (128, 1100):
        options = ScoreTransform(scale=30.0, softcap=20.0, cosine=True, inner_bias=True)
        screening_step(1024, dim, 4 * 10**6, single, 50, 3, retires=True, transform=options)
    word2vec_step(112, is_cbow=False, has_offsets=False)
    word2vec_step(304, is_cbow=True, has_offsets=True)


if __name__ == "__main__":
    with compiling(int(sys.argv[1])) as built:
        usual_steps()
        usual = set(built)
        every_kernel()
    for kernel in built:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= MAX_SHARED_BYTES, (kernel.name, kernel.metadata.shared)
        registers, spilled = resources(kernel)
        assert spilled <= (0 if kernel in usual else MAX_SPILLED_BYTES), (kernel.name, spilled)
        assert kernel.metadata.enable_fp_fusion, kernel.name
        target = re.search(r"\.target (\w+)", kernel.asm["ptx"])[1]
        print(kernel.name, target, f"{registers} registers, {spilled} bytes spilled")
