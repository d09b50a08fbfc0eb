"""Exact validation perplexity on WikiText-2 after each sampled loss, beside the full softmax.

    python -m benchmarks.language_models.quality TRAIN VALID OUT [--epochs 4]
        [--only nce sampled-softmax softmax] [--device cuda]

The models are saved under OUT. `make gpu` runs this. On two cores a sampled loss takes about 10
minutes, and the full softmax about two hours.
"""

import argparse
from pathlib import Path

from benchmarks.common import describe_machine, print_table
from fewmax import lm


def recipe(loss: str, epochs: int) -> lm.Settings:
    return lm.Settings(
        loss=loss,
        samples=1024,
        dim=256,
        dropout=0.3,
        epochs=epochs,
        batch_size=64,
        sequence_length=35,
        learning_rate=3e-3,
        min_count=1,
        tokenizer="whitespace",
    )


def run_fewmax(
    settings: lm.Settings, train: Path, valid: Path, out: Path, device: str
) -> dict[str, float]:
    epochs = []

    def report(event: object) -> None:
        if isinstance(event, lm.Epoch):
            epochs.append(event)
        if not isinstance(event, lm.Progress):
            print(event, flush=True)

    lm.train(
        train, out, valid=valid, settings=settings, device=device, overwrite=True, report=report
    )
    return vars(epochs[-1].validation) | {"speed": epochs[-1].tokens_per_second}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "valid", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--only", nargs="+", default=["nce", "sampled-softmax", "softmax"])
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    print(describe_machine(arguments.device))
    rows = []
    for name in arguments.only:
        files = (arguments.train, arguments.valid, arguments.out / name)
        result = run_fewmax(recipe(name, arguments.epochs), *files, arguments.device)
        log_z = f"{result['log_z_mean']:+.2f} ± {result['log_z_std']:.2f}"
        speed = f"{result['speed']:,.0f}"
        rows.append((name, f"{result['perplexity']:.1f}", log_z, speed))
    print_table(["loss", "perplexity", "log Z", "tokens a second"], rows)
