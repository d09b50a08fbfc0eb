"""A head's own file, which holds all that its scores depend on, and no sampler."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fewmax import losses
from fewmax._app.arrays import Arrays
from fewmax._core.catalogue.growth import check_free_memory
from fewmax._heads.base import HeadBase, estimates_cross_entropy
from fewmax._heads.retiring import corrections, set_retired
from fewmax._heads.table import checked_tables, learned_scale
from fewmax._io.archive import Format
from fewmax._kernels.reference.scores import widen
from fewmax.losses.base import Loss, settings_of

FILE = Format(name="fewmax-head", version=1, content="head", remedy="Write it with head.save(path)")
LOSSES: dict[str, Any] = {
    name: getattr(losses, name)
    for name in (
        *("SampledSoftmax", "ImportanceSampling", "BlackOut", "Softmax"),
        *("NCE", "SampledLogistic", "FullLogistic"),
    )
}
OPTIONS = (
    *("softcap", "cosine", "margin", "angular_margin", "label_smoothing"),
    *("sparse", "ignore_index", "reduction"),
)
Subclass = TypeVar("Subclass", bound=HeadBase)


@torch.no_grad()
def save(head: HeadBase, path: Path) -> None:
    weight, bias = checked_tables(head)
    if head.placement.is_sharded or head.placement.is_under_fsdp:
        raise TypeError(
            "save needs the whole table in one process; load this head's checkpoint into a Head, "
            "and save that"
        )
    settings: dict[str, Any] = {
        "options": {name: _plain(getattr(head, name)) for name in OPTIONS},
        "loss": None if estimates_cross_entropy(head) else _described(head.loss),
        "encoded": head.is_encoded,
    }
    if (added := corrections(head, head.sampler, head.retired_flags)) is not None:
        bias = added if bias is None else widen(bias) + added
    tensors = {"weight": weight, "bias": bias, "retired": head.retired_flags}
    tensors.update(log_z_weight=head.log_z_weight, log_z_bias=head.log_z_bias)
    tensors["scale"] = learned_scale(head)
    if tensors["scale"] is None:
        settings["options"]["scale"] = _plain(head.scale)
    arrays = {name: _as_array(tensor) for name, tensor in tensors.items() if tensor is not None}
    FILE.save(path, settings, arrays)


def _plain(option: Any) -> Any:
    """A schedule may have set a NumPy number, which JSON does not take."""
    return option.item() if hasattr(option, "item") else option


def _as_array(tensor: Tensor) -> Any:
    """NumPy has no bfloat16, so its bits are stored as int16."""
    tensor = tensor.detach().cpu().contiguous()
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _described(loss: Loss) -> dict[str, Any]:
    """A built-in loss that reads the saved scores as `loss` does, with no sampler's Q."""
    if type(loss) not in LOSSES.values():
        is_normalized = loss.self_normalized or loss.log_z is not None
        plain = losses.NCE(loss.log_z or 0.0) if is_normalized else losses.SampledSoftmax()
        for other in (plain, losses.SampledLogistic()):
            is_alike = type(loss).link is type(other).link and loss.multi_label == other.multi_label
            if is_alike and (loss.log_z or 0.0) == (other.log_z or 0.0):
                return _described(other)
        raise TypeError(
            f"no built-in loss reads scores as {loss!r} does, and a head's file holds no code; "
            "save this head's state_dict instead"
        )
    return {"name": type(loss).__name__} | settings_of(loss)


@torch.inference_mode(False)
def load(path: Path, build: Callable[[Tensor, dict[str, Any]], Subclass]) -> Subclass:
    """`build(weight, options)` makes a head that holds `weight`."""
    if path.is_file():
        check_free_memory(path.stat().st_size, 0, f"the head in {path}")
    settings, arrays = FILE.read(path)
    with FILE.reading(path):
        tensors = _as_tensors(arrays)
        options = {name: settings["options"][name] for name in OPTIONS}
        scale = tensors.pop("scale", None)
        options["scale"] = settings["options"]["scale"] if scale is None else nn.Parameter(scale)
        if (loss := settings["loss"]) is not None:
            options["loss"] = LOSSES[loss.pop("name")](**loss)
        if (weight := tensors.pop("weight")).dim() != 2 or 0 in weight.shape:
            raise ValueError(f"its weight has shape {tuple(weight.shape)}")
        head = build(nn.Parameter(weight), options)
        head.is_encoded = bool(settings["encoded"])
        _fill(head, tensors)
    return head.eval()


def _as_tensors(arrays: Arrays) -> dict[str, Tensor]:
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return {
        name: tensor.view(torch.bfloat16) if tensor.dtype == torch.int16 else tensor
        for name, tensor in tensors.items()
    }


def _fill(head: HeadBase, tensors: dict[str, Tensor]) -> None:
    if "bias" not in tensors:
        head.bias = None
    for name in ("bias", "log_z_weight", "log_z_bias"):
        if (expected := getattr(head, name)) is not None:
            if tensors[name].shape != expected.shape:
                raise ValueError(f"its {name} has shape {tuple(tensors[name].shape)}")
            setattr(head, name, nn.Parameter(tensors[name]))
    if (retired := tensors.get("retired")) is not None:
        if retired.shape != (head.num_classes,) or retired.dtype != torch.bool or retired.all():
            raise ValueError("its retired classes do not fit its weight")
        set_retired(head, retired)
