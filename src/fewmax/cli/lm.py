"""`fewmax lm`."""

import dataclasses
import json
import secrets
import sys
from collections import Counter
from itertools import chain, zip_longest
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fewmax import lm
from fewmax._errors import InputError
from fewmax.cli import lm_rescoring, lm_training
from fewmax.cli.lm_models import Exact, Folder, Ids, Verbatim, describe, load, open_scorer
from fewmax.cli.options import Device, Encoding, Field, Json
from fewmax.cli.output import describe_log_z, note, printable
from fewmax.text.reader import STANDARD_INPUT, name_of

MIN_LINES_TO_REFUSE = 5  # one odd query must not end the command for a program that pipes to it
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
    ids: Ids = False,
    verbatim: Verbatim = False,
    device: Device = "auto",
) -> None:
    """Print the exact perplexity of a text, read as one stream."""
    model = load(folder, device)
    result = model.evaluate(file, encoding=encoding, field=field, ids=ids, verbatim=verbatim)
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
    self_normalized: Annotated[
        bool,
        Option(
            "--self-normalized",
            help="After NCE, skip the sum over the vocabulary. A word then costs one dot product, "
            "but its score can be several nats off.",
        ),
    ] = False,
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
    verbatim: Verbatim = False,
    device: Device = "auto",
) -> None:
    """Print each line's natural-log probability."""
    from fewmax.lm.reading import Reading
    from fewmax.lm.rescoring.lists import is_nbest_folder
    from fewmax.lm.scoring.lines import TextScorer
    from fewmax.lm.spelling import refuse_unknown_text

    reading = Reading(encoding=encoding, field=field, ids=ids, verbatim=verbatim)
    if not verbatim and is_nbest_folder(Path(file)):
        raise InputError(f"{file} holds an n-best list, which `fewmax lm rescore` reads")
    description = describe(folder)
    vocabulary = description.vocabulary
    scorer = TextScorer(vocabulary.tokenizer(description.settings.tokenizer), vocabulary)
    score_ids = open_scorer(folder, description, exact, self_normalized, device).score_lines
    unknown = words = 0
    for batch, (names, lines) in enumerate(reading.entries(file, scorer.spelling)):
        results = scorer.score(lines, score_ids, verbatim)
        if not (batch or verbatim) and len(lines) >= MIN_LINES_TO_REFUSE:
            counts = Counter(chain.from_iterable(line.tokens[:-1] for line in results))
            remedy = "Give text in the model's letter case, or pass --verbatim to score it as it is"
            refuse_unknown_text(name_of(file), counts, vocabulary, remedy, any_cause=False)
        shown = (_format_score(*row, as_json, perplexity) for row in zip_longest(results, names))
        print("\n".join(shown), flush=True)
        unknown += sum(line.unknown for line in results)
        words += sum(len(line.tokens) - 1 for line in results)
    if unknown and not as_json and (sys.stderr.isatty() or 2 * unknown > words):
        note(f"unknown words, which share <unk>: {unknown:,}. --json counts them for each line")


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
