"""`tf.nn`'s sampled losses.

The fused kernels take an example's first true class with the candidates. Any further true
classes cost a row each, and are added in plain PyTorch.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax import losses
from fewmax._checks import as_ids, check_range
from fewmax._kernels.reference.scores import gather_rows, paired_scores
from fewmax.candidates import Candidates
from fewmax.functional import sampled_loss
from fewmax.tf_compat.candidate_samplers import as_true_classes, log_uniform_candidate_sampler


def nce_loss(
    weights: Tensor | Sequence[Tensor],
    biases: Tensor,
    labels: Tensor,
    inputs: Tensor,
    num_sampled: int,
    num_classes: int,
    num_true: int = 1,
    sampled_values: Sequence[Tensor] | None = None,
    remove_accidental_hits: bool = False,
    name: str | None = "nce_loss",
    *,
    sparse: bool = False,
) -> Tensor:
    """The NCE loss of each example, (batch,), with a label of 1 / num_true for a true class.

    Args:
        weights: (num_classes, dim), or shards that make it up one after another.
        biases: (num_classes,).
        labels: (batch, num_true).
        inputs: (batch, dim).
        sampled_values: what a `*_candidate_sampler` returned. By default, `num_sampled` unique
            log-uniform draws, which suit only ids sorted by falling frequency.
        remove_accidental_hits: leave out each candidate that is one of an example's labels.
        sparse: give `weights` and `biases` row-sparse gradients, like TensorFlow's IndexedSlices.
    """
    loss = losses.SampledLogistic() if remove_accidental_hits else losses.NCE()
    sizes = (num_sampled, num_classes, num_true)
    first, logits = _first_loss_and_true_logits(
        loss, weights, biases, labels, inputs, sizes, sampled_values, sparse
    )
    if logits is None:
        return first
    # `first` holds softplus(−x) = softplus(x) − x for the first logit.
    return first + logits[:, 0] + F.softplus(logits[:, 1:]).sum(1) - logits.mean(1)


def sampled_softmax_loss(
    weights: Tensor | Sequence[Tensor],
    biases: Tensor,
    labels: Tensor,
    inputs: Tensor,
    num_sampled: int,
    num_classes: int,
    num_true: int = 1,
    sampled_values: Sequence[Tensor] | None = None,
    remove_accidental_hits: bool = True,
    seed: int | None = None,
    name: str | None = "sampled_softmax_loss",
    *,
    sparse: bool = False,
) -> Tensor:
    """The sampled softmax loss of each example, (batch,), over its labels and the candidates.

    The arguments are those of `nce_loss`. `seed` is for the default sampler.
    """
    loss = losses.SampledSoftmax(remove_hits=remove_accidental_hits)
    sizes = (num_sampled, num_classes, num_true)
    first, logits = _first_loss_and_true_logits(
        loss, weights, biases, labels, inputs, sizes, sampled_values, sparse, seed
    )
    if logits is None:
        return first
    # `first` is the logsumexp of the first logit and the candidates', minus that logit.
    joined = torch.cat([first[:, None] + logits[:, :1], logits[:, 1:]], 1)
    return joined.logsumexp(1) - logits.mean(1)


def compute_accidental_hits(
    true_classes: Tensor,
    sampled_candidates: Tensor,
    num_true: int,
    seed: int | None = None,
    name: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Find candidates that are true classes: each hit's example, position, and −FLT_MAX."""
    true_classes = as_true_classes("true_classes", true_classes, num_true)
    sampled = torch.as_tensor(sampled_candidates, device=true_classes.device)
    if as_ids("sampled_candidates", sampled).dim() != 1:
        raise ValueError(f"sampled_candidates has shape {tuple(sampled.shape)}; expected (k,)")
    examples, _, positions = (true_classes[:, :, None] == sampled).nonzero(as_tuple=True)
    lowest = torch.full_like(positions, torch.finfo(torch.float32).min, dtype=torch.float32)
    return examples.int(), positions, lowest


def _first_loss_and_true_logits(
    loss: losses.NCE | losses.SampledLogistic | losses.SampledSoftmax,
    weights: Tensor | Sequence[Tensor],
    biases: Tensor,
    labels: Tensor,
    inputs: Tensor,
    sizes: tuple[int, int, int],
    sampled_values: Sequence[Tensor] | None,
    sparse: bool,
    seed: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The loss as if the first label were alone, and, if it is not, all labels' logits."""
    num_sampled, num_classes, num_true = sizes
    if not isinstance(weights, Tensor):
        if sparse and len(weights) > 1:
            raise ValueError("sparse=True needs weights as one tensor, not as shards")
        weights = torch.cat(list(weights)) if len(weights) > 1 else weights[0]
    labels = as_true_classes("labels", labels, num_true).to(inputs.device)
    check_range("label", labels, min(num_classes, len(weights)))
    if sampled_values is None:
        sampled_values = log_uniform_candidate_sampler(
            labels, num_true, num_sampled, True, num_classes, seed
        )
    ids, *counts = (torch.as_tensor(part, device=inputs.device).detach() for part in sampled_values)
    # A reserved id has an expected count of 0, and can still be a label.
    true_log_q, log_q = (q.clamp(min=torch.finfo(torch.float32).tiny).log() for q in counts)
    if ids.shape != (num_sampled,) or true_log_q.shape != labels.shape:
        raise ValueError(
            f"sampled_values has {tuple(ids.shape)} candidates and {tuple(true_log_q.shape)} true "
            f"counts; expected ({num_sampled},) and {tuple(labels.shape)}"
        )
    removes_hits = isinstance(loss, losses.SampledLogistic) or getattr(loss, "remove_hits", False)
    first = sampled_loss(
        inputs,
        weights,
        labels[:, 0],
        Candidates(ids=ids, log_q=log_q, target_log_q=true_log_q[:, 0]),
        loss=loss,
        bias=biases,
        exclude=labels[:, 1:] if num_true > 1 and removes_hits else None,
        sparse=sparse,
        reduction="none",
    )
    if num_true == 1:
        return first, None
    return first, paired_scores(inputs, *gather_rows(weights, biases, labels, sparse)) - true_log_q
