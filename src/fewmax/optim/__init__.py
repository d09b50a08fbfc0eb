"""Optimizers and clipping for dense and row-sparse gradients together."""

from fewmax.optim.adamw import AdamW
from fewmax.optim.clip import clip_grad_norm_
from fewmax.optim.row_adagrad import RowAdagrad
from fewmax.optim.row_adam import RowAdam

__all__ = ["AdamW", "RowAdagrad", "RowAdam", "clip_grad_norm_"]
