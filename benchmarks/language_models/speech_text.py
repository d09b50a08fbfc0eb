"""Prepare text for a language model that rescores a recogniser's English.

    python -m benchmarks.language_models.speech_text DEV_NBEST OUT TEXT...

It spells the TEXTs as LibriSpeech does, and keeps the passages whose words are most like the
recogniser's first choices in DEV_NBEST (`utterance, rank, score, text`), after Moore & Lewis
(2010). It reads no reference. OUT/broad.txt gets most of the text, and OUT/close.txt the nearest.
"""

import argparse
import random
import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numba
import numpy as np

from fewmax.text.reader import read_lines

# The least mean log-ratio of a passage's words, and what it costs to cut a line.
THRESHOLDS = {"broad": -0.55, "close": -0.05}
CUT_COST, MIN_WORDS = 4.0, 4
SPOKEN = {"mr": "mister", "mrs": "missus", "dr": "doctor"}
SMALL = re.findall(
    r"\w+",
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen",
)
TENS = ("", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
# A text without punctuation has "the king s men" and "don t".
CONTRACTION = re.compile(
    r"(?<=[a-z]{2}) (?=s\b)|(?<=[a-z]n) (?=t\b(?! [iv]\b))|(?<=\bi) (?=(?:m|d|ll|ve)\b)"
    r"|(?:(?<=\bhe)|(?<=\bshe)|(?<=\byou)|(?<=\bwe)|(?<=\bthey)) (?=(?:d|ll|ve|re)\b)"
)


def spell_number(number: int) -> str:
    if number < 20:
        return SMALL[number]
    if number < 100:
        return TENS[number // 10] + (f" {SMALL[number % 10]}" if number % 10 else "")
    high, low = divmod(number, 100)
    if number >= 1000 and low >= 10:  # a year
        return f"{spell_number(high)} {spell_number(low)}"
    first = f"{SMALL[high // 10]} thousand" if high % 10 == 0 else f"{spell_number(high)} hundred"
    return first + (f" and {spell_number(low)}" if low else "")


def spoken_lines(path: str) -> list[str]:
    text = "\n".join(read_lines(path)).lower()
    if " . " in text:  # tokenised, as WikiText is: a sentence to a line
        text = re.sub(r"(?m)^ =.*", "", text).replace(" '", "'")
        text = re.sub(r"(?<![a-z])'|'(?![a-z])|[^\w'<>\n]", " ", re.sub(r" [.?!] ", "\n", text))
    elif "'" not in text:
        text = CONTRACTION.sub("'", text)
    text = re.sub(r"\b[1-9][0-9]{0,3}\b(?!')", lambda found: spell_number(int(found[0])), text)
    text = re.sub(r"\b(mrs?|dr)\b", lambda found: SPOKEN[found[0]], text)
    return text.split("\n")


@numba.njit
def best_passages(gains: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Viterbi's choice of the words with the highest total gain, less the cost of the cuts."""
    came_from, kept = np.zeros((len(gains), 2), np.bool_), np.zeros(len(gains), np.bool_)
    for line in range(len(starts) - 1):
        outside = inside = 0.0
        for place in range(starts[line], starts[line + 1]):
            came_from[place, 0] = inside - CUT_COST > outside
            came_from[place, 1] = inside >= outside - CUT_COST
            outside, inside = max(outside, inside - CUT_COST), max(inside, outside - CUT_COST)
            inside += gains[place]
        is_kept = inside > outside
        for place in range(starts[line + 1] - 1, starts[line] - 1, -1):
            kept[place], is_kept = is_kept, came_from[place, int(is_kept)]
    return kept


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nbest")
    parser.add_argument("out", type=Path)
    parser.add_argument("texts", nargs="+")
    arguments = parser.parse_args()
    rows = (line.split("\t") for line in read_lines(arguments.nbest))
    heard = Counter(word for row in rows if row[1] == "1" for word in row[3].split())
    numbers: dict[str, int] = {}
    lines = [
        np.array([numbers.setdefault(word, len(numbers)) for word in line.split()], np.int32)
        for path in arguments.texts
        for line in spoken_lines(path)
    ]
    ids, starts = np.concatenate(lines), np.cumsum([0, *map(len, lines)])
    words = np.array(list(numbers), object)
    expected = np.bincount(ids) * heard.total() / len(ids)
    ratios = np.log((np.array([heard[word] for word in words]) + 1) / (expected + 1))
    ratios[[not re.fullmatch("[a-z']+", word) for word in words]] = -3
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name, threshold in THRESHOLDS.items():
        kept = best_passages(ratios[ids] - threshold, starts)
        edges = np.union1d(starts, np.flatnonzero(np.diff(kept)) + 1).tolist()
        passages = [
            " ".join(words[ids[start:end]])
            for start, end in pairwise(edges)
            if kept[start] and end - start >= MIN_WORDS
        ]
        random.Random(0).shuffle(passages)
        (arguments.out / f"{name}.txt").write_text("\n".join(passages) + "\n", "utf-8")
        print(f"{name}.txt: {len(passages):,} lines, {kept.sum():,} of {len(ids):,} words")


if __name__ == "__main__":
    main()
