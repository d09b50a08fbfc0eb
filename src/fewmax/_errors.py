"""The error that the command line shows without a traceback."""


class InputError(ValueError):
    """A file or setting cannot be used. The message names the cause and the mend.

    It names a setting by its flag: `--min-count` is `min_count` in Python.
    """


def newer_format(path: object, version: object, newest: int) -> InputError:
    return InputError(
        f"{path} has format version {version!r:.20}, and this fewmax reads up to {newest}; "
        "upgrade fewmax"
    )


def other_run(path: object, changes: list[str]) -> InputError:
    return InputError(
        f"cannot resume: {path} was trained with {' and '.join(changes)}. "
        "Give the same again, or start afresh with --overwrite in place of --resume"
    )
