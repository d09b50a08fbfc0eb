"""The metadata of safetensors files that were written before they all shared one layout."""

import json
import zlib

import numpy as np

from fewmax._app.arrays import Arrays

VECTORS_CHECKPOINT = "fewmax-vectors-checkpoint"


def upgrade_metadata(metadata: dict[str, str]) -> dict[str, str]:
    """Up to version 4, a checkpoint of word vectors had one JSON entry, and no checksum."""
    if "format" in metadata or VECTORS_CHECKPOINT not in metadata:
        return metadata
    fields = json.loads(metadata[VECTORS_CHECKPOINT])
    defaults = {"marks": False, "replaces": "", "init_digest": ""}
    version, settings = str(fields["format_version"]), json.dumps(defaults | fields)
    return {"format": VECTORS_CHECKPOINT, "version": version, "settings": settings}


def upgrade_notice(version: int) -> dict[str, str]:
    """The entry in which those releases look for a checkpoint's version, to say "upgrade"."""
    return {VECTORS_CHECKPOINT: json.dumps({"format_version": version})}


def fails_old_checksum(metadata: dict[str, str], arrays: Arrays) -> bool:
    """Up to version 5, a language model's checksum covered the numbers, and not their shapes."""
    if "fewmax-crc32" not in metadata:
        return False
    value = 0
    for name in sorted(arrays):
        value = zlib.crc32(np.ascontiguousarray(arrays[name]).reshape(-1).data, value)
    return f"{value:08x}" != metadata["fewmax-crc32"]
