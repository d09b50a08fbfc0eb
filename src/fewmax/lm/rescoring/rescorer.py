"""From an n-best list to each utterance's best hypothesis."""

import json
import math
import re
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from fewmax._app.activity import doing
from fewmax._errors import InputError, option
from fewmax.lm.rescoring.choice import Hypotheses, tune
from fewmax.lm.rescoring.lists import Utterance
from fewmax.lm.rescoring.word_error import References, gain_interval, word_errors, words_of
from fewmax.lm.scoring.beam import Beam
from fewmax.lm.scoring.lines import TextScorer
from fewmax.text.reader import Source
from fewmax.text.tokenizers import Characters, Jieba, Tokenizer, close_up
from fewmax.text.vocabulary import Ids, Vocabulary

WEIGHT, BEAM = 0.3, 4.0
MIN_WEIGHT = 1e-9  # for a beam, which divides by it
CHARACTERS_AT_ONCE = 1 << 21
SAMPLE_TOKENS, SAMPLE_LINES, MIN_LETTERS = 5000, 2000, 200
MIN_SPACE_SHARE = 0.1  # of the characters of a text that has spaces between its words
_MARK = re.compile(r"[<\[{]\S*[>\]}]")

Emit = Callable[[str, str], object]  # gets an utterance's id and its best hypothesis
TreeScorer = Callable[[Ids, Beam | None], NDArray[np.float32]]  # as `prefixes.score_prefixes`


@dataclass(frozen=True, kw_only=True)
class Report:
    """Word error rates as fractions. `gain` bounds `before - after`."""

    utterances: int
    words: int
    before: float
    after: float
    oracle: float
    gain: tuple[float, float]
    weight: float
    word_penalty: float


