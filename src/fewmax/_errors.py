"""The error that the command line shows without a traceback, and how messages name a setting."""

from collections.abc import Iterator
from contextlib import contextmanager

_names_flags = False  # not a ContextVar, which worker threads would not see


class InputError(ValueError):
    """A file or setting cannot be used. The message names the cause and the remedy."""


class UnusableState(RuntimeError):
    """A saved state describes no distribution that the sampler which loads it can draw from."""


def option(name: str, value: object = None) -> str:
    """A setting as its caller types it: `min_count=2` in Python, or else as a flag.

    Call it when the message is made, and not at import.
    """
    if not _names_flags:
        return f"`{name}`" if value is None else f"`{name}={value!r}`"
    flag = "--" + name.replace("_", "-")
    return flag if value is None or value is True else f"{flag} {value}"


def either(*names: str) -> str:
    """Two or more settings, as in "a, b or c"."""
    *others, last = map(option, names)
    return f"{', '.join(others)} or {last}"


@contextmanager
def naming_flags() -> Iterator[None]:
    """Make `option` spell settings as flags, for the command line."""
    global _names_flags
    before, _names_flags = _names_flags, True
    try:
        yield
    finally:
        _names_flags = before
