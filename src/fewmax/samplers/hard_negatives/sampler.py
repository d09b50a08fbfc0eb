"""A sampler that draws, for each example, from what the model itself predicts."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fewmax._checks import as_ids, as_size
from fewmax._compat import backward_pass_id
from fewmax._core.scores import Scores
from fewmax._legacy.pickles import OLD_CLUSTER_KEYS, upgraded_hard_negatives
from fewmax.candidates import Candidates
from fewmax.samplers.base import LOCK, Sampler, checked_ids, random_integers
from fewmax.samplers.hard_negatives.cluster_tree import STATE_KEYS, ClusterTree, is_whole_state
from fewmax.samplers.hard_negatives.clustered import Clusters
from fewmax.samplers.hard_negatives.draw import ScreenedDraw
from fewmax.samplers.hard_negatives.routes import scans_clusters
from fewmax.samplers.online import Online

MIN_CLUSTERED = 1 << 16  # with fewer classes, all are scanned
# The default sampler's draw, and the number of targets that it remembers.
NUM_SAMPLES, MEMORY = 1024, 1 << 20
# Clusters cost a little accuracy, so the default sampler has them later. A model with wide rows
# spends its time elsewhere too, so it has every class scanned for longer still.
DEFAULT_MIN_CLUSTERED, DEFAULT_MIN_CLUSTERED_WIDE, WIDE = 1 << 18, 1 << 20, 256


class HardNegatives(Sampler):
    """Screening: each example's negatives are drawn from the model's own probabilities.

    A pool of classes is scored in 8 bits, with no gradient. A few are drawn by those scores, and
    the loss is taken exactly on them. Q is exact, so sampled softmax and NCE stay consistent.

    The pool is every class, where that is affordable. For a larger table it is the clusters of rows
    that are nearest to the example, and draws of `base` stand for all other classes. Each loss
    in train mode then moves a few rows among the clusters, which are part of the `state_dict`.

    A head without a sampler is screened too. Pass this one to give it counts.

    Args:
        base: any other sampler. `num_samples`, `log_q` and a head's first bias are its own.
        num_hard: the negatives of each example. The default is 32, or every class where that is
            cheaper than screening.

    Example:
        >>> sampler = samplers.HardNegatives(samplers.Unigram(counts, 1024))
        >>> Head(256, len(counts), sampler=sampler, sparse=True)(hidden, target).backward()
    """

    def __init__(self, base: Sampler, *, num_hard: int | None = None) -> None:
        if not isinstance(base, Sampler) or base.is_adaptive:
            raise TypeError(
                "HardNegatives wraps another sampler, such as samplers.Unigram(counts, 1024); "
                f"got {base!r:.80}"
            )
        if num_hard is not None and as_size("num_hard", num_hard) < 2:
            raise ValueError("num_hard must be at least 2: a target may take the place of one")
        super().__init__(base.num_classes, base.num_samples)
        self.base, self.num_hard, self.reads_targets = base, num_hard, base.reads_targets
        self.min_clustered: float = MIN_CLUSTERED
        self.is_default = False
        # The tree is no buffer, since an average or a broadcast would make its tables disagree.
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
        clusters = None
        if self._has_clusters:
            is_read = self.reads_targets or self.reads_hidden
            few = target if is_read else target.flatten()[:1]  # their Q is not needed
            redraw = partial(self.base.draw_before_update, few.long(), hidden, generator)
            clusters = Clusters(tree_for=self._tree_for, redraw=redraw, sampler=self)
        return ScreenedDraw(
            ids=drawn.ids,
            log_q=drawn.log_q,
            target_log_q=drawn.target_log_q,
            replaces=drawn.replaces,
            removed=drawn.removed,
            sampler=self,
            clusters=clusters,
            generator=generator,
        )

    def draw_from_scores(
        self,
        scores: Scores,
        hidden: Tensor,
        target: Tensor,
        generator: torch.Generator | None = None,
    ) -> Candidates:
        if self._has_clusters and scans_clusters(scores.table, hidden):
            return super().draw_from_scores(scores, hidden, target, generator)
        # The pool is every class, so the base draw would go unused.
        target = as_ids("target", target)
        nothing = target.new_empty(0, dtype=torch.float32)
        return ScreenedDraw(
            ids=target.new_empty(0),
            log_q=nothing,
            target_log_q=nothing.new_empty(()).expand(target.shape),
            sampler=self,
            clusters=None,
            generator=generator,
        )

    def log_q(self, ids: Tensor) -> Tensor:
        return self.base.log_q(ids)

    def log_prior(self) -> Tensor:
        return self.base.log_prior()

    def observe_table(self, weight: Tensor, bias: Tensor | None, class_ids: Tensor | None) -> None:
        self.base.observe_table(weight, bias, class_ids)

    def observe_retired(self, retired: Tensor | None) -> None:
        self.base.observe_retired(retired)

    def with_num_classes(self, num_classes: int) -> Sampler:
        if isinstance(self.base, _Flat):
            return self._with_base(_default_base(num_classes, self.min_clustered))
        return self._with_base(self.base.with_num_classes(num_classes))

    def with_num_samples(self, num_samples: int) -> Sampler | None:
        # Without clusters the base draw is not used, so its size makes no difference.
        base = self.base.with_num_samples(num_samples) if self._has_clusters else None
        return None if base is None else self._with_base(base)

    def create_state(self, weight: Tensor) -> None:
        if self._has_clusters:
            self._tree_for(weight)

    def take_over(self, earlier: Sampler) -> None:
        """The clusters describe the table, which stays."""
        if self._tree is None:
            self._set_tree(earlier.state_dict())

    def __repr__(self) -> str:
        """The default's base is private, and mostly unused."""
        return "HardNegatives(default)" if self.is_default else super().__repr__()

    def extra_repr(self) -> str:
        return "" if self.num_hard is None else f"num_hard={self.num_hard}"

    @property
    def reads_hidden(self) -> bool:  # type: ignore[override]
        return self.base.reads_hidden

    @property
    def reads_table(self) -> bool:
        return self.base.reads_table

    @property
    def _has_clusters(self) -> bool:
        return self.num_classes >= self.min_clustered

    def _with_base(self, base: Sampler) -> "HardNegatives":
        resized = HardNegatives(base, num_hard=self.num_hard)
        resized.min_clustered, resized.is_default = self.min_clustered, self.is_default
        resized.take_over(self)
        return resized.train(self.training)

    @torch.inference_mode(False)
    def _tree_for(self, weight: Tensor) -> ClusterTree:
        """The tree, made or moved to suit this table."""
        tree, dim = self._tree, weight.shape[1]
        if tree is None or tree.levels[0].centroids.shape[1] != dim:
            tree = self._tree = ClusterTree.empty(self.num_classes, dim, weight.device)
        elif tree.progress.device != weight.device:
            moved = {key: value.to(weight.device) for key, value in tree.state().items()}
            tree = self._tree = ClusterTree.from_state(moved, self.num_classes)
        return tree

    @torch.inference_mode(False)
    def _set_tree(self, state: dict[str, Tensor]) -> None:
        is_usable = self._has_clusters and all(key in state for key in STATE_KEYS)
        self._tree = ClusterTree.from_state(state, self.num_classes) if is_usable else None

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self._tree is not None:
            state.update({prefix + key: value for key, value in self._tree.state().items()})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """A state without clusters loads too, such as one that the base sampler saved alone."""
        saved = {
            key: state.pop(prefix + key).detach() for key in STATE_KEYS if prefix + key in state
        }
        for key in OLD_CLUSTER_KEYS:
            state.pop(prefix + key, None)
        keys = [key for key in state if key.startswith(prefix)]
        if self.is_default:  # no probability depends on it, so it ignores another sampler's state
            current = self.base.state_dict(prefix=f"{prefix}base.")
            found = {key: state.pop(key) for key in keys}
            fits = all(key in found and found[key].shape == current[key].shape for key in current)
            state.update({key: found[key] for key in current} if fits else current)
            saved = saved if fits else {}
        elif not any(key.startswith(f"{prefix}base.") for key in keys):
            state.update(
                {f"{prefix}base.{key.removeprefix(prefix)}": state.pop(key) for key in keys}
            )
        if saved and not is_whole_state(saved):
            raise RuntimeError(
                f"the saved clusters are damaged; leave out {prefix}{{{', '.join(STATE_KEYS)}}}"
            )
        with LOCK:
            self._set_tree(saved)
        super()._load_from_state_dict(state, prefix, *args)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle names neither the tree's classes nor `_Flat`, which are private."""
        state = super().__getstate__() | {"_tree": self._tree.state() if self._tree else {}}
        return state | {"_modules": {}} if isinstance(self.base, _Flat) else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state := upgraded_hard_negatives(state, MIN_CLUSTERED))
        if not hasattr(self, "base"):
            self.base = _Flat(self.num_classes, self.num_samples)
        self._set_tree(state["_tree"])


