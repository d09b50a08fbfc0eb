"""The networks, with and without screening, each trained on one text for the same CPU time.

    OMP_NUM_THREADS=1 python -m benchmarks.language_models.networks TRAIN VALID OUT [--seconds 300]

The models are saved in OUT. The learning rate falls over the time, which may end within an epoch.
"""

import argparse
import time
from itertools import product
from pathlib import Path

import torch

from benchmarks.common import describe_machine, print_table
from fewmax import lm
from fewmax.lm.corpus import Corpus, read_corpus
from fewmax.lm.job import Job
from fewmax.lm.scoring.streams import score_stream, summarize
from fewmax.lm.training.plan import fit_to_corpus
from fewmax.lm.training.trainer import Trainer, seeded


def train(corpus: Corpus, settings: lm.Settings, seconds: float, out: Path) -> list[object]:
    job, began = Job(torch.device("cpu")), None

    def share_spent() -> float:
        return 0 if began is None else (time.process_time() - began) / seconds

    with seeded(settings.seed, job.device):
        trainer = Trainer(corpus, settings, job)
        trainer.fraction_done = share_spent
        steps = trainer.run()
        next(steps)  # it loads the kernels
        began = time.process_time()
        tokens = sum(count for _, count in steps)
    network = trainer.network.eval()
    result = summarize(score_stream(network, corpus.valid), corpus.vocabulary.unknown_id)
    network.log_z_mean.fill_(result.log_z_mean)
    lm.save(lm.LanguageModel(network, corpus.vocabulary, settings), out, overwrite=True)
    log_z = f"{result.log_z_mean:+.2f} ± {result.log_z_std:.2f}"
    return [out.name, f"{tokens / seconds:,.0f}", f"{result.perplexity:.1f}", log_z]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("valid")
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--models", nargs="+", default=["lstm", "transformer"])
    parser.add_argument("--hard-negatives", action="store_true", help="also train each screened")
    parser.add_argument("--dim", type=int, default=lm.Settings.dim)
    parser.add_argument("--dropout", type=float, default=lm.Settings.dropout)
    arguments = parser.parse_args()
    print(describe_machine(), end="\n\n")
    corpus = read_corpus(arguments.train, arguments.valid, lm.Settings())
    shared, rows = {"dim": arguments.dim, "dropout": arguments.dropout}, []
    for model, is_screened in product(arguments.models, range(1 + arguments.hard_negatives)):
        settings = lm.Settings(model=model, hard_negatives=bool(is_screened), **shared)
        out = arguments.out / (model + "-screened" * is_screened)
        rows.append(train(corpus, fit_to_corpus(settings, corpus), arguments.seconds, out))
    print_table([f"{len(corpus.vocabulary):,} words", "tokens/s", "perplexity", "log Z"], rows)


if __name__ == "__main__":
    main()
