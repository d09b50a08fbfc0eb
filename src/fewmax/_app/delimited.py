"""One line of a table, as people and spreadsheets write it."""

import csv


def split_fields(line: str, separator: str) -> list[str]:
    """A quote that does not enclose a field is part of a word, though that is not valid CSV."""
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return line.split(separator)
