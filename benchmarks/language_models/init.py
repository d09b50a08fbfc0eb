"""Training on from a model, against training from scratch, on a small text of another domain.

    OMP_NUM_THREADS=1 python -m benchmarks.language_models.init MODEL TRAIN TEST

Times are the CPU seconds of `lm.train`: reading, loading and validation too, but not imports.
"""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.common import describe_machine, print_table
from fewmax import lm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "train", "test"):
        parser.add_argument(name)
    parser.add_argument("--scratch-epochs", type=int)
    arguments, rows = parser.parse_args(), []
    print(describe_machine(), end="\n\n")

    def add_row(name: str, model: lm.LanguageModel, seconds: float) -> None:
        result = model.evaluate(arguments.test)
        rows.append(
            [name, f"{seconds:.1f}", f"{len(model.tokens):,}", f"{result.word_perplexity:.1f}"]
        )

    def train(name: str, **options: object) -> None:
        began = time.process_time()
        model = lm.train(arguments.train, **options)
        add_row(name, model, time.process_time() - began)

    with tempfile.TemporaryDirectory() as folder:
        lines = Path(arguments.train).read_text("utf-8").splitlines(keepends=True)
        part = Path(folder, "part")
        part.write_text("".join(lines[:20]), "utf-8")
        lm.train(part, settings=lm.Settings(epochs=1))  # it loads the kernels
        train("from scratch", settings=lm.Settings(epochs=arguments.scratch_epochs))
        add_row("MODEL as it is", lm.load(arguments.model), 0)
        train("`--init`", init=arguments.model)
    print_table(["", "seconds", "words", "perplexity per word"], rows)


if __name__ == "__main__":
    main()
