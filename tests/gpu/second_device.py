"""A simulated GPU, which shows what Triton's interpreter on CPU tensors cannot.

Its tensors wrap CPU tensors. As on a GPU, they cannot meet CPU tensors in an operator or a kernel,
NumPy cannot read them, and autograd runs their backward passes on a thread of its own. A process
can never remove a device, so `install` is for a process that does nothing else.
"""

import functools
import os
import sys

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "simulated"
FACTORIES = (
    *("empty", "empty_strided", "zeros", "ones", "full", "scalar_tensor", "arange", "eye"),
    *("rand", "randn", "randint", "randperm", "linspace"),
)
COPIES = ("copy_", "_copy_from")
INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")  # these take CPU indices
HostGenerator = torch.Generator


class Generator(HostGenerator):
    def __new__(cls, device=None):
        generator = super().__new__(cls)
        if device is not None and torch.device(device).type == NAME:
            _device_generators[generator._cdata] = generator
        return generator

    def __init__(self, device=None):
        pass


_device_generators = {}


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True

    def __new__(cls, host):
        place = {} if host.is_sparse else {"strides": host.stride()}
        place |= {"dtype": host.dtype, "layout": host.layout, "device": f"{NAME}:0"}
        with torch.inference_mode(host.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(cls, host.shape, **place)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run_on_host(operator, *args, **(kwargs or {}))

    @property
    def data(self):
        return DeviceTensor(self.host.data)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host

    def data_ptr(self):
        return self.host.data_ptr()

    def numpy(self, *, force=False):
        return self.cpu().numpy(force=True) if force else super().numpy()

    def tolist(self):
        return self.host.tolist()

    def __deepcopy__(self, memo):
        twin = DeviceTensor(self.host.clone()).requires_grad_(self.requires_grad)
        twin._is_param = isinstance(self, torch.nn.Parameter)
        return twin

    def __repr__(self):
        return f"{NAME} {self.host!r}"


def _to_host(values):
    return pytree.tree_map_only(DeviceTensor, lambda tensor: tensor.host, values)


def _check_devices(name, args, kwargs):
    if name in INDEXING and isinstance(args[0], DeviceTensor):
        args = args[2:]
    for value in () if name in COPIES else pytree.tree_leaves((args, kwargs)):
        if isinstance(value, torch.Tensor) and value.is_cpu and value.dim():
            raise RuntimeError(f"{name} got tensors on two devices")
        if isinstance(value, HostGenerator) and value._cdata not in _device_generators:
            raise RuntimeError(f"{name} got a generator of another device")


def _run_on_host(operator, *args, **kwargs):
    name, device = operator.overloadpacket.__name__, kwargs.get("device")
    _check_devices(name, args, kwargs)
    if name == "_copy_from":
        _to_host(args[1]).copy_(_to_host(args[0]))
        return args[1]
    stays = device is None or device.type == NAME
    if device is not None and stays:
        kwargs["device"] = torch.device("cpu")
    given = pytree.tree_leaves((args, kwargs))
    wrappers = {id(_to_host(each)): each for each in given if isinstance(each, torch.Tensor)}
    with torch.device("cpu"):
        result = operator(*_to_host(args), **_to_host(kwargs))
    if operator._schema.is_mutable:
        return pytree.tree_map_only(torch.Tensor, lambda each: wrappers[id(each)], result)
    return pytree.tree_map_only(torch.Tensor, DeviceTensor, result) if stays else result


def _launch_on_host(select, kernel, grid):
    def run(*arguments, **options):
        for value in arguments:  # as Triton's binder and driver would
            if isinstance(value, np.generic) or (isinstance(value, torch.Tensor) and value.is_cpu):
                raise TypeError(f"a kernel cannot take {value!r}")
        launched.append(kernel.fn.__name__)
        with torch.device("cpu"):
            return select(kernel, grid)(*_to_host(arguments), **options)

    return run


launched = []  # the kernels' names
_library = torch.library.Library("aten", "IMPL")


@functools.cache
def install():
    """Returns the device. Call it once every module of fewmax that is to use it is imported."""
    assert os.environ["TRITON_INTERPRET"] == "1"
    from triton.runtime.jit import KernelInterface

    _setup_privateuseone_for_python_backend(NAME)
    getattr(torch, NAME).get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
    for name in (*FACTORIES, "_copy_from"):
        packet = getattr(torch.ops.aten, name)
        for operator in (getattr(packet, overload) for overload in packet.overloads()):
            if not operator._schema.is_mutable and "names" not in str(operator._schema):
                _library.impl(operator, functools.partial(_run_on_host, operator), "PrivateUse1")
    select = KernelInterface.__getitem__
    KernelInterface.__getitem__ = lambda kernel, grid: _launch_on_host(select, kernel, grid)
    torch.Generator = Generator
    torch.accelerator.synchronize = lambda device: None
    torch.cuda.current_device = lambda: 0
    torch.cuda.is_current_stream_capturing = lambda: False
    for name, module in list(sys.modules.items()):
        if name.startswith("fewmax.") and hasattr(module, "PLAIN_TENSORS"):
            module.PLAIN_TENSORS += (DeviceTensor,)
    return torch.device(NAME, 0)
