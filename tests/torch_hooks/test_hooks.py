"""Importing fewmax changes nothing in torch. What needs the hooks installs them."""

import pickle
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn

import fewmax
from fewmax import _compat, functional, losses, samplers

PROGRAM = """
import importlib, sys, torch

def look():
    homes = [sys.modules[f"torch.{name}"] for name in ("nn.modules.module", "optim.optimizer")]
    hooks = {k: len(v) for m in homes for k, v in vars(m).items() if k.endswith("_hooks")}
    kernels = [torch._C._dispatch_dump(f"aten::{op}") for op in ("linalg_vector_norm", "clamp_")]
    classes = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer, torch.nn.utils)
    norm = [cell.cell_contents for cell in torch.nn.utils.get_total_norm.__closure__]
    return hooks, kernels, norm, [dict(vars(each)) for each in classes]

before = look()
import fewmax
for name in fewmax.__all__:
    for member in getattr(module := getattr(fewmax, name), "__all__", ()):
        getattr(module, member)
importlib.import_module("fewmax.cli")
assert look() == before

head = fewmax.Head(4, 9)  # DDP must notice a resize, even if its process group starts later
dense = look()
assert dense[0] != before[0] and dense[1:] == before[1:]

head.sparse = True
installed = look()
assert installed[0] == dense[0] and installed[1] != before[1] and installed[2:] == before[2:]
fewmax.optim.AdamW(head.parameters())
assert look() == installed
"""


def test_importing_every_public_name_leaves_torch_as_it_was():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "build",
    [lambda: fewmax.Head(4, 9, sparse=True), lambda: fewmax.optim.RowAdam([torch.ones(1)])],
    ids=["head", "optimizer"],
)
def test_building_and_unpickling_install_the_hooks(build):
    pickled = pickle.dumps(build())
    for way in (build, lambda: pickle.loads(pickled)):
        with mock.patch("fewmax._torch_hooks.install") as install:
            way()
        install.assert_called()


def test_a_sparse_functional_loss_installs_the_hooks():
    target, weight = torch.tensor([1]), torch.ones(9, 4)
    arguments = (weight[:1], weight, target, samplers.Uniform(9, 2)(target))
    with mock.patch("fewmax._torch_hooks.install") as install:
        functional.sampled_loss(*arguments, loss=losses.NCE(), sparse=True, backend="torch")
    install.assert_called()


def test_a_torch_whose_clipping_cannot_span_the_shards_is_refused(monkeypatch):
    monkeypatch.setattr(nn.utils, "clip_grad_norm_", lambda parameters, max_norm: None)
    with pytest.raises(RuntimeError, match=r"fewmax needs torch's .*_get_total_norm"):
        _compat.wrap_total_norm(print)
