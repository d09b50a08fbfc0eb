"""The options that decide which probabilities a head's weights give, and their record in a state.

The record is a tensor, since safetensors and distributed checkpoints drop a state's metadata. A
state has it only if some option is set, so that of a plain head is still that of a linear layer.
"""

import math
import zlib
from dataclasses import astuple, dataclass, fields, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from fewmax import losses
from fewmax._compat import state_metadata
from fewmax._core.transform import COSINE_SCALE
from fewmax._heads.base import HeadBase, device_of_head, new_default_sampler, set_fixed_log_z
from fewmax._heads.table import learned_scale, transform_of
from fewmax._kernels.reference.scores import ScoreTransform
from fewmax._legacy.head_states import options_in_metadata
from fewmax.losses.base import Loss
from fewmax.samplers.hard_negatives import NUM_SAMPLES
from fewmax.samplers.table import saved_num_samples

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
ROUNDING = 2**-7  # a state may have been cast to bfloat16


@dataclass(frozen=True, kw_only=True)
class Options:
    """The record holds these fields, in this order."""

    reading: int = PLAIN
    setting: float = 0.0  # a fixed log Z, GBCE's calibration, or a checksum of a custom loss
    scale: float = 1.0
    first_scale: float = 1.0  # where a schedule started
    softcap: float = 0.0
    cosine: bool = False


def write(head: HeadBase, state: dict[str, Any], prefix: str) -> None:
    options = _options_of(head)
    if options not in (Options(), Options(reading=FIXED_LOG_Z)):
        state[prefix + KEY] = torch.tensor(astuple(options), dtype=torch.float32, device="cpu")
    # The metadata also shows that a state without a record is that of a plain head.
    if (metadata := state_metadata(state, prefix)) is not None:
        metadata.update(loss=repr(head.loss), scoring=repr(head.loss))


