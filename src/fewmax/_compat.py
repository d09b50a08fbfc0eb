"""Every use of a private name of torch or Numba, with its reason. Each has a test.

Functions import torch or Numba themselves: word vectors need only Numba, and `--help` neither.
Where a name is gone, its use raises an error that says so, unless it only saves time.
"""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from importlib import import_module
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, TypeVar

if TYPE_CHECKING:
    from torch import Tensor, nn

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Numba's options for a function that counts no references, and for one that Python never calls.
# Threads would fight over the counts, and each wrapper takes time to compile.
NO_REFERENCE_COUNTS = {"_nrt": False}
NO_PYTHON_WRAPPER, NO_C_WRAPPER = {"no_cpython_wrapper": True}, {"no_cfunc_wrapper": True}
# A module's attribute with the names that DDP must leave alone. No public option does that.
DDP_IGNORED = "_ddp_params_and_buffers_to_ignore"
# The method by which `nn.DataParallel` copies a module. No hook tells a module that it is copied.
REPLICATE = "_replicate_for_data_parallel"
# Methods of `nn.Module` that fewmax overrides. After a change of name, torch would skip them.
_MODULE_HOOKS = (REPLICATE, "_apply", "_save_to_state_dict", "_load_from_state_dict")
# Functions of torch that are used as they are, under a plain name.
_TORCH_FUNCTIONS = {
    # Whether a `torch.func` transform is running, whose tensors have no memory of their own.
    "is_transforming": "_C._are_functorch_transforms_active",
    "assert_on_device": "_assert_async",  # without host-device synchronisation
    # One launch for a list of tensors. The public functions sort them first, or refuse sparse ones.
    "add_to_each": "_foreach_add_",
    "scale_each": "_foreach_mul_",
    # `F.cross_entropy` without its Python, which is a twentieth of a tiny step.
    "cross_entropy": "_C._nn.cross_entropy_loss",
    # The `DistributedDataParallel` that is running. A module cannot see its parent.
    "active_ddp": "nn.parallel.DistributedDataParallel._get_active_ddp_module",
    # −1 outside a backward pass. It tells one pass from another, and a recomputation.
    "backward_pass_id": "_C._current_graph_task_id",
    # Runs a callback at the end of this backward pass, after DDP's own collectives.
    "after_backward": "autograd.Variable._execution_engine.queue_callback",
}


def __getattr__(name: str) -> Any:
    if name not in _TORCH_FUNCTIONS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    path = _TORCH_FUNCTIONS[name]
    return _find(path) or (lambda *_: refuse_torch(path))


@functools.cache
def _find(path: str) -> Any:
    """The attribute of torch at this dotted path, or None."""
    try:
        return attrgetter(path)(import_module("torch"))
    except AttributeError:
        return None


def refuse_torch(name: str) -> NoReturn:
    raise RuntimeError(
        f"fewmax needs torch's {name}, which has changed in torch "
        f"{import_module('torch').__version__}; upgrade fewmax, or install an earlier torch"
    )


def check_module_hooks() -> None:
    for name in _MODULE_HOOKS:
        if not _find(f"nn.Module.{name}"):
            refuse_torch(f"nn.Module.{name}")


def fork_between_compilations() -> None:
    """A child that is forked while another thread compiles would wait for Numba's lock for ever."""
    with suppress(ImportError):
        from numba.core.compiler_lock import global_compiler_lock

        hold_across_forks(global_compiler_lock)


