"""The settings in older model folders."""

from typing import Any

# The settings that each format version added, with the values that earlier models had in effect.
ADDED_SETTINGS: dict[int, dict[str, Any]] = {
    2: {"model": "lstm", "context": None, "tied": False, "patience": None, "max_vocab": None},
    5: {"hard_negatives": False, "bfloat16": False},
}


def upgrade_settings(fields: dict[str, Any], version: int) -> dict[str, Any]:
    fields = dict(fields)
    if version < 3:
        fields["sequence_length"] = fields.pop("window")
    for since, added in ADDED_SETTINGS.items():
        if version < since:
            fields |= added
    return fields
