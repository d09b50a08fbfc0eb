"""What the process is busy with. Long work says so here, and the command line shows it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import IO, Any, TypeVar

Item = TypeVar("Item")


@dataclass(eq=False)
class Activity:
    """A piece of long work. The status thread calls `fraction` for the share that is done."""

    what: str
    fraction: Callable[[], float | None]


_open: list[Activity] = []


def current() -> list[Activity]:
    """The open activities, oldest first."""
    return _open.copy()


@contextmanager
def doing(what: str, fraction: Callable[[], float | None] = lambda: None) -> Iterator[Activity]:
    _open.append(activity := Activity(what, fraction))
    try:
        yield activity
    finally:
        _open.remove(activity)  # generators do not end in order


def tracked(what: str, items: Sequence[Item]) -> Iterator[Item]:
    done = 0
    with doing(what, lambda: done / max(1, len(items))):
        for item in items:
            yield item
            done += 1


def reading(name: str, file: IO[Any]) -> AbstractContextManager[Activity]:
    """Track a read by the descriptor's position, which is free, and suits compressed files."""

    def fraction() -> float | None:
        try:
            return os.lseek(file.fileno(), 0, os.SEEK_CUR) / os.fstat(file.fileno()).st_size
        except (OSError, ValueError, ZeroDivisionError):  # a pipe, or closed by now
            return None

    return doing(f"reading {name}", fraction)
