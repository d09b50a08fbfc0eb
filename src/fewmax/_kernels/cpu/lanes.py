"""Floats in a register, for intrinsics: arithmetic on `Lanes` writes LLVM's instructions."""

from collections.abc import Sequence
from typing import Any, Union

from llvmlite import ir
from numba.core import cgutils

from fewmax._compat import cpu_features

LANES = 8
ROW_LANES = 16 if "+avx512f" in cpu_features() else 8  # for loops along a row
_INT = ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INT, LANES)
_MAY_FUSE = ("contract",)

Operand = Union["Lanes", float]


class Lanes:
    """A vector of LANES floats. Loads, stores, arithmetic and comparisons take any size."""

    def __init__(self, builder: Any, value: Any) -> None:
        self._builder, self.value = builder, value

    @classmethod
    def load(cls, builder: Any, address: Any, size: int = LANES) -> "Lanes":
        home = builder.bitcast(address, ir.VectorType(ir.FloatType(), size).as_pointer())
        return cls(builder, builder.load(home, align=4))

    @classmethod
    def load_bfloat16(cls, builder: Any, address: Any, size: int = LANES) -> "Lanes":
        home = builder.bitcast(address, ir.VectorType(ir.IntType(16), size).as_pointer())
        words = ir.VectorType(_INT, size)
        bits = builder.shl(builder.zext(builder.load(home, align=2), words), words([16] * size))
        return cls(builder, builder.bitcast(bits, ir.VectorType(ir.FloatType(), size)))

    @classmethod
    def repeat(cls, builder: Any, number: Any, size: int = LANES) -> "Lanes":
        """A constant, or one of LLVM's floats, in every lane."""
        kind = ir.VectorType(ir.FloatType(), size)
        if isinstance(number, int | float):
            return cls(builder, kind([float(number)] * size))
        first = cls(builder, builder.insert_element(kind(None), number, _INT(0)))
        return first.pick(first, [0] * size)

    def store(self, address: Any) -> None:
        home = self._builder.bitcast(address, self.value.type.as_pointer())
        self._builder.store(self.value, home, align=4)

    def __add__(self, other: Operand) -> "Lanes":
        return self._apply(self._builder.fadd, other)

    def __sub__(self, other: Operand) -> "Lanes":
        return self._apply(self._builder.fsub, other)

    def __mul__(self, other: Operand) -> "Lanes":
        return self._apply(self._builder.fmul, other)

    def __truediv__(self, other: Operand) -> "Lanes":
        return self._apply(self._builder.fdiv, other)

    def __abs__(self) -> "Lanes":
        kind = ir.FunctionType(_FLOATS, [_FLOATS])
        fabs = cgutils.get_or_insert_function(self._builder.module, kind, f"llvm.fabs.v{LANES}f32")
        return Lanes(self._builder, self._builder.call(fabs, [self.value]))

    def where_above(self, limit: Operand, above: Operand, otherwise: Operand) -> "Lanes":
        is_above = self._builder.fcmp_ordered(">", self.value, self._raw(limit))
        choice = self._builder.select(is_above, self._raw(above), self._raw(otherwise))
        return Lanes(self._builder, choice)

    def at_least(self, limit: Operand) -> "Lanes":
        """NaN gives `limit`."""
        return self.where_above(limit, self, limit)

    def shifted_left(self, bits: int) -> "Lanes":
        """The floats that these become when their bits are shifted."""
        kind = ir.VectorType(_INT, size := self.value.type.count)
        shifted = self._builder.shl(self._builder.bitcast(self.value, kind), kind([bits] * size))
        return Lanes(self._builder, self._builder.bitcast(shifted, self.value.type))

    def polynomial(self, coefficients: Sequence[float]) -> "Lanes":
        """From the constant term up. Terms go in pairs, which do not wait for each other."""
        terms, power = [Lanes.repeat(self._builder, term) for term in coefficients], self
        while len(terms) > 1:
            odd_one = terms[len(terms) // 2 * 2 :]
            pairs = zip(terms[::2], terms[1::2], strict=False)
            terms, power = [low + high * power for low, high in pairs] + odd_one, power * power
        return terms[0]

    def exp2(self) -> "Lanes":
        """2ˣ to 3e-7 of itself, for -126 <= x <= 0."""
        # Adding 1.5·2²³ rounds x, and leaves the whole number in the low bits.
        shift = 1.5 * 2**23 + 127
        rounded = self + shift
        bits = self._builder.shl(self._builder.bitcast(rounded.value, _INTS), _INTS([23] * LANES))
        fit = (1.00000008, 0.693147188, 0.240221075, 0.0555035711, 0.00967603192, 0.00133908634)
        fraction = (self - (rounded - shift)).polynomial(fit)
        return fraction * Lanes(self._builder, self._builder.bitcast(bits, _FLOATS))

    def total(self) -> Any:
        """The sum of the lanes, as one float."""
        value = self
        for step in (4, 2, 1):
            value = value + value.pick(value, [lane ^ step for lane in range(LANES)])
        return self._builder.extract_element(value.value, _INT(0))

    @staticmethod
    def totals(parts: Sequence["Lanes"]) -> "Lanes":
        """Lane i is the sum of the lanes of `parts[i]`. Lanes past the last part repeat others."""
        if parts[0].value.type.count > LANES:
            halves = list(range(LANES)), list(range(LANES, 2 * LANES))
            parts = [part.pick(part, halves[0]) + part.pick(part, halves[1]) for part in parts]
        for low, high in (
            ([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]),
            ([0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]),
            ([0, 1, 2, 3, 12, 13, 14, 15], [4, 5, 6, 7, 8, 9, 10, 11]),
        ):
            pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
            parts = [one.pick(two, low) + one.pick(two, high) for one, two in pairs]
        return parts[0]

    @staticmethod
    def transposed(rows: Sequence["Lanes"]) -> Sequence["Lanes"]:
        """The columns of LANES rows. Each round swaps the corners of blocks twice as large."""
        for size in (1, 2, 4):
            low = [LANES + lane - size if lane & size else lane for lane in range(LANES)]
            high = [lane + size for lane in low]
            rows = [
                rows[i & ~size].pick(rows[i | size], high if i & size else low)
                for i in range(LANES)
            ]
        return rows

    def pick(self, other: "Lanes", lanes: list[int]) -> "Lanes":
        """The given lanes of this vector followed by `other`."""
        order = ir.VectorType(_INT, len(lanes))(lanes)
        return Lanes(self._builder, self._builder.shuffle_vector(self.value, other.value, order))

    def _raw(self, operand: Operand) -> Any:
        if isinstance(operand, Lanes):
            return operand.value
        return Lanes.repeat(self._builder, operand, self.value.type.count).value

    def _apply(self, operation: Any, other: Operand) -> "Lanes":
        return Lanes(self._builder, operation(self.value, self._raw(other), flags=_MAY_FUSE))


class Sum:
    """A variable that a loop can add to or set. LLVM keeps it in a register."""

    def __init__(self, builder: Any, size: int = LANES) -> None:
        self._builder, self._size = builder, size
        self._home = cgutils.alloca_once_value(builder, ir.VectorType(ir.FloatType(), size)(None))

    def add(self, lanes: Lanes) -> None:
        self.set(self.value + lanes)

    def set(self, lanes: Lanes) -> None:
        lanes.store(self._home)

    @property
    def value(self) -> Lanes:
        return Lanes.load(self._builder, self._home, self._size)
