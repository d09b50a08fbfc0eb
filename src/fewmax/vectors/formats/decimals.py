"""Write floats in decimal. Python takes five times as long, which is much of a short run."""

import numpy as np
from numpy.typing import NDArray

from fewmax._kernels.cpu.jit import Floats, serial

Bytes = NDArray[np.uint8]

DIGITS = 9  # enough to read any float32 back exactly
MAX_DECIMALS = 45 + DIGITS
MAX_NUMBER_BYTES = len(" -0.") + MAX_DECIMALS
_POWERS_OF_TEN = 10.0 ** np.arange(MAX_DECIMALS + 1)  # exact up to 10²²
_SPACE, _MINUS, _POINT, _ZERO, _NEWLINE = b" -.0\n"


@serial
def _write_number(value: np.float32, text: Bytes, position: int) -> int:
    text[position] = _MINUS
    position += int(np.float32(value).view(np.int32) < 0)
    size, decimals, zeros = abs(np.float64(value)), 1, 0
    if size >= 10.0**DIGITS:
        decimals = 0
        while size >= 10.0**DIGITS * _POWERS_OF_TEN[zeros]:
            zeros += 1
    elif size > 0:
        # Most numbers are near 1, and counting costs less than a mispredicted branch.
        decimals = DIGITS + int(size < 0.1) + int(size < 0.01) - int(size >= 1)
        while size * _POWERS_OF_TEN[decimals] >= 10.0**DIGITS:
            decimals -= 1
        while size * _POWERS_OF_TEN[decimals] < 10.0 ** (DIGITS - 1):
            decimals += 1
    digits = np.uint64(size * _POWERS_OF_TEN[decimals] / _POWERS_OF_TEN[zeros] + 0.5)
    whole = 1
    while digits >= _POWERS_OF_TEN[decimals] * _POWERS_OF_TEN[whole]:
        whole += 1
    point, ten = position + whole, np.uint64(10)
    for place in range(point + decimals, point, -1):
        text[place] = _ZERO + digits % ten
        digits //= ten
    for place in range(point - 1, position - 1, -1):
        text[place] = _ZERO + digits % ten
        digits //= ten
    if decimals:
        text[point] = _POINT
        return point + 1 + decimals
    text[point : point + zeros] = _ZERO
    return point + zeros


@serial
def write_lines(words: Bytes, matrix: Floats, text: Bytes) -> int:
    """Write each line of `words` and its row of finite numbers. Returns the length of the text."""
    position = letter = 0
    for row in range(len(matrix)):
        while words[letter] != _NEWLINE:
            text[position] = words[letter]
            position, letter = position + 1, letter + 1
        for column in range(matrix.shape[1]):
            text[position] = _SPACE
            position = _write_number(matrix[row, column], text, position + 1)
        text[position] = _NEWLINE
        position, letter = position + 1, letter + 1
    return position
