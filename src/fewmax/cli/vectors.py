"""`fewmax vectors`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fewmax import vectors
from fewmax.cli import options, vectors_queries
from fewmax.cli.options import Device, Encoding, Field, Overwrite, Resume, with_flags
from fewmax.cli.output import printable
from fewmax.cli.progress import VectorsDisplay, resumable
from fewmax.text.tokenizers import TOKENIZERS
from fewmax.vectors.settings import FORMATS, LOSSES, MODELS

app = typer.Typer(help="Train and use word vectors.", no_args_is_help=True)


@app.command()
@with_flags(
    model=f"One of {', '.join(MODELS)}.",
    loss=f"One of {', '.join(LOSSES)}.",
    dim="Size of a vector.",
    window="The most context words on each side.",
    samples="Negatives for each target, k.",
    power="Noise is the counts to this power.",
    subsample="Subsample words more frequent than this; 0 keeps all. If not given, 0.001, or "
    "more for a small vocabulary.",
    min_count="Rarer words are left out.",
    max_vocab=options.MAX_VOCAB_HELP,
    epochs="Passes over the text.",
    learning_rate="The initial learning rate. It decays to 0.0001.",
    tokenizer=f"One of auto, {', '.join(TOKENIZERS)}.",
    seed="With --threads 1, the same seed gives the same bytes.",
    ngrams="Learn subwords of these lengths, such as 3-6, to have vectors for unseen words.",
    buckets="The rows that subwords are hashed into.",
)
def train(
    files: Annotated[
        list[str],
        Argument(metavar="FILE...", help="Files, folders, or -. No window crosses a line's end."),
    ],
    *,
    out: Annotated[
        Path, Option(metavar="FILE", help="Binary if it ends in .bin, and otherwise text.")
    ],
    settings: vectors.Settings,
    format: Annotated[
        str | None,
        Option(help=f"One of {', '.join(FORMATS)}. With subwords, .bin means fasttext."),
    ] = None,
    init: Annotated[
        str | None,
        Option(metavar="MODEL", help="Train on from these vectors, and keep all their words."),
    ] = None,
    user_dict: options.UserDict = None,
    threads: Annotated[int | None, Option(help="All cores if not given.")] = None,
    encoding: Encoding = "utf-8",
    field: Field = None,
    device: Device = "cpu",
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Train word vectors by skip-gram or CBOW."""
    with resumable() as activity:
        display = VectorsDisplay(activity, "" if user_dict or init else settings.tokenizer, resume)
        trained = vectors.train(
            files,
            out,
            settings=settings,
            format=format,
            init=init,
            user_dict=user_dict,
            threads=threads,
            encoding=encoding,
            field=field,
            device=device,
            resume=resume,
            overwrite=overwrite,
            report=display,
        )
    what = f"{len(trained):,} vectors of {trained.dim} numbers"
    print(f"{'found' if display.had_finished else 'saved'} {what} in {printable(str(out))}")


for query in ("near", "analogy", "similarity", "odd_one_out", "lookup", "embed"):
    app.command()(with_flags()(getattr(vectors_queries, query)))
app.command("eval")(with_flags()(vectors_queries.evaluate))
