"""Printing. Results go to standard output, and all else to standard error."""

import re
import sys

from fewmax.lm.results import Evaluation

# Control characters, and those that reorder the text around them.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """A user's text, with whatever a terminal would act on written as an escape."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_table(header: list[str], rows: list[list[str]]) -> None:
    """The first column to the left, and figures to the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for first, *rest in (header, *rows):
        print(first.ljust(widths[0]), *map(str.rjust, rest, widths[1:]), sep="  ", flush=True)


def describe_log_z(evaluation: Evaluation) -> str:
    return f"{evaluation.log_z_mean:+.2f} ± {evaluation.log_z_std:.2f}"
