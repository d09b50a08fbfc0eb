"""Numba kernels in `cpu/`, Triton kernels in `gpu/`, and the choice between them in `backends`.

Nothing is imported here, since text and word vectors use kernels without torch.
"""
