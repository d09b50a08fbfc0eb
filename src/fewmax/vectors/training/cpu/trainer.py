"""Train on the CPU's cores: threads take jobs from a queue, and update the tables Hogwild-style."""

import threading
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from itertools import pairwise

import numpy as np

from fewmax._kernels.cpu.aligned import aligned_zeros, padded
from fewmax._kernels.cpu.lanes import ROW_LANES
from fewmax.vectors.search import Floats
from fewmax.vectors.settings import Settings
from fewmax.vectors.subwords.sharing import Sharing
from fewmax.vectors.training.corpus import Corpus
from fewmax.vectors.training.cpu import word2vec
from fewmax.vectors.training.cpu.windows import Text
from fewmax.vectors.training.schedule import Schedule, Totals, even_stride
from fewmax.vectors.training.sweeps import Sweeper

# A job is short enough to end within a second or so of Ctrl-C. Work is counted in multiplications.
JOB_IDS, JOB_WORK = 1 << 16, 1 << 32
# Short chunks mix the text well. A huge text gets longer ones, which a disk reads faster.
MIN_CHUNK_IDS, CHUNKS_WANTED = 256, 1 << 16
# The rows of the most frequent words would cause cache contention, so each thread updates private
# copies during a job. Each copy may already have converged, and a step of over twice that diverges,
# so the merge adds MERGE_WEIGHT times the mean change. That slows a row's learning, so only words
# with many occurrences get copies.
MAX_PRIVATE_ROWS, MIN_USES_PER_THREAD, MERGE_WEIGHT = 256, 1000, 1.5
SECONDS_BETWEEN_REPORTS = 0.1


class CpuTrainer:
    def __init__(
        self, corpus: Corpus, settings: Settings, threads: int, sharing: Sharing | None = None
    ) -> None:
        self._ids, self._window, self._size = corpus.ids, settings.window, len(corpus.words)
        work = corpus.context_size(settings.window) * (1 + settings.samples) * padded(settings.dim)
        job_ids = max(1, min(JOB_IDS, int(JOB_WORK / work)))
        self._chunk = min(max(MIN_CHUNK_IDS, len(corpus.ids) // CHUNKS_WANTED), job_ids)
        self._chunks = -(-len(corpus.ids) // self._chunk)
        self._job_chunks = job_ids // self._chunk
        keep = np.append(corpus.keep_probabilities(settings), 1)
        self._keep = (keep * (2**32 - 1)).astype(np.uint32)
        threads = min(threads, -(-self._chunks // self._job_chunks))
        self.device, self.threads = "cpu", threads

        uses = corpus.kept_counts(settings)[: MAX_PRIVATE_ROWS if threads > 1 else 0]
        private = int((uses >= MIN_USES_PER_THREAD * threads).sum())
        shape = (self._size + threads * private, padded(settings.dim))
        offsets = corpus.offsets(settings)
        self._model = word2vec.Model(
            inputs=aligned_zeros(*shape),
            outputs=aligned_zeros(*shape),
            offsets=np.empty(0, np.float32)
            if offsets is None
            else np.concatenate([offsets, *[offsets[:private]] * threads]),
            noise=corpus.alias_table(settings),
            signs=word2vec.signs_for(settings.samples),
            width=settings.dim + -settings.dim % ROW_LANES,
            is_cbow=settings.model == "cbow",
        )
        reach = min(settings.window, len(corpus.ids))
        self._workers = [
            word2vec.new_worker(
                self._model, self._chunk, reach, private, self._size + thread * private
            )
            for thread in range(threads)
        ]
        vectors = self._model.inputs[: self._size]
        self._sweeper = sharing and Sweeper(sharing, corpus, settings, vectors, threads)
        self._lock = threading.Lock()
        self._totals = Totals()

    def tables(self) -> tuple[Floats, Floats]:
        inputs = self._sweeper.table if self._sweeper else self._model.inputs[: self._size]
        return inputs, self._model.outputs[: self._size]

    def prepare(self) -> None:
        """Compile the kernel, or load it, so that no epoch's time includes that."""
        self._run(range(0), Schedule(), self._workers[0])
        if self._sweeper:
            self._sweeper.compose()
            self._sweep(Schedule(), 0)

    def epoch(self, schedule: Schedule) -> Generator[Totals, None, None]:
        stop, self._totals = threading.Event(), Totals()
        with ThreadPoolExecutor(self.threads) as pool:
            try:
                for number, jobs in enumerate(self._periods()):
                    running = {
                        pool.submit(self._work, jobs, schedule, w, stop) for w in self._workers
                    }
                    while running:
                        ended, running = wait(running, SECONDS_BETWEEN_REPORTS, FIRST_EXCEPTION)
                        for thread in ended:
                            thread.result()
                        yield self._totals
                    self._sweep(schedule, number)
            finally:
                stop.set()

    def _periods(self) -> Iterator[Iterator[range]]:
        """The jobs between one sweep and the next. Without subwords, those of the whole epoch."""
        if not self._sweeper:
            yield _cut([*range(0, self._chunks, self._job_chunks), self._chunks])
            return
        for period in _cut(_evenly(range(self._chunks), self._sweeper.count)):
            rounds = -(-len(period) // (self._job_chunks * self.threads))
            yield _cut(_evenly(period, rounds * self.threads))  # so that no thread waits long

    def _sweep(self, schedule: Schedule, number: int) -> None:
        if sweeper := self._sweeper:
            rate = schedule.rate((number + 0.5) / sweeper.count)
            sweeper.sweep(self._model.outputs[sweeper.sample], rate, schedule.key, number)

    def _work(
        self,
        jobs: Iterator[range],
        schedule: Schedule,
        worker: word2vec.Worker,
        stop: threading.Event,
    ) -> None:
        tables = self._model.inputs, self._model.outputs
        shared = [table[: worker.private_rows] for table in tables]
        private = [table[worker.private_start :][: worker.private_rows] for table in tables]
        while not stop.is_set():
            with self._lock:
                if (turns := next(jobs, None)) is None:
                    return
                before = np.stack(shared)
            private[0][:], private[1][:] = before
            loss, examples = self._run(turns, schedule, worker)
            with np.errstate(all="ignore"), self._lock:  # divergence is reported from the loss
                for rows, new, old in zip(shared, private, before, strict=True):
                    rows += (new - old) * (MERGE_WEIGHT / len(self._workers))
                self._totals = Totals(
                    done=self._totals.done + len(turns) / self._chunks,
                    loss=self._totals.loss + loss,
                    examples=self._totals.examples + examples,
                )

    def _run(self, turns: range, schedule: Schedule, worker: word2vec.Worker) -> tuple[float, int]:
        numbers = np.arange(turns.start, turns.stop, dtype=np.int64)
        places = (schedule.key % self._chunks + numbers * even_stride(self._chunks)) % self._chunks
        rates = schedule.rate((numbers + 0.5) / self._chunks).astype(np.float32)
        text = Text(
            ids=self._ids, keep=self._keep, window=self._window, key=np.uint64(schedule.key)
        )
        first_draw = schedule.key + turns.start * self._chunk
        return word2vec.train_chunks(
            text, places * self._chunk, self._chunk, rates, first_draw, self._model, worker
        )


def _evenly(whole: range, parts: int) -> list[int]:
    return [whole.start + len(whole) * part // parts for part in range(parts + 1)]


def _cut(bounds: list[int]) -> Iterator[range]:
    return (range(start, stop) for start, stop in pairwise(bounds) if start < stop)
