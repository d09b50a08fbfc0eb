"""Queries as faiss takes them, and those that an index is tuned on."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._app.arrays import Arrays
from fewmax._core.scores import Scores
from fewmax._core.tables import Table
from fewmax._kernels.cpu.jit import Floats
from fewmax._kernels.cpu.threads import array
from fewmax._kernels.reference.scores import PLAIN, widen
from fewmax.index.lists import SPAN

MIN_QUERIES, MAX_QUERIES = 100, 1536
# Recall is too high for the queries that the lists were fitted to, so each job has its own.
FITTED, TUNED, HELD_OUT = (slice(start, None, 3) for start in range(3))


def augmented(flat: Tensor, table: Table, slope: float = 1.0) -> Floats:
    """[query, 1] on the CPU, whose product with [row, offset] is the score before any cap."""
    transform = table.transform or PLAIN
    queries = np.empty((flat.shape[0], flat.shape[1] + 1), np.float32)
    is_ready = table.transform is None and flat.dtype == torch.float32
    queries[:, :-1] = array(flat if is_ready else transform.queries(flat))
    queries[:, -1] = 1 / slope
    return queries


def sampled(scores: Scores, hidden: Tensor) -> Tensor:
    """Some of the queries that a user gave."""
    count = len(scores.flat_queries(hidden))
    if count < MIN_QUERIES or not hidden.isfinite().all():
        raise ValueError(f"an index is tuned on {MIN_QUERIES} finite queries or more; got {count}")
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")
    return hidden.reshape(count, -1)[order[:MAX_QUERIES]]


def to_arrays(hidden: Tensor | None) -> Arrays:
    """Real queries stay with the index, so that an update is not tuned on stand-ins."""
    return {} if hidden is None else {"queries": widen(hidden.detach()).cpu().numpy()}


def check_stored(arrays: Arrays, dim: int) -> None:
    if (kept := arrays.get("queries")) is not None and (
        kept.shape[1:] != (dim,) or len(kept) < MIN_QUERIES or not np.isfinite(kept).all()
    ):
        raise ValueError("its queries have the wrong shape, or are not finite")


def from_arrays(arrays: Arrays, table: Table) -> Tensor | None:
    if "queries" not in arrays:
        return None
    return widen(torch.tensor(arrays["queries"], device=table.weight.device))


def stand_ins(scores: Scores, offsets: Tensor, classes: Tensor) -> Tensor:
    """Queries near a row, whose products spread by 1.5 to 4 nats, as trained models' do."""
    table, generator = scores.table, torch.Generator().manual_seed(0)
    learned = scores.learned_scale
    scale = (table.transform or PLAIN).scale if learned is None else learned
    pool = classes[torch.randint(len(classes), (SPAN,), generator=generator, device="cpu")]
    rows = widen(table.weight[pool.to(table.weight.device)]).cpu()
    rows, popularity = rows - rows.mean(0), offsets[pool].softmax(0)
    # A model with longer columns and shorter queries is the same, so it gets the same scores here.
    units = rows.std(0).clamp(min=1e-3 * rows.std() + 1e-12)
    rows = rows / units
    near = rows[popularity.multinomial(MAX_QUERIES, replacement=True, generator=generator)]
    hidden = F.normalize(near) + 0.5 * F.normalize(rows[:MAX_QUERIES])
    spreads = abs(float(scale)) * (hidden @ rows[-4096:].T).std(1, keepdim=True)
    wanted = torch.empty_like(spreads).uniform_(1.5, 4, generator=generator)
    return (hidden / units * wanted / spreads.clamp(min=1e-6)).to(table.weight.device)
