"""`fewmax lm`."""

import dataclasses
import json
import secrets
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fewmax import lm
from fewmax.cli.options import Device, Encoding, Json, Tokenizer
from fewmax.cli.output import describe_log_z, note, printable
from fewmax.lm.settings import LOSSES
from fewmax.text.reader import STANDARD_INPUT, read_line_batches

app = typer.Typer(help="Train and use language models.", no_args_is_help=True)

DEFAULTS = lm.Settings()
BY_SIZE = "Chosen by the size of the text if not given."
Folder = Annotated[Path, Argument(metavar="DIR", help="A folder from `fewmax lm train`.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a model in DIR.")]


@app.command()
def train(
    files: Annotated[
        list[str], Argument(metavar="FILE...", help="Text, a sentence or paragraph to a line.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="Where to save the model.")],
    valid: Annotated[
        str | None, Option(metavar="FILE", help="Validation text. Without it, 5% is held out.")
    ] = None,
    loss: Annotated[str, Option(help=f"One of {', '.join(LOSSES)}.")] = DEFAULTS.loss,
    samples: Annotated[int, Option(help="Noise words in a step, k.")] = DEFAULTS.samples,
    dim: Annotated[int, Option(help="Size of the embeddings and the LSTM.")] = DEFAULTS.dim,
    layers: Annotated[int, Option(help="LSTM layers.")] = DEFAULTS.layers,
    dropout: Annotated[float, Option(help="Before and after each layer.")] = DEFAULTS.dropout,
    epochs: Annotated[int | None, Option(help=f"Passes over the text. {BY_SIZE}")] = None,
    batch_size: Annotated[int | None, Option(help=f"Parallel streams. {BY_SIZE}")] = None,
    window: Annotated[int, Option(help="Tokens of each stream in a step.")] = DEFAULTS.window,
    learning_rate: Annotated[float, Option(help="Adam's first rate.")] = DEFAULTS.learning_rate,
    min_count: Annotated[
        int | None,
        Option(help="Rarer words become <unk>. The default is 2, or 1 if the text has <unk>."),
    ] = None,
    tokenizer: Tokenizer = DEFAULTS.tokenizer,
    seed: Annotated[int, Option(help="Seeds the weights and the draws.")] = DEFAULTS.seed,
    encoding: Encoding = "utf-8",
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Train an LSTM language model, and keep its best epoch."""
    from fewmax.cli.progress import LanguageModelDisplay

    settings = lm.Settings(
        loss=loss,
        samples=samples,
        dim=dim,
        layers=layers,
        dropout=dropout,
        epochs=epochs,
        batch_size=batch_size,
        window=window,
        learning_rate=learning_rate,
        min_count=min_count,
        tokenizer=tokenizer,
        seed=seed,
    )
    with LanguageModelDisplay() as display:
        lm.train(
            files,
            out,
            valid=valid,
            settings=settings,
            encoding=encoding,
            device=device,
            overwrite=overwrite,
            report=display,
        )
    best = display.best
    print(
        f"saved epoch {best.epoch} in {printable(str(out))}: validation perplexity "
        f"{best.validation.perplexity:,.2f}, log Z {describe_log_z(best.validation)}"
    )


@app.command("eval")
def evaluate(
    folder: Folder,
    file: Annotated[str, Argument(metavar="FILE", help="Text, or - for standard input.")],
    as_json: Json = False,
    encoding: Encoding = "utf-8",
    device: Device = "auto",
) -> None:
    """Print the exact perplexity of a text, read as one stream."""
    result = lm.load(folder, device=device).evaluate(file, encoding=encoding)
    if as_json:
        print(json.dumps(dataclasses.asdict(result)))
    else:
        print(f"perplexity  {result.perplexity:,.2f}")
        print(f"tokens      {result.tokens:,}")
        print(f"unknown     {result.unknown:,}")
        print(f"log Z       {describe_log_z(result)}")


@app.command()
def score(
    folder: Folder,
    file: Annotated[
        str, Argument(metavar="[FILE]", help="Lines to score, or - for standard input.")
    ] = STANDARD_INPUT,
    exact: Annotated[bool, Option("--exact", help="Sum over the whole vocabulary.")] = False,
    ids: Annotated[
        bool, Option("--ids", help="Each line starts with an id, to print after its score.")
    ] = False,
    as_json: Annotated[
        bool, Option("--json", help="Print JSON Lines, with each token's score.")
    ] = False,
    encoding: Encoding = "utf-8",
    device: Device = "auto",
) -> None:
    """Print each line's natural-log probability, at one dot product a word."""
    model = lm.load(folder, device=device)
    if not exact and not model.self_normalized:
        note(
            f"A model trained with --loss {model.settings.loss} does not normalise itself, so "
            "these scores are computed exactly, which is slower."
        )
    for lines in read_line_batches(file, encoding):
        names: list[str | None] = [None] * len(lines)
        if ids:
            for index, line in enumerate(lines):
                names[index], lines[index], *_ = *line.split(maxsplit=1), "", ""
        results = zip(model.score(lines, exact=exact), names, strict=True)
        print("\n".join(_format_score(*result, as_json) for result in results), flush=True)


def _format_score(line: lm.LineScore, name: str | None, as_json: bool) -> str:
    if not as_json:
        return f"{line.score:.4f}" + ("" if name is None else f"\t{printable(name)}")
    record = {
        "score": round(line.score, 6),
        **({} if name is None else {"id": name}),
        "tokens": line.tokens,
        "token_scores": [round(value, 6) for value in line.token_scores],
        "unknown": line.unknown,
    }
    return json.dumps(record)


@app.command()
def predict(
    folder: Folder,
    text: Annotated[str, Argument(metavar="TEXT", help="The start of a line.")],
    top: Annotated[int, Option(help="How many tokens to show.")] = 10,
    device: Device = "auto",
) -> None:
    """Print the likeliest next tokens, with their exact probabilities."""
    model = lm.load(folder, device=device)
    _warn_of_unknown_words(model, text)
    for token, probability in model.predict(text, top=top):
        print(f"{probability:.6f}\t{printable(token)}")


@app.command()
def generate(
    folder: Folder,
    prompt: Annotated[str, Argument(metavar="[PROMPT]", help="The start of each line.")] = "",
    lines: Annotated[int, Option(min=1, help="How many lines to sample.")] = 1,
    max_tokens: Annotated[int, Option(help="The most tokens to add to a line.")] = 100,
    temperature: Annotated[float, Option(help="Lower is safer; 0 is the likeliest.")] = 1.0,
    seed: Annotated[int | None, Option(help="The same seed gives the same text.")] = None,
    device: Device = "auto",
) -> None:
    """Sample lines of text."""
    model = lm.load(folder, device=device)
    _warn_of_unknown_words(model, prompt)
    first = secrets.randbits(32) if seed is None else seed
    for line_seed in range(first, first + lines):
        line = model.generate(
            prompt, max_tokens=max_tokens, temperature=temperature, seed=line_seed
        )
        print(printable(line), flush=True)


def _warn_of_unknown_words(model: "lm.LanguageModel", text: str) -> None:
    if unknown := model.unknown_words(text):
        note(f"not in the vocabulary, so read as <unk>: {printable(' '.join(unknown))}")
