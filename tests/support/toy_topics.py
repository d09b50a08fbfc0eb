"""A text whose lines each keep to one topic, so that a word's neighbours are known."""

import random

TOPICS, WORDS = 8, 6


def lines(count, length=10):
    choose = random.Random(0)
    for _ in range(count):
        topic = choose.randrange(TOPICS)
        yield [f"t{topic}w{choose.randrange(WORDS)}" for _ in range(length)]


def knows_the_topics(model):
    """Whether each word's nearest are the rest of its topic."""
    return len(model) == TOPICS * WORDS and all(
        other[:2] == word[:2] for word in model for other, _ in model.near(word, top=WORDS - 1)
    )
