"""word2vec's loss and gradients in float64, one example at a time."""

from types import SimpleNamespace

import numpy as np
from scipy.special import expit


def gradients(inputs, outputs, words, lines, reaches, noise, samples, is_cbow, offsets):
    """Negatives are the distribution `noise` itself. Negative `words` are line ends.

    As in word2vec's CBOW, each word of a context gets the whole gradient of their mean.
    """
    result = SimpleNamespace(loss=0, examples=0, tables=np.zeros((2, *inputs.shape)))
    places = np.arange(len(words))
    for centre in places[words >= 0]:
        is_near = (places != centre) & (abs(places - centre) <= reaches[centre])
        context = words[is_near & (lines == lines[centre]) & (words >= 0)]
        for group in [context] if is_cbow and len(context) else context[:, None]:
            hidden, target = inputs[group].mean(0), words[centre]
            scores = outputs @ hidden + (0 if offsets is None else offsets)
            result.loss += np.logaddexp(0, -scores[target])
            result.loss += samples * noise @ np.logaddexp(0, scores)
            result.examples += 1
            slopes = samples * noise * expit(scores)
            slopes[target] -= expit(-scores[target])
            np.add.at(result.tables[0], group, slopes @ outputs)
            result.tables[1] += np.outer(slopes, hidden)
    return result


def bucket_list(word, shortest, longest, buckets):
    """fastText's n-grams of a word, by characters, and its FNV-1a over signed bytes."""
    text, found = f"<{word}>", []
    for length in range(shortest, longest + 1):
        for start in range(length == 1, len(text) - length + (length > 1)):
            code = 2166136261
            for byte in np.frombuffer(text[start : start + length].encode(), np.int8).tolist():
                code = (code ^ byte) * 16777619 % 2**32
            found.append(code % buckets)
    return found


def swept(sharing, table, changes, order, overlaps, direction):
    """The rows and the words' vectors after a sweep, from dense matrices."""
    shares, steps = np.zeros((2, len(changes), len(table)))
    owners = np.repeat(np.arange(len(changes)), np.diff(sharing.starts))
    shares[owners, sharing.rows], steps[owners, sharing.rows] = sharing.shares, sharing.steps
    new, along = table.astype(float), np.outer(direction, direction)
    for word in order[changes[order].any(axis=1)]:
        undone = overlaps[word, 0] * along + overlaps[word, 1] * (np.eye(len(along)) - along)
        change = (2 - overlaps[word, 0]) * changes[word]
        new += np.outer(steps[word], change - undone @ (shares[word] @ (new - table)))
    return new, shares @ new
