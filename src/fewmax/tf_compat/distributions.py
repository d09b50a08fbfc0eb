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


class Learned(Fixed):
    """Every count starts at 1."""

    def __init__(self, size: int) -> None:
        super().__init__(np.ones(size))

    def count(self, ids: Ints) -> None:
        np.add.at(self._weights, ids, 1)
        self._weights.cumsum(out=self._sums)
