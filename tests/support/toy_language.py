"""A language whose probabilities are known, and which needs memory to predict.

A line is `the noun{a} verb{b} like{a}`, for 8 nouns and 4 verbs, all equally likely.
"""

import math
import random

LINE_LOG_PROBABILITY = -math.log(8 * 4)
PERPLEXITY = math.exp(-LINE_LOG_PROBABILITY / 5)


def text(lines, seed):
    draw = random.Random(seed).randrange
    nouns = [draw(8) for _ in range(lines)]
    return "".join(f"the noun{noun} verb{draw(4)} like{noun}\n" for noun in nouns)
