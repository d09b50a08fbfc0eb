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
    losses.BlackOut(),
    losses.GBCE(),
    losses.ImportanceSampling(),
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
    if isinstance(loss, losses.GBCE):
        rate = target_log_q.exp()
        beta = rate * (loss.calibration * (1 - 1 / rate) + 1 / rate)  # as the paper writes it
        return beta * softplus(-scores[target]) + softplus(scores[ids][other]).sum()
    if isinstance(loss, losses.ImportanceSampling):
        return torch.cat([scores[target][None], delta[other]]).logsumexp(0) - scores[target]
    kept = other.clone() if loss.remove_hits else torch.ones_like(other)
    if replaces is not None and loss.remove_hits is not False:
        kept[replaces] = False
    members = torch.cat([target_delta[None], delta[kept]])
    value = members.logsumexp(0) - target_delta
    if isinstance(loss, losses.BlackOut):
        before, after = members.logcumsumexp(0)[:-1], members.flip(0).logcumsumexp(0).flip(0)[2:]
        all_but_one = torch.cat([torch.logaddexp(before[:-1], after), before[-1:]])
        return value + (members.logsumexp(0) - all_but_one).sum()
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


def list_losses(loss, hidden, weight, bias, target, candidates, log_z=None):
    """For `target` (N, T): the mean over an example's targets, or all of them as true labels."""
    ids, values = candidates.ids.expand(len(target), -1), []
    removed = torch.zeros(ids.shape).bool() if candidates.removed is None else candidates.removed
    is_multi_label = isinstance(loss, losses.SampledLogistic | losses.GBCE)
    present = target != -100
    for t in range(target.shape[1]):
        mask = removed
        if is_multi_label:  # the noise counts once, with the first target
            is_label = (ids[:, :, None] == target[:, None]).any(2)
            mask = removed | is_label | present[:, :t].any(1, keepdim=True)
        column = dataclasses.replace(
            candidates,
            target_log_q=candidates.target_log_q[:, t],
            replaces=None if candidates.replaces is None else candidates.replaces[:, t],
            removed=mask,
        )
        values.append(batch_losses(loss, hidden, weight, bias, target[:, t], column, log_z))
    return sum(values) / (1 if is_multi_label else present.sum(1).clamp(min=1))


def excluded_by(candidates, exclude, target):
    ids = candidates.ids.expand(len(target), -1)
    removed = (ids[:, :, None] == exclude[:, None]).any(2) & (ids != target[:, None])
    if candidates.removed is not None:
        removed |= candidates.removed
    return dataclasses.replace(candidates, removed=removed)


def assert_near(actual, expected, tolerance=2e-5):
    """Equal to within `tolerance` of the largest expected value, or of 1."""
    actual, expected = (each.detach().to_dense().cpu().double() for each in (actual, expected))
    scale = max(1.0, float(expected.abs().max())) if expected.numel() else 1.0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale)
