"""Settings and plain arrays in one safetensors file, with a checksum. Nothing is unpickled."""

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fewmax._app import files
from fewmax._app.arrays import Arrays
from fewmax._errors import InputError, newer_format


class Archive(NamedTuple):
    """A file format. `content` and `remedy` are for messages."""

    name: str
    version: int
    content: str
    remedy: str

    def damaged(self, path: Path, cause: object) -> InputError:
        return InputError(f"{path} is damaged: {cause!s:.200}. {self.remedy}")

    def write(self, path: Path, settings: dict[str, Any], arrays: Arrays) -> None:
        text = json.dumps(settings)
        header = {"format": self.name, "version": str(self.version), "settings": text}
        header["crc32"] = _checksum(text, arrays)
        with files.writing(path) as file:
            save_file(arrays, file, header)

    def read(self, path: Path) -> tuple[dict[str, Any], Arrays]:
        if not path.is_file():
            raise InputError(f"there is no file {path}")
        foreign = InputError(f"{path} is no {self.content} that fewmax saved. {self.remedy}")
        try:
            if files.first_bytes(path)[8:9] not in (b"", b"{"):  # where the JSON header starts
                raise foreign
            with safe_open(path, "numpy") as file:
                header = file.metadata() or {}
                if header.get("format") != self.name:
                    raise foreign
                if (version := int(header["version"])) > self.version:
                    raise newer_format(path, version, self.version)
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if header["crc32"] != _checksum(header["settings"], arrays):
                raise ValueError("its checksum is wrong")
            return json.loads(header["settings"]), arrays
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"cannot read {path}: {error}") from None
        except (SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise self.damaged(path, error) from None


def _checksum(settings: str, arrays: Arrays) -> str:
    value = zlib.crc32(settings.encode())
    for name, array in sorted(arrays.items()):
        value = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), value)
        value = zlib.crc32(np.ascontiguousarray(array).reshape(-1).data, value)
    return f"{value:08x}"
