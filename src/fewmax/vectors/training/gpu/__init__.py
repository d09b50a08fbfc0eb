"""Training on a GPU: the trainer, and its Triton kernels. Only this package imports torch."""