def load(head: HeadBase, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    """Take the saved options where none were given, or raise before anything changes."""
    keys = {key.removeprefix(prefix).partition(".")[0] for key in state if key.startswith(prefix)}
    if not keys - {"sampler"}:  # a partial state, without weights
        return
    if (saved := _pop(state, prefix, metadata)) is None:
        if "sampler" not in keys and (head.sampler is not None or metadata):
            return  # a linear layer's state
        saved = Options(reading=UNKNOWN)  # a head's, of an earlier release or with no option set
    if head.has_table:
        saved = _checked_transform(head, saved, state, prefix)
    _take_loss(head, saved, state, prefix)
    if head.has_table:
        _take_transform(head, saved, state, prefix)


def _reading_of(loss: Loss) -> Options:
    for reading in (LOG_ODDS, PLUS_LOG_Q, GBCE, PLAIN):
        other = BY_READING[reading]
        methods = ("link", "correction") if other.omits_log_q else ("link",)
        is_same = all(getattr(type(loss), name) is getattr(other, name) for name in methods)
        if is_same and loss.omits_log_q == other.omits_log_q:
            if reading == PLAIN and isinstance(loss.log_z, float):
                return Options(reading=FIXED_LOG_Z, setting=loss.log_z)
            calibration = getattr(loss, "calibration", 0.0) if reading == GBCE else 0.0
            return Options(reading=reading, setting=calibration)
    return Options(reading=CUSTOM, setting=zlib.crc32(repr(loss).encode()) % 256)


def _options_of(head: HeadBase) -> Options:
    if not head.has_table:
        return _reading_of(head.loss)
    transform = transform_of(head) or ScoreTransform()
    first_scale = head.given_scale if learned_scale(head) is None else None
    return replace(
        _reading_of(head.loss),
        scale=transform.scale,
        first_scale=first_scale or transform.scale,
        softcap=transform.softcap or 0.0,
        cosine=transform.cosine,
    )


def _pop(state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> Options | None:
    """The options in the state's record, or else in its metadata."""
    record = state.pop(prefix + KEY, None)
    if not isinstance(record, Tensor) or record.is_meta:
        found = options_in_metadata(metadata)
        return None if found is None else Options(**found)
    names = [field.name for field in fields(Options)]
    if record.shape == (len(names),) and record.isfinite().all():
        numbers = (float(f"{number:.7g}") for number in record.tolist())
        found = dict(zip(names, numbers, strict=True))
        found.update(reading=round(found["reading"]), cosine=found["cosine"] > 0.5)
        if PLAIN <= found["reading"] <= CUSTOM and found["scale"] > 0:
            return Options(**found)
    raise RuntimeError(f"{prefix}{KEY} is damaged, or from a later fewmax")


def _take_loss(head: HeadBase, saved: Options, state: dict[str, Any], prefix: str) -> None:
    if head.loss.fits_log_z and saved.reading in (FIXED_LOG_Z, UNKNOWN):
        set_fixed_log_z(head, saved.setting if saved.reading == FIXED_LOG_Z else 0.0)
    current = _reading_of(head.loss)
    if saved.reading == UNKNOWN or {current.reading, saved.reading} == {PLAIN, FIXED_LOG_Z}:
        return  # a loss that normalises suits any level
    if current.reading == saved.reading and _is_near(current.setting, saved.setting):
        return
    if saved.reading == CUSTOM:
        _refuse(prefix, "a loss of your own", repr(head.loss))
    kind = BY_READING[saved.reading]
    loss = kind(saved.setting) if saved.reading in (FIXED_LOG_Z, GBCE) else kind()
    lacks_q = head.sampler is not None and head.sampler.is_adaptive
    if head.has_default_sampler:  # it can take only a saved draw of its own size
        k = saved_num_samples(state, prefix + "sampler.")
        lacks_q = k is None or abs(k - min(NUM_SAMPLES, head.num_classes)) > 0.5
    if head.loss is not head.default_loss or (loss.omits_log_q and lacks_q):
        _refuse(prefix, repr(loss) + " and its sampler" * loss.omits_log_q, repr(head.loss))
    head.loss = loss
    if head.has_default_sampler and (sampler := new_default_sampler(head)):
        head.sampler = sampler.to(device_of_head(head)).train(head.training)
        head.has_default_sampler = True


def _checked_transform(
    head: HeadBase, saved: Options, state: dict[str, Any], prefix: str
) -> Options:
    """The options to take. A scale that a schedule has changed, here or before saving, follows."""
    current = _options_of(head)
    if saved == Options(reading=UNKNOWN):  # it recorded nothing, so what was given stands
        had_scale_1 = current.cosine and head.given_scale is None and current.scale == COSINE_SCALE
        saved = replace(current, reading=UNKNOWN, scale=1.0 if had_scale_1 else current.scale)
    if learned_scale(head) is None and prefix + "scale" in state:  # a learned one becomes fixed
        scale = float(state.pop(prefix + "scale"))
        saved = replace(saved, scale=scale, first_scale=scale)
    if current.cosine and not saved.cosine:
        _refuse(prefix, "cosine=False", "cosine=True")
    if current.softcap and not _is_near(current.softcap, saved.softcap):
        _refuse(prefix, f"softcap={saved.softcap or None}", f"softcap={current.softcap}")
    is_same_scale = any(_is_near(current.scale, s) for s in (saved.scale, saved.first_scale))
    if _has_given_scale(head) and not is_same_scale:
        _refuse(prefix, f"scale={saved.scale}", f"scale={current.scale}")
    return saved


def _take_transform(head: HeadBase, saved: Options, state: dict[str, Any], prefix: str) -> None:
    if (learned := learned_scale(head)) is not None:
        state.setdefault(prefix + "scale", torch.full(learned.shape, saved.scale, device="cpu"))
    elif not (_has_given_scale(head) and _is_near(float(head.scale), saved.scale)):
        head.scale = saved.scale
    head.softcap, head.cosine = head.softcap or saved.softcap or None, head.cosine or saved.cosine


def _has_given_scale(head: HeadBase) -> bool:
    return learned_scale(head) is None and head.scale == head.given_scale


def _is_near(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=ROUNDING)


def _refuse(prefix: str, saved: str, current: str) -> NoReturn:
    raise RuntimeError(
        f"the state{f' of {prefix[:-1]}' if prefix else ''} was trained with {saved}, but the head "
        f"has {current}, and would read other probabilities from it. Build the head as it was "
        "trained. To train on with other options, load it there and call Head.from_linear on that "
        "head"
    )
