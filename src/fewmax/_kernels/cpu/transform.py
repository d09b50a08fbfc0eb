"""`ScoreTransform` for the kernels. The scale and the length of `hidden` are in the queries.

With p for a query's product with a row w, c = p / scale for a target, and ŵ = w / |w|:

    cosine      p / |w|                         ∂/∂w = (G − (G·ŵ)·ŵ) / |w|,  for G = ∂/∂ŵ
    margins     scale·(cos(θ + a) − m)          ∂/∂p = cos a + c·sin a / sin θ
    soft cap    cap·tanh(p / cap)               ∂/∂p = 1 − tanh²
"""

import numpy as np

from fewmax._kernels.cpu.jit import Floats, Ints, Rows, helper
from fewmax._kernels.cpu.threads import parallel
from fewmax._kernels.cpu.vector import (
    dot,
    exp_nonpositive,
    f32,
    prefetch_row,
    use_widest_vectors,
    widened,
)
from fewmax._kernels.formula import MIN_SQUARED_SINE, Curve


@helper
def inverse_length(row: Rows) -> f32:
    """1 for a row of zeros."""
    squares = dot(row, row)
    return f32(1) if squares == 0 else f32(1) / np.sqrt(squares)


@parallel
def through_unit_length(thread: int, threads: int, weight: Rows, rows: Ints, grads: Floats) -> None:
    """Turn the gradients of `weight[rows]` at length 1 into those of the rows themselves."""
    for i in range(thread * len(rows) // threads, (thread + 1) * len(rows) // threads):
        prefetch_row(weight, rows[min(i + 4, len(rows) - 1)])
        row, grad = weight[rows[i]], grads[i]
        inverse = inverse_length(row)
        along = dot(grad, row) * inverse
        for j in range(len(grad)):
            grad[j] = inverse * (grad[j] - along * (inverse * widened(row[j])))


@helper
def _with_margin(curve: Curve, product: f32) -> tuple[f32, f32]:
    """The new product, and its derivative."""
    cosine, derivative = product / curve.scale, 1.0
    if curve.sine == 0 or cosine <= -curve.cosine:
        cosine += curve.cosine - 1
    else:
        squared = 1 - cosine * cosine
        sine = np.sqrt(np.maximum(squared, MIN_SQUARED_SINE))
        derivative = curve.cosine + (squared > MIN_SQUARED_SINE) * curve.sine * cosine / sine
        cosine = cosine * curve.cosine - sine * curve.sine
    return f32(curve.scale * (cosine - curve.margin)), f32(derivative)


@helper
def tanh_and_derivative(x: f32) -> tuple[f32, f32]:
    small, square = exp_nonpositive(f32(-2) * abs(x)), x * x
    inverse = f32(1) / (f32(1) + small)
    # Near 0 a series keeps the digits that 1 − small loses, and a large cap multiplies.
    series = f32(-1 / 3) + square * (f32(2 / 15) + square * f32(-17 / 315))
    far = (f32(1) - small) * (inverse if x > f32(0) else -inverse)
    value = x + x * square * series if square < f32(0.04) else far
    return value, f32(4) * small * inverse * inverse


@helper
def apply_curve(
    curve: Curve, product: f32, target: int, noise: Floats, ids: Ints, derivatives: Floats
) -> f32:
    """The target's new product. `noise` changes in place, and `derivatives` gets all 1 + k."""
    use_widest_vectors()
    others, cap = derivatives[1:], f32(curve.softcap)
    product, derivative = _with_margin(curve, product)
    if cap:
        inverse = f32(1) / cap
        for j in range(len(noise)):
            value, others[j] = tanh_and_derivative(noise[j] * inverse)
            noise[j] = cap * value
        value, factor = tanh_and_derivative(product * inverse)
        product, derivative = cap * value, derivative * factor
    if curve.margin or curve.sine:  # a candidate that equals the target has the margin too
        for j in range(len(noise)):
            noise[j] = product if ids[j] == target else noise[j]
            others[j] = derivative if ids[j] == target else others[j] if cap else f32(1)
    derivatives[0] = derivative
    return product


@helper
def through_curve(target_grad: f32, noise: Floats, derivatives: Floats) -> f32:
    """From the scores' gradients to the products'. The former take the place of `derivatives`."""
    others = derivatives[1:]
    for j in range(len(noise)):
        noise[j], others[j] = noise[j] * others[j], noise[j]
    target_grad, derivatives[0] = target_grad * derivatives[0], target_grad
    return target_grad