def hold_across_forks(lock: Any) -> None:
    """A fork waits for this reentrant lock, so the child gets it free, and what it guards whole."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )


def cpu_features() -> str:
    """The CPU features that Numba compiles for. They set the width of SIMD code."""
    from numba import config
    from numba.core.codegen import get_host_cpu_features

    return get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def emit_call(context: Any, builder: Any, kernel: Any, signature: Any, arguments: Any) -> None:
    """Emit a direct call of a compiled kernel, so that one parallel loop can serve all kernels."""
    compiled = kernel.dispatcher.overloads[signature.args]
    context.add_linking_libs([compiled.library])
    context.call_internal_no_propagate(builder, compiled.fndesc, signature, arguments)


@functools.cache
def quick_compiler(is_link_only: bool) -> type:
    """Numba's compiler, less the work that it repeats, which is a third of a first call's wait.

    It optimises and assembles each function by itself, and again in every caller up the chain. A
    function that `is_link_only` becomes machine code only as a part of its callers.
    """
    from numba.core import codegen
    from numba.core.compiler import Compiler

    base: Any = getattr(codegen, "JITCodeLibrary", None)
    methods = ("_optimize_functions", "_optimize_final_module", "_get_module_for_linking")
    if not all(hasattr(base, name) for name in methods):
        return Compiler

    class Library(base):  # type: ignore[misc]
        def _optimize_functions(self, module: Any) -> None:
            module.data_layout = self._final_module.data_layout

        def _optimize_final_module(self) -> None:
            if not is_link_only:
                return super()._optimize_final_module()
            self._finalized = True
            self._get_module_for_linking()  # keeps a copy, for the callers
            self._finalized = False
            for function in self._final_module.functions:
                if not function.is_declaration:
                    function.linkage = "available_externally"  # LLVM emits nothing for it

    class QuickCompiler(Compiler):  # type: ignore[misc]
        def define_pipelines(self) -> Any:
            state = self.state
            state.library = Library(state.targetctx.codegen(), state.func_id.func_qualname)
            state.library.enable_object_caching()
            return super().define_pipelines()

    return QuickCompiler


def is_recording() -> bool:
    """Whether a tracer or a dispatch mode is active, which would miss a write through NumPy."""
    is_tracing, count_modes = _find("_C._is_tracing"), _find("_C._len_torch_dispatch_stack")
    return bool(count_modes is None or count_modes() or (is_tracing and is_tracing()))


def wrap_total_norm(wrapper: Callable[..., "Tensor"]) -> None:
    """Make `get_total_norm`, which has no hook, call `wrapper(stock_function, *arguments)`.

    The function inside its `no_grad` decorator is replaced, so names imported earlier follow too.
    """
    utils = import_module("torch").nn.utils
    stock = getattr(utils.get_total_norm, "__wrapped__", None)
    cells = [cell for cell in utils.get_total_norm.__closure__ or () if cell.cell_contents is stock]
    clip = getattr(utils.clip_grad_norm_, "__wrapped__", utils.clip_grad_norm_)
    if stock is None or not cells or stock.__name__ not in clip.__code__.co_names:
        refuse_torch("nn.utils.clip_grad._get_total_norm")
    cells[0].cell_contents = never_compiled(functools.partial(wrapper, stock))


def row_sparse(rows: "Tensor", values: "Tensor", shape: Sequence[int], *, merged: bool) -> "Tensor":
    """`values` at `rows`, (n,) or (1, n), in range, and if `merged` distinct and rising."""
    indices = rows if rows.dim() > 1 else rows[None]
    return _sparse_maker()(indices, values, shape, is_coalesced=merged)


@functools.cache
def _sparse_maker() -> Callable[..., "Tensor"]:
    """On torch 2.11, the quicker `sparse_coo_tensor` warns whatever it is passed."""
    import torch

    if torch.__version__ < "2.13":
        return torch.ops.aten._sparse_coo_tensor_unsafe.default
    return functools.partial(torch.sparse_coo_tensor, check_invariants=False)


def sparse_parts(grad: "Tensor") -> tuple["Tensor", "Tensor"]:
    """A row-sparse tensor's rows, (1, n), and values. The public methods refuse repeated rows."""
    return grad._indices(), grad._values()


def owns_values(values: "Tensor") -> bool:
    """Whether only their sparse tensor shares memory with these values from `sparse_parts`."""
    return bool(_find("_C._storage_Use_Count")) and _storage_users(values) == _sole_users()


