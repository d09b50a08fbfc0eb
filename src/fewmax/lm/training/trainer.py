"""The training loop: truncated backpropagation over parallel streams."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, count

import numpy as np
import torch
from torch import Tensor

from fewmax import optim
from fewmax._app.arrays import Arrays
from fewmax._app.devices import explaining_out_of_memory
from fewmax.lm.corpus import Corpus
from fewmax.lm.job import Job
from fewmax.lm.networks import NETWORKS, Network, State
from fewmax.lm.networks.base import ModelMismatch
from fewmax.lm.results import Epoch, Start, perplexity
from fewmax.lm.settings import Settings
from fewmax.lm.storage.folder import Record
from fewmax.lm.training.plan import window_bounds
from fewmax.optim.state import has_idle_rows

MAX_GRADIENT_NORM = 1.0
WARM_UP_STEPS, WARM_UP_SHARE = 200, 0.05  # of a run, whichever ends first


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the random state for training, and restore the caller's afterwards."""
    with (
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        explaining_out_of_memory("dim", "batch_size", "samples"),
    ):
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would seed every GPU
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        elif device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        yield


class Trainer:
    """Trains a network with Adam, whose rate holds for half of the run and then falls to zero.

    The ranks of a job split the streams, so its steps equal those of a single process.

    Attributes:
        step: how many have been taken.
        fraction_done: how much of the run is done. Replace it for a budget other than steps.
    """

    def __init__(
        self, corpus: Corpus, settings: Settings, job: Job, network: Network | None = None
    ) -> None:
        assert settings.batch_size is not None
        assert settings.epochs is not None
        network = network or NETWORKS[settings.model](corpus.vocabulary, settings, corpus.adapts)
        self.network = network.to(job.device)
        self.job, self._forward = job, job.wrap(self.network)
        self.corpus, self.settings, self._ids = corpus, settings, corpus.train
        self._streams = job.shard_of(settings.batch_size)
        stream_length = len(corpus.train) // settings.batch_size
        self._stream_starts = np.arange(settings.batch_size)[self._streams] * stream_length
        self._bounds = window_bounds(stream_length, settings.sequence_length)
        self.epochs, self.steps_in_an_epoch = settings.epochs, len(self._bounds) - 1
        self.step, self.steps = 0, self.epochs * self.steps_in_an_epoch
        self.fraction_done: Callable[[], float] = lambda: self.step / self.steps
        self._factors, groups = zip(*self.network.rate_factors(), strict=True)
        self._optimizer = optim.AdamW(
            [{"params": group} for group in groups], settings.learning_rate, weight_decay=0.0
        )
        self._offset = 0  # the text is circular, and each epoch starts at a random offset
        self._state: State | None = None

    def describe(self, record: Record | None = None) -> Start:
        """The event that opens a run. A resumed run passes its `record`."""
        assert self.network.head.sampler is not None
        log_prior = self.network.head.sampler.log_prior().cpu().numpy()
        valid, vocabulary = self.corpus.valid, self.corpus.vocabulary
        counts, best = np.zeros(len(vocabulary), np.int64), None
        np.add.at(counts, valid, 1)  # `bincount` would copy the mapped ids
        if record and record.best:
            best = Epoch(
                epoch=record.best_epoch,
                validation=record.best,
                tokens_per_second=0.0,
                is_best=True,
                is_last=record.finished,
            )
        return Start(
            settings=self.settings,
            vocabulary_size=len(vocabulary),
            train_tokens=len(self._ids),
            valid_tokens=len(valid),
            valid_unknown=int(counts[vocabulary.unknown_id]),
            unigram_perplexity=perplexity(-float(counts @ log_prior) / len(valid)),
            steps=self.steps,
            device=str(self.network.device),
            step=self.step,
            best=best,
            ranks=self.job.size,
        )

    def run(self) -> Iterator[tuple[Tensor, int]]:
        """One `epoch` after another, until the budget is spent."""
        steps = chain.from_iterable(self.epoch() for _ in count())
        while self.fraction_done() < 1:
            yield next(steps)

    def epoch(self) -> Iterator[tuple[Tensor, int]]:
        """Train to the end of the epoch, and yield each step's loss and number of tokens."""
        network, first = self.network, self.step % self.steps_in_an_epoch
        if not first:
            self.job.seed_step(self.settings.seed, self.step, shared=True)
            self._offset, self._state = int(torch.randint(len(self._ids), ())), None
        for index in range(first, self.steps_in_an_epoch):
            self.job.seed_step(self.settings.seed, self.step)
            ids, state = self._window(index), self._state
            if state is not None:
                # A window that starts a new line gets a zero state. This prepares the model for
                # scoring lines on their own, and costs one line in `sequence_length` its context.
                carried = ids[0] != network.end_id
                state = tuple(part * carried.view(-1, *[1] * (part.dim() - 2)) for part in state)
            network.train()
            hidden, self._state = self._run_network(ids[:-1], state)
            loss = network.head(hidden, ids[1:])
            loss.backward()
            optim.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM)
            rate = self.learning_rate()
            for group, factor in zip(self._optimizer.param_groups, self._factors, strict=True):
                group["lr"] = factor * rate
            self._optimizer.step()
            self._optimizer.zero_grad()
            self.step += 1
            yield loss.detach(), ids[1:].numel()

    def _run_network(self, ids: Tensor, state: State | None) -> tuple[Tensor, State]:
        if not self.settings.bfloat16:
            return self._forward(ids, state)
        with torch.autocast(self.network.device.type, torch.bfloat16):
            hidden, after = self._forward(ids, state)
        return hidden.float(), tuple(
            part.float() if part.is_floating_point() else part for part in after
        )

    def learning_rate(self) -> float:
        done = self.fraction_done()
        share = min(1.0, max(0.0, 2 * (1 - done)))
        if self.network.warms_up or self.corpus.adapts:
            share = min(share, max((self.step + 1) / WARM_UP_STEPS, done / WARM_UP_SHARE))
        return self.settings.learning_rate * share

    def _window(self, index: int) -> Tensor:
        """(times + 1, streams) ids."""
        device = self.network.device
        times = np.arange(self._bounds[index], self._bounds[index + 1] + 1)
        ids = self._ids[(self._stream_starts + self._offset + times[:, None]) % len(self._ids)]
        return torch.from_numpy(ids).to(device, torch.long, non_blocking=device.type == "cuda")

    def checkpoint(self) -> Arrays:
        """All that the next step depends on. On a CPU the arrays share the trainer's memory."""
        network = self.network
        tensors = {
            "place": torch.tensor([self.step, self._offset]),
            "random": torch.get_rng_state(),
        }
        if network.device.type == "cuda":
            tensors["random.cuda"] = torch.cuda.get_rng_state(network.device)
        for index, part in enumerate(self._state or ()):
            by_stream = self.job.concatenate(part.cpu().transpose(0, 1))
            tensors[f"carried.{index}"] = by_stream.transpose(0, 1)
        for name, parameter in network.named_parameters():
            state = dict(self._optimizer.state[parameter])
            state.pop("decay", None)  # it stays 0
            if not has_idle_rows(state):
                state.pop("last_step", None)
            tensors |= {f"optimizer.{name}.{key}": value for key, value in state.items()}
        arrays = {name: value.cpu().contiguous().numpy() for name, value in tensors.items()}
        return arrays | {f"network.{name}": array for name, array in network.arrays().items()}

    def restore(self, arrays: Arrays) -> None:
        """Resume from a `checkpoint`. Raises `ModelMismatch` if it does not fit."""
        next(self.epoch())  # one step allocates all state, so that shapes can be compared
        if _shapes(arrays) != _shapes(self.checkpoint()):
            raise ModelMismatch
        for name, steps in _under("optimizer.", arrays).items():
            least = 0 if steps.ndim else 1  # a row may never have been updated
            if "step" in name and not least <= steps.min() <= steps.max() <= arrays["place"][0]:
                raise ModelMismatch
        network, device = self.network, self.network.device
        network.load_arrays(_under("network.", arrays))
        for name, parameter in network.named_parameters():
            for key, value in self._optimizer.state[parameter].items():
                if (saved := arrays.get(f"optimizer.{name}.{key}")) is not None:
                    value.copy_(torch.from_numpy(saved))
        self.step, self._offset = arrays["place"].tolist()
        carried = _under("carried.", arrays)
        self._state = tuple(
            torch.tensor(carried[str(index)][:, self._streams], device=device)
            for index in range(len(carried))
        )
        try:
            torch.set_rng_state(torch.tensor(arrays["random"]))
            if device.type == "cuda" and "random.cuda" in arrays:
                torch.cuda.set_rng_state(torch.tensor(arrays["random.cuda"]), device)
        except (RuntimeError, TypeError) as error:
            raise ModelMismatch from error


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}


def _shapes(arrays: Arrays) -> dict[str, object]:
    """Types and shapes, without a carried state's length or a GPU's random state.

    The sampler checks its own state, whose form differs between releases.
    """
    return {
        name: (array.dtype, array.shape[name.startswith("carried.") :])
        for name, array in arrays.items()
        if name != "random.cuda" and ".sampler." not in name
    }
