"""A sampler that draws, for each example, from what the model itself predicts."""

import copy
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._checks import as_ids, as_size
from fewmax._compat import backward_pass_id
from fewmax._kernels.strata import NONE
from fewmax.candidates import Candidates
from fewmax.samplers.base import LOCK, Sampler
from fewmax.samplers.cluster_tree import RECENT, ClusterTree, Level, layout

STATE = ("cluster_slots", "parent_slots", "cluster_centroids", "cluster_progress", "cluster_queue")
# Release 0.1 kept finer clusters. They are derived from the table, so are made anew.
OLD_STATE = ("class_slots", "node_slots", "centroids", "progress")
OLD_NUM_HARD = 6
MIN_CLUSTERED = 1 << 16  # classes. Fewer are all scanned


@dataclass(frozen=True, eq=False, kw_only=True)
class BaseDraw(Candidates):
    """The loss does the screening, since only it has the table and the exclusions."""

    sampler: "HardNegatives"
    generator: torch.Generator | None


class HardNegatives(Sampler):
    """Screening: each example's negatives are drawn from the model's own probabilities.

    A pool of classes is scored in 8 bits, with no gradient. A few are drawn by those scores, and
    the loss is taken exactly on them. Q is exact, so sampled softmax and NCE stay consistent.

    The pool is every class, where that is affordable. For a larger table it is the clusters of rows
    that are nearest to the example, and the draw of `base` stands for all other classes. Each loss
    in train mode then moves a few rows among the clusters, which are part of the `state_dict`.

    A head without a sampler is screened too. Pass this one to give it counts.

    Args:
        base: any other sampler. `num_samples`, `log_q` and a head's first bias are its own.
        num_hard: the negatives of each example. The default is 32, or 16 with clusters, or every
            class where that is cheaper than screening.

    Example:
        >>> sampler = samplers.HardNegatives(samplers.Unigram(counts, 1024))
        >>> Head(256, len(counts), sampler=sampler, sparse=True)(hidden, target).backward()
    """

    def __init__(self, base: Sampler, *, num_hard: int | None = None) -> None:
        if not isinstance(base, Sampler) or isinstance(base, HardNegatives):
            raise TypeError(
                "HardNegatives wraps another sampler, such as samplers.Unigram(counts, 1024); "
                f"got {base!r:.80}"
            )
        if num_hard is not None and as_size("num_hard", num_hard) < 2:
            raise ValueError("num_hard must be at least 2: a target may take the place of one")
        super().__init__(base.num_classes, base.num_samples)
        self.base, self.num_hard, self.reads_targets = base, num_hard, base.reads_targets
        # No buffers: an average or a broadcast of them would leave slots and members at odds.
        self._tree: ClusterTree | None = None

    def forward(
        self,
        target: Tensor,
        *,
        hidden: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> Candidates:
        if backward_pass_id() == -1:
            drawn = self.base(target, hidden=hidden, generator=generator)
        else:  # a checkpointed function runs again, and the base must not learn twice
            drawn = self.base.draw_before_update(target.long(), hidden, generator)
        parts = (getattr(drawn, field.name) for field in fields(Candidates))
        return BaseDraw(*parts, sampler=self, generator=generator)

    def log_q(self, ids: Tensor) -> Tensor:
        return self.base.log_q(ids)

    def log_prior(self) -> Tensor:
        return self.base.log_prior()

    def observe_table(self, weight: Tensor, bias: Tensor | None, class_ids: Tensor | None) -> None:
        self.base.observe_table(weight, bias, class_ids)

    def observe_retired(self, retired: Tensor | None) -> None:
        self.base.observe_retired(retired)

    def with_num_classes(self, num_classes: int) -> Sampler:
        resized = self._around(self.base.with_num_classes(num_classes))
        if self._tree is not None:
            resized._set_state(*self._state())
        return resized

    def extra_repr(self) -> str:
        return "" if self.num_hard is None else f"num_hard={self.num_hard}"

    @property
    def _has_clusters(self) -> bool:
        return self.num_classes >= MIN_CLUSTERED

    @property
    def reads_hidden(self) -> bool:  # type: ignore[override]
        return self.base.reads_hidden

    @property
    def reads_table(self) -> bool:
        return self.base.reads_table

    def _without_draw(self, target: Tensor) -> Candidates:
        """What `forward` stands for where the pool is every class, at no cost."""
        target = as_ids("target", target)
        nothing = target.new_empty(0, dtype=torch.float32)
        unused = nothing.new_empty(()).expand(target.shape)
        return BaseDraw(target.new_empty(0), nothing, unused, sampler=self, generator=None)

    def with_num_samples(self, num_samples: int) -> Sampler | None:
        base = self.base.with_num_samples(num_samples) if self._has_clusters else None
        if base is None:  # without clusters the base draw is not used
            return None
        resized = self._around(base)
        resized._tree = copy.deepcopy(self._tree)
        return resized

    def _around(self, base: Sampler) -> "HardNegatives":
        return HardNegatives(base, num_hard=self.num_hard).train(self.training)

    @torch.inference_mode(False)
    def _tree_for(self, weight: Tensor) -> ClusterTree:
        """The tree, made or moved to suit this table."""
        tree, dim = self._tree, weight.shape[1]
        if tree is None or tree.levels[0].centroids.shape[1] != dim:
            self._tree = ClusterTree.empty(self.num_classes, dim, weight.device)
        elif tree.progress.device != weight.device:
            self._set_state(*(each.to(weight.device) for each in self._state()))
        assert self._tree is not None
        return self._tree

    def _state(self) -> tuple[Tensor, ...]:
        assert self._tree is not None
        slots = [level.slots[:-1] for level in self._tree.levels]
        centroids = torch.cat([level.centroids for level in self._tree.levels])
        upper = torch.cat([slots[0][:0], *slots[1:]])
        return (
            slots[0].clone(),
            upper,
            centroids,
            self._tree.progress.clone(),
            self._tree.recent.clone(),
        )

    @torch.inference_mode(False)
    def _set_state(
        self, classes: Tensor, nodes: Tensor, centroids: Tensor, progress: Tensor, recent: Tensor
    ) -> None:
        """The state may be of any number of classes: clusters and levels are cut or added."""
        levels, items = [], self.num_classes
        sizes = [count for count, _ in layout(len(classes))]
        saved = zip(
            torch.cat([classes, nodes]).split([len(classes), *sizes[:-1]]),
            centroids.split(sizes),
            strict=True,
        )
        for count, size in layout(self.num_classes):
            slots, means = next(saved, (classes[:0], centroids[:0]))
            slots = F.pad(slots, (0, items - len(slots)), value=NONE)
            levels.append(Level(slots, F.pad(means.float(), (0, 0, 0, count - len(means))), size))
            items = count
        recent = recent.long().where((recent >= 0) & (recent < self.num_classes), NONE)
        self._tree = ClusterTree(levels, progress.long().clamp(min=0), recent)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self._tree is not None:
            state.update(zip((prefix + name for name in STATE), self._state(), strict=True))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """A state without clusters loads too, such as one that the base sampler saved alone."""
        saved = [state.pop(prefix + name) for name in STATE if prefix + name in state]
        for name in OLD_STATE:
            state.pop(prefix + name, None)
        if not any(key.startswith(f"{prefix}base.") for key in state):
            for key in [key for key in state if key.startswith(prefix)]:
                state[f"{prefix}base.{key.removeprefix(prefix)}"] = state.pop(key)
        if saved and not _is_whole(saved):
            raise RuntimeError(
                f"the saved clusters are damaged; leave out {prefix}{{{', '.join(STATE)}}}"
            )
        with LOCK:
            self._tree = None
            if saved and self._has_clusters:
                self._set_state(*(each.detach() for each in saved))
        super()._load_from_state_dict(state, prefix, *args)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_is_screening": True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if not state.pop("_is_screening", False):  # pickled by release 0.1
            is_default = state["num_hard"] == OLD_NUM_HARD
            state.update(_tree=None, num_hard=None if is_default else state["num_hard"])
        super().__setstate__(state)


def _is_whole(state: list[Tensor]) -> bool:
    if [each.dim() for each in state] != [1, 1, 2, 0, 1] or not state[0].numel():
        return False
    sizes = [count for count, _ in layout(len(state[0]))]
    return (len(state[1]), len(state[2]), len(state[4])) == (sum(sizes[:-1]), sum(sizes), RECENT)
