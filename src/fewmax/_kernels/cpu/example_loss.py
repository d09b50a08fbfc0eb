"""One example's loss, and its gradient with respect to the scores.

`fewmax.losses` has the definitions. With x for a score less its log Q:

    logistic    β·softplus(−x_t) + Σ softplus(x_j)  ∂/∂x_j = σ(x_j)    ∂/∂x_t = −β·σ(−x_t)
    softmax     logsumexp(x_t, x_j…) − x_t          ∂/∂x_j = p_j       ∂/∂x_t = −Σ p_j
    z penalty   λ·L², L = logsumexp(s_t, x_j…)      ∂/∂x_j = 2λL·p′_j  ∂/∂s_t = 2λL·(1 − Σ p′_j)

BlackOut sets the highest negative m apart, since 1 − p_m may round to 0. With p′ for the softmax
without m, g = x_m − logsumexp(the rest), r_j = p_j / (1 − p_j) ≤ 1, and R = Σ r_j over j ≠ m:

    −log p′_t + 2·softplus(g) + Σ log(1 + r_j)      ∂/∂x_j = (2 − R)·p_j + r_j − p′_j
                                                    ∂/∂x_m = (2 − R)·p_m

Label smoothing scales the target's term by β, and adds each candidate's by its share a_j:

    logistic    Σ a_j·softplus(−x_j)                ∂/∂x_j = −a_j·σ(−x_j)
    softmax     Σ a_j·(logsumexp(x…) − x_j)         ∂/∂x_j = softmax(x)_j·Σ a − a_j

A removed candidate has x = −∞, which gives no loss and no gradient.
"""

import numpy as np

from fewmax._kernels.cpu.jit import Floats, Ints, helper
from fewmax._kernels.cpu.vector import (
    add_scaled,
    exp_nonpositive,
    f32,
    largest,
    log1p_unit,
    use_widest_vectors,
)
from fewmax._kernels.formula import Formula


@helper
def _softplus_and_sigmoid(x: f32) -> tuple[f32, f32]:
    small = exp_nonpositive(-abs(x))
    softplus = (x if x > f32(0) else f32(0)) + log1p_unit(small)
    return softplus, (f32(1) if x > f32(0) else small) / (f32(1) + small)


@helper
def _logistic(positive: f32, weight: f32, noise: Floats) -> tuple[f32, f32]:
    """The loss and ∂/∂positive. `noise` becomes its own gradient."""
    use_widest_vectors()
    loss, miss = _softplus_and_sigmoid(-positive)
    loss *= weight
    for j in range(len(noise)):
        softplus, noise[j] = _softplus_and_sigmoid(noise[j])
        loss += softplus
    return loss, -weight * miss


@helper
def _softmax(positive: f32, noise: Floats) -> tuple[f32, f32]:
    """The loss and ∂/∂positive. `noise` becomes its own gradient."""
    use_widest_vectors()
    peak = largest(positive, noise)
    noise_total = f32(0)
    for j in range(len(noise)):
        noise[j] = exp_nonpositive(noise[j] - peak)
        noise_total += noise[j]
    margin = peak - positive
    total = noise_total + exp_nonpositive(-margin)
    scale = f32(1) / total
    for j in range(len(noise)):
        noise[j] *= scale
    loss = np.log1p(noise_total) if margin == 0 else margin + np.log(total)
    return loss, -noise_total * scale


@helper
def _blackout(positive: f32, noise: Floats) -> tuple[f32, f32]:
    """The loss and ∂/∂positive. `noise` becomes its own gradient."""
    top, best = largest(f32(-np.inf), noise), 0
    while best < len(noise) - 1 and noise[best] != top:
        best += 1
    top, noise[best] = noise[best], -np.inf
    loss, _ = _softmax(positive, noise)
    gap = (top - positive) - loss
    softplus, top_share = _softplus_and_sigmoid(gap)
    _, rest_share = _softplus_and_sigmoid(-gap)
    loss, factor = loss + f32(2) * softplus, f32(2)
    for j in range(len(noise)):
        odds = rest_share * noise[j] / (f32(1) - rest_share * noise[j])
        loss += log1p_unit(odds)
        factor -= odds
    total = factor * top_share
    for j in range(len(noise)):
        share = rest_share * noise[j]
        noise[j] = factor * share + share / (f32(1) - share) - noise[j]
        total += noise[j]
    noise[best] = factor * top_share
    return loss, -total


@helper
def smoothing_loss(formula: Formula, shares: Floats, noise: Floats, grads: Floats) -> f32:
    """The candidates' terms as targets. `grads` gets their gradient by `noise`."""
    use_widest_vectors()
    loss, total, mass, removed = f32(0), f32(0), f32(0), f32(-np.inf)
    if not formula.softmax:
        for j in range(len(noise)):
            softplus, miss = _softplus_and_sigmoid(-noise[j])
            loss += f32(0) if noise[j] == removed else shares[j] * softplus
            grads[j] = f32(0) if noise[j] == removed else -shares[j] * miss
        return loss
    peak = largest(f32(-3e38), noise)
    for j in range(len(noise)):
        grads[j] = exp_nonpositive(noise[j] - peak)
        total += grads[j]
        mass += f32(0) if noise[j] == removed else shares[j]
        loss += f32(0) if noise[j] == removed else shares[j] * (peak - noise[j])
    total = max(total, f32(1))  # it is less only if every candidate is removed
    scale = mass / total
    for j in range(len(noise)):
        grads[j] = f32(0) if noise[j] == removed else scale * grads[j] - shares[j]
    return loss + mass * np.log(total)


@helper
def _without_hits(result: Floats, noise: Floats, ids: Ints, target: int) -> None:
    for j in range(len(noise)):
        result[j] = f32(-np.inf) if ids[j] == target else noise[j]


@helper
def example_loss(
    formula: Formula,
    options: object,
    target_score: f32,
    target_log_q: f32,
    target_weight: f32,
    target: int,
    replaces: int,
    noise: Floats,
    ids: Ints,
    scratch: Floats,
) -> tuple[f32, f32]:
    """The loss and its derivative by `target_score`.

    `noise` holds the candidates' scores less their log Q, and becomes their gradient.
    `replaces` is the position that the target stands in for, or −1.
    Where `options` is None, BlackOut and the z penalty are not compiled.
    """
    if options is not None:  # noqa: SIM102  Numba drops the branch only for a bare test
        if formula.z_penalty:
            _without_hits(scratch, noise, ids, target)
    if formula.removes_hits:
        _without_hits(noise, noise, ids, target)
    if replaces >= 0:
        noise[replaces] = -np.inf
    if not formula.softmax:
        return _logistic(target_score - target_log_q, target_weight, noise)
    if options is not None:  # noqa: SIM102
        if formula.blackout and len(noise):
            return _blackout(target_score - target_log_q, noise)
    loss, grad = _softmax(target_score - target_log_q, noise)
    if target_weight != 1:
        loss, grad = target_weight * loss, target_weight * grad
        for j in range(len(noise)):
            noise[j] *= target_weight
    if options is not None:  # noqa: SIM102
        if formula.z_penalty:
            excess, excess_grad = _softmax(target_score, scratch)
            log_z = target_score + excess
            pull = f32(2 * formula.z_penalty) * log_z
            add_scaled(noise, pull, scratch)
            return loss + f32(0.5) * pull * log_z, grad + pull * (f32(1) + excess_grad)
    return loss, grad
