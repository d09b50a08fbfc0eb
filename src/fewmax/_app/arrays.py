"""NumPy helpers: a finiteness check, and arrays backed by a temporary file."""

import tempfile
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewmax._errors import InputError

Arrays = dict[str, NDArray[Any]]


def all_finite(array: NDArray[Any]) -> bool:
    with np.errstate(all="ignore"):  # a sum is the fastest check, but can itself overflow
        total = np.einsum(array, range(array.ndim), [])
        return bool(np.isfinite(total) or np.isfinite(array).all())


def concatenate_on_disk(blocks: Iterable[NDArray[Any]], dtype: type) -> NDArray[Any]:
    """One memory-mapped array. Its file has no name, so even a kill cannot leave it behind."""
    with tempfile.TemporaryFile(prefix="fewmax-ids-", buffering=0) as file:
        for block in blocks:
            try:
                unwritten = block.data.cast("B")
                while unwritten:
                    unwritten = unwritten[file.write(unwritten) :]
            except OSError as error:
                raise InputError(
                    f"cannot keep a copy of the text in {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a folder with room for it, and for 4 bytes a token"
                ) from None
        if not file.tell():
            return np.empty(0, dtype)
        return np.asarray(np.memmap(file, dtype, "r+"))
