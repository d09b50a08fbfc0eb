"""The one place that turns a back end's name into a back end."""

from torch import Tensor

from fewmax._checks import check_choice, is_gpu
from fewmax._kernels.cpu.backend import NumbaBackend
from fewmax._kernels.gpu.backend import TritonBackend
from fewmax._kernels.reference.backend import Backend

_NUMBA, _TRITON = NumbaBackend(), TritonBackend()
_BY_NAME = {"torch": Backend(), "numba": NumbaBackend("numba"), "triton": TritonBackend("triton")}
NAMES = ("auto", *_BY_NAME)


def select(tensor: Tensor, name: str = "auto") -> Backend:
    """The back end of that name, or the one for the tensor's device."""
    if name == "auto":
        return _TRITON if is_gpu(tensor) else _NUMBA
    check_choice("backend", name, NAMES)
    return _BY_NAME[name]