class Rescorer:
    """With `fold_case`, the model reads the hypotheses in the letter case of its own text.

    `beam` is the width of a `Beam`, which acts where the weight and the penalty are known.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        tokenizer: Tokenizer,
        score_ids: TreeScorer,
        fold_case: bool = False,
        beam: float = math.inf,
    ) -> None:
        self._tokenizer, self._unknown_id, self._beam = tokenizer, vocabulary.unknown_id, beam
        self._scorer, self._score_ids = TextScorer(tokenizer, vocabulary), score_ids
        totals = np.cumsum(vocabulary.counts, dtype=np.float64)
        usual = totals.searchsorted((np.arange(SAMPLE_TOKENS) + 0.5) * totals[-1] / SAMPLE_TOKENS)
        sample = [vocabulary.tokens[index] for index in usual]
        self._case = _case_of(tokenizer.join(sample))
        # Recognisers put spaces between Chinese words or characters, which such a model never saw.
        self._closes_up = isinstance(tokenizer, Jieba) or (
            isinstance(tokenizer, Characters) and sample.count(" ") < MIN_SPACE_SHARE * len(sample)
        )
        if fold_case and self._case == "mixed":
            raise InputError(f"{option('fold_case', True)} needs a model of one letter case")
        fold = str.upper if self._case == "upper" else str.lower
        self._fold = fold if fold_case else None

    def rescore(
        self, utterances: Iterable[Utterance], weight: float, penalty: float, emit: Emit
    ) -> None:
        """It holds one batch at a time."""
        for batch, texts, hypotheses in self.scored(utterances, weight, penalty):
            for utterance, best in zip(batch, hypotheses.best(weight, penalty), strict=True):
                emit(utterance.name, texts[best])

    def measure(
        self,
        utterances: Iterable[Utterance],
        source: Source,
        encoding: str,
        weight: float | None,
        penalty: float | None,
        emit: Emit,
    ) -> Report:
        """Also tune what is None. The texts wait in a temporary file until that is done."""
        references, errors, lengths = None, [], []
        parts: list[Hypotheses] = []
        with tempfile.TemporaryFile("w+", encoding="ascii", prefix="fewmax-") as waiting:
            for batch, texts, hypotheses in self.scored(utterances, weight, penalty):
                if references is None:
                    references = References(source, encoding, batch[0].name)
                truths = [references.take(utterance.name) for utterance in batch]
                if not parts:
                    _compare_case(texts, _case_of(" ".join(truths[:SAMPLE_LINES])), "references")
                found = []
                for utterance, truth in zip(batch, map(words_of, truths), strict=True):
                    found += word_errors(truth, list(map(words_of, utterance.texts)))
                    lengths.append(len(truth))
                    waiting.write(json.dumps(utterance[:2]) + "\n")
                parts.append(hypotheses)
                errors.append(np.array(found, np.float64))
            assert references is not None
            if not sum(lengths):
                raise InputError(f"{references.name} has no words for these utterances")
            if len(references):
                left_out = f"{len(references):,} utterances of {references.name}"
                warnings.warn(f"{left_out} have no hypotheses, and do not count", stacklevel=2)
            whole, all_errors = _concatenate(parts), np.concatenate(errors)
            with doing("tuning the weights"):
                weight, penalty = tune(whole, all_errors, weight, penalty)
            best = whole.best(weight, penalty)
            waiting.seek(0)
            for (name, texts), rank in zip(
                map(json.loads, waiting), best - whole.starts, strict=True
            ):
                emit(name, texts[rank])
        before, after, words = all_errors[whole.starts], all_errors[best], sum(lengths)
        return Report(
            utterances=len(lengths),
            words=words,
            before=before.sum() / words,
            after=after.sum() / words,
            oracle=np.minimum.reduceat(all_errors, whole.starts).sum() / words,
            gain=gain_interval(before - after, np.array(lengths, np.float64)),
            weight=weight,
            word_penalty=penalty,
        )

    def scored(
        self, utterances: Iterable[Utterance], weight: float | None, penalty: float | None
    ) -> Iterator[tuple[list[Utterance], list[str], Hypotheses]]:
        """Batches with their texts. Given both numbers, the scores hold for that choice alone."""
        is_first = True
        for batch in _batches(utterances):
            texts = [text for utterance in batch for text in utterance.texts]
            read = list(map(self._fold, texts)) if self._fold else texts
            read = list(map(close_up, read)) if self._closes_up else read
            split = self._tokenizer.split_all(read)
            ids, shares, bounds = self._scorer.encode_lines(split)
            if is_first:
                unknown = np.count_nonzero(ids == self._unknown_id)
                self._point_out_mismatch(read, unknown / max(1, len(shares) - len(texts)))
            is_first = False
            sizes = [len(utterance.texts) for utterance in batch]
            first_pass = np.fromiter(chain.from_iterable(each.scores for each in batch), np.float64)
            are_words = type(self._tokenizer) is Tokenizer and self._tokenizer.drops_sentence_marks
            words = np.fromiter(map(len, split if are_words else map(words_of, texts)), np.float64)
            scores, beam = np.add.reduceat(shares, bounds[:-1]), None
            if weight and penalty is not None and weight > MIN_WEIGHT and self._beam < math.inf:
                leads = scores + (first_pass - penalty * words) / weight
                beam = Beam(ids, bounds, np.arange(len(batch)).repeat(sizes), leads, self._beam)
            scores += np.add.reduceat(self._score_ids(ids, beam), bounds[:-1], dtype=np.float64)
            if beam:
                scores[beam.is_dropped] = -math.inf
            yield batch, texts, Hypotheses(first_pass, scores, words, np.cumsum([0, *sizes[:-1]]))
        if is_first:
            raise InputError("the list has no hypotheses")

    def _point_out_mismatch(self, texts: list[str], unknown_share: float) -> None:
        mend = f"; pass {option('fold_case', True)}" * (self._case != "mixed")
        if not _compare_case(texts, self._case, "model's words", mend) and unknown_share > 0.5:
            warnings.warn(
                f"the model does not know {unknown_share:.0%} of the hypotheses' words. "
                "They must be words of its language, and not ids or subword pieces",
                stacklevel=2,
            )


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
    offsets = np.cumsum([0, *(len(part.model) for part in parts[:-1])])
    return Hypotheses(
        np.concatenate([part.first_pass for part in parts]),
        np.concatenate([part.model for part in parts]),
        np.concatenate([part.words for part in parts]),
        np.concatenate([part.starts + offset for part, offset in zip(parts, offsets, strict=True)]),
    )


def _case_of(text: str) -> str | None:
    """Either lower, upper or mixed, or None for a script without case. Marks do not count."""
    letters = _MARK.sub("", text)
    upper, lower = sum(map(str.isupper, letters)), sum(map(str.islower, letters))
    if 4 * (upper + lower) <= sum(map(str.isalpha, letters)):
        return None
    if min(upper, lower) > 0.005 * (upper + lower):
        return "mixed"
    return "upper" if upper > lower else "lower"


def _compare_case(texts: list[str], expected: str | None, others: str, mend: str = "") -> bool:
    """Warn if the hypotheses are in another letter case."""
    sample = " ".join(texts[:SAMPLE_LINES])
    case = _case_of(sample)
    is_chance = (case, expected) == ("lower", "mixed") and len(sample) < MIN_LETTERS
    if differs := bool(case and expected and case != expected and not is_chance):
        warnings.warn(
            f"the hypotheses are in {case} case, and the {others} in {expected} case{mend}",
            stacklevel=2,
        )
    return differs
