"""Each private name of torch or Numba still means what `_compat` takes it to mean."""

import os
import re
import warnings
from pathlib import Path

import numba
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fewmax
from fewmax import _compat
from fewmax._kernels.cpu import reductions

PRIVATE = re.compile(
    r"(torch|numba)(\.\w+)*\._(?!_)\w+|numba\.core\.(?!event|cgutils)"
    r"|\._(indices|values|version|base|buffers|parameters|modules|forward_\w*hooks|get_active\w+)\b"
)


def test_no_other_file_uses_a_private_name():
    assert PRIVATE.search("torch._C._is_tracing()")
    found = [
        f"{path.name}: {match[0]}"
        for path in Path(fewmax.__file__).parent.rglob("*.py")
        if path.name != "_compat.py"
        for match in PRIVATE.finditer(path.read_text("utf-8"))
    ]
    assert not found


def test_numbas_options():
    def code(**options):
        function = numba.njit("float64[:](float64[:])", **options)(lambda values: values)
        return function.inspect_llvm(function.signatures[0])

    lean = code(**_compat.NO_REFERENCE_COUNTS, **_compat.NO_PYTHON_WRAPPER, **_compat.NO_C_WRAPPER)
    for word in ("call void @NRT_incref", "cpython", "cfunc"):
        assert word in code()
        assert word not in lean


def test_a_link_only_function_has_no_machine_code_but_runs_inside_its_caller():
    options = {"pipeline_class": _compat.quick_compiler(True), **_compat.NO_PYTHON_WRAPPER}
    double = numba.njit(lambda x: 2 * x, **options, **_compat.NO_C_WRAPPER)
    assert numba.njit(lambda x: double(x) + 1)(20) == 41
    (compiled,) = double.overloads.values()
    assert compiled.fndesc.mangled_name + ":" not in compiled.library.get_asm_str()


def test_cpu_features_are_those_that_numba_is_told(monkeypatch):
    assert "+" in _compat.cpu_features()
    monkeypatch.setattr(numba.config, "CPU_FEATURES", "+avx2")
    assert _compat.cpu_features() == "+avx2"


def test_an_emitted_call_reaches_its_kernel():
    log_sums = torch.zeros(3)
    reductions.add_to_log_sums(log_sums, torch.zeros(3, 4))
    assert log_sums.exp().tolist() == pytest.approx([5] * 3)


def test_transforms_and_recorders_are_seen():
    seen = []

    def look(x):
        seen.append((_compat.is_transforming(), _compat.is_recording()))
        return x.sum()

    look(torch.ones(1))
    torch.func.grad(look)(torch.ones(1))
    with FlopCounterMode(display=False):
        look(torch.ones(1))
    assert seen == [(False, False), (True, False), (False, True)]
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none
        with warnings.catch_warnings(action="ignore"):
            torch.jit.trace(look, torch.ones(1), check_trace=False)
        assert seen[3:] == [(False, True)]


@pytest.fixture
def without_private_names(monkeypatch):
    monkeypatch.setattr(_compat, "_find", lambda path: None)


@pytest.mark.usefixtures("without_private_names")
def test_names_that_only_save_time_may_go():
    test_a_function_stays_uncompiled_under_the_compiler()
    assert _compat.is_recording()  # the answers that are safe, and only slower
    assert not _compat.owns_values(torch.ones(1))


@pytest.mark.usefixtures("without_private_names")
@pytest.mark.parametrize(
    "name", ["active_ddp", "is_transforming", "backward_pass_id", "check_module_hooks"]
)
def test_a_name_without_an_equivalent_is_missed_loudly(name):
    with pytest.raises(RuntimeError, match=r"fewmax needs torch's .* install an earlier torch"):
        getattr(_compat, name)()


def test_numbas_own_compiler_stands_in(monkeypatch):
    monkeypatch.delattr("numba.core.codegen.JITCodeLibrary")
    assert _compat.quick_compiler.__wrapped__(True) is numba.core.compiler.Compiler


