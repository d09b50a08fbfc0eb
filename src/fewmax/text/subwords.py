"""Subword units, by Hugging Face's `tokenizers` or by SentencePiece."""

import functools
import importlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from types import ModuleType
from typing import Any, ClassVar

from fewmax._app.activity import doing
from fewmax._errors import InputError, option
from fewmax.text.reader import Source, open_bytes, split_lines
from fewmax.text.spool import Spool
from fewmax.text.tokenizers import UNKNOWN, Tokenizer

MAX_FILE_BYTES = 1 << 28
# The libraries take hundreds of bytes for each character of a line, so a long one goes in parts.
MAX_PART_CHARACTERS = 1 << 14
_PART = re.compile(rf".{{1,{MAX_PART_CHARACTERS}}}(?= |$)|.{{1,{MAX_PART_CHARACTERS}}}")
_NEVER_IN_A_LINE = ("\n", "</s>")


@dataclass(frozen=True)
class Subwords(Tokenizer, ABC):
    """`content` is the library's own file. A token is one of its pieces, as the file spells it."""

    file_name: ClassVar[str]
    content: bytes = field(default=b"", repr=False)

    @functools.cached_property
    def pieces(self) -> list[str]:
        """The token for each of the library's ids."""
        return [
            UNKNOWN if piece is None or piece in _NEVER_IN_A_LINE else piece
            for piece in self._list_pieces()
        ]

    def parts(self, line: str) -> list[str]:
        """A line as the library gets it: with single spaces, and without surrogates."""
        line = " ".join(self.prepare(line).split()).encode("utf-8", "replace").decode()
        return _PART.findall(line) if len(line) > MAX_PART_CHARACTERS else [line]

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """The library's ids."""
        parts = list(map(self.parts, lines))
        encoded = iter(self._encode(list(chain.from_iterable(parts))))
        return [list(chain.from_iterable(islice(encoded, len(line)))) for line in parts]

    def split(self, line: str) -> list[str]:
        return self.split_all([line])[0]

    def split_all(self, lines: Sequence[str]) -> list[list[str]]:
        return [list(map(self.pieces.__getitem__, ids)) for ids in self.encode(lines)]

    @abstractmethod
    def _list_pieces(self) -> list[str | None]:
        """The piece of each id. It is None for the unknown piece, and for an unused id."""

    @abstractmethod
    def _encode(self, parts: list[str]) -> list[list[int]]: ...


class HuggingFace(Subwords):
    name, file_name = "huggingface", "subwords.json"

    @functools.cached_property
    def _model(self) -> Any:
        model = _library("tokenizers").Tokenizer.from_buffer(self.content)
        model.no_padding()
        model.no_truncation()
        if getattr(model.model, "dropout", None):  # it would split a line anew each time
            model.model.dropout = None
        return model

    def join(self, tokens: Sequence[str]) -> str:
        ids = [index for index in map(self._model.token_to_id, tokens) if index is not None]
        return self._model.decode(ids).strip(" ")

    def with_unknown_piece(self) -> "HuggingFace":
        """Add an unknown piece. Without one, BPE drops unknown characters, which score as free."""
        library, model = _library("tokenizers"), self._model.model
        if not isinstance(model, library.models.BPE) or model.unk_token:
            return self
        # A piece for every byte that UTF-8 uses, which is all but 13, spells any character.
        alphabets = [library.pre_tokenizers.ByteLevel.alphabet()]
        alphabets += [[f"<0x{byte:02X}>" for byte in range(256)]] * model.byte_fallback
        if any(len(set(alphabet).difference(self.pieces)) <= 13 for alphabet in alphabets):
            return self
        described = json.loads(self._model.to_str())
        pieces = described["model"]["vocab"]
        pieces.setdefault(UNKNOWN, max(pieces.values(), default=-1) + 1)
        described["model"]["unk_token"] = UNKNOWN
        return HuggingFace(content=json.dumps(described).encode())

    def _list_pieces(self) -> list[str | None]:
        pieces = {index: piece for piece, index in self._model.get_vocab().items()}
        if (size := max(pieces) + 1) > len(self.content):
            raise ValueError("its ids are too large")
        described = json.loads(self._model.to_str())["model"]
        pieces.pop(described.get("unk_id"), None)
        unknown = described.get("unk_token")
        return [None if piece == unknown else piece for piece in map(pieces.get, range(size))]

    def _encode(self, parts: list[str]) -> list[list[int]]:
        model = self._model  # a missing library is no fault of the text
        try:
            encodings = model.encode_batch_fast(parts, add_special_tokens=False)
        except Exception as error:  # the library has no class of its own
            raise InputError(f"the tokenizer cannot split this text: {error!s:.200}") from None
        return [encoding.ids for encoding in encodings]


