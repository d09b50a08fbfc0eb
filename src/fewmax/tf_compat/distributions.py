"""The distributions of TensorFlow's samplers, and its way of drawing from them, in NumPy."""

import math
from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Doubles = NDArray[np.float64]

# Rejection sampling of unique classes would never end on some distributions.
MIN_TRIES_ALLOWED, TRIES_ALLOWED_EACH = 1 << 22, 100


class Distribution(ABC):
    def __init__(self, size: int) -> None:
        self.size = self.drawable = size

    @abstractmethod
    def probabilities(self, ids: Ints) -> Doubles: ...

    @abstractmethod
    def draw(self, count: int, random: np.random.Generator) -> Ints: ...

    def draw_distinct(self, count: int, random: np.random.Generator) -> tuple[Ints, int]:
        """The first `count` distinct classes among independent draws, and the draws it took."""
        if count > self.drawable:
            raise ValueError(
                f"cannot draw {count} unique classes: only {self.drawable} can be drawn. "
                "Lower num_sampled, or pass unique=False"
            )
        drawn = self.draw(2 * count, random)
        while len(firsts := np.unique(drawn, return_index=True)[1]) < count:
            if len(drawn) > max(MIN_TRIES_ALLOWED, TRIES_ALLOWED_EACH * count):
                raise ValueError(
                    f"{len(drawn):,} draws gave only {len(firsts)} of {count} unique classes. "
                    "Lower num_sampled, or pass unique=False"
                )
            drawn = np.append(drawn, self.draw(3 * len(drawn), random))
        firsts = np.sort(firsts)[:count]
        return drawn[firsts], int(firsts[-1]) + 1

    def expected_counts(self, ids: Ints, count: int, tries: int) -> Doubles:
        """TensorFlow's estimate: the probability of a draw in `tries`, or k·q without repeats."""
        if tries == count:
            return count * self.probabilities(ids)
        with np.errstate(divide="ignore"):
            return -np.expm1(tries * np.log1p(-self.probabilities(ids)))


class Uniform(Distribution):
    def probabilities(self, ids: Ints) -> Doubles:
        return np.full(ids.shape, 1 / self.size)

    def draw(self, count: int, random: np.random.Generator) -> Ints:
        return random.integers(self.size, size=count)


class LogUniform(Distribution):
    def probabilities(self, ids: Ints) -> Doubles:
        return np.log1p(1 / (ids + 1)) / math.log1p(self.size)

    def draw(self, count: int, random: np.random.Generator) -> Ints:
        ids = np.expm1(random.random(count) * math.log1p(self.size)).astype(np.int64)
        return np.minimum(ids, self.size - 1)


class Fixed(Distribution):
    def __init__(self, weights: Doubles) -> None:
        super().__init__(len(weights))
        self._weights, self._sums = weights, weights.cumsum()
        self.drawable = int(np.count_nonzero(weights))

    def probabilities(self, ids: Ints) -> Doubles:
        return self._weights[ids] / self._sums[-1]

    def draw(self, count: int, random: np.random.Generator) -> Ints:
        points = np.minimum(random.random(count) * self._sums[-1], np.nextafter(self._sums[-1], 0))
        return self._sums.searchsorted(points, "right")


class Learned(Distribution):
    """Every count starts at 1. Sums over blocks keep a draw and an update far cheaper than V."""

    FAN = 64

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._levels: list[Ints] = []
        sums = np.ones(size, np.int64)
        while not self._levels or len(sums) > 1:
            self._levels.append(np.pad(sums, (0, -len(sums) % self.FAN)))
            sums = self._levels[-1].reshape(-1, self.FAN).sum(1)

    def probabilities(self, ids: Ints) -> Doubles:
        return self._levels[0][ids] / self._levels[-1].sum()

    def draw(self, count: int, random: np.random.Generator) -> Ints:
        points = random.integers(self._levels[-1].sum(), size=count)
        ids = np.zeros(count, np.int64)
        for level in reversed(self._levels):
            blocks = level.reshape(-1, self.FAN)[ids]
            is_passed = blocks.cumsum(1) <= points[:, None]
            points -= (blocks * is_passed).sum(1)
            ids = ids * self.FAN + is_passed.sum(1)
        return ids

    def count(self, ids: Ints) -> None:
        for level in self._levels:
            np.add.at(level, ids, 1)
            ids = ids // self.FAN
