"""Choose a GPU on which the kernel works. This module can be imported without Triton."""

import warnings

import torch

from fewmax._app.devices import (
    DeviceName,
    explaining_out_of_memory,
    parse_device,
    resolve_device,
    unusable,
)
from fewmax._checks import is_gpu
from fewmax._errors import InputError
from fewmax._kernels.cpu.aligned import padded
from fewmax._kernels.gpu import self_check
from fewmax.vectors.settings import Settings

MEMORY_SETTINGS = ("dim", "max_vocab")


def choose_gpu(name: DeviceName, settings: Settings) -> torch.device | None:
    """None for the CPU. Raises if a GPU is asked for by name, and the kernel cannot run there."""
    if parse_device(name).type == "cpu" and not is_gpu(torch.empty(0)):
        return None
    try:
        return _working_gpu(name, settings)
    except InputError as error:
        if name != "auto":
            raise
        warnings.warn(f"training on the CPU: {error}", RuntimeWarning, stacklevel=1)
        return None


def _working_gpu(name: DeviceName, settings: Settings) -> torch.device:
    device = resolve_device(name)
    if not is_gpu(torch.empty(0, device=device)):
        raise unusable(device, "word vectors train on a CPU or a CUDA GPU")
    if device.type == "cuda" and (found := torch.cuda.get_device_capability(device)) < (8, 0):
        # The kernel needs more shared memory than these have, which only a long build would show.
        needs = "word vectors need compute capability 8.0 or later"
        raise unusable(device, f"{needs}, and it has {found[0]}.{found[1]}")
    dim = padded(settings.dim)
    build = {"dim": dim, "is_cbow": settings.model == "cbow", "has_offsets": settings.loss == "nce"}
    with explaining_out_of_memory(*MEMORY_SETTINGS):
        if fault := self_check.find_fault("word2vec", device, build, __package__):
            raise unusable(device, fault)
    return device