def tracking_views() -> AbstractContextManager[object]:
    """Inside an operator's kernel, views are not tracked, and `owns_values` would miscount."""
    import torch

    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)


def _storage_users(tensor: "Tensor") -> int:
    import torch

    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


@functools.cache
def _sole_users() -> int:
    import torch

    grad = torch.ones(1, device="cpu").to_sparse().clone()
    return _storage_users(grad._values())


def view_base(tensor: "Tensor") -> "Tensor":
    """The tensor that owns a view's memory. No public name leads from a view to its parameter."""
    return tensor if tensor._base is None else tensor._base


def write_count(tensor: "Tensor") -> int:
    """A count that rises with each write in place, so a change shows without reading the values."""
    return 0 if tensor.is_inference() else tensor._version


def own_parameters(module: "nn.Module") -> dict[str, Any]:
    """The module's live dict. Unlike the module, it may be held without becoming a submodule."""
    return module._parameters


def own_modules(module: "nn.Module") -> dict[str, Any]:
    """The module's own table of submodules, which is quicker to read than its attributes."""
    return module._modules


def own_buffers(module: "nn.Module") -> dict[str, Any]:
    """The module's live dict. `named_buffers` would cost a tenth of a small step."""
    return module._buffers


def forward_hooks(module: "nn.Module") -> list[Any]:
    """Nothing public lists a module's hooks, and a copy keeps them but not their handles."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def state_metadata(state: object, prefix: str) -> dict[str, Any] | None:
    """A module's entry beside a `state_dict`, where a fact can go without a new key."""
    return getattr(state, "_metadata", {}).get(prefix[:-1])


def uncompiled(module: "nn.Module") -> "nn.Module | None":
    """The module inside what `torch.compile` returned, whose keys have another prefix."""
    return module._modules.get("_orig_mod")


def ddp_ignored_names(ddp: Any) -> set[str] | None:
    """The live set that a DDP under construction has yet to read, or None at any other time."""
    if "parameters_to_ignore" not in vars(ddp):
        refuse_torch("DistributedDataParallel.parameters_to_ignore")
    return None if "reducer" in vars(ddp) else ddp.parameters_to_ignore


def let_ddp_reduce_nothing(ddp: Any, spare: "Tensor") -> None:
    """Give a DDP under construction `spare` as a parameter, if its reducer would have none."""

    def parameters_for_reducer() -> tuple[list["Tensor"], list[bool]]:
        del ddp._build_params_for_reducer
        parameters, are_sparse = ddp._build_params_for_reducer()
        if parameters:
            return parameters, are_sparse
        ddp._build_debug_param_to_name_mapping = lambda _: {0: "a spare parameter"}
        return [spare], [False]

    ddp._build_params_for_reducer = parameters_for_reducer


def is_joining(ddp: Any) -> bool:
    """Whether DDP's `join()` is on, whose finished ranks answer only DDP's own collectives."""
    return ddp._join_config.enable


def never_compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.disable`, without its import and its cost where nothing compiles."""
    import torch

    disabled: list[Callable[Arguments, Result]] = []
    is_compiling = torch.compiler.is_compiling
    frame_hook = _find("_C._dynamo.eval_frame.get_eval_frame_callback") or (lambda: True)

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if not disabled and "torch._dynamo" in sys.modules:
            disabled.append(torch.compiler.disable(function))
        is_watched = disabled and (is_compiling() or frame_hook())
        return (disabled[0] if is_watched else function)(*arguments, **options)

    return call


def constant_for_compiler(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.assume_constant_result`, likewise without that import."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def without_compiler_import(method: Callable[..., Any]) -> Any:
    """Unwrap a method of `Optimizer`, so that it does not spend seconds importing the compiler."""
    return never_compiled(getattr(method, "__wrapped__", method))
