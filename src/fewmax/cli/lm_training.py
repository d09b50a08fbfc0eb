"""`fewmax lm train` and `fewmax lm compare`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from fewmax import lm
from fewmax._app.activity import doing
from fewmax._app.system import launched_rank
from fewmax._errors import InputError
from fewmax.cli import options
from fewmax.cli.lm_models import Ids, Verbatim
from fewmax.cli.output import describe_log_z, note, print_table, printable
from fewmax.cli.progress import ComparisonDisplay, LanguageModelDisplay, resumable
from fewmax.cli.recommendation import recommend
from fewmax.lm.results import label
from fewmax.lm.settings import COMPARED_LOSSES, COMPARED_SAMPLES, LOSSES, MODELS
from fewmax.lm.training import plots
from fewmax.text.tokenizers import TOKENIZERS

HEADER = ["loss", "k", "perplexity", "seconds", "tokens/s", "log Z", "match"]
BY_SIZE = "Chosen by the size of the text if not given."
Files = Annotated[
    list[str],
    Argument(metavar="FILE...", help="Files, folders, or -: a sentence or paragraph to a line."),
]
Valid = Annotated[
    str | None, Option(metavar="FILE", help="Validation text. Without it, 5% is held out.")
]
Vocab = Annotated[
    str | None, Option(metavar="FILE", help="The model's words: Kaldi's words.txt, or one a line.")
]
MODEL_HELP = {
    "model": f"One of {', '.join(MODELS)}.",
    "dim": "Size of the embeddings and hidden vectors.",
    "layers": "Layers of an LSTM or a Transformer.",
    "context": "Tokens that a layer looks back on: 64 for transformer, 5 for log-bilinear.",
    "tied": "Use one table for input and output words.",
    "dropout": "The share of each layer's numbers to drop.",
    "batch_size": f"Parallel streams. {BY_SIZE}",
    "sequence_length": "Tokens of each stream in a step.",
    "learning_rate": "Adam's initial learning rate.",
    "min_count": "Rarer words become <unk>. The default is 2, or 1 if the text has <unk>.",
    "max_vocab": f"{options.MAX_VOCAB_HELP} With bpe, the pieces to learn: 8,000.",
    "tokenizer": f"One of auto, {', '.join(TOKENIZERS)}, bpe; or a tokenizer.json or a "
    "SentencePiece model.",
    "seed": "Seeds the weights and the draws.",
}


@dataclass(kw_only=True)
class Shared:
    """The arguments that `lm.train` and `lm.compare` both take."""

    valid: Valid = None
    vocab: Vocab = None
    user_dict: options.UserDict = None
    encoding: options.Encoding = "utf-8"
    field: options.Field = None
    ids: Ids = False
    verbatim: Verbatim = False
    device: options.Device = "auto"
    overwrite: options.Overwrite = False


@options.with_flags(
    loss=f"One of {', '.join(LOSSES)}.",
    samples="Noise words in a step, k.",
    hard_negatives="Screen: draw each token's noise words from the model's own probabilities. "
    "Steps take much longer, so in the same time the default draw gives the better model.",
    bfloat16="Multiply in bfloat16 inside the network: faster where the hardware has it.",
    epochs=f"Passes over the text. {BY_SIZE}",
    patience="Stop early after this many epochs without a better model; 0 never does. "
    "The default is 3, or a fifth of the epochs if that is more, and 0 with --epochs.",
    **MODEL_HELP,
)
def train(
    files: Files,
    *,
    invocation: Context,
    out: Annotated[Path, Option(metavar="DIR", help="Where to save the model.")],
    init: Annotated[
        Path | None, Option(metavar="DIR", help="Train on from this model, and add the new words.")
    ] = None,
    settings: lm.Settings,
    shared: Shared,
    checkpoint_minutes: Annotated[
        float, Option(help="Time between checkpoints. Each epoch ends with one too.")
    ] = 10.0,
    resume: options.Resume = False,
) -> None:
    """Train a language model, and keep its best epoch.

    Under torchrun, the ranks share the run.
    """
    if init and not launched_rank():  # only here can a typed default be told from none
        from fewmax.lm.training.adaptation import INHERITED, inherit_settings

        sources = {name: invocation.get_parameter_source(name) for name in INHERITED}
        typed = [name for name, source in sources.items() if source and source.name != "DEFAULT"]
        settings = inherit_settings(init, settings, typed)
    is_shown = not launched_rank()  # only the first rank prints
    with resumable() if is_shown else doing("") as activity:
        display = LanguageModelDisplay(activity, settings.tokenizer, resume)
        lm.train(
            files,
            out,
            settings=settings,
            init=init,
            resume=resume,
            checkpoint_minutes=checkpoint_minutes,
            report=display,
            distributed=launched_rank() is not None,
            **vars(shared),
        )
    if is_shown:
        best = display.best
        print(
            f"saved epoch {best.epoch} in {printable(str(out))}: validation perplexity "
            f"{best.validation.perplexity:,.2f}, log Z {describe_log_z(best.validation)}"
        )


@options.with_flags(
    epochs="The budget as passes over the text, in place of --seconds.", **MODEL_HELP
)
def compare(
    files: Files,
    *,
    out: Annotated[Path, Option(metavar="DIR", help="Where to save the figures and pictures.")],
    losses: Annotated[
        list[str] | None,
        Option(
            "--loss", help=f"Losses, with commas between. [default: {','.join(COMPARED_LOSSES)}]"
        ),
    ] = None,
    sizes: Annotated[
        list[str] | None,
        Option(
            "--samples",
            metavar="K,...",
            help=f"Values of k. [default: {','.join(map(str, COMPARED_SAMPLES))}]",
        ),
    ] = None,
    seconds: Annotated[
        float | None, Option(help="The budget: each run's time to train. [default: 60]")
    ] = None,
    settings: lm.Settings,
    shared: Shared,
) -> None:
    """Train one model under several losses, on the same budget."""
    try:
        samples = [int(size) for size in _listed(sizes)]
    except ValueError:
        raise InputError(f"--samples must be whole numbers, such as 64,256; got {sizes}") from None
    if not plots.can_draw():
        note("There will be no pictures, which need matplotlib: pip install 'fewmax[plots]'")
    with doing("") as activity:
        outcomes = lm.compare(
            files,
            out,
            settings=settings,
            losses=_listed(losses) or COMPARED_LOSSES,
            samples=samples or COMPARED_SAMPLES,
            seconds=seconds,
            report=ComparisonDisplay(activity, settings.tokenizer),
            **vars(shared),
        )
    print_table(HEADER, [_row(outcome) for outcome in outcomes])
    note("NS is negative sampling. 'match' is the seconds to the full softmax's best perplexity.")
    note(f"A model normalises itself where log Z is near 0. Saved in {printable(str(out))}.\n")
    note(recommend(outcomes))


def _listed(values: list[str] | None) -> list[str]:
    return ",".join(values or ()).replace(",", " ").split()


def _row(outcome: lm.Outcome) -> list[str]:
    validation, match = outcome.validation, outcome.seconds_to_softmax
    return [
        label(outcome).replace("negative sampling", "NS"),
        f"{outcome.samples:,}" if outcome.samples else "-",
        f"{validation.perplexity:,.1f}" if validation else "diverged",
        f"{outcome.seconds:,.1f}",
        f"{outcome.tokens_per_second:,.0f}",
        describe_log_z(validation) if validation else "-",
        "-" if match is None else f"{match:,.1f}",
    ]