class Bpe(HuggingFace):
    """Byte-level BPE from `learn_bpe`. Every byte is a piece, so no text is unknown."""

    name = "bpe"


class SentencePiece(Subwords):
    name, file_name = "sentencepiece", "subwords.model"

    @functools.cached_property
    def _model(self) -> Any:
        return _library("sentencepiece").SentencePieceProcessor(model_proto=self.content)

    def join(self, tokens: Sequence[str]) -> str:
        return self._model.decode_pieces(list(tokens))

    def _list_pieces(self) -> list[str | None]:
        model = self._model
        ids = range(model.get_piece_size())
        return [None if model.is_unknown(index) else model.id_to_piece(index) for index in ids]

    def _encode(self, parts: list[str]) -> list[list[int]]:
        return self._model.encode(parts) if parts else []


SUBWORDS = {kind.name: kind for kind in (Bpe, HuggingFace, SentencePiece)}


def _library(name: str) -> ModuleType:
    try:
        library = importlib.import_module(name)
    except ImportError:
        raise InputError(
            f"this tokenizer needs the {name} package: pip install 'fewmax[subwords]'"
        ) from None
    # Release 1.0 has no trainers, and another interface.
    if name == "tokenizers" and not library.__version__.startswith("0."):
        raise InputError(
            f"this tokenizer cannot use tokenizers {library.__version__}: "
            "pip install 'tokenizers<1'"
        )
    return library


def read_subwords(source: Source) -> Subwords:
    """A `tokenizer.json` or a SentencePiece model, told apart by content."""
    with open_bytes(source) as file:
        content = file.read(MAX_FILE_BYTES + 1).removeprefix(b"\xef\xbb\xbf")
    is_json = re.match(rb'\s*\{\s*"', content)
    try:
        if not 0 < len(content) <= MAX_FILE_BYTES:
            raise ValueError(f"it is empty, or has more than {MAX_FILE_BYTES:,} bytes")
        tokenizer = (HuggingFace if is_json else SentencePiece)(content=content)
        if not set(tokenizer.pieces) - {UNKNOWN}:
            raise ValueError("it has no pieces")
    except InputError:
        raise
    except Exception as error:
        cause = f" ({error!s:.100})" * bool(is_json or isinstance(error, ValueError))
        raise InputError(
            f"{source} is neither a tokenizer.json nor a SentencePiece model{cause}. Give the "
            "tokenizer.json or the .model file, and not the list of pieces beside it. "
            f"For a list of whole words, use {option('vocab')}"
        ) from None
    return tokenizer.with_unknown_piece() if isinstance(tokenizer, HuggingFace) else tokenizer


def learn_bpe(blocks: Iterable[str], size: int) -> tuple[Bpe, Iterator[str]]:
    """A tokenizer of at most `size` pieces, and the text again: a pipe can be read only once."""
    library, spool = _library("tokenizers"), Spool(blocks)
    model, byte_level = library.Tokenizer(library.models.BPE()), library.pre_tokenizers.ByteLevel
    model.pre_tokenizer = byte_level(add_prefix_space=True)
    model.decoder = library.decoders.ByteLevel()
    trainer = library.trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=2,
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    lines = chain.from_iterable(split_lines(spool.blocks(), "the text"))
    with doing("learning subwords"):
        model.train_from_iterator(map(Bpe().parts, lines), trainer)
    return Bpe(content=model.to_str().encode()), spool.blocks()
