"""Score lines that begin alike, such as an n-best list's, with each distinct prefix run once."""

from typing import Protocol, TypeVar

import numpy as np

from fewmax._app.activity import tracked
from fewmax.lm.scoring.beam import Beam
from fewmax.lm.scoring.lines import Floats, Rows, line_bounds
from fewmax.text.vocabulary import Ids

States = TypeVar("States")


class Stepper(Protocol[States]):
    """A model that takes one token at a time. `rows` are indices into `states`, in rising order."""

    lines_at_once: int

    def score(self, states: States, rows: Rows, tokens: Rows) -> Floats:
        """The log-probability of each token after the state in its row."""

    def advance(self, states: States, rows: Rows, tokens: Rows) -> States:
        """The state after each of those tokens."""


def score_prefixes(
    stepper: Stepper[States], start: States, end_id: int, ids: Ids, beam: Beam | None = None
) -> Floats:
    """A `lines.IdScorer`. It walks the lines' prefix tree, a level at a time.

    `start` holds one state, that of an empty line. Tokens score 0 once the `beam` has dropped
    their line, or all its rivals.
    """
    starts, size = line_bounds(ids, end_id)[:-1], int(ids.max()) + 1
    scores = np.zeros(len(ids) - 1, np.float32)
    for first in tracked("scoring", range(0, len(starts), stepper.lines_at_once)):
        places = starts[first : first + stepper.lines_at_once]
        states, nodes, lines = start, np.zeros(len(places), np.intp), first + np.arange(len(places))
        while True:
            edges, edge_of_line = np.unique(nodes * size + ids[places + 1], return_inverse=True)
            rows, tokens = np.divmod(edges, size)
            scores[places] = stepper.score(states, rows, tokens)[edge_of_line]
            is_open = ids[places + 1] != end_id
            if beam:
                is_open &= beam.undecided(lines, places, scores[places])
            if not is_open.any():
                break
            goes_on = np.bincount(edge_of_line[is_open], minlength=len(edges)) > 0
            states = stepper.advance(states, rows[goes_on], tokens[goes_on])
            nodes = (goes_on.cumsum() - 1)[edge_of_line[is_open]]
            lines, places = lines[is_open], places[is_open] + 1
    return scores
