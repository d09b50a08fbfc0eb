"""Save a model and its optimizers on any number of ranks, and open them on any other."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from fewmax._compat import uncompiled
from fewmax._errors import InputError
from fewmax._heads.table import tables_of
from fewmax._peers import is_dtensor, is_running
from fewmax._ranks import Ranks
from fewmax.distributed.layout import RowLayout
from fewmax.distributed.sharded_head import ShardedHead, check_shared_by
from fewmax.optim.state import IDLE_KEYS

if TYPE_CHECKING:  # this and `blocks` are slow to import, so they are imported on first use
    from fewmax.distributed.storage import Stored


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *optimizers: Optimizer,
    extra: Any = None,
    process_group: dist.ProcessGroup | None = None,
) -> None:
    """Write a checkpoint, all or nothing, in place of any that `folder` holds.

    Every rank calls it, with a folder that all of them see. It also works in a single process.

    Args:
        model: with or without its `DataParallel`.
        optimizers: of the model's parameters.
        extra: anything that JSON can hold, such as the step. `load` returns it.

    Raises:
        InputError: on every rank, if one cannot write, or another job is saving in `folder`.
    """
    from fewmax.distributed import storage
    from fewmax.distributed.blocks import to_blocks

    model = _unwrapped(model)
    ranks = Ranks(process_group) if is_running() else None
    if ranks:
        check_shared_by(model, ranks)
    state = model.state_dict(keep_vars=True)  # first, since FSDP then puts its shards back
    layouts, names = _layouts(model), _names(model, "")
    first_names: dict[int, str] = {}
    aliases = {name: first_names.setdefault(id(value), name) for name, value in state.items()}
    whole = {f"model.{name}": _tensor(name, state[name]) for name in first_names.values()}
    described, shards = [], {}
    for number, optimizer in enumerate(optimizers):
        plain: dict[str, dict[str, Any]] = {}
        for parameter, entries in optimizer.state.items():
            entry = plain[names[parameter]] = {"tensors": [], "others": {}}
            for key, value in entries.items():
                name = f"optimizer.{number}.{names[parameter]}.{key}"
                if not isinstance(value, Tensor):
                    entry["others"][key] = value
                    continue
                entry["tensors"].append(key)
                if parameter not in layouts or not value.dim():
                    whole[name] = _tensor(name, value)
                elif len(value) == len(parameter):
                    shards[name] = (layouts[parameter], value)
                else:
                    raise TypeError(f"{name} has no entry for each row, so it cannot be resharded")
        groups = [
            {
                key: value.item() if isinstance(value, Tensor) else value
                for key, value in group.items()
            }
            | {"params": [names[parameter] for parameter in group["params"]]}
            for group in optimizer.param_groups
        ]
        described.append({"kind": type(optimizer).__name__, "groups": groups, "state": plain})
    index = {"model": aliases, "optimizers": described, "extra": extra}
    del state

    def parts() -> Iterator[dict[str, Tensor]]:
        """A sharded tensor is copied to be put in order, so each is written by itself."""
        yield whole
        whole.clear()
        for name, shard in shards.items():
            yield {name: to_blocks(*shard)}

    storage.write(Path(folder), parts(), index, ranks)


def load(
    model: nn.Module, folder: str | os.PathLike[str], *optimizers: Optimizer, prefix: str = ""
) -> Any:
    """Read a checkpoint into a model and its optimizers, and return its `extra`.

    A `Head` and a `ShardedHead` open each other's, on any number of ranks, and those of fewer
    classes. The ranks of a `ShardedHead` call this together. Nothing changes until all is read.

    Args:
        optimizers: the first ones of those saved, in the same order. They need no first step.
        prefix: the place of `model` in the one that was saved, such as "head.".

    Raises:
        InputError: the checkpoint is damaged, from a later fewmax, or of another model.
    """
    from fewmax.distributed.saved_sizes import fit_to_saved
    from fewmax.distributed.storage import Stored

    model = _unwrapped(model)
    layouts = _layouts(model)
    stored = Stored(Path(folder), next((layout.ranks for layout in layouts.values()), None))
    state = model.state_dict()
    names = _names(model, prefix)  # after `state_dict`, at which FSDP puts its shards back
    with stored.reading():
        aliases = {
            name.removeprefix(prefix): f"model.{first}"
            for name, first in stored.index["model"].items()
            if name.startswith(prefix)
        }
        shapes = {name: tuple(stored.tensors[first].shape) for name, first in aliases.items()}
        fit_to_saved(model, state, {name: stored.tensors[first] for name, first in aliases.items()})
        saved, extra = list(stored.index["optimizers"]), stored.index["extra"]
    _check_same(folder, shapes, {name: tuple(value.shape) for name, value in state.items()})
    if len(optimizers) > len(saved):
        raise InputError(f"{folder} holds {len(saved)} optimizers, not {len(optimizers)}")
    read = {aliases[name]: torch.empty_like(state.pop(name)) for name in list(state)}
    stored.fill(read)
    with stored.reading():
        for parameter, name in names.items():  # a tied table's state is under its first name
            names[parameter] = stored.index["model"][name]
        states = [
            _read_optimizer(stored, number, optimizer, names, layouts)
            for number, optimizer in enumerate(optimizers)
        ]
    model.load_state_dict({name: read[first] for name, first in aliases.items()})
    for optimizer, loaded in zip(optimizers, states, strict=True):
        optimizer.load_state_dict(loaded)
    return extra


def _read_optimizer(
    stored: "Stored",
    number: int,
    optimizer: Optimizer,
    names: dict[Tensor, str],
    layouts: dict[Tensor, RowLayout],
) -> dict[str, Any]:
    """A state dict for `optimizer.load_state_dict`."""
    from fewmax.distributed.blocks import empty_blocks, to_shard

    saved, groups = stored.index["optimizers"][number], optimizer.param_groups
    if saved["kind"] != type(optimizer).__name__:
        raise InputError(f"the saved optimizer is {saved['kind']}, not {type(optimizer).__name__}")
    settings, state = [], {}
    for group in groups:
        members = [names[parameter] for parameter in group["params"]]
        fitting = [old for old in saved["groups"] if set(members) <= set(old["params"])]
        if not fitting:
            raise InputError(f"the saved optimizer has no group with all of {members!s:.300}")
        settings.append({key: _like(group.get(key), value) for key, value in fitting[0].items()})
        settings[-1]["params"] = members
        for parameter, name in zip(group["params"], members, strict=True):
            if name not in saved["state"]:
                continue
            state[name] = dict(saved["state"][name]["others"])
            for key in saved["state"][name]["tensors"]:
                like = stored.tensors[full_name := f"optimizer.{number}.{name}.{key}"]
                if layout := layouts.get(parameter) if like.dim() else None:
                    layout = RowLayout(len(like), layout.ranks)  # it may have grown since
                    row = parameter.new_empty(0, *like.shape[1:], dtype=like.dtype)
                    stored.fill({full_name: (blocks := empty_blocks(layout, row))})
                    state[name][key] = to_shard(layout, blocks, parameter.device)
                elif not (is_dtensor(parameter) and key in IDLE_KEYS):  # FSDP leaves no row idle
                    state[name][key] = _empty_state(parameter, like)
                    stored.fill({full_name: state[name][key]})
    return {"state": state, "param_groups": settings}


def _empty_state(parameter: Tensor, like: Tensor) -> Tensor:
    """Under FSDP it is a `DTensor`, as the optimizer would have made it."""
    if not (is_dtensor(parameter) and like.dim()):
        return torch.empty_like(like, device="cpu")
    if like.shape == parameter.shape:
        return torch.empty_like(parameter, dtype=like.dtype)
    return parameter.new_empty(like.shape, dtype=like.dtype)


def _like(current: Any, saved: Any) -> Any:
    """JSON has no tensors and no tuples."""
    if isinstance(current, Tensor):
        return torch.full_like(current, saved)
    return tuple(saved) if isinstance(current, tuple) else saved


def _check_same(folder: object, saved: dict[str, Any], wanted: dict[str, Any]) -> None:
    if differing := sorted({name for name, _ in saved.items() ^ wanted.items()}):
        name = differing[0]
        there, here = (shapes.get(name, "absent") for shapes in (saved, wanted))
        raise InputError(f"{folder} holds another model: {name} is {there} there and {here} here")


def _tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"the model's state {name} is no tensor; pass such things as extra=")
    return value.detach().contiguous()


def _unwrapped(model: nn.Module) -> nn.Module:
    while True:
        inner = model.module if isinstance(model, DistributedDataParallel) else uncompiled(model)
        if inner is None:
            return model
        model = inner


def _layouts(model: nn.Module) -> dict[Tensor, RowLayout]:
    heads = [part for part in model.modules() if isinstance(part, ShardedHead)]
    return {
        shard: head.placement.layout(head.num_classes)
        for head in heads
        for shard in tables_of(head).values()
    }


class _Names(dict[Tensor, str]):
    def __missing__(self, parameter: Tensor) -> str:
        raise InputError(
            f"an optimizer has a parameter of shape {tuple(parameter.shape)} that the model "
            "lacks; pass one module that holds them all, such as an nn.ModuleDict"
        )


def _names(model: nn.Module, prefix: str) -> dict[Tensor, str]:
    return _Names((parameter, prefix + name) for name, parameter in model.named_parameters())
