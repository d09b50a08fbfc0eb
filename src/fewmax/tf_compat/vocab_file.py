"""Read the weights of a `vocab_file`.

TensorFlow takes what follows each line's last comma, and so does this. It also reads what
TensorFlow refuses: quoted weights, other separators, and a first line of titles.
"""

import codecs
import re
from pathlib import Path

from fewmax._app.delimited import split_fields

_WEIGHT_TITLE = re.compile(r"(count|freq(uency)?|weight|prob(ability)?)s?|n", re.IGNORECASE)
_ENDINGS = {"\t": r"[\d.,]", ";": r"[\d.,]", " ": r"[\d.]"}


def read_weights(path: Path) -> tuple[list[float], int | None]:
    """The weights, and the number of the line of titles if there is one."""
    content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError(f"{path} is in UTF-16; save it as UTF-8")
    lines = {
        number: line.decode(errors="replace").strip()
        for number, line in enumerate(content.splitlines(), 1)
        if line.strip(b' \t,;"')
    }
    separator = _separator(list(lines.values()))
    weights: list[float] = []
    titles, column = None, -1
    for number, line in lines.items():
        fields = [field.strip() for field in split_fields(line, separator)] or [""]
        field = fields[column] if len(fields) >= -column else ""
        try:
            weights.append(_weight(field, separator))
        except ValueError:
            found = [i for i, title in enumerate(fields) if _WEIGHT_TITLE.fullmatch(title)]
            if weights or titles or len(found) != 1:
                raise ValueError(
                    f"{path}, line {number}: the last field, or the one titled count, must be a "
                    f"weight, with no mark between thousands; got {line[-60:]!r}"
                ) from None
            # From the end, since a word may hold a bare comma, and R gives row names no title.
            titles, column = number, found[0] - len(fields)
    return weights, titles


def _weight(field: str, separator: str) -> float:
    """Locales that separate fields by semicolons write 1.200 for 1200."""
    thousands = re.fullmatch(r"[1-9]\d{0,2}([.,])\d{3}", field)
    if thousands and (thousands[1] == "," or separator == ";"):
        raise ValueError(field)
    return float(field.replace(",", "."))


def _separator(lines: list[str]) -> str:
    """A comma, unless another separator comes before a final number in every line."""
    for separator, digits in _ENDINGS.items():
        ending = re.compile(rf'"?{digits}+([eE][-+]?\d+)?"?')
        parts = (line.rpartition(separator) for line in lines[len(lines) > 1 :])
        ends = {word[-1:] if ending.fullmatch(last) else "" for word, _, last in parts}
        if "" not in ends and ends != {","}:  # `the, 12` is separated by its comma
            return separator
    return ","
