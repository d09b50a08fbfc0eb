"""`fewmax lm`."""

import dataclasses
import json
import secrets
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fewmax import lm
from fewmax._errors import InputError
from fewmax.cli import lm_rescoring, lm_training
from fewmax.cli.lm_models import Exact, Folder, describe, load, load_for_scoring
from fewmax.cli.options import Device, Encoding, Field, Json
from fewmax.cli.output import describe_log_z, note, printable
from fewmax.text.reader import STANDARD_INPUT

SEED_STRIDE = 0x9E3779B1  # so that neighbouring seeds share no lines

app = typer.Typer(help="Train and use language models.", no_args_is_help=True)
app.command()(lm_training.train)
app.command()(lm_training.compare)


@app.command("eval")
def evaluate(
    folder: Folder,
    file: Annotated[
        str, Argument(metavar="FILE", help="A file, a folder, or - for standard input.")
    ],
    as_json: Json = False,
    encoding: Encoding = "utf-8",
    field: Field = None,
    device: Device = "auto",
) -> None:
    """Print the exact perplexity of a text, read as one stream."""
    result = load(folder, device).evaluate(file, encoding=encoding, field=field)
    if as_json:
        print(json.dumps(dataclasses.asdict(result)))
    else:
        print(f"perplexity     {result.perplexity:,.2f}")
        print(f"tokens         {result.tokens:,}")
        print(f"unknown        {result.unknown:,}")
        print(f"log Z          {describe_log_z(result)}")
        print(f"per word       {result.word_perplexity:,.2f}")
        print(f"bits per byte  {result.bits_per_byte:.4f}")


@app.command()
def score(
    folder: Folder,
    file: Annotated[
        str, Argument(metavar="[FILE]", help="Lines to score, or - for standard input.")
    ] = STANDARD_INPUT,
    exact: Exact = False,
    ids: Annotated[
        bool, Option("--ids", help="Each line starts with an id, to print after its score.")
    ] = False,
    as_json: Annotated[
        bool, Option("--json", help="Print JSON Lines, with each token's score.")
    ] = False,
    perplexity: Annotated[
        bool, Option("--perplexity", help="Print each line's perplexity in place of its score.")
    ] = False,
    encoding: Encoding = "utf-8",
    field: Field = None,
    device: Device = "auto",
) -> None:
    """Print each line's natural-log probability.

    After NCE, a word costs one dot product.
    """
    from fewmax.lm.rescoring.lists import is_nbest_folder, is_nbest_text
    from fewmax.text.sources import read_entries

    if ids and field is not None:
        raise InputError("--ids reads an id from the start of a plain line, so not with --field")
    score_lines, unknown = _open_scorer(folder, exact, device), 0
    for batch, lines in enumerate(read_entries(file, encoding, field)):
        if not batch and (is_nbest_text(lines, ids) or is_nbest_folder(Path(file))):
            note(
                "This looks like an n-best list, whose ids and numbers are scored as words here. "
                "`fewmax lm rescore` reads such lists."
            )
        names: list[str | None] = [None] * len(lines)
        if ids:
            for index, line in enumerate(lines):
                names[index], lines[index], *_ = *line.split(maxsplit=1), "", ""
        results = list(zip(score_lines(lines), names, strict=True))
        shown = (_format_score(*result, as_json, perplexity) for result in results)
        print("\n".join(shown), flush=True)
        unknown += sum(line.unknown for line, _ in results)
    if unknown and not as_json and sys.stderr.isatty():
        note(f"unknown words, which share <unk>: {unknown:,}. --json counts them for each line")


def _open_scorer(
    folder: Path, exact: bool, device: str
) -> Callable[[list[str]], list[lm.LineScore]]:
    from fewmax.lm.scoring import numpy_scorer

    description = describe(folder)
    if not exact and numpy_scorer.supports(description.settings, device):
        return numpy_scorer.NumpyScorer(folder, description).score
    model = load_for_scoring(folder, exact, device)
    return lambda lines: model.score(lines, exact=exact)


def _format_score(line: lm.LineScore, name: str | None, as_json: bool, perplexity: bool) -> str:
    if not as_json:
        figure = line.perplexity if perplexity else line.score
        return f"{figure:.4f}" + ("" if name is None else f"\t{printable(name)}")
    record = {
        "score": round(line.score, 6),
        **({} if name is None else {"id": name}),
        "tokens": line.tokens,
        "token_scores": [round(value, 6) for value in line.token_scores],
        "unknown": line.unknown,
        "perplexity": round(min(line.perplexity, sys.float_info.max), 6),  # JSON has no infinity
    }
    return json.dumps(record)


app.command()(lm_rescoring.rescore)


@app.command()
def predict(
    folder: Folder,
    text: Annotated[str, Argument(metavar="TEXT", help="The start of a line.")],
    top: Annotated[int, Option(help="How many tokens to show.")] = 10,
    device: Device = "auto",
) -> None:
    """Print the likeliest next tokens, with exact probabilities."""
    for token, probability in load(folder, device, text).predict(text, top=top):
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
    model = load(folder, device, prompt)
    first = secrets.randbits(32) if seed is None else seed
    for line_seed in range(first, first + lines * SEED_STRIDE, SEED_STRIDE):
        line = model.generate(
            prompt, max_tokens=max_tokens, temperature=temperature, seed=line_seed
        )
        print(printable(line), flush=True)
