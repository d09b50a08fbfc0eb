"""From the caller's shapes to a flat batch."""

from torch import Tensor

from fewmax._checks import as_ids, can_read, check_device

REDUCTIONS = ("mean", "sum", "none")


def _check_is_tensor(hidden: object) -> None:
    if not isinstance(hidden, Tensor):
        raise TypeError(f"hidden must be a tensor, not {type(hidden).__name__}")


def flatten_hidden(hidden: Tensor, weight: Tensor) -> Tensor:
    _check_is_tensor(hidden)
    if not hidden.is_floating_point():
        raise TypeError(f"hidden must hold floating-point numbers, not {hidden.dtype}")
    if hidden.dim() == 0 or hidden.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"hidden has shape {tuple(hidden.shape)}; expected (..., {weight.shape[1]})"
        )
    check_device("hidden", hidden, weight)
    return hidden if hidden.dim() == 2 else hidden.reshape(-1, weight.shape[1])


def flatten_target(target: Tensor, hidden: Tensor, ignore_index: int) -> Tensor:
    """(N,), or (N, T) for lists with room for two targets or more."""
    target, shape = as_ids("target", target), hidden.shape[:-1]
    is_list = target.dim() == hidden.dim()
    if (target.shape[:-1] if is_list else target.shape) != shape:
        raise ValueError(
            f"target has shape {tuple(target.shape)}; expected {tuple(shape)}, one class for each "
            "row of hidden, or that with one more dimension for several"
        )
    check_device("target", target, hidden)
    if is_list and target.shape[-1] == 0:
        return target.new_full((shape.numel(),), ignore_index)
    if is_list and target.shape[-1] > 1:
        return target.reshape(-1, target.shape[-1])
    return target if target.dim() == 1 else target.reshape(-1)


def without_padding(hidden: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """`hidden` with zeros for the examples without a target.

    Masking their results is not enough, since a zero gradient times NaN is NaN.
    """
    _check_is_tensor(hidden)
    target = flatten_target(target, hidden, ignore_index)
    if can_read(target) and ignore_index not in target.numpy():
        return hidden
    padding = target == ignore_index
    padding = padding if padding.dim() == 1 else padding.all(1)
    return hidden.masked_fill(padding.view(*hidden.shape[:-1], 1), 0)