def default_sampler(num_classes: int, dim: int | None) -> HardNegatives:
    """The sampler of a head that was given none. Until it needs clusters, it has no state.

    Args:
        dim: the width of the table's rows. None scans every class at any size.
    """
    limit = math.inf
    if dim is not None:
        limit = DEFAULT_MIN_CLUSTERED_WIDE if dim > WIDE else DEFAULT_MIN_CLUSTERED
    sampler = HardNegatives(_default_base(num_classes, limit))
    sampler.min_clustered, sampler.is_default = limit, True
    return sampler


def _default_base(num_classes: int, min_clustered: float) -> Sampler:
    if num_classes >= min_clustered:
        return Online(num_classes, NUM_SAMPLES, memory=MEMORY)
    return _Flat(num_classes, min(num_classes, NUM_SAMPLES))


class _Flat(Sampler):
    """Independent uniform draws, which need no tables."""

    reads_hidden = False

    def forward(
        self,
        target: Tensor,
        *,
        hidden: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> Candidates:
        ids = random_integers((self.num_samples,), target.device, generator) % self.num_classes
        return Candidates(ids=ids, log_q=self._log_q(ids), target_log_q=self._log_q(target))

    def log_q(self, ids: Tensor) -> Tensor:
        return self._log_q(checked_ids(ids, self.num_classes))

    def _log_q(self, ids: Tensor) -> Tensor:
        log_q = math.log(self.num_samples / self.num_classes)
        return torch.full_like(ids, log_q, dtype=torch.float32)
