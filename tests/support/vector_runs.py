"""Short runs of `vectors.train`, whole or interrupted."""

import dataclasses
from pathlib import Path

import pytest

from fewmax import vectors
from fewmax.vectors import Epoch, Progress, Settings, Start
from fewmax.vectors.formats import checkpoint

SMALL = Settings(dim=12, epochs=3, subsample=0)
SAMPLES = Path(__file__).parents[1] / "samples"


def changed(**options):
    return dataclasses.replace(SMALL, **options)


def events_of(text, **options):
    events = []
    vectors.train(text, report=events.append, **options)
    return [[each for each in events if type(each) is kind] for kind in (Start, Progress, Epoch)]


def interrupt(text, out, after=2, settings=SMALL, **options):
    def report(event):
        if isinstance(event, Epoch) and event.epoch == after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        vectors.train(text, out, settings=settings, threads=1, report=report, **options)
    return checkpoint.beside(out)
