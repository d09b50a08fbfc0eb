"""A run's metrics, appended to a JSON Lines file."""

import json
from pathlib import Path
from typing import Any

from fewmax._io.files import first_bytes, saving, staging
from fewmax.lm.storage.folder import METRICS, Record

_FIRST_BYTES = b'{"event": "start", '


def is_own_log(folder: Path) -> bool:
    return first_bytes(folder / METRICS).startswith(_FIRST_BYTES)


class Metrics:
    """Lines are buffered until `open`, so an old model keeps its log until it is replaced."""

    def __init__(self, folder: Path | None, record: Record) -> None:
        self._is_kept = folder is not None
        self._path: Path | None = None
        self._lines: list[str] = []
        if record.step and folder and (folder / METRICS).is_file():
            lines = (folder / METRICS).read_text("utf-8", "replace").splitlines()
            self._lines = [line + "\n" for line in lines if _precedes_checkpoint(line, record)]

    def add(self, event: str, **figures: Any) -> None:
        if self._is_kept:
            self._lines.append(json.dumps({"event": event, **figures}) + "\n")
        if self._path:
            with saving(str(self._path)), self._path.open("a", encoding="utf-8") as file:
                file.write(self._lines[-1])

    def open(self, folder: Path) -> None:
        """Write the lines so far in `folder`, and later ones as they come."""
        if self._is_kept and self._path != folder / METRICS:
            with saving(str(folder / METRICS)), staging(folder) as place:
                (place / METRICS).write_text("".join(self._lines), "utf-8")
            self._path = folder / METRICS


def _precedes_checkpoint(line: str, record: Record) -> bool:
    """Later lines are about steps that will be taken again, and a kill may have cut the last."""
    try:
        figures = json.loads(line)
        is_later_epoch = figures["event"] == "epoch" and figures["epoch"] > record.epoch
        return bool(figures["step"] <= record.step and not is_later_epoch)
    except (ValueError, TypeError, KeyError, RecursionError):
        return False
