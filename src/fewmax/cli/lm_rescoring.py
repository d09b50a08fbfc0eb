"""`fewmax lm rescore`."""

import math
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fewmax._errors import InputError
from fewmax.cli.lm_models import Exact, Folder, describe, open_scorer
from fewmax.cli.options import Device, Encoding
from fewmax.cli.output import note, printable
from fewmax.text.reader import STANDARD_INPUT

if TYPE_CHECKING:
    from fewmax.lm.rescoring.rescorer import Report

TUNED = "Tuned with --references, and otherwise"


def rescore(
    folder: Folder,
    nbest: Annotated[
        str,
        Argument(
            metavar="NBEST",
            help="Lines of utterance, rank, score and text with tabs between, Moses's list, "
            "the folder of Kaldi's or ESPnet's, or - for standard input.",
        ),
    ],
    weight: Annotated[
        float | None,
        Option(help=f"The factor on the model's log-probability. {TUNED} a cautious one."),
    ] = None,
    word_penalty: Annotated[
        float | None, Option(help=f"Subtracted for each word; below 0, a bonus. {TUNED} 0.")
    ] = None,
    references: Annotated[
        str | None,
        Option(metavar="FILE", help="Lines of an id and the true words, for the error rate."),
    ] = None,
    acoustic_scale: Annotated[
        float | None, Option(help="The factor on Kaldi's acoustic cost. [default: 0.1]")
    ] = None,
    fold_case: Annotated[
        bool,
        Option(
            "--fold-case",
            help="Read each word in its likeliest letter case, even if the list has both cases.",
        ),
    ] = False,
    beam: Annotated[
        float | None,
        Option(
            help="Give a hypothesis up once it is this many nats behind one that ends alike. "
            "[default: 4 for a model of words without --exact, and otherwise inf]"
        ),
    ] = None,
    exact: Exact = False,
    encoding: Encoding = "utf-8",
    device: Device = "auto",
) -> None:
    """Print the id and the best hypothesis of each utterance of an n-best list.

    The best has the highest first-pass score + weight × log-probability − penalty × words.
    """
    from fewmax.lm.rescoring.lists import read_nbest
    from fewmax.lm.rescoring.rescorer import BEAM, Rescorer

    if not all(abs(value or 0) < 1e100 for value in (weight, word_penalty)):
        raise InputError("--weight and --word-penalty must be finite numbers")
    if acoustic_scale is not None and not 0 < acoustic_scale < 1e100:
        raise InputError(f"--acoustic-scale must be a finite number above 0; got {acoustic_scale}")
    if beam is not None and not beam >= 0:
        raise InputError(f"--beam must be 0 or more; got {beam}")
    if nbest == references == STANDARD_INPUT:
        raise InputError("the list and --references cannot both be standard input")
    utterances = read_nbest(nbest, encoding, acoustic_scale)
    description = describe(folder)
    vocabulary, settings = description.vocabulary, description.settings
    score_ids = open_scorer(folder, description, exact, not exact, device).score_prefixes
    if beam is None:  # one character or piece in common says too little about the rest
        beam = math.inf if exact or vocabulary.subwords or settings.tokenizer == "chars" else BEAM
    tokenizer = vocabulary.tokenizer(settings.tokenizer)
    rescorer = Rescorer(utterances, vocabulary, tokenizer, score_ids, fold_case, beam)
    if references is not None:
        report = rescorer.measure(references, encoding, weight, word_penalty, _print)
        _show(report, is_tuned=weight is None or word_penalty is None)
        return
    chosen = rescorer.rescore(weight, word_penalty or 0.0, _print)
    if weight is None:
        note(f"chose a cautious --weight {chosen:g}; one tuned with --references gains more")


def _print(name: str, text: str) -> None:
    print(f"{printable(name)}\t{printable(' '.join(text.split()))}")


def _show(report: "Report", is_tuned: bool) -> None:
    low, high = (100 * bound for bound in report.gain)
    gain = 100 * (report.before - report.after)
    size = f"{report.length:,} {report.unit}s in {report.utterances:,} utterances"
    note(f"{report.unit} error rate, on {size}")
    note(f"before  {report.before:7.2%}")
    note(f"after   {report.after:7.2%}  a gain of {gain:.2f}; 95% interval {low:.2f} to {high:.2f}")
    note(f"oracle  {report.oracle:7.2%}")
    flags = f"--weight {report.weight:g} --word-penalty {report.word_penalty:g}"
    note(
        f"tuned on this list, so measure on another, with {flags}" if is_tuned else f"with {flags}"
    )
