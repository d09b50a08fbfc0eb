"""Locks and atomic writes, which survive a kill or a crash at any moment.

`writing` saves one file that a user names. A longer job holds `locked` or `locked_file`, and saves
through `staging`, or through `committing` where several files belong together.

Every working file has "fewmax" in its hidden name, so that no user's file is mistaken for one.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from fewmax._app.activity import doing
from fewmax._app.signals import DeferredSignals
from fewmax._errors import InputError, option

LOCK, UNFINISHED, FINISHED = ".fewmax-lock", ".fewmax-saving", ".fewmax-saved"
OPENING_BYTES, MAX_NAME_BYTES = 4096, 200


@contextmanager
def writing(path: Path, argument: str = "path") -> Iterator[Path]:
    """A temporary path, whose file then replaces `path`, or the file that `path` links to."""
    home = real_path(path)
    with locked_file(path, argument), saving(str(path)), staging(home.parent, home.name) as place:
        yield place / home.name


def real_path(path: str | os.PathLike[str]) -> Path:
    """The file that `path` leads to. Unlike `Path.resolve`, it never raises for a loop of links."""
    return Path(os.path.realpath(path))


def locked_file(path: Path, argument: str = "out") -> AbstractContextManager[None]:
    """Lock `path`, or the file that it links to."""
    if str(path) == "-" or (path.exists() and not path.is_file()):
        raise InputError(f"cannot write to {path}: {option(argument)} must name an ordinary file")
    home = real_path(path)
    return locked(home.parent, home.name, argument)


@contextmanager
def locked(folder: Path, name: str = "", argument: str = "out") -> Iterator[None]:
    """Hold an exclusive lock on `folder`, or on its file `name`. Every write needs it.

    It clears what a killed writer left. A new folder is removed again if it stays empty.
    """
    from filelock import FileLock, Timeout  # here, to keep `--help` fast

    new = [path for path in (folder, *folder.absolute().parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # fail now, not after an epoch's work
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"cannot write to {folder}: {cause}") from None
    lock = FileLock(path := _working(folder, name, LOCK).absolute())
    try:
        lock.acquire(blocking=False)
    except (Timeout, PermissionError):  # the latter for another user's lock
        raise InputError(
            f"another run is writing to {folder / name}, and holds {path.name}; stop it, "
            f"or choose another {option(argument)}"
        ) from None
    except OSError:  # some network file systems have no locks
        pass
    try:
        clear(folder, name)
        _recover(folder, name)
        yield
    finally:
        # Before the release, since filelock gives up a lock on a file that has been removed.
        # Windows refuses this, and there the release removes the file.
        with suppress(OSError):
            path.unlink()
        lock.release()
        for made in new:
            with suppress(OSError):
                made.rmdir()


@contextmanager
def saving(what: str) -> Iterator[None]:
    """Turn a failed write into an `InputError`."""
    try:
        with doing(f"saving {what}"):
            yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot save {what}: {cause}. Any earlier save is intact") from None


def clear(folder: Path, name: str = "") -> None:
    """Remove a save that was never finished."""
    shutil.rmtree(_working(folder, name, UNFINISHED), ignore_errors=True)


@contextmanager
def staging(folder: Path, name: str = "") -> Iterator[Path]:
    """A temporary folder. Its files are synced to disk, and then each is moved into `folder`."""
    with _scratch(folder, name) as place:
        yield place
        for path in _flush(place, folder):
            path.replace(folder / path.name)


@contextmanager
def committing(folder: Path, name: str = "") -> Iterator[Path]:
    """`staging` for files that belong together, in `folder` or beside its file `name`.

    One rename, to `FINISHED`, commits a folder's save. Readers look there first, in case a kill
    came before the files were moved out, and the next writer moves the rest.

    The other files of `name` add a suffix to it, and are found by `committed_beside`. Their save
    counts once `name` itself has moved, and the next lock completes or discards it.
    """
    _recover(folder, name)
    with _scratch(folder, name) as place:
        yield place
        _flush(place, folder)
        with DeferredSignals():
            _move_out(place.replace(_working(folder, name, FINISHED)))


def committed(folder: Path, name: str) -> Path:
    """Where the last committed save of `folder` has its file `name`."""
    return waiting if (waiting := folder / FINISHED / name).exists() else folder / name


def committed_beside(path: str | os.PathLike[str], suffix: str) -> Path:
    """Where the last committed save of `path` has the file whose name adds `suffix` to it."""
    home = real_path(path)
    waiting = _working(home.parent, home.name, FINISHED) / (home.name + suffix)
    is_halfway = os.path.lexists(waiting) and not os.path.lexists(waiting.with_name(home.name))
    return waiting if is_halfway else home.parent / waiting.name


def discard(folder: Path) -> None:
    """Remove a folder atomically."""
    if folder.exists():
        with _scratch(folder.parent) as place:
            folder.replace(place / folder.name)


def first_bytes(path: Path) -> bytes:
    """The first bytes of a file, which show whether fewmax wrote it. Empty if it is no file."""
    if not os.path.isfile(path):  # noqa: PTH113 (`Path.is_file` raises for a long name)
        return b""
    with path.open("rb") as file:
        return file.read(OPENING_BYTES)


def ordinary_file(path: Path) -> Path:
    """`path`, unless it is missing, or is a pipe or a device, which reading could hang on."""
    if not path.is_file():
        raise FileNotFoundError(path)
    return path


def _recover(folder: Path, name: str) -> None:
    """Complete a commit that a kill interrupted, or discard one that did not count yet."""
    if (finished := _working(folder, name, FINISHED)).is_dir():
        (shutil.rmtree if name and (finished / name).exists() else _move_out)(finished)


def _move_out(finished: Path) -> None:
    for path in sorted(finished.iterdir()):
        path.replace(finished.parent / path.name)
    finished.rmdir()


def _working(folder: Path, name: str, kind: str) -> Path:
    if len(encoded := os.fsencode(name)) > MAX_NAME_BYTES:
        name = hashlib.sha256(encoded).hexdigest()
    return folder / (f".{name}{kind}" if name else kind)


@contextmanager
def _scratch(folder: Path, name: str = "") -> Iterator[Path]:
    clear(folder, name)
    folder.mkdir(parents=True, exist_ok=True)
    private = _working(folder, name, UNFINISHED)
    try:
        private.mkdir(0o777 if os.name == "nt" else 0o700)  # Windows would pass it on to the files
        (private / "new").mkdir()
        yield private / "new"
    finally:
        clear(folder, name)


def _flush(place: Path, folder: Path) -> list[Path]:
    """Sync each file, and give it the mode of the one that it replaces, or else the default."""
    (usual := place.with_name("mode")).touch()  # safetensors ignores the umask
    files = sorted(place.iterdir())
    for path in files:
        with path.open("r+b") as file:
            os.fsync(file.fileno())
        shutil.copymode(old if (old := folder / path.name).is_file() else usual, path)
    return files
