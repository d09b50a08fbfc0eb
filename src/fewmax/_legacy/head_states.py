"""A head's `state_dict` of version 3 has its options as text, in its metadata."""

import re
from typing import Any

# The numbers of `_heads/saved_options.py`, by the name of the loss.
_READINGS = {
    **dict.fromkeys(("SampledSoftmax", "Softmax", "BlackOut", "ImportanceSampling"), 0),
    **dict.fromkeys(("SampledLogistic", "FullLogistic"), 2),
    **{"NCE": 1, "NegativeSampling": 3, "GBCE": 4},
}


def options_in_metadata(metadata: dict[str, Any]) -> dict[str, Any] | None:
    """The fields of `Options`, or None for a state that is no head's or has lost its metadata."""
    if "scoring" not in metadata:
        return None
    text = f"{metadata['loss']} {metadata.get('score_options', '')}"
    found = {name: float(value) for name, value in re.findall(r"(\w+)=([-+.\de]+)", text)}
    name = text.partition("(")[0]
    learns_log_z = name == "NCE" and "log_z" not in found
    return {
        "reading": 0 if learns_log_z else _READINGS.get(name, -1),
        "setting": found.get("log_z", found.get("calibration", 0.0)),
        "scale": found.get("scale", 1.0),
        "first_scale": found.get("scale", 1.0),
        "softcap": found.get("softcap", 0.0),
        "cosine": "cosine=True" in text,
    }
