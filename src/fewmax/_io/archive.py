"""Versioned file formats: JSON documents, and archives of settings and arrays.

An archive is a safetensors file whose metadata has the format's name and version, the settings as
JSON, and a checksum. A new format is one `Format`, and a row in docs/formats.md.
"""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fewmax._app.arrays import Arrays
from fewmax._errors import InputError
from fewmax._io import files
from fewmax._legacy import archives as legacy

# What code raises when a file lacks the entries, types or shapes that it expects.
MALFORMED = (SafetensorError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


@dataclass(frozen=True, kw_only=True)
class Format:
    """`version` is the one that is written. `content` and `remedy` are for error messages."""

    name: str
    version: int
    content: str
    remedy: str = "Restore it from a copy"

    def recognises(self, path: Path) -> bool:
        """Whether `path` is a file that starts as this format does."""
        return f'"{self.name}"'.encode() in files.first_bytes(path)

    def damaged(self, path: Path, cause: object) -> InputError:
        return InputError(f"{path} is damaged: {cause!s:.300}. {self.remedy}")

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """Let code trust the contents of `path`: whatever it raises is reported as damage."""
        try:
            yield
        except InputError:
            raise
        except FileNotFoundError:
            raise InputError(f"there is no file {path}. {self.remedy}") from None
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror or error}") from None
        except KeyError as error:
            raise self.damaged(path, f"it has no {error}") from None
        except MALFORMED as error:
            raise self.damaged(path, error) from None

    def write_json(self, path: Path, fields: dict[str, Any]) -> None:
        """Write a document to a path from `files.staging` or `files.committing`."""
        write_json(path, {"format": self.name, "format_version": self.version, **fields})

    def read_json(self, path: Path) -> dict[str, Any]:
        """A document of this or an earlier version, which its `format_version` gives."""
        with self.reading(path):
            document = json.loads(files.ordinary_file(path).read_bytes())
            self._check(path, document.get("format"), document.get("format_version"))
        return document

    def save(self, path: Path, settings: dict[str, Any], arrays: Arrays) -> None:
        """Lock `path`, and replace it atomically with an archive."""
        with files.writing(path) as temporary:
            self.write(temporary, settings, arrays)

    def write(self, path: Path, settings: dict[str, Any], arrays: Arrays, **extra: str) -> None:
        """Write an archive to a path from `files.staging`. `extra` is further metadata."""
        version, text = str(self.version), json.dumps(settings)
        write_arrays(path, arrays, format=self.name, version=version, settings=text, **extra)

    def read(self, path: Path) -> tuple[dict[str, Any], Arrays]:
        """The settings and arrays in an archive of this or an earlier version."""
        with self.reading(path):
            if files.first_bytes(path)[8:9] not in (b"", b"{"):  # where the JSON header starts
                raise self._foreign(path)
            with _open(path) as file:
                metadata = legacy.upgrade_metadata(file.metadata() or {})
            self._check(path, metadata.get("format"), int(metadata.get("version", 0)))
            return json.loads(metadata["settings"]), read_arrays(path)

    def _check(self, path: Path, name: object, version: object) -> None:
        if name != self.name:
            raise self._foreign(path)
        if type(version) is not int or version < 1:
            raise self.damaged(path, f"its format version is {version!r}")
        if version > self.version:
            raise InputError(
                f"{path} has format version {version!r:.20}, and this fewmax reads up to "
                f"{self.version}; upgrade fewmax"
            )

    def _foreign(self, path: Path) -> InputError:
        return InputError(f"{path} is no {self.content} that fewmax saved. {self.remedy}")


def write_json(path: Path, document: dict[str, Any]) -> None:
    text = json.dumps(document, indent=1, ensure_ascii=False)
    path.write_text(text + "\n", "utf-8", "backslashreplace")


def write_arrays(path: Path, arrays: Arrays, **metadata: str) -> None:
    """Write a safetensors file with a checksum."""
    save_file(arrays, path, metadata | {"crc32": _checksum(metadata.get("settings", ""), arrays)})


def read_arrays(path: Path) -> Arrays:
    """Use it inside `Format.reading`. A file that another program wrote has no checksum."""
    with _open(path) as file:
        metadata = file.metadata() or {}
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if "crc32" in metadata or "settings" in metadata:
        is_wrong = metadata["crc32"] != _checksum(metadata.get("settings", ""), arrays)
    else:
        is_wrong = legacy.fails_old_checksum(metadata, arrays)
    if is_wrong:
        raise ValueError("its checksum is wrong")
    return arrays


def _open(path: Path) -> Any:
    return safe_open(files.ordinary_file(path), "numpy")


def _checksum(settings: str, arrays: Arrays) -> str:
    value = zlib.crc32(settings.encode())
    for name, array in sorted(arrays.items()):
        value = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), value)
        value = zlib.crc32(np.ascontiguousarray(array).reshape(-1).data, value)
    return f"{value:08x}"
