"""Processes in a real process group, which stay alive from test to test.

FEWMAX_TEST_RANKS sets their number. With FEWMAX_TEST_DEVICE=cuda each takes a GPU, over NCCL.
"""

import importlib
import multiprocessing
import os
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import torch
from torch import distributed as dist

SIZE = int(os.environ.get("FEWMAX_TEST_RANKS", "2"))
DEVICE = os.environ.get("FEWMAX_TEST_DEVICE", "cpu")


class Pool:
    def __init__(self, store):
        context = multiprocessing.get_context("spawn")
        self.pipes, ends = zip(*(context.Pipe() for _ in range(SIZE)), strict=True)
        self.processes = [
            context.Process(target=serve, args=(rank, end, store), daemon=True)
            for rank, end in enumerate(ends)
        ]
        for process, end in zip(self.processes, ends, strict=True):
            process.start()
            end.close()

    def run(self, function, arguments):
        """The first rank's traceback to arrive, or None."""
        for pipe in self.pipes:
            pipe.send((function.__module__, function.__name__, arguments))
        waiting = set(self.pipes)
        while waiting:
            for pipe in wait(waiting):
                waiting.remove(pipe)
                if failure := pipe.recv():
                    return failure
        return None

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def serve(rank, pipe, store):
    torch.set_num_threads(1)
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=180), SIZE, rank)
    while True:
        module, name, arguments = pipe.recv()
        torch.manual_seed(0)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", module="fewmax")
                getattr(importlib.import_module(module), name)(**arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"on rank {rank}:\n{traceback.format_exc()}")
