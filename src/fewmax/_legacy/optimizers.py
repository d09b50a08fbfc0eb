"""An optimizer's state of version 1, which did not record the weight decay that idle rows owe."""

import torch
from torch import Tensor


def add_decay_marks(state: dict[str, Tensor], decay_of_a_step: int | Tensor) -> None:
    """The learning rates of the steps so far are unknown, so the saved one stands for them."""
    state["decay"] = torch.zeros_like(state["step"])
    state["last_decay"] = (state["last_step"] - state["step"]) * decay_of_a_step
