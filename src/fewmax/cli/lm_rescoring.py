"""`fewmax lm rescore`."""

import functools
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fewmax._errors import InputError
from fewmax.cli.lm_models import Exact, Folder, describe, load_for_scoring
from fewmax.cli.options import Device, Encoding
from fewmax.cli.output import note, printable
from fewmax.text.reader import STANDARD_INPUT

if TYPE_CHECKING:
    from fewmax.lm.rescoring.rescorer import Report, Rescorer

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
        float | None, Option(help=f"The factor on the model's log-probability. {TUNED} 0.3.")
    ] = None,
    word_penalty: Annotated[
        float | None, Option(help=f"Subtracted for each word; below 0, a bonus. {TUNED} 0.")
    ] = None,
    references: Annotated[
        str | None,
        Option(metavar="FILE", help="Lines of an id and the true words, for the word error rate."),
    ] = None,
    acoustic_scale: Annotated[
        float | None, Option(help="The factor on Kaldi's acoustic cost. [default: 0.1]")
    ] = None,
    fold_case: Annotated[
        bool, Option("--fold-case", help="Score the hypotheses in the model's letter case.")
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
    from fewmax.lm.rescoring import rescorer
    from fewmax.lm.rescoring.lists import read_nbest

    numbers = {"weight": weight, "word-penalty": word_penalty, "acoustic-scale": acoustic_scale}
    for flag, value in numbers.items():
        if value is not None and not abs(value) < 1e100:
            raise InputError(f"--{flag} must be a finite number; got {value}")
    if acoustic_scale is not None and acoustic_scale <= 0:
        raise InputError(f"--acoustic-scale must be above 0; got {acoustic_scale}")
    if beam is not None and not beam >= 0:
        raise InputError(f"--beam must be 0 or more; got {beam}")
    if nbest == references == STANDARD_INPUT:
        raise InputError("the list and --references cannot both be standard input")
    utterances = read_nbest(nbest, encoding, acoustic_scale)
    chooser = _open(folder, exact, device, fold_case, beam)
    if references is not None:
        report = chooser.measure(utterances, references, encoding, weight, word_penalty, _print)
        _show(report, is_tuned=weight is None or word_penalty is None)
        return
    if weight is None:
        note(
            f"Using --weight {rescorer.WEIGHT}. With --references, it is tuned to your first pass."
        )
        weight = rescorer.WEIGHT
    chooser.rescore(utterances, weight, word_penalty or 0.0, _print)


def _open(
    folder: Path, exact: bool, device: str, fold_case: bool, beam: float | None
) -> "Rescorer":
    from fewmax.lm.rescoring.rescorer import BEAM, Rescorer
    from fewmax.lm.scoring import numpy_scorer
    from fewmax.lm.scoring.prefixes import score_prefixes

    description = describe(folder)
    vocabulary, settings = description.vocabulary, description.settings
    if not exact and numpy_scorer.supports(settings, device):
        score_ids = numpy_scorer.NumpyScorer(folder, description).score_prefixes
    else:
        from fewmax.lm.scoring.decoding import NetworkStepper

        model = load_for_scoring(folder, exact, device)
        stepper = NetworkStepper(model._network, exact or not model.self_normalized)
        score_ids = functools.partial(score_prefixes, stepper, vocabulary.end_id)
    if beam is None:  # one character or piece in common says too little about the rest
        beam = math.inf if exact or vocabulary.subwords or settings.tokenizer == "chars" else BEAM
    return Rescorer(
        vocabulary, vocabulary.tokenizer(settings.tokenizer), score_ids, fold_case, beam
    )


def _print(name: str, text: str) -> None:
    print(f"{printable(name)}\t{printable(' '.join(text.split()))}")


def _show(report: "Report", is_tuned: bool) -> None:
    low, high = (100 * bound for bound in report.gain)
    gain = 100 * (report.before - report.after)
    note(f"word error rate, on {report.words:,} words in {report.utterances:,} utterances")
    note(f"before  {report.before:7.2%}")
    note(f"after   {report.after:7.2%}  a gain of {gain:.2f}; 95% interval {low:.2f} to {high:.2f}")
    note(f"oracle  {report.oracle:7.2%}")
    flags = f"--weight {report.weight:g} --word-penalty {report.word_penalty:g}"
    note(
        f"tuned on this list, so measure on another, with {flags}" if is_tuned else f"with {flags}"
    )
