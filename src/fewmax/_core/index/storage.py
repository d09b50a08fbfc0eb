"""An index's file: plain arrays in safetensors, with a checksum. Nothing is run or unpickled."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fewmax._app import files
from fewmax._app.arrays import Arrays
from fewmax._errors import InputError, newer_format

FORMAT, VERSION = "fewmax-index", 2


def damaged(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is damaged: {cause!s:.200}. Build it again with head.index()")


def write(path: Path, settings: dict[str, Any], arrays: Arrays) -> None:
    text = json.dumps(settings)
    header = {"format": FORMAT, "version": str(VERSION), "settings": text}
    header["crc32"] = _checksum(text, arrays)
    with files.writing(path) as file:
        save_file(arrays, file, header)


def read(path: Path) -> tuple[dict[str, Any], Arrays]:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    try:
        with safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            if header.get("format") != FORMAT:
                raise InputError(f"{path} is no index that fewmax saved")
            if (version := int(header["version"])) > VERSION:
                raise newer_format(path, version, VERSION)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header["crc32"] != _checksum(header["settings"], arrays):
            raise ValueError("its checksum is wrong")
        return json.loads(header["settings"]), arrays
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise damaged(path, error) from None


def _checksum(settings: str, arrays: Arrays) -> str:
    value = zlib.crc32(settings.encode())
    for name, array in sorted(arrays.items()):
        value = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), value)
        value = zlib.crc32(np.ascontiguousarray(array).reshape(-1).data, value)
    return f"{value:08x}"
