"""A beam search with a language model: choose one word from each group of alternatives.

    python examples/beam_search.py MODEL "i red|read the hole|whole book"

MODEL is a folder from `fewmax lm train`, with words as its tokens. A recogniser would add its own
score for each alternative to `totals`.
"""

import argparse

import torch

from fewmax import lm


def beam_search(
    model: lm.LanguageModel, groups: list[list[str]], width: int
) -> list[tuple[float, list[str]]]:
    state, scores, lines = model.start(), torch.zeros(1), [[]]
    for words in [*groups, ["</s>"]]:
        totals = scores[:, None] + model.next_scores(state, words).cpu()
        scores, best = totals.flatten().topk(min(width, totals.numel()))
        rows, chosen = (best // len(words)).tolist(), [words[i] for i in best % len(words)]
        _, state = model.step(state[rows], chosen)
        lines = [[*lines[row], word] for row, word in zip(rows, chosen, strict=True)]
    return [(score, line[:-1]) for score, line in zip(scores.tolist(), lines, strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text")
    parser.add_argument("--width", type=int, default=4)
    arguments = parser.parse_args()
    groups = [group.split("|") for group in arguments.text.split()]
    for score, line in beam_search(lm.load(arguments.model), groups, arguments.width):
        print(f"{score:.4f}", *line)
