"""The options that decide which probabilities a head's weights give, and their record in a state.

The record is a tensor, since safetensors and distributed checkpoints drop a state's metadata. A
state has it only if some option is set, so that of a plain head is still that of a linear layer.
"""

import math
import re
import zlib
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor

from fewmax import losses
from fewmax.losses.base import Loss

KEY = "_score_options"
# The ways in which a loss reads scores. Stored states hold these numbers.
PLAIN, FIXED_LOG_Z, LOG_ODDS, PLUS_LOG_Q, GBCE, CUSTOM = range(6)
UNKNOWN = -1  # of a state that recorded none
BY_READING: dict[int, Any] = {
    PLAIN: losses.SampledSoftmax,
    FIXED_LOG_Z: losses.NCE,
    LOG_ODDS: losses.SampledLogistic,
    PLUS_LOG_Q: losses.NegativeSampling,
    GBCE: losses.GBCE,
}
_BY_NAME = {
    **dict.fromkeys(("SampledSoftmax", "Softmax", "BlackOut", "ImportanceSampling"), PLAIN),
    **dict.fromkeys(("SampledLogistic", "FullLogistic"), LOG_ODDS),
    **{"NCE": FIXED_LOG_Z, "NegativeSampling": PLUS_LOG_Q, "GBCE": GBCE},
}
ROUNDING = 2**-7  # a state may have been cast to bfloat16


class Options(NamedTuple):
    reading: int = PLAIN
    setting: float = 0.0  # a fixed log Z, GBCE's calibration, or a checksum of a custom loss
    scale: float = 1.0
    first_scale: float = 1.0  # where a schedule started
    softcap: float = 0.0
    cosine: bool = False

    @classmethod
    def of(cls, loss: Loss) -> Self:
        for reading in (LOG_ODDS, PLUS_LOG_Q, GBCE, PLAIN):
            if _reads_alike(loss, BY_READING[reading]):
                if reading == PLAIN and isinstance(loss.log_z, float):
                    return cls(FIXED_LOG_Z, loss.log_z)
                return cls(reading, getattr(loss, "calibration", 0.0) * (reading == GBCE))
        return cls(CUSTOM, zlib.crc32(repr(loss).encode()) % 256)

    def write(self, state: dict[str, Any], prefix: str) -> None:
        if self[1:] != Options()[1:] or self.reading > FIXED_LOG_Z:
            state[prefix + KEY] = torch.tensor(self, dtype=torch.float32, device="cpu")

    @classmethod
    def pop(cls, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> Self | None:
        """From the state's record, or else from its metadata, or None."""
        record = state.pop(prefix + KEY, None)
        if isinstance(record, Tensor) and not record.is_meta:
            is_whole = record.shape == (len(cls._fields),) and record.isfinite().all()
            if not (is_whole and 0 <= round(float(record[0])) <= CUSTOM and record[2] > 0):
                raise RuntimeError(f"{prefix}{KEY} is damaged, or from a later fewmax")
            reading, *numbers, cosine = (float(f"{each:.7g}") for each in record.tolist())
            return cls._make((round(reading), *numbers, cosine > 0.5))
        if "scoring" not in metadata:
            return None
        text = f"{metadata['loss']} {metadata.get('score_options', '')}"
        found = {name: float(value) for name, value in re.findall(r"(\w+)=([-+.\de]+)", text)}
        reading = _BY_NAME.get(text.partition("(")[0], UNKNOWN)
        reading = PLAIN if reading == FIXED_LOG_Z and "log_z" not in found else reading
        setting, scale = found.get("log_z", found.get("calibration", 0.0)), found.get("scale", 1.0)
        return cls(reading, setting, scale, scale, found.get("softcap", 0.0), "cosine=True" in text)

    def loss(self) -> Any:
        """A built-in loss that reads scores this way."""
        return BY_READING[self.reading](*[self.setting] * (self.reading in (FIXED_LOG_Z, GBCE)))

    def fits(self, loss: Loss) -> bool:
        """Whether `loss` reads the saved scores rightly. Any level suits a loss that normalises."""
        own = Options.of(loss)
        if self.reading == UNKNOWN or {own.reading, self.reading} == {PLAIN, FIXED_LOG_Z}:
            return True
        return own.reading == self.reading and is_near(own.setting, self.setting)


def _reads_alike(loss: Loss, other: type[Loss]) -> bool:
    methods = ("link", "correction") if other.omits_log_q else ("link",)
    is_same = all(getattr(type(loss), name) is getattr(other, name) for name in methods)
    return is_same and loss.omits_log_q == other.omits_log_q


def is_near(own: float, saved: float) -> bool:
    return math.isclose(own, saved, rel_tol=ROUNDING)


def refuse(prefix: str, saved: str, own: str) -> NoReturn:
    raise RuntimeError(
        f"the state{f' of {prefix[:-1]}' if prefix else ''} was trained with {saved}, but the head "
        f"has {own}, and would read other probabilities from it. Build the head as it was trained. "
        "To train on with other options, load it there and call Head.from_linear on that head"
    )
