"""The checks that both commands' settings share."""

import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real

from fewmax._errors import InputError, option

MAX_SEED = 2**63 - 1


class CheckedSettings:
    """A base for dataclasses whose errors name the field, or its flag."""

    def __post_init__(self) -> None:
        """Normalise the fields, and check those that both commands have."""
        fields = vars(self)
        for name, value in fields.items():  # JSON cannot store NumPy's numbers
            if isinstance(value, Real) and not isinstance(value, bool):
                fields[name] = int(value) if isinstance(value, Integral) else float(value)
        if type(fields["min_count"]) is int and fields["min_count"] == 0:  # both keep every word
            fields["min_count"] = 1
        self._require_counts("dim")
        self._require_range("seed", 0, MAX_SEED)
        self._require_number("learning_rate", lambda rate: 0 < rate < math.inf, "above 0")

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise InputError(f"{option(name)} must be {expected}; got {getattr(self, name)!r}")

    def _require_choice(self, name: str, choices: Sequence[str]) -> None:
        self._require(name, getattr(self, name) in choices, f"one of {', '.join(choices)}")

    def _require_counts(self, *names: str) -> None:
        for name in names:
            check_count(name, getattr(self, name))

    def _require_range(self, name: str, least: int, most: int) -> None:
        value = getattr(self, name)
        self._require(
            name, type(value) is int and least <= value <= most, f"from {least} to {most}"
        )

    def _require_number(self, name: str, holds: Callable[[float], bool], expected: str) -> None:
        value = getattr(self, name)
        self._require(name, isinstance(value, int | float) and holds(value), expected)


def check_count(name: str, value: object) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise InputError(f"{option(name)} must be a whole number, 1 or more; got {value!r}")
