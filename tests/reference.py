"""The losses written out one example at a time in float64. No fewmax code computes here."""

import dataclasses

import torch

from fewmax import losses

SAMPLED_LOSSES = [
    losses.NCE(),
    losses.NCE(log_z=1.5),
    losses.NegativeSampling(),
    losses.SampledLogistic(),
    losses.SampledSoftmax(),
    losses.SampledSoftmax(remove_hits=True),
    losses.SampledSoftmax(remove_hits=False),
    losses.SampledSoftmax(z_penalty=0.3),
]
EVERY_LOSS = [
    *SAMPLED_LOSSES,
    losses.NCE(log_z="learned"),
    losses.NCE(log_z="context"),
    losses.Softmax(),
    losses.FullLogistic(),
]


def softplus(x):
    return torch.logaddexp(x, torch.zeros_like(x))


def example_loss(loss, scores, target, ids, log_q, target_log_q, replaces, log_z):
    delta, target_delta = scores[ids] - log_q, scores[target] - target_log_q
    other = ids != target
    if isinstance(loss, losses.NCE):
        return softplus(log_z - target_delta) + softplus(delta - log_z).sum()
    if isinstance(loss, losses.NegativeSampling):
        return softplus(-scores[target]) + softplus(scores[ids]).sum()
    if isinstance(loss, losses.SampledLogistic):
        return softplus(-target_delta) + softplus(delta[other]).sum()
    kept = other.clone() if loss.remove_hits else torch.ones_like(other)
    if replaces is not None and loss.remove_hits is not False:
        kept[replaces] = False
    value = torch.cat([target_delta[None], delta[kept]]).logsumexp(0) - target_delta
    return (
        value + loss.z_penalty * torch.cat([scores[target][None], delta[other]]).logsumexp(0) ** 2
    )


def batch_losses(loss, hidden, weight, bias, target, candidates, log_z=None):
    scores = hidden.double() @ weight.double().T + (0 if bias is None else bias.double())
    ids = candidates.ids.expand(len(target), -1)
    log_q = candidates.log_q.double().expand(len(target), -1)
    kept = torch.ones(ids.shape).bool() if candidates.removed is None else ~candidates.removed
    places = torch.arange(ids.shape[1])
    return torch.stack(
        [
            example_loss(
                loss,
                scores[n],
                target[n],
                ids[n, kept[n]],
                log_q[n, kept[n]],
                candidates.target_log_q[n].double(),
                None if candidates.replaces is None else places[kept[n]] == candidates.replaces[n],
                loss.log_z if log_z is None else log_z[n].double(),
            )
            if target[n] != -100
            else 0 * scores[n, 0]
            for n in range(len(target))
        ]
    )


def excluded_by(candidates, exclude, target):
    ids = candidates.ids.expand(len(target), -1)
    removed = (ids[:, :, None] == exclude[:, None]).any(2) & (ids != target[:, None])
    return dataclasses.replace(candidates, removed=removed)


def assert_near(actual, expected, tolerance=2e-5):
    """Equal to within `tolerance` of the largest expected value, or of 1."""
    actual, expected = (each.detach().to_dense().cpu().double() for each in (actual, expected))
    scale = max(1.0, float(expected.abs().max())) if expected.numel() else 1.0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale)
