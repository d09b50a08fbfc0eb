"""`load`: open a file of vectors in any format, which is told by its content."""

import os
from contextlib import contextmanager
from pathlib import Path

from fewmax._app.settings import check_count
from fewmax._errors import InputError, option
from fewmax.text import reader
from fewmax.text.reader import Source
from fewmax.vectors.formats import checkpoint, fasttext, tokenizer_file, word2vec
from fewmax.vectors.formats.binary_file import BinaryFile
from fewmax.vectors.formats.text_rows import not_vectors
from fewmax.vectors.model import Vectors, wrap
from fewmax.vectors.store import Store

SAMPLE_BYTES = 1 << 16


def load(
    file: Source, *, limit: int | None = None, encoding: str = "utf-8", mmap: bool = False
) -> Vectors:
    """Read a vector file or a fastText model, which may be compressed, or a checkpoint of `train`.

    Args:
        file: word2vec text or binary, GloVe, or fastText's `.vec` or `.bin`.
        limit: read only this many words. Files put frequent words first.
        encoding: that of the words.
        mmap: leave the vectors on disk, where processes share them. It needs an uncompressed
            binary file, which must not be changed in place while the model is in use.

    Raises:
        InputError: the file is cut short, damaged or of another kind.
    """
    reader.check_encoding(encoding)
    if limit is not None:
        check_count("limit", limit)
    return wrap(read(file, limit, encoding, mmap))


def read(
    file: Source, limit: int | None = None, encoding: str = "utf-8", mmap: bool | None = None
) -> Store:
    """`mmap=None` maps a file if it can, but not on Windows, which could then not replace it."""
    name, may_map = reader.name_of(file), os.name != "nt" if mmap is None else mmap
    with contextmanager(reader.open_files)(file, only_one=True) as (_, stream):
        opened = BinaryFile(stream, name, may_map)
        if mmap and not opened.is_mapped:
            raise _cannot_map(name, "it is compressed, or a pipe")
        if stream.peek(4).startswith(fasttext.MAGIC):
            store = fasttext.read(opened, limit, encoding)
        elif checkpoint.is_checkpoint(sample := stream.read(SAMPLE_BYTES)):
            return checkpoint.read(Path(file)).to_store(limit)
        else:
            if sample and not word2vec.is_binary(sample):
                _check_text(sample, name, reader.marked_encoding(sample) or encoding, bool(mmap))
            store = word2vec.read(opened, sample, limit, encoding)
    if file != reader.STANDARD_INPUT:
        store.splitting = tokenizer_file.read(file)
    return store


def _check_text(sample: bytes, name: str, encoding: str, must_map: bool) -> None:
    if b"\0" in sample and b"\0" not in "a".encode(encoding):
        raise not_vectors(name, f"it is neither word2vec binary nor text in {encoding}")
    if must_map:
        raise _cannot_map(name, "it is text")


def _cannot_map(name: str, reason: str) -> InputError:
    return InputError(
        f"cannot map {name}: {reason}. Leave out {option('mmap', True)}, or save it once under a "
        "name that ends in .bin"
    )
