"""Train on a GPU: subsample a segment of the text there, and give it to the Triton kernel."""

import math
from collections.abc import Generator

import numpy as np
import torch

from fewmax._app.devices import explaining_out_of_memory
from fewmax._kernels.cpu.aligned import aligned_zeros, padded
from fewmax.vectors.search import Floats
from fewmax.vectors.settings import Settings
from fewmax.vectors.subwords.sharing import Sharing
from fewmax.vectors.training.corpus import Corpus
from fewmax.vectors.training.cpu.windows import LINE_END
from fewmax.vectors.training.gpu import word2vec
from fewmax.vectors.training.gpu.device import MEMORY_SETTINGS
from fewmax.vectors.training.schedule import Schedule, Totals, even_stride
from fewmax.vectors.training.sweeps import Sweeper

SEGMENT_IDS = 1 << 24
# A small text gets fewer programs, since it needs many sequential updates.
MIN_SEQUENTIAL_TILES = 256
# The limit on a row's learning rate times the weight of its concurrent examples.
MAX_CONCURRENT_STEP = 2.0
# The most negatives, by weight, that one set of noise words stands for at each centre.
MAX_NOISE_WEIGHT = 32


class GpuTrainer:
    def __init__(
        self,
        corpus: Corpus,
        settings: Settings,
        device: torch.device,
        threads: int = 1,
        sharing: Sharing | None = None,
    ) -> None:
        self.device, self.threads = str(device), threads if sharing else 1
        self._device, self._corpus, self._settings = device, corpus, settings
        shape = (len(corpus.words), padded(settings.dim))
        self._inputs, self._outputs = aligned_zeros(*shape), aligned_zeros(*shape)
        self._sweeper = sharing and Sweeper(sharing, corpus, settings, self._inputs, threads)
        self._resident: torch.Tensor | None = None
        segments = -(-len(corpus.ids) // SEGMENT_IDS)
        self._bounds = [len(corpus.ids) * i // segments for i in range(segments + 1)]
        cores = 1
        if device.type == "cuda":
            cores = torch.cuda.get_device_properties(device).multi_processor_count
        turns = int(corpus.kept_counts(settings).sum()) // (word2vec.TILE * MIN_SEQUENTIAL_TILES)
        self.programs = max(1, min(cores, turns))

    def tables(self) -> tuple[Floats, Floats]:
        """They are on the host, and are up to date between epochs."""
        return self._sweeper.table if self._sweeper else self._inputs, self._outputs

    def prepare(self) -> None:
        corpus, settings = self._corpus, self._settings
        kept = corpus.kept_counts(settings)
        shares, noise = kept / kept.sum(), corpus.noise_probabilities(settings)
        # The number of examples for each centre word.
        self._examples = 1 if settings.model == "cbow" else corpus.context_size(settings.window)
        concurrency = self.programs * word2vec.TILE * self._examples / MAX_CONCURRENT_STEP
        offsets = corpus.offsets(settings)
        if self._sweeper:
            self._sweeper.compose()
        with explaining_out_of_memory(*MEMORY_SETTINGS):
            self._keep = self._upload(np.append(corpus.keep_probabilities(settings), 0))
            self._model = word2vec.Model(
                inputs=self._upload(self._inputs),
                outputs=self._upload(self._outputs),
                input_loads=self._upload(concurrency * shares * (1 + settings.samples)),
                output_loads=self._upload(concurrency * (shares + settings.samples * noise)),
                offsets=None if offsets is None else self._upload(offsets),
                noise=torch.tensor(
                    corpus.alias_table(settings).astype(np.int64), device=self._device
                ),
            )

    def epoch(self, schedule: Schedule) -> Generator[Totals, None, None]:
        segments, self._draws = len(self._bounds) - 1, schedule.key
        with explaining_out_of_memory(*MEMORY_SETTINGS):
            running_totals = torch.zeros(2, dtype=torch.float64, device=self._device)
            for turn in range(segments):
                first, last = schedule.rate(turn / segments), schedule.rate((turn + 1) / segments)
                part = Schedule(key=schedule.key + turn, first_rate=first, last_rate=last)
                ids = self._segment((schedule.key + turn * even_stride(segments)) % segments)
                self._train(ids, part, running_totals)
                loss, examples = running_totals.tolist()
                yield Totals(done=(turn + 1) / segments, loss=loss, examples=round(examples))
        torch.from_numpy(self._inputs).copy_(self._model.inputs)
        torch.from_numpy(self._outputs).copy_(self._model.outputs)

    def _upload(self, values: np.ndarray) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self._device)

    def _segment(self, index: int) -> torch.Tensor:
        if self._resident is not None:
            return self._resident
        start, end = self._bounds[index : index + 2]
        ids = torch.from_numpy(self._corpus.ids[start:end]).to(self._device)
        self._resident = ids if len(self._bounds) == 2 else None
        return ids

    def _train(self, ids: torch.Tensor, schedule: Schedule, running_totals: torch.Tensor) -> None:
        settings, device, tile = self._settings, self._device, word2vec.TILE
        random = torch.Generator(device).manual_seed(schedule.key)
        uniforms = torch.rand(len(ids), generator=random, device=device, dtype=torch.float32)
        kept = (uniforms < self._keep[ids]).nonzero()[:, 0]
        lines = (ids == LINE_END).cumsum(0, dtype=torch.int32)[kept]
        reaches = torch.randint(
            1, settings.window + 1, kept.shape, generator=random, device=device, dtype=torch.int32
        )
        margin = settings.window
        if 4 * margin > tile:  # a window may be meant to hold a whole line, however short
            margin = min(margin, int(lines.bincount(minlength=1).max()))
        centres = tile - 2 * margin if 4 * margin <= tile else tile
        tiles = -(-len(kept) // centres)
        plan = word2vec.Plan(
            tiles=tiles,
            first_tile=schedule.key % max(1, tiles),
            stride=even_stride(max(1, tiles)),
            centres=centres,
            margin=margin,
            rounds=math.ceil(settings.samples * min(self._examples, tile) / MAX_NOISE_WEIGHT),
            first_draw=self._draws % 2**31,
            samples=float(settings.samples),
            first_rate=float(schedule.first_rate),
            last_rate=float(schedule.last_rate),
        )
        self._draws += plan.tiles * plan.rounds
        text = word2vec.Text(words=ids[kept], lines=lines, reaches=reaches)
        is_cbow = settings.model == "cbow"
        parts = math.ceil(self._sweeper.count / (len(self._bounds) - 1)) if self._sweeper else 1
        for part in range(parts):
            first, last = tiles * part // parts, tiles * (part + 1) // parts
            plan = plan._replace(first_turn=first, last_turn=last)
            word2vec.train_tiles(self._model, text, plan, running_totals, is_cbow, self.programs)
            if self._sweeper and first < last:
                self._sweep(self._sweeper, schedule.rate((part + 0.5) / parts), schedule.key, part)

    def _sweep(self, sweeper: Sweeper, rate: float, key: int, number: int) -> None:
        """The vectors go to the host, where the n-grams' rows are, and back."""
        outputs = self._model.outputs[torch.tensor(sweeper.sample, device=self._device)]
        torch.from_numpy(self._inputs).copy_(self._model.inputs)
        sweeper.sweep(outputs.cpu().numpy(), rate, key, number)
        self._model.inputs.copy_(torch.from_numpy(self._inputs))
