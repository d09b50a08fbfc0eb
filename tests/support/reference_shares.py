"""An unknown word's share of `<unk>`, from a model's folder with none of fewmax's code."""

import json
import math
from collections import Counter
from itertools import pairwise


def log_share(folder, word):
    """0 for a word of the vocabulary."""
    known = set(json.loads((folder / "vocabulary.json").read_bytes())["tokens"]) - {"<unk>"}
    if word in known:
        return 0.0
    pairs = Counter(pair for each in known - {"\n"} for pair in pairwise(f"\n{each}\n".encode()))
    firsts = Counter(first for first, _ in pairs.elements())
    spelling = pairwise(f"\n{word}\n".encode())
    spelled = sum(math.log((pairs[a, b] + 0.1) / (firsts[a] + 25.6)) for a, b in spelling)
    return min(0 if word == "<unk>" else spelled, math.log(1e-7))
