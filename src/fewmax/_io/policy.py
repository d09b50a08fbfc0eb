"""What a writer may replace, and when a run resumes. Each check comes before any long work.

| the output holds         | by default | with `overwrite` | with `resume`                        |
|--------------------------|------------|------------------|--------------------------------------|
| nothing                  | start      | start            | start                                |
| an unfinished run        | an error   | start afresh     | go on, if its text and settings fit  |
| a result                 | an error   | replace it       | return it, if they fit               |
| an input, or a user's file under a name that fewmax chose: always an error                      |
"""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from fewmax._errors import InputError, option


def check_can_resume(resume: bool, out: object) -> None:
    if resume and out is None:
        raise InputError(f"resuming needs {option('out')}, where the checkpoint is kept")


def check_unfinished(run: Path, *, resume: bool, overwrite: bool) -> None:
    """Raise unless the user has said what to do with the unfinished run in `run`."""
    if not (resume or overwrite):
        raise InputError(
            f"{run} holds an unfinished run; pass {option('resume', True)} to go on with it, "
            f"choose another {option('out')}, or pass {option('overwrite', True)} to start afresh"
        )


def check_replaceable(result: Path, overwrite: bool, argument: str = "out") -> None:
    """Raise if `result` exists and may not be replaced. An empty file is only a placeholder."""
    if not overwrite and result.exists() and result.stat().st_size:
        raise InputError(
            f"{result} already exists; choose another {option(argument)}, "
            f"or pass {option('overwrite', True)}"
        )


def changed_settings(old: object, new: object) -> dict[str, str]:
    """Each field that differs between two dataclasses, with words such as "`dim` 8, not 16"."""

    def shown(value: object) -> object:
        return "on" if value is True else "off" if value is False or value is None else value

    return {
        name: f"{option(name)} {shown(value)}, not {shown(getattr(new, name))}"
        for name, value in vars(old).items()
        if value != getattr(new, name)
    }


def other_run(path: object, changes: list[str]) -> InputError:
    """The error for resuming a run whose text or settings differ by `changes`."""
    return InputError(
        f"cannot resume: {path} was trained with {' and '.join(changes)}. Give the same again, "
        f"or start afresh with {option('overwrite', True)} in place of {option('resume', True)}"
    )


def refuse_foreign_files(paths: Iterable[Path], argument: str = "out") -> None:
    """Raise if any exists. For names that fewmax chooses, which `overwrite` does not cover."""
    for path in paths:
        if os.path.lexists(path) and not (path.is_file() and not path.stat().st_size):
            raise InputError(
                f"{path.parent} already holds {path.name}, which fewmax does not recognise as its "
                f"own and will not replace; move it, or choose another {option(argument)}"
            )


def paths_in(folder: Path | None, names: Iterable[str]) -> list[Path]:
    """An output folder and its files, or nothing for a run that has no output."""
    return [folder, *(folder / name for name in names)] if folder else []


def refuse_inputs(outputs: Iterable[Path], inputs: Iterable[str | os.PathLike[str]]) -> None:
    """Raise if an output is an input, under any name. "-" is standard input."""
    written = {path: path.stat() for path in outputs if path.is_file()}
    for source in inputs if written else ():
        try:
            read = os.stat(sys.stdin.buffer.fileno() if source == "-" else source)  # noqa: PTH116
        except (OSError, ValueError, AttributeError):  # the reader will say what is wrong
            continue
        for path, status in written.items():
            if os.path.samestat(read, status):
                raise InputError(
                    f"{path} is the text to train on, or a part of it; "
                    f"choose another {option('out')}"
                )
