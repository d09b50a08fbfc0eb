"""Training on from a model, against training from scratch, on a small text of another domain.

    OMP_NUM_THREADS=1 python -m benchmarks.language_models.init MODEL TRAIN TEST

Times are the CPU seconds of `lm.train`: reading, loading and validation too, but not imports.
Some rows have the words of the model from scratch, so that their plain perplexity compares too.
"""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.common import describe_machine, print_table
from fewmax import lm

QUICK = lm.Settings(epochs=1, batch_size=32, samples=128, dropout=0.0, learning_rate=0.006)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "train", "test"):
        parser.add_argument(name)
    parser.add_argument("--scratch-epochs", type=int)
    arguments, rows = parser.parse_args(), []
    print(describe_machine(), end="\n\n")

    def add_row(name: str, model: lm.LanguageModel, seconds: float) -> None:
        result = model.evaluate(arguments.test)
        figures = f"{result.perplexity:.1f}", f"{result.word_perplexity:.1f}"
        log_z = (
            f"{result.log_z_mean - float(model._network.log_z_mean):+.2f} ± {result.log_z_std:.2f}"
        )
        rows.append([name, f"{seconds:.1f}", f"{len(model.tokens):,}", *figures, log_z])

    def train(name: str, **options: object) -> lm.LanguageModel:
        began = time.process_time()
        model = lm.train(arguments.train, **options)
        add_row(name, model, time.process_time() - began)
        return model

    with tempfile.TemporaryDirectory() as folder:
        lines = Path(arguments.train).read_text("utf-8").splitlines(keepends=True)
        words, part = Path(folder, "words"), Path(folder, "part")
        part.write_text("".join(lines[:20]), "utf-8")
        lm.train(part, settings=lm.Settings(epochs=1))  # it loads the kernels
        scratch = train("from scratch", settings=lm.Settings(epochs=arguments.scratch_epochs))
        add_row("MODEL as it is", lm.load(arguments.model), 0)
        train("`--init`", init=arguments.model)
        words.write_text("\n".join(scratch.tokens), "utf-8")
        train("`--init`, with the same words", init=arguments.model, vocab=words)
        quick = {"init": arguments.model, "settings": QUICK}
        train("`--init`, quick", **quick)
        train("`--init`, quick, with the same words", vocab=words, **quick)
    header = ["", "seconds", "words", "perplexity", "per word", "log Z, less the stored mean"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
