"""A job of several processes that `torchrun` has started."""

import os
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch import distributed as dist

from fewmax._app.arrays import concatenate_on_disk
from fewmax._app.devices import parse_device, resolve_device
from fewmax._app.system import launched_rank
from fewmax._errors import InputError, option
from fewmax._peers import is_running
from fewmax._ranks import Ranks
from fewmax.distributed import DataParallel
from fewmax.lm.job import Job, Result

DEFAULT_TIMEOUT_SECONDS = 120
HEARTBEAT_SECONDS = 0.5
BYTES_AT_ONCE = 1 << 26


@contextmanager
def join_job(device: str) -> Iterator[Job]:
    """Start the process group, unless the caller has."""
    starts_group, timeout, where = not is_running(), _timeout(), _rank_device(device)
    if starts_group and launched_rank() is None:
        raise InputError("distributed training needs its processes to be started by torchrun")
    if where.type == "cuda":
        torch.cuda.set_device(where)
    try:
        if starts_group:
            dist.init_process_group("nccl" if where.type == "cuda" else "gloo", timeout=timeout)
        yield TorchrunJob(where, Ranks(dist.new_group(backend="gloo", timeout=timeout)))
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        cause = str(error).splitlines()[0].rpartition("] ")[2].partition(". ")[0]
        raise InputError(
            f"lost contact with another rank ({cause:.200}). The same run with "
            f"{option('resume', True)} goes on from the last checkpoint"
        ) from None
    else:
        if starts_group:
            dist.destroy_process_group()
    finally:
        if starts_group and is_running() and where.type == "cpu":  # NCCL could wait for a dead rank
            dist.destroy_process_group()


def _timeout() -> timedelta:
    given = os.environ.get("FEWMAX_TIMEOUT", str(DEFAULT_TIMEOUT_SECONDS))
    if not (given.isascii() and given.isdigit() and len(given) < 8 and int(given) >= 2):
        raise InputError(f"FEWMAX_TIMEOUT must be a whole number of seconds from 2; got {given!r}")
    return timedelta(seconds=int(given))


def _rank_device(name: str) -> torch.device:
    """Only the rank's own GPU is tried: a context on another would take its memory."""
    device, local = parse_device(name), int(os.environ.get("LOCAL_RANK", "0"))
    if device.type == "cpu":
        return device
    if device.type != "cuda" or (device.index is not None and _local_size() > 1):
        raise InputError(
            f"ranks cannot share the device {name!r}; "
            f"use {option('device', 'cuda')} or {option('device', 'cpu')}"
        )
    if _local_size() > torch.cuda.device_count():
        raise InputError(
            f"{_local_size()} ranks need a GPU each, and this machine has "
            f"{torch.cuda.device_count()}; start fewer ranks on it, "
            f"or use {option('device', 'cpu')}"
        )
    return resolve_device(f"cuda:{local if device.index is None else device.index}")


def _local_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


class TorchrunJob(Job):
    """Gradients use the default process group, and all else `ranks`, a gloo group."""

    def __init__(self, device: torch.device, ranks: Ranks) -> None:
        super().__init__(device)
        self._ranks, self.rank, self.size = ranks, ranks.rank, ranks.size
        self.on_this_machine, self._next_step = _local_size(), -1

    def once(self, work: Callable[[], Result]) -> Result:
        """The result's arrays are sent in pieces, which other ranks keep in mapped files."""
        buffers: list[pickle.PickleBuffer] = []
        results = []

        def describe() -> tuple[bytes, list[int]]:
            with self._sending_heartbeats():
                results.append(work())
                pickled = pickle.dumps(results[0], 5, buffer_callback=buffers.append)
            return pickled, [buffer.raw().nbytes for buffer in buffers]

        while not self.is_first and not self._heartbeat(False):
            pass
        pickled, sizes = self._ranks.from_first(describe)
        if self.is_first:
            for data in (np.asarray(buffer.raw()) for buffer in buffers):
                for start in range(0, len(data), BYTES_AT_ONCE):
                    self._ranks.copy_from_first(torch.tensor(data[start : start + BYTES_AT_ONCE]))
            return results[0]
        arrays = [concatenate_on_disk(self._receive(size), np.uint8) for size in sizes]
        # The first rank has just made this pickle. No file is ever unpickled.
        return cast(Result, pickle.loads(pickled, buffers=arrays))

    def _receive(self, size: int) -> Iterator[NDArray[np.uint8]]:
        for start in range(0, size, BYTES_AT_ONCE):
            piece = np.empty(min(BYTES_AT_ONCE, size - start), np.uint8)
            self._ranks.copy_from_first(torch.from_numpy(piece))
            yield piece

    def sum(self, values: Tensor) -> Tensor:
        return self._ranks.sum(values)

    def concatenate(self, values: Tensor) -> Tensor:
        return self._ranks.concatenate(values)

    def wrap(self, network: nn.Module) -> Callable[..., Any]:
        return DataParallel(network)

    def seed_step(self, seed: int, step: int, *, shared: bool = False) -> None:
        """Reseeding at each step means that a checkpoint needs no random state for each rank."""
        entropy = np.random.SeedSequence([seed, step, 0 if shared else self.rank + 1])
        step_seed = int(entropy.generate_state(1, np.uint64)[0])
        torch.default_generator.manual_seed(step_seed)
        if self.device.type == "cuda" and not shared:
            if step != self._next_step:  # cuDNN builds its dropout's state anew after each seed
                torch.cuda.manual_seed(step_seed)
            self._next_step = step + 1

    def _heartbeat(self, is_done: bool) -> bool:
        self._ranks.copy_from_first(flag := torch.tensor(int(is_done)))
        return bool(flag)

    @contextmanager
    def _sending_heartbeats(self) -> Iterator[None]:
        """Send heartbeats during long work, so that the other ranks can keep a short timeout."""
        done = threading.Event()

        def beat() -> None:
            with suppress(RuntimeError):  # the main thread's next call names a lost rank
                while not self._heartbeat(done.wait(HEARTBEAT_SECONDS)):
                    pass

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
