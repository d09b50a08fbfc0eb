"""Open a model for a command, and say what its user should know."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fewmax import lm
from fewmax.cli.output import note, printable

if TYPE_CHECKING:
    from fewmax.lm.scoring.network_scorer import NetworkScorer
    from fewmax.lm.scoring.numpy_scorer import NumpyScorer
    from fewmax.lm.storage.folder import Description

Folder = Annotated[Path, Argument(metavar="DIR", help="A folder from `fewmax lm train`.")]
Exact = Annotated[bool, Option("--exact", help="Sum over the whole vocabulary in float32.")]
Ids = Annotated[bool, Option("--ids", help="Each line starts with an id, as in Kaldi's text.")]
Verbatim = Annotated[
    bool,
    Option(
        "--verbatim",
        help="Take the text as it is: keep its letter case, and skip the checks of its content.",
    ),
]


def open_scorer(
    folder: Path, description: "Description", exact: bool, self_normalized: bool, device: str
) -> "NumpyScorer | NetworkScorer":
    from fewmax.lm.scoring import numpy_scorer

    uses_numpy = not exact and device in ("auto", "cpu")
    if uses_numpy and (scorer := numpy_scorer.open_scorer(folder, description, self_normalized)):
        return scorer
    from fewmax._app.devices import resolve_device
    from fewmax.lm.model import load_network
    from fewmax.lm.scoring.network_scorer import NetworkScorer

    network = load_network(folder, description).to(resolve_device(device))
    loss = description.settings.loss
    return NetworkScorer(network, loss, exact=exact, self_normalized=self_normalized)


def describe(folder: Path) -> "Description":
    """Read the settings before torch is imported, so that a wrong folder fails fast."""
    from fewmax.lm.storage.folder import read_description

    description = read_description(folder)
    if (record := description.record) and not record.finished:
        which = f"epoch {record.best_epoch}" if record.best else f"step {record.step:,}"
        note(f"This model is from {which} of an unfinished run, which --resume goes on with.")
    return description


def load(folder: Path, device: str, text: str = "") -> "lm.LanguageModel":
    describe(folder)
    model = lm.load(folder, device=device)
    if unknown := model.unknown_words(text):
        note(f"not in the vocabulary, so read as <unk>: {printable(' '.join(unknown))}")
    return model
