"""Training on a GPU: the trainer, and its Triton kernel. Only this package imports torch."""
