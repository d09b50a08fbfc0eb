"""What the machine has, and how to write to it without losing what is there."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fewmax._errors import InputError


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def check_memory(needed: int, mend: str) -> None:
    """Refuse at once a model of `needed` bytes that exceeds the machine's memory."""
    if not hasattr(os, "sysconf"):
        return
    available = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > available:
        raise InputError(
            f"this model needs {needed >> 30:,} GiB to train, and the machine has "
            f"{available >> 30:,}; {mend}"
        )


def check_can_write_in(folder: Path) -> None:
    """Raise now if a save would fail, not after an epoch's work. `folder` need not exist yet."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None


@contextmanager
def staging(folder: Path, prefix: str = ".saving-") -> Iterator[Path]:
    """A place to write files. They take their places in `folder` once all are safe on the disk."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=folder) as temporary:
        yield Path(temporary)
        files, probe = sorted(Path(temporary).iterdir()), Path(temporary + "/.mode")
        probe.touch()
        for path in files:
            path.chmod(probe.stat().st_mode)  # safetensors ignores the umask
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        for path in files:
            path.replace(folder / path.name)
