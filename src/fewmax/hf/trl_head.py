"""Take the loss of TRL's `SFTTrainer`, which never calls the model's own `forward`.

It runs the model's body, and hands the result and the output layer's weight to the autograd
function `ChunkedLogProbFunction`. That one call is answered here. Any other use of the function,
or another signature, is left to TRL, and `watch.py` then reports that the patch was bypassed.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax.hf.logits import Logits
from fewmax.hf.objective import Objective, OutputTable

# Only SFTTrainer asks for just these. The other trainers compare the log-probabilities of two
# models, and an estimate's noise would drown the difference.
SFT_OUTPUTS = {"log_probs", "entropy", "is_top1"}
ROWS_AT_ONCE = 128  # positions, for the metrics
LIKELY = 0.2  # screening almost always draws a class of this probability


class Call(NamedTuple):
    """The arguments of TRL's function, in its order."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    temperature: float
    chunk_size: int
    final_logit_softcapping: float | None = None
    logit_scale: float = 1.0
    outputs: tuple[str, ...] = ()
    support_ids: Tensor | None = None
    score_ids: Tensor | None = None
    vocab_size: int | None = None

    def is_fine_tuning(self) -> bool:
        is_plain = self.support_ids is None and self.score_ids is None and self.temperature == 1
        # DeepSpeed's ZeRO-3 frees the weight before the backward pass.
        return is_plain and set(self.outputs) == SFT_OUTPUTS and not hasattr(self.weight, "ds_id")

    def logits(self) -> Logits:
        logits: Any = Logits(hidden=(self.hidden,), weights=(self.weight,), bias=self.bias)
        logits = logits.getitem((..., slice(self.vocab_size)))
        if cap := self.final_logit_softcapping:
            return logits.mul(self.logit_scale / cap).tanh().mul(cap)
        return logits.mul(self.logit_scale)


def intercept_next_call(answer: Callable[[Call], tuple[Tensor | None, ...] | None]) -> None:
    """Where `answer` returns None, TRL's own function runs."""
    function: Any = getattr(sys.modules.get("trl.kernels"), "ChunkedLogProbFunction", None)
    if function is None or (*inspect.signature(function.forward).parameters,)[1:] != Call._fields:
        return

    def apply(*args: Any, **kwargs: Any) -> Any:
        del function.apply  # it inherits the real one
        call = Call(*args, **kwargs)
        is_wanted = torch.is_grad_enabled() and call.is_fine_tuning()
        return (answer(call) if is_wanted else None) or function.apply(*args, **kwargs)

    function.apply = staticmethod(apply)


def sampled_outputs(objective: Objective, call: Call) -> tuple[Tensor | None, ...]:
    logits, labels = call.logits(), call.targets
    losses, table = objective.loss_and_table(logits, labels, reduction="none")
    with torch.no_grad():
        if objective.num_samples is not None:  # a shared draw lacks each position's likely classes
            _, table = Objective().loss_and_table(logits, labels)
        entropy, is_top1 = _metrics(table, logits, labels)
    entropy.requires_grad_().register_hook(_refuse_gradient)
    return -losses, entropy, None, None, is_top1, None


def _metrics(table: OutputTable, logits: Logits, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each position's entropy and whether its label is the likeliest, from the screened draw."""
    hidden, ids = logits.hidden[0], table.drawn.ids
    parts = []
    for rows in torch.arange(len(labels), device=labels.device).split(ROWS_AT_ONCE):
        drawn = table.scores(hidden[rows], ids if ids.dim() == 1 else ids[rows])
        parts.append(torch.cat([table.scores(hidden[rows], labels[rows, None]), drawn], 1))
    scores = torch.cat(parts)
    scores[:, 1:].masked_fill_(ids == labels[:, None], -torch.inf)  # the label counts once
    terms = scores - F.pad(table.drawn.log_q, (1, 0))
    log_p = (scores - terms.logsumexp(1, keepdim=True)).clamp(min=torch.finfo(scores.dtype).min)
    is_top1 = scores[:, 0] >= scores[:, 1:].amax(1)
    # An unlikely label may have a rival that was not drawn, so all its logits are computed.
    doubtful = (is_top1 & (log_p[:, 0].exp() < LIKELY)).nonzero()[:, 0]
    for rows in doubtful.split(ROWS_AT_ONCE):
        is_top1[rows] = replace(logits, hidden=(hidden[rows],)).compute().argmax(1) == labels[rows]
    return -(terms.softmax(1) * log_p).sum(1), is_top1


def _refuse_gradient(grad: Tensor | None) -> None:
    if grad is not None:
        raise ValueError(
            "this loss uses the entropy, which a patched model estimates only as a metric; "
            "train with fewmax.hf.unpatch(model)"
        )
