"""`patch` and `unpatch`, and the `forward` that a patched model gets."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fewmax import _torch_hooks
from fewmax._checks import as_size
from fewmax._compat import REPLICATE, never_compiled
from fewmax._peers import is_dtensor
from fewmax._torch_hooks.model_tables import SPARSE_TABLES
from fewmax.hf.deferred import Deferred, Recorder, replaced
from fewmax.hf.objective import Objective
from fewmax.hf.self_check import check
from fewmax.hf.watch import Watch
from fewmax.samplers import Sampler, Unigram

NUM_SAMPLES_WITH_COUNTS = 4096
# The model's attribute. A trainer's own `forward` may hide the patched one.
PATCH = "_fewmax_patch"

Model = TypeVar("Model", bound=nn.Module)


def patch(
    model: Model,
    num_samples: int | None = None,
    *,
    counts: Tensor | ArrayLike | None = None,
    sampler: Sampler | None = None,
    sparse: bool = False,
    example: Mapping[str, Any] | None = None,
) -> Model:
    """Train a causal, masked or encoder-decoder language model with a sampled softmax, in place.

    In train mode, a call with `labels` returns an estimate of the model's own loss, and None for
    `logits`. TRL's `SFTTrainer` gets that loss too, and a trainer that goes around the patch gets
    an error. All else is the model's own: eval mode, `generate`, `state_dict` and
    `save_pretrained`. Patching again changes the settings.

    Args:
        model: a Hugging Face model, or a wrapper around one, such as PEFT's.
        num_samples: k negatives that the batch shares, drawn from the model's predictions for a
            few of its positions. By default each position has its own, by screening.
        counts: (V,), how often each token is a label, to draw by `samplers.Unigram` instead.
            k is then 4,096 unless given.
        sampler: one of `fewmax.samplers`, to draw by it instead.
        sparse: give the input and output tables row-sparse gradients, for `fewmax.optim`.
        example: a small batch with `labels`, for a model that cannot run on a few token ids.

    Returns:
        `model`.

    Raises:
        ValueError: with every class as a candidate, the loss or its gradients would not be the
            model's own, or the model needs all of its logits. The model is left as it was.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(n_embd=12, n_layer=1))
        >>> fewmax.hf.patch(model)
    """
    if sampler is not None and not isinstance(sampler, Sampler):
        raise TypeError(f"sampler must be one of fewmax.samplers; got {sampler!r:.80}")
    if sampler is not None and (
        counts is not None or num_samples not in (None, sampler.num_samples)
    ):
        raise ValueError("a sampler has its own counts and num_samples; pass it alone")
    if sampler is not None:
        num_samples = sampler.num_samples
    elif num_samples is not None and (num_samples := as_size("num_samples", num_samples)) < 2:
        raise ValueError("num_samples must be at least 2: a label takes the place of one candidate")
    if counts is not None:
        num_samples = num_samples or NUM_SAMPLES_WITH_COUNTS
        sampler = Unigram(counts, num_samples)

    inner = _language_model(model)
    if any(map(is_dtensor, inner.parameters())):
        raise ValueError("patch the model before it is sharded: the check needs whole weights")
    earlier = _installed(inner)
    with nullcontext() if earlier is None else earlier.suspended():
        layer_name, num_classes = check(inner, inner.forward, example)
    if sampler is not None and sampler.num_classes != num_classes:
        raise ValueError(
            f"{'the sampler' if counts is None else 'counts'} has {sampler.num_classes} classes, "
            f"but the model has {num_classes} logits, which may be more than its tokenizer's size"
        )
    unpatch(inner)
    forward = _wrapped_patch(inner)
    if forward is None:
        inner.forward = forward = SampledForward(inner)
    forward.start(layer_name, Objective(num_samples=num_samples, sampler=sampler), sparse)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, and return `model`. One that is not patched stays as it is."""
    inner = _language_model(model)
    if (forward := _installed(inner)) is not None:
        forward.stop()
        # Under another's wrapper, such as accelerate's autocast, it stays and passes calls on.
        if inner.forward is forward:
            del inner.forward
            if forward.previous is not None:
                inner.forward = forward.previous
    return model


