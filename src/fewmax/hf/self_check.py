"""Find a model's output layer, and prove on a small input that the patched loss is its own."""

import copy
import random
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fewmax._compat import own_buffers, write_count
from fewmax._kernels.reference.scores import widen, without_autocast
from fewmax.hf.deferred import Recorder
from fewmax.hf.logits import Logits
from fewmax.hf.objective import Objective

BATCH, LENGTH = 2, 8
# The positions' logits get these spreads in turn. A cap shows only in large logits.
SPREADS = (0.5, 2.0, 8.0, 64.0)
TOLERANCE = 1e-4
# A larger table's gradient is not formed. It is δᵀh, and the gradient of h has the same δ.
MAX_COMPARED_SIZE = 1 << 22


@dataclass(frozen=True, kw_only=True)
class OutputLayer:
    name: str
    num_classes: int
    epsilon: float  # of the type that it computes in


class _Refusal(Exception):
    pass


def check(
    model: nn.Module, forward: Callable[..., Any], example: Mapping[str, Any] | None
) -> tuple[str, int]:
    """The output layer's name and V. Raises ValueError unless the model can be patched."""
    try:
        layer, inputs = _find_layer(model, forward, example)
        _compare(model, lambda: _loss(forward(**copy.deepcopy(inputs))), layer)
    except _Refusal as refusal:
        raise ValueError(f"cannot patch this {type(model).__name__}: {refusal}") from (
            refusal.__cause__
        )
    return layer.name, layer.num_classes


def _find_layer(
    model: Any, forward: Callable[..., Any], example: Mapping[str, Any] | None
) -> tuple[OutputLayer, dict[str, Any]]:
    """The output layer, and the first of the trial inputs that the model runs on."""
    errors = []
    advice = ". Pass a small batch that it trains on as example=" if example is None else ""
    for inputs in _trial_inputs(model) if example is None else [dict(example)]:
        try:
            return _trace(model, forward, inputs), inputs
        except _Refusal as refusal:
            raise _Refusal(f"{refusal}{advice}") from None
        except Exception as error:  # models reject their inputs with any kind of error
            errors.append(error)
    raise _Refusal(f"it fails on a small input with labels ({errors[0]!r:.300}){advice}") from (
        errors[0]
    )


def _trial_inputs(model: Any) -> Iterator[dict[str, Any]]:
    configs = [model.config, model.config.get_text_config(decoder=True)]
    settings = [item for config in configs for item in vars(config).items()]
    # Special tokens may stand for padding, or ask for an image.
    special = {value for key, value in settings if "token" in key and isinstance(value, int)}
    size = min(getattr(configs[1], "vocab_size", None) or 32, 32)
    plain = torch.tensor([token for token in range(size) if token not in special] or [0])
    ids = plain[torch.arange(BATCH * LENGTH) * 7 % len(plain)].view(BATCH, -1).to(model.device)
    labels = ids.flip(0)
    labels[0, -1] = -100
    text = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
    yield text
    yield text | {"decoder_input_ids": ids}
    # An encoder of sound or images is skipped.
    for config in (getattr(model.config, "encoder", model.config), configs[1]):
        if width := getattr(config, "hidden_size", None):
            encoded = torch.ones(BATCH, LENGTH, width, device=model.device, dtype=model.dtype)
            yield {"encoder_outputs": (encoded,), "decoder_input_ids": ids, "labels": labels}


def _trace(model: Any, forward: Callable[..., Any], inputs: dict[str, Any]) -> OutputLayer:
    """The layer that the model names, or else the last module to widen its input to the logits."""
    calls: list[tuple[nn.Module, int, int, torch.dtype]] = []

    def note(module: nn.Module, args: tuple[Any, ...], output: object) -> None:
        if args and all(map(_has_vectors, (args[0], output))):
            assert isinstance(output, Tensor)
            calls.append((module, args[0].shape[-1], output.shape[-1], output.dtype))

    with _sandbox(model), ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(note))
        output = forward(**copy.deepcopy(inputs))
    _loss(output)
    # The logits follow the loss, and a few models give them another name.
    values = [*(output.values() if isinstance(output, Mapping) else output), None]
    logits = output.get("logits", values[1]) if isinstance(output, Mapping) else values[1]
    if not isinstance(logits, Tensor):
        raise _Refusal("it returns no logits")
    size, named = logits.shape[-1], model.get_output_embeddings()
    found = [(m, dtype) for m, _, width, dtype in calls if m is named and size <= width < 2 * size]
    found = found or [(m, dtype) for m, before, width, dtype in calls if before != width == size]
    if not found:
        raise _Refusal("none of its modules turns hidden states into its logits")
    layer, dtype = found[-1]
    name = next(name for name, module in model.named_modules() if module is layer)
    # A GPU may multiply in TensorFloat-32.
    epsilon = max(torch.finfo(dtype).eps, 0 if logits.is_cpu else 2**-10)
    return OutputLayer(name=name, num_classes=size, epsilon=epsilon)