def test_an_assertion_and_a_shared_addition():
    _compat.assert_on_device(torch.tensor(True), "holds")
    with pytest.raises(RuntimeError, match="fails"):
        _compat.assert_on_device(torch.tensor(False), "fails")
    counts = [torch.tensor(2**60), torch.tensor(0)]
    _compat.add_to_each(counts, [2**41 + 1] * 2)
    assert [int(each) for each in counts] == [2**60 + 2**41 + 1, 2**41 + 1]


@pytest.mark.filterwarnings("error")
def test_a_sparse_tensor_keeps_its_repeats_and_its_memory():
    rows, values = torch.tensor([2, 0, 2]), torch.tensor([[1.0], [2], [4]])
    grad = _compat.row_sparse(rows, values, (3, 1), merged=False)
    assert grad.to_dense().tolist() == [[2], [0], [5]]
    assert [each.data_ptr() for each in _compat.sparse_parts(grad)] == [
        rows.data_ptr(),
        values.data_ptr(),
    ]


def test_scaling_of_several_tensors():
    tensors = [torch.tensor([3.0, 4.0]), torch.tensor([[-1.0]])]
    _compat.scale_each(tensors, torch.tensor(2.0))
    assert [each.tolist() for each in tensors] == [[6, 8], [[-2]]]


def test_values_are_owned_only_while_nothing_else_holds_their_memory():
    values = torch.ones(2, 1)
    grad = _compat.row_sparse(torch.tensor([1, 1]), values, (3, 1), merged=False)
    assert not _compat.owns_values(own := _compat.sparse_parts(grad)[1])
    del values
    assert _compat.owns_values(own)


def test_views_and_writes():
    parameter = nn.Parameter(torch.zeros(3))
    assert _compat.view_base(parameter[1:]) is _compat.view_base(parameter) is parameter
    before = _compat.write_count(parameter)
    parameter.detach()[0] = 1
    assert _compat.write_count(parameter) > before


def test_a_modules_insides():
    outer = nn.Sequential(module := nn.BatchNorm1d(2))
    parameters, buffers = _compat.own_parameters(module), _compat.own_buffers(module)
    module.weight, module.running_mean = nn.Parameter(torch.ones(2)), torch.ones(2)
    assert parameters["weight"] is module.weight
    assert buffers["running_mean"] is module.running_mean
    assert _compat.state_metadata(outer.state_dict(), "0.") == {"version": 2}
    assert _compat.uncompiled(torch.compile(module, backend="eager")) is module
    assert _compat.uncompiled(module) is None
    for register in (module.register_forward_hook, module.register_forward_pre_hook):
        assert not _compat.forward_hooks(module)
        with register(print):
            assert _compat.forward_hooks(module) == [print]


def test_the_running_ddp_is_seen():
    layer, seen = nn.Linear(1, 1), []
    layer.register_forward_hook(lambda *_: seen.append(_compat.active_ddp()))
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        (wrapped := nn.parallel.DistributedDataParallel(layer))(torch.ones(1))
    finally:
        torch.distributed.destroy_process_group()
    layer(torch.ones(1))
    assert seen == [wrapped, None]


def test_backward_passes_are_told_apart_and_end_with_the_callback():
    x, events = torch.ones(1, requires_grad=True), []

    def notice(_):
        _compat.after_backward(lambda: events.append(float(x.grad)))
        events.append(_compat.backward_pass_id())

    x.register_hook(notice)
    for _ in range(2):
        x.sum().backward()
    assert events[1::2] == [1, 2]
    assert len({-1, *events[::2]}) == 3
    assert _compat.backward_pass_id() == -1


def test_a_function_stays_uncompiled_under_the_compiler():
    is_compiling = _compat.never_compiled(lambda x: x + torch.compiler.is_compiling())
    assert torch.compile(lambda x: is_compiling(x + 1), backend="eager")(torch.zeros(())) == 1


def test_a_marked_function_is_a_constant_to_the_compiler():
    constant = _compat.constant_for_compiler(lambda: os.getpid() > 0)
    assert (
        torch.compile(lambda x: x + constant(), backend="eager", fullgraph=True)(torch.ones(()))
        == 2
    )
