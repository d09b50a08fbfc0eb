"""A mixture of samplers."""

import copy
import functools
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from fewmax.candidates import Candidates
from fewmax.samplers.base import Sampler, count_examples, drawing_from


class Mixed(Sampler):
    """A mixture: the candidates of all `parts`, with Q(w) = Σ Qᵢ(w). Accidental hits are kept.

    Each part gives a fixed number of candidates, so they are not quite independent draws from the
    mixture, and sampled softmax would be biased. As in a stratified draw, the target therefore
    takes the place of one candidate: one of part i's, with chance Qᵢ(t) / Q(t).

    All parts draw before any is updated. One whose Q depends on the batch must define
    `log_q_in_draw`. A head's bias starts at the first part's class frequencies.

    Example:
        >>> Mixed(InBatch(num_classes), Uniform(num_classes, num_samples=256))
    """

    def __init__(self, *parts: Sampler) -> None:
        if not parts or not all(isinstance(part, Sampler) for part in parts):
            raise TypeError(f"Mixed takes one or more samplers; got {parts!r:.200}")
        if any(part.is_adaptive for part in parts):
            raise TypeError("an adaptive sampler goes around a mixture: HardNegatives(Mixed(...))")
        if len(sizes := {part.num_classes for part in parts}) > 1:
            raise ValueError(f"the samplers must have the same classes; they have {sorted(sizes)}")
        super().__init__(parts[0].num_classes, sum(part.num_samples for part in parts))
        self.parts = cast(Sequence[Sampler], nn.ModuleList(parts))
        self.reads_targets = any(part.reads_targets for part in parts)

    @property
    def reads_hidden(self) -> bool:  # type: ignore[override]
        return any(part.reads_hidden for part in self.parts)

    def log_q(self, ids: Tensor) -> Tensor:
        return functools.reduce(torch.logaddexp, (part.log_q(ids) for part in self.parts))

    def log_q_in_draw(self, ids: Tensor, target: Tensor, hidden: Tensor | None) -> Tensor:
        log_qs = (part.log_q_in_draw(ids, target, hidden) for part in self.parts)
        return functools.reduce(torch.logaddexp, log_qs)

    def log_prior(self) -> Tensor:
        return self.parts[0].log_prior()

    def update_after_draw(self, target: Tensor, hidden: Tensor | None) -> None:
        for part in self.parts:
            part.update_after_draw(target, hidden)

    def observe_table(self, weight: Tensor, bias: Tensor | None, class_ids: Tensor | None) -> None:
        for part in self.parts:
            if part.training:
                part.observe_table(weight, bias, class_ids)

    def observe_retired(self, retired: Tensor | None) -> None:
        for part in self.parts:
            part.observe_retired(retired)

    def with_num_classes(self, num_classes: int) -> Sampler:
        resized = Mixed(*(part.with_num_classes(num_classes) for part in self.parts))
        resized.training = self.training
        return resized

    def extra_repr(self) -> str:
        return str(self.num_classes)

    @property
    def reads_table(self) -> bool:
        return type(self) is not Mixed or any(part.reads_table for part in self.parts)

    def with_num_samples(self, num_samples: int) -> Sampler | None:
        factor, old = num_samples / self.num_samples, self.parts
        new = [part.with_num_samples(max(1, round(factor * part.num_samples))) for part in old]
        parts = (resized or copy.deepcopy(part) for resized, part in zip(new, old, strict=True))
        return Mixed(*parts) if any(new) else None

    def draw_before_update(
        self, target: Tensor, hidden: Tensor | None, generator: torch.Generator | None
    ) -> Candidates:
        draws = [part.draw_before_update(target, hidden, generator) for part in self.parts]
        count, sizes = count_examples(target, hidden), [draw.ids.shape[-1] for draw in draws]
        if all(draw.ids.dim() == 1 for draw in draws):
            ids = torch.cat([draw.ids for draw in draws])
        else:
            ids = torch.cat([_per_example(draw.ids, count) for draw in draws], 1)
        removed = None
        if any(draw.removed is not None for draw in draws):
            removed = torch.zeros(count, sum(sizes), dtype=torch.bool, device=ids.device)
            for draw, mask in zip(draws, removed.split(sizes, 1), strict=True):
                if draw.removed is not None:
                    mask.copy_(_per_example(draw.removed, count))

        known = target.clamp(0, self.num_classes - 1).reshape(count, target.numel() // (count or 1))
        known = known if ids.dim() > 1 else known.flatten()
        log_qs = torch.stack(
            [part.log_q_in_draw(known, target, hidden).flatten() for part in self.parts], 1
        )
        options = {"device": ids.device, "dtype": torch.float32, **drawing_from(generator)}
        coins = torch.rand((target.numel(), 1), **options)
        chosen = (log_qs.softmax(1).cumsum(1)[:, :-1] < coins).sum(1, keepdim=True)
        places = [sum(sizes[:i]) + _replaced(draw, target, count) for i, draw in enumerate(draws)]
        return Candidates(
            ids=ids,
            log_q=self.log_q_in_draw(ids, target, hidden),
            target_log_q=log_qs.logsumexp(1).view(target.shape),
            replaces=torch.stack(places, 1).gather(1, chosen).view(target.shape),
            removed=removed,
        )


def _per_example(values: Tensor, count: int) -> Tensor:
    """(count, k). Where each target of a list has a draw, the example keeps the first one."""
    k = values.shape[-1]
    if values.dim() == 1:
        return values.expand(count, k)
    rows = values.flatten(0, -2)
    return rows[:: max(1, len(rows) // max(1, count))]


def _replaced(draw: Candidates, target: Tensor, count: int) -> Tensor:
    """The index that each target replaces; for independent draws, the first unmasked one."""
    if draw.replaces is not None:
        return draw.replaces.reshape(-1)
    if draw.removed is None or not target.numel():
        return draw.ids.new_zeros(target.numel())
    places = _per_example(draw.removed, count).byte().argmin(1, keepdim=True)
    return places.expand(count, target.numel() // count).reshape(-1)