def _has_vectors(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 1


def _loss(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else output[0]
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise _Refusal("it returns no loss for its labels")
    return loss


class _EveryClass(Objective):
    def cross_entropy(self, logits: Logits, *args: Any, **kwargs: Any) -> Tensor | None:
        weights = (w if w.numel() <= MAX_COMPARED_SIZE else w.detach() for w in logits.weights)
        return super().cross_entropy(replace(logits, weights=tuple(weights)), *args, **kwargs)


def _compare(model: nn.Module, run: Callable[[], Tensor], layer: OutputLayer) -> None:
    recorder = Recorder(_EveryClass(num_samples=sys.maxsize))
    try:
        exact_loss, exact = _loss_and_gradients(model, run, layer, None)
        loss, patched = _loss_and_gradients(model, run, layer, recorder)
    except _Refusal:
        raise
    except Exception as error:
        raise _Refusal(f"its loss cannot be checked ({error!r:.300})") from error
    prefix = "with every class as a candidate, "
    if not abs(loss - exact_loss) <= (TOLERANCE + 4 * layer.epsilon) * abs(exact_loss):
        raise _Refusal(f"{prefix}the loss is {loss:.6g}, and its own is {exact_loss:.6g}")
    # Rounding moves a logit in proportion to its size, and a probability by as much.
    tolerance = TOLERANCE + 16 * layer.epsilon * max(SPREADS)
    for name, expected in exact.items():
        errors = (patched.get(name, 0) - expected).abs().amax(-1)
        limits: Tensor | float = tolerance
        if name == "hidden":
            limits = TOLERANCE + 16 * layer.epsilon * _spreads(errors)
        if not (errors <= limits * expected.abs().max()).all():
            raise _Refusal(f"{prefix}the gradient of {name} is not its own")


def _spreads(rows: Tensor) -> Tensor:
    return rows.new_tensor(SPREADS).repeat(len(rows))[: len(rows)]


def _loss_and_gradients(
    model: nn.Module, run: Callable[[], Tensor], found: OutputLayer, recorder: Recorder | None
) -> tuple[float, dict[str, Tensor]]:
    """The output layer gets random input, and autograd starts there: the rest is not patched."""
    layer, inputs = model.get_submodule(found.name), []
    rows = [p[:1024] for p in layer.parameters() if p.dim() == 2 and len(p) >= found.num_classes]
    gain = max([0.01, *(float(widen(part.detach()).norm(dim=1).mean()) for part in rows)])

    def substitute(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        torch.set_grad_enabled(True)
        hidden = torch.randn(args[0].shape, device="cpu").flatten(0, -2)
        hidden *= _spreads(hidden)[:, None] / (gain if rows else 1)
        inputs.append(hidden.to(args[0]).requires_grad_())
        return inputs[-1].view(args[0].shape).clone(), *args[1:]

    with _sandbox(model), layer.register_forward_pre_hook(substitute), ExitStack() as stack:
        if recorder is not None:
            stack.enter_context(recorder.watching(layer))
        loss = run()
        if recorder is not None and (obstacle := recorder.obstacle()) is not None:
            raise _Refusal(obstacle)
        leaves: dict[str, Tensor] = {"hidden": inputs[-1]}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and 0 < parameter.numel() <= MAX_COMPARED_SIZE:
                leaves[name] = parameter
        grads = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
    pairs = zip(leaves, grads, strict=True)
    return loss.item(), {name: widen(grad.to_dense()) for name, grad in pairs if grad is not None}


@contextmanager
def _sandbox(model: nn.Module) -> Iterator[None]:
    """Train mode with the same dropout each time. Afterwards, all is as it was.

    A forward pass may change a model: its buffers, its config, even the class of its attention.
    """
    modules = list(model.modules())
    holders = [*modules, *(module.config for module in modules if "config" in vars(module))]
    saved = [(vars(holder), dict(vars(holder))) for holder in holders]
    parts = [value for module in modules for value in vars(module).values()]
    saved += [(part, part.copy()) for part in parts if type(part) in (dict, OrderedDict)]
    modes, writes = [m.training for m in modules], list(map(write_count, model.parameters()))
    states = random.getstate(), np.random.get_state()
    device = next(model.parameters()).device
    devices = {p.device.index for p in model.parameters() if p.device.type == device.type}
    is_host = device.type in ("cpu", "meta")
    with (
        torch.random.fork_rng(
            [] if is_host else devices, device_type="cpu" if is_host else device.type
        ),
        torch.inference_mode(False),
        torch.no_grad(),
        without_autocast(device),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            torch.default_generator.manual_seed(0)
            for module in modules:
                module.training = True
                buffers = own_buffers(module)
                buffers.update({name: b.clone() for name, b in buffers.items() if b is not None})
            yield
        finally:
            # RWKV rescales its weights by its mode, and must remember that it has.
            if writes == list(map(write_count, model.parameters())):
                for live, before in saved:
                    live.clear()
                    live.update(before)
            for module, mode in zip(modules, modes, strict=True):
                module.training = mode
            random.setstate(states[0])
            np.random.set_state(states[1])
