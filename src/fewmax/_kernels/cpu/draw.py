"""A draw from alias tables, with its log Q and the targets', in one call."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewmax._compat import never_compiled
from fewmax._kernels.cpu.jit import Floats, Ints, serial
from fewmax._kernels.cpu.vector import greater, lesser
from fewmax._kernels.reference.backend import AliasTables
from fewmax.candidates import Candidates


@serial
def _draw(
    random: Ints,
    target: Ints,
    tables: Any,
    outputs: tuple[Ints, Floats, Floats, Ints],
) -> None:
    """`tables` is an `AliasTables` of NumPy arrays."""
    classes, thresholds, bounds = tables.slot_classes, tables.slot_thresholds, tables.stratum_bounds
    class_log_q, strata = tables.class_log_q, tables.class_strata
    ids, log_q, target_log_q, replaces = outputs
    has_aliases = len(thresholds) > 1
    for i in range(len(ids)):  # the slots. Short loops keep more cache misses in flight
        stratum = i % (len(bounds) - 1)
        ids[i] = bounds[stratum] + random[i] % (bounds[stratum + 1] - bounds[stratum])
    for i in range(len(ids)):
        ids[i] = classes[ids[i], np.intp(random[len(ids) + i] >= thresholds[ids[i] * has_aliases])]
    for i in range(len(ids)):
        log_q[i] = class_log_q[ids[i]]
    for n in range(len(target)):
        known = lesser(greater(target[n], 0), len(strata) - 1)
        target_log_q[n], replaces[n] = class_log_q[known], strata[known]


@never_compiled
def draw(random: Tensor, target: Tensor, tables: AliasTables, stratified: bool) -> Candidates:
    numbers, targets = random.numpy(), target.numpy()
    drawn, known = numbers.shape[1:], targets.shape
    ids, log_q = np.empty(drawn, np.int64), np.empty(drawn, np.float32)
    target_log_q, replaces = np.empty(known, np.float32), np.empty(known, np.int64)
    outputs = (ids.ravel(), log_q.ravel(), target_log_q.ravel(), replaces.ravel())
    _draw(numbers.ravel(), targets.ravel(), AliasTables._make(map(Tensor.numpy, tables)), outputs)
    return Candidates(
        ids=torch.from_numpy(ids),
        log_q=torch.from_numpy(log_q),
        target_log_q=torch.from_numpy(target_log_q),
        replaces=torch.from_numpy(replaces) if stratified else None,
    )
