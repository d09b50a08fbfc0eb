"""Open a model for a command, and say what its user should know."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fewmax import lm
from fewmax.cli.output import note, printable

if TYPE_CHECKING:
    from fewmax.lm.storage.folder import Description

Folder = Annotated[Path, Argument(metavar="DIR", help="A folder from `fewmax lm train`.")]
Exact = Annotated[bool, Option("--exact", help="Sum over the whole vocabulary.")]


def load_for_scoring(folder: Path, exact: bool, device: str) -> "lm.LanguageModel":
    model = lm.load(folder, device=device)
    if not exact and not model.self_normalized:
        note(
            f"A model trained with --loss {model.settings.loss} does not normalise itself, so "
            "these scores are computed exactly, which is slower."
        )
    return model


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
