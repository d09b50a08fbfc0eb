"""From an n-best list to each utterance's best hypothesis."""

import json
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from fewmax._app.activity import doing
from fewmax._errors import InputError
from fewmax.lm.rescoring.choice import Hypotheses, cautious_weight, tune
from fewmax.lm.rescoring.lists import Utterance
from fewmax.lm.rescoring.references import References
from fewmax.lm.rescoring.word_error import characters_of, choose_units, gain_interval, word_errors
from fewmax.lm.scoring.beam import Beam
from fewmax.lm.scoring.lines import Floats, TextScorer
from fewmax.lm.spelling import Spelling, has_one_case, join_pieces, refuse_unknown_text
from fewmax.text.reader import Source
from fewmax.text.tokenizers import Tokenizer
from fewmax.text.vocabulary import Ids, Vocabulary

BEAM = 4.0
MIN_WEIGHT = 1e-9  # for a beam, which divides by it
CHARACTERS_AT_ONCE = 1 << 21
SAMPLE_LINES = 2000

Emit = Callable[[str, str], object]  # gets an utterance's id and its best hypothesis
TreeScorer = Callable[[Ids, Beam | None], Floats]  # as `prefixes.score_prefixes`


@dataclass(frozen=True, kw_only=True)
class Report:
    """Error rates as fractions of the references' `length`. `gain` bounds `before - after`."""

    utterances: int
    unit: str
    length: int
    before: float
    after: float
    oracle: float
    gain: tuple[float, float]
    weight: float
    word_penalty: float


