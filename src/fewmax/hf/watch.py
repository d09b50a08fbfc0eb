"""Notice a trainer that goes around the patched `forward`. Whatever it does, it runs the body."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fewmax._compat import never_compiled
from fewmax.hf import trl_head
from fewmax.hf.objective import Objective

BYPASSED = (
    "this model is patched by fewmax, but is being trained without its sampled loss. That needs a "
    "call with labels, or TRL's SFTTrainer. label_smoothing_factor, compute_loss_func, "
    "use_liger_kernel and TRL's other trainers compute a loss of their own: leave that setting "
    "out, or call fewmax.hf.unpatch(model)"
)


class PatchedForward(Protocol):
    """What a watch needs of the patched `forward`."""

    model: nn.Module
    objective: Objective | None

    def sparse_lookups(self) -> AbstractContextManager[None]: ...

    def trains_table(self, weight: Tensor) -> bool: ...


class Watch:
    """Hooks on the model's body. In a copy of the body alone, they do nothing."""

    forward: PatchedForward | None = None
    is_suspended = False  # while the patched `forward` runs the body itself
    lookups: ExitStack | None = None
    # The id of the model's `forward` when it last gave a sampled loss. Each trainer wraps it anew.
    served_id: int | None = None

    def __init__(self, forward: PatchedForward, body: nn.Module) -> None:
        self.forward = forward
        self.hooks = [
            body.register_forward_pre_hook(self._before),
            body.register_forward_hook(self._after, always_call=True),
        ]

    def __getstate__(self) -> dict[str, Any]:
        return {"hooks": self.hooks}

    def remove(self) -> None:
        self.forward = None
        for hook in self.hooks:
            hook.remove()

    @contextmanager
    def sampling(self) -> Iterator[None]:
        self._note_sampled_loss()
        self.is_suspended = True
        try:
            yield
        finally:
            self.is_suspended = False

    def _note_sampled_loss(self) -> None:
        assert self.forward is not None
        self.served_id = id(vars(self.forward.model).get("forward"))

    def _before(self, body: nn.Module, _: object) -> None:
        if not self.is_suspended and body.training and torch.is_grad_enabled():
            self._start()

    def _after(self, _: nn.Module, __: object, output: Any) -> None:
        if self.lookups is not None:
            self._finish(self.lookups, output)

    @never_compiled
    def _start(self) -> None:
        if self.forward is not None:
            self.lookups = ExitStack()
            self.lookups.enter_context(self.forward.sparse_lookups())

    @never_compiled
    def _finish(self, lookups: ExitStack, output: Any) -> None:
        lookups.close()
        self.lookups = None
        values = output.values() if isinstance(output, Mapping) else output
        hidden = next(iter(values), None) if isinstance(output, Mapping | tuple) else output
        # The loss is yet to come, so only the backward pass can tell whether it was sampled.
        if isinstance(hidden, Tensor) and hidden.requires_grad:
            hidden.register_hook(self._check)
        answer = weakref.WeakMethod(self._answer)  # TRL's class must not keep the model alive
        trl_head.intercept_next_call(lambda call: (found := answer()) and found(call))

    def _answer(self, call: trl_head.Call) -> tuple[Tensor | None, ...] | None:
        forward = self.forward
        if forward is None or forward.objective is None or not forward.trains_table(call.weight):
            return None
        self._note_sampled_loss()
        return trl_head.sampled_outputs(forward.objective, call)

    def _check(self, _: Tensor) -> None:
        """Raise unless this trainer has used the sampled loss. It may add other losses to it."""
        forward = self.forward
        if forward is not None and self.served_id != id(vars(forward.model).get("forward")):
            raise ValueError(BYPASSED)
