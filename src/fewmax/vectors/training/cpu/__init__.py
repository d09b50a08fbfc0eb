"""Training on a CPU: the trainer, and its Numba kernels."""
