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
