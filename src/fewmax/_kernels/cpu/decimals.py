"""Floats in decimal. Python would take as long over a model's vectors as training does."""

import numpy as np

from fewmax._kernels.cpu.jit import Floats, exact, inlined, serial
from fewmax._kernels.cpu.scan import Bytes

DIGITS = 9  # enough to read any float32 back exactly
MAX_DECIMALS = 45 + DIGITS
MAX_NUMBER_BYTES = len(" -0.") + MAX_DECIMALS
_POWERS_OF_TEN = 10.0 ** np.arange(MAX_DECIMALS + 1)  # exact up to 10²²
_SPACE, _MINUS, _POINT, _ZERO, _NEWLINE, _TAB, _PLUS, _EXPONENT = b" -.0\n\t+e"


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
    """Each line of `words` with its row of finite numbers. Returns the length of the text."""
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


@exact
def read_lines(text: Bytes, words: Bytes, matrix: Floats) -> int:
    """The reverse of `write_lines`. Returns the length of `words`, or −1 for any other layout.

    A number is read only if its digits and its power of ten are exact in float64, so that one
    operation rounds it as `float` does. `text` ends with a line end.
    """
    position = letter = 0
    for row in range(len(matrix)):
        start = position
        while text[position] != _SPACE and text[position] != _TAB and text[position] != _NEWLINE:
            words[letter] = text[position]
            position, letter = position + 1, letter + 1
        words[letter] = _NEWLINE
        letter += 1
        if position == start:
            return -1
        for column in range(matrix.shape[1]):
            if text[position] != _SPACE and text[position] != _TAB:
                return -1
            is_negative = text[position + 1] == _MINUS
            start = position + 1 + is_negative
            digits, position = _read_digits(0, text, start)
            count, power = position - start, 0
            if text[position] == _POINT:
                start = position + 1
                digits, position = _read_digits(digits, text, start)
                count, power = count + position - start, start - position
            if text[position] | 0x20 == _EXPONENT:
                sign = text[position + 1]
                start = position + 1 + ((sign == _MINUS) | (sign == _PLUS))
                exponent, position = _read_digits(0, text, start)
                if not 1 <= position - start <= 3:
                    return -1
                power += -exponent if sign == _MINUS else exponent
            if not 1 <= count <= 18 or digits > 2**53 or abs(power) > 22:
                return -1
            scale = _POWERS_OF_TEN[abs(power)]
            matrix[row, column] = (digits / scale if power < 0 else digits * scale) * (
                1.0 - 2.0 * is_negative
            )
        position += text[position] == _SPACE
        if text[position] != _NEWLINE:
            return -1
        position += 1
    return letter


@inlined
def _read_digits(number: int, text: Bytes, position: int) -> tuple[int, int]:
    while _ZERO <= text[position] <= _ZERO + 9:
        number = 10 * number + (text[position] - _ZERO)
        position += 1
    return number, position