class SampledForward:
    """Stands in for the model's `forward`, since PEFT calls that directly and so skips hooks.

    Unlike a closure, it is copied and pickled along with the model. It finds the output layer by
    name at each call: a resize or an adapter may have replaced it.
    """

    watch: Watch | None = None

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.previous: Callable[..., Any] | None = vars(model).get("forward")
        self.layer_name = ""
        self.objective: Objective | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        for table in state.pop("made_sparse", []):  # release 0.1 left them sparse between calls
            table.sparse = False
        vars(self).update(state)
        if self.watch is not None:
            self.watch.forward = self
        if self.objective is not None and self.objective.sparse:
            _torch_hooks.install()

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The model's own. `Trainer` and `generate` read its signature through this name."""
        return self.previous or type(self.model).forward.__get__(self.model)

    def start(self, layer_name: str, objective: Objective, sparse: bool) -> None:
        self.layer_name, self.objective = layer_name, objective
        objective.sparse = sparse or any(table.sparse for table in _input_tables(self.model))
        self.watch = Watch(self, _body(self.model))
        vars(self.model).update({PATCH: self, REPLICATE: _refuse_replicas})
        if objective.sparse:
            _torch_hooks.install()
            vars(self.model)[SPARSE_TABLES] = self._sparse_tables

    def stop(self) -> None:
        if self.watch is not None:
            self.watch.remove()
        self.objective = self.watch = None
        for name in (PATCH, SPARSE_TABLES, REPLICATE):
            vars(self.model).pop(name, None)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        objective, self.objective = self.objective, None
        try:
            yield
        finally:
            self.objective = objective

    @contextmanager
    def sparse_lookups(self) -> Iterator[None]:
        """Make the input tables sparse for one call. A later adapter would copy the setting."""
        is_sparse = self.objective is not None and self.objective.sparse
        if is_sparse and any(map(is_dtensor, self.model.parameters())):
            raise ValueError("FSDP takes no sparse gradients; patch with sparse=False")
        tables = _plain_input_tables(self.model) if is_sparse else []
        dense = [table for table in tables if not table.sparse]
        try:
            for table in dense:
                table.sparse = True
            yield
        finally:
            for table in dense:
                table.sparse = False

    def trains_table(self, weight: Tensor) -> bool:
        """Whether `weight` is the output layer's. Of one that FSDP shards, it would be a copy."""
        found = getattr(self._layer(), "weight", None)
        return self.model.training and (weight is found or is_dtensor(found))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # With `fused_lm_head`, this lies on top of TRL's `forward`, which the watch serves.
        is_off = self.objective is None or not self.model.training or kwargs.get("fused_lm_head")
        if is_off or self._labels(args, kwargs) is None:
            return self.__wrapped__(*args, **kwargs)
        assert self.objective is not None
        return self._sampled(self.objective, args, kwargs, torch.compiler.is_compiling())

    @never_compiled  # the compiler cannot trace a tensor that has no values
    def _sampled(
        self, objective: Objective, args: Any, kwargs: dict[str, Any], is_compiled: bool
    ) -> Any:
        if is_compiled:
            advice = "compile its body instead, with model.base_model.compile()"
            warnings.warn(f"fewmax trains a patched model uncompiled; {advice}", stacklevel=1)
        recorder = Recorder(objective)
        with (
            nullcontext() if self.watch is None else self.watch.sampling(),
            self.sparse_lookups(),
            objective.noting_lookups(_input_tables(self.model)),
            recorder.watching(self._layer()),
        ):
            output = self.__wrapped__(*args, **kwargs)
        if (obstacle := recorder.obstacle()) is not None:
            warnings.warn(f"fewmax built this model's full logits: {obstacle}", stacklevel=1)
        return _without_deferred(output)

    def _layer(self) -> nn.Module:
        return self.model.get_submodule(self.layer_name)

    def _sparse_tables(self) -> list[nn.Parameter]:
        """The weights that get sparse gradients. DDP cannot tell them from the layers."""
        layers = [self._layer(), *_plain_input_tables(self.model)]
        weights = {getattr(layer, "weight", None): None for layer in layers}
        return [weight for weight in weights if isinstance(weight, nn.Parameter)]

    def _labels(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        if "labels" in kwargs or len(args) < 2:
            return kwargs.get("labels")
        return dict(zip(inspect.signature(self).parameters, args, strict=False)).get("labels")


def _refuse_replicas() -> None:
    """Every replica would call the first device's model, and hook its layer from a thread."""
    raise ValueError(
        "a patched model cannot run under nn.DataParallel, which Trainer takes when one process "
        "sees several GPUs; launch with torchrun, or name one GPU in CUDA_VISIBLE_DEVICES"
    )


def _without_deferred(output: Any) -> Any:
    """Logits that were not computed become None: later, the weights may have changed."""
    if isinstance(output, Mapping) and any(isinstance(one, Deferred) for one in output.values()):
        return type(output)(**replaced(dict(output), lambda deferred: deferred.value))
    return replaced(output, lambda deferred: deferred.value)


def _installed(model: nn.Module) -> SampledForward | None:
    return vars(model).get(PATCH) or _wrapped_patch(model)


def _wrapped_patch(model: nn.Module) -> SampledForward | None:
    """The patch that the model's `forward` is, or wraps."""
    found = inspect.unwrap(model.forward, stop=lambda each: isinstance(each, SampledForward))
    return found if isinstance(found, SampledForward) else None


def _language_model(model: nn.Module) -> nn.Module:
    """The Hugging Face model inside any wrappers, such as PEFT's or DDP's."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a Hugging Face model; got {model!r:.80}")
    found = _outermost(model)
    if len(found) != 1:
        raise ValueError(
            f"this {type(model).__name__} holds {len(found)} Hugging Face models; pass exactly one"
        )
    return found.pop()


def _outermost(module: nn.Module) -> set[nn.Module]:
    if hasattr(type(module), "get_output_embeddings"):
        return {module}
    return {found for child in module.children() for found in _outermost(child)}


def _body(model: nn.Module) -> nn.Module:
    """The module that makes the last hidden states. T5 is its own `base_model`."""
    body: nn.Module = getattr(model, "base_model", model)
    return getattr(model, "decoder", model) if body is model else body


def _input_tables(model: Any) -> list[nn.Embedding]:
    """An encoder and a decoder each have a layer of their own on the shared weight."""
    try:
        weights = set(model.get_input_embeddings().parameters())
    except (AttributeError, NotImplementedError):
        return []
    return [m for m in model.modules() if isinstance(m, nn.Embedding) and m.weight in weights]


def _plain_input_tables(model: Any) -> list[nn.Embedding]:
    """The trained input tables, or none if an adapter is trained too, which must stay dense."""
    tables = [table for table in _input_tables(model) if table.weight.requires_grad]
    parameters = model.get_input_embeddings().parameters() if tables else []
    trained = {parameter for parameter in parameters if parameter.requires_grad}
    return tables if trained <= {table.weight for table in tables} else []
