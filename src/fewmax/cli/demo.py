"""`fewmax demo`."""

import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Option

from fewmax._app.activity import doing
from fewmax.cli.options import Device, Overwrite
from fewmax.cli.output import describe_log_z, note, print_table, printable
from fewmax.cli.progress import LanguageModelDisplay


def demo(
    out: Annotated[Path | None, Option(metavar="DIR", help="Keep the model here.")] = None,
    characters: Annotated[int, Option(min=10_000, help="How much text to use.")] = 6_500_000,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Train a language model on Python's own source."""
    note("Training an LSTM with noise contrastive estimation on Python's standard library.")
    from fewmax._app.devices import resolve_device
    from fewmax.lm.storage.folder import check_replaceable
    from fewmax.lm.training.demo import PROMPTS, SETTINGS, try_heads, write_standard_library
    from fewmax.lm.training.start import train

    if out:  # `train` would suggest --resume, which this command lacks
        check_replaceable(out, overwrite)
    with tempfile.TemporaryDirectory() as scratch:
        text, folder = Path(scratch, "standard-library.txt"), out or Path(scratch, "model")
        write_standard_library(text, characters)
        with doing("") as activity:
            display = LanguageModelDisplay(activity, SETTINGS.tokenizer)
            model = train(
                text, folder, settings=SETTINGS, device=device, overwrite=overwrite, report=display
            )
        note("Timing a few steps of the same model with other heads.")
        with doing("timing"):
            trials = list(try_heads(text, folder, resolve_device(device)))

    # Before any result is printed, since the first prediction may announce a compilation.
    predictions = {prompt: model.predict(prompt, top=3) for prompt in PROMPTS}
    validation, start = display.best.validation, display.start
    print(
        "\nWhat it learned\n"
        f"  exact perplexity  {validation.perplexity:,.1f} "
        f"(the unigram model: {start.unigram_perplexity:,.1f}; {start.vocabulary_size:,} words)\n"
        f"  log Z             {describe_log_z(validation)} (0 for a model that normalises itself)\n"
    )
    full_speed = trials[0].tokens_per_second
    rows = []
    for trial in trials:
        speed = trial.tokens_per_second
        figures = f"{speed:,.0f}", f"{speed / full_speed:.1f}×", f"{trial.loss:.2f}"
        rows.append([f"  {trial.name}", *figures])
    print_table(["The same steps with", "tokens/s", "speed-up", "training loss"], rows)
    print(
        "  Head(d, V) is a one-line change: it needs no counts, and its loss is the\n"
        "  cross-entropy. NCE draws by word counts, and its loss is another quantity.\n"
        "\nWhat it expects after"
    )
    for prompt, likeliest in predictions.items():
        guesses = (f"{printable(token)} {probability:.0%}" for token, probability in likeliest)
        print(f"  {prompt:<18}{'   '.join(guesses)}")
    print("\nWhat to type next")
    for arguments, purpose in _next_commands(out):
        print(f"  # {purpose}\n  {_program()} {printable(arguments)}")


def _next_commands(out: Path | None) -> Iterator[tuple[str, str]]:
    if out:
        folder = shlex.quote(str(out))
        yield f'lm predict {folder} "with open ("', "ask this model for the next word"
        yield f'lm generate {folder} "def" --lines 5', "let it write"
    else:
        yield "demo --out demo-model", "run this again, and keep the model to play with"
    yield "lm train corpus.txt --out model", "train on your own text, a sentence to a line"
    yield "lm compare corpus.txt --out comparison", "see which loss suits that text"


def _program() -> str:
    """This command as the shell will find it: `make demo` activates no environment."""
    called = Path(sys.argv[0])
    if called.name == "__main__.py":
        return f"{shlex.quote(sys.executable)} -m fewmax"
    on_path = shutil.which("fewmax")
    return "fewmax" if on_path and Path(on_path) == called else shlex.quote(str(called))