class Rescorer:
    """Scores one list. Its opening decides how all of it is read.

    Args:
        fold_case: read each word in the model's likeliest letter case. A list that has only one
            case is always read so.
        beam: the width of a `Beam`, which acts where the weight and the penalty are known.
    """

    def __init__(
        self,
        utterances: Iterable[Utterance],
        vocabulary: Vocabulary,
        tokenizer: Tokenizer,
        score_ids: TreeScorer,
        fold_case: bool = False,
        beam: float = math.inf,
    ) -> None:
        self._tokenizer, self._beam = tokenizer, beam
        self._scorer, self._score_ids = TextScorer(tokenizer, vocabulary), score_ids
        batches = _batches(utterances)
        if not (first := next(batches, None)):
            raise InputError("the list has no hypotheses")
        self._batches = chain([first], batches)
        texts = _texts(first)
        sample = texts[:: -(-len(texts) // SAMPLE_LINES)]
        self._has_one_case = has_one_case(" ".join(sample))
        self._units_of = choose_units(" ".join(sample))
        self._spelling = Spelling(
            tokenizer, vocabulary, respaces=True, restores_case=fold_case or self._has_one_case
        )
        tokens = chain.from_iterable(tokenizer.split_all(list(map(self._spelling, sample))))
        remedy = "The model can choose only among words of its own language, and not among ids"
        refuse_unknown_text("the hypotheses", Counter(tokens), vocabulary, remedy)

    def rescore(self, weight: float | None, penalty: float, emit: Emit) -> float:
        """Choose batch by batch, and return the weight. If it is None, the first batch sets it."""
        for batch in self._batches:
            hypotheses, texts = self.score(batch, weight, penalty), _texts(batch)
            weight = cautious_weight(hypotheses) if weight is None else weight
            for utterance, best in zip(batch, hypotheses.best(weight, penalty), strict=True):
                emit(utterance.name, self._spelling.whole_words(texts[best]))
        assert weight is not None
        return weight

    def measure(
        self, source: Source, encoding: str, weight: float | None, penalty: float | None, emit: Emit
    ) -> Report:
        """Count errors, and tune a weight or penalty that is None. Texts wait on disk."""
        references, ignores_case = None, self._has_one_case
        parts, errors, lengths = list[Hypotheses](), list[int](), list[int]()

        def units(text: str) -> list[str]:
            return self._units_of(join_pieces(text.lower() if ignores_case else text))

        with tempfile.TemporaryFile("w+", encoding="ascii", prefix="fewmax-") as waiting:
            for batch in self._batches:
                references = references or References(source, encoding, batch[0].name)
                truths = [references.take(utterance.name) for utterance in batch]
                ignores_case |= not parts and has_one_case(" ".join(truths))
                for utterance, truth in zip(batch, map(units, truths), strict=True):
                    errors += word_errors(truth, list(map(units, utterance.texts)))
                    lengths.append(len(truth))
                    waiting.write(json.dumps([utterance.name, utterance.texts]) + "\n")
                parts.append(self.score(batch, weight, penalty))
            assert references is not None
            if not sum(lengths):
                raise InputError(f"{references.name} has no words for these utterances")
            deleted = [len(units(text)) for text in references.rest()]
            whole, all_errors = _concatenate(parts), np.array(errors, np.float64)
            with doing("tuning the weights"):
                weight, penalty = tune(whole, all_errors, weight, penalty)
            best = whole.best(weight, penalty)
            waiting.seek(0)
            for line, rank in zip(waiting, best - whole.starts, strict=True):
                name, texts = json.loads(line)
                emit(name, self._spelling.whole_words(texts[rank]))
        fewest = np.minimum.reduceat(all_errors, whole.starts)
        before, after, oracle, sizes = (
            np.append(counts, deleted)
            for counts in (all_errors[whole.starts], all_errors[best], fewest, lengths)
        )
        return Report(
            utterances=len(sizes),
            unit="character" if self._units_of is characters_of else "word",
            length=int(sizes.sum()),
            before=before.sum() / sizes.sum(),
            after=after.sum() / sizes.sum(),
            oracle=oracle.sum() / sizes.sum(),
            gain=gain_interval(before - after, sizes),
            weight=weight,
            word_penalty=penalty,
        )

    def score(
        self, batch: list[Utterance], weight: float | None = None, penalty: float | None = None
    ) -> Hypotheses:
        """Given a weight and a penalty, hypotheses that the beam drops under them score −∞."""
        texts, sizes = _texts(batch), [len(utterance.texts) for utterance in batch]
        split = self._tokenizer.split_all(list(map(self._spelling, texts)))
        ids, shares, bounds = self._scorer.encode_lines(split)
        first_pass = np.fromiter(chain.from_iterable(entry.scores for entry in batch), np.float64)
        words = np.array([len(self._units_of(join_pieces(text))) for text in texts], np.float64)
        scores, beam = np.add.reduceat(shares, bounds[:-1]), None
        if weight and penalty is not None and weight > MIN_WEIGHT and self._beam < math.inf:
            offsets = scores + (first_pass - penalty * words) / weight
            beam = Beam(ids, bounds, np.arange(len(batch)).repeat(sizes), offsets, self._beam)
        scores += np.add.reduceat(self._score_ids(ids, beam), bounds[:-1], dtype=np.float64)
        if beam:
            scores[beam.is_dropped] = -math.inf
        starts = np.cumsum([0, *sizes[:-1]])
        return Hypotheses(first_pass=first_pass, model=scores, words=words, starts=starts)


def _texts(batch: list[Utterance]) -> list[str]:
    return [text for utterance in batch for text in utterance.texts]


def _batches(utterances: Iterable[Utterance]) -> Iterator[list[Utterance]]:
    batch, size = [], 0
    for utterance in utterances:
        batch.append(utterance)
        size += sum(map(len, utterance.texts)) + 16 * len(utterance.texts)  # empty ones cost too
        if size >= CHARACTERS_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _concatenate(parts: list[Hypotheses]) -> Hypotheses:
    sizes = np.concatenate([np.diff(part.starts, append=len(part.model)) for part in parts])
    return Hypotheses(
        first_pass=np.concatenate([part.first_pass for part in parts]),
        model=np.concatenate([part.model for part in parts]),
        words=np.concatenate([part.words for part in parts]),
        starts=sizes.cumsum() - sizes,
    )
