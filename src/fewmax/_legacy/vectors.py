"""What older checkpoints and tokenizer files of word vectors lack."""

from typing import Any

import numpy as np

from fewmax._app.arrays import Arrays


def upgrade_checkpoint(arrays: Arrays) -> Arrays:
    """Versions 1 to 3 have no counts and no user dictionary."""
    counts = np.ones(len(arrays["outputs"]), np.int64)
    return {"counts": counts, "user_dict": np.frombuffer(b"[]", np.uint8), **arrays}


def upgrade_tokenizer_file(document: dict[str, Any]) -> dict[str, Any]:
    """Version 1 was written only for jieba, and does not name it."""
    return document | {"tokenizer": "jieba"} if document["format_version"] == 1 else document
