"""TensorFlow's candidate sampling, under its names and with its semantics, on torch tensors.

It is for code and models that move over. `fewmax.Head` with a stratified sampler is faster, and
free of the bias that sampling without replacement leaves.
"""

from fewmax.tf_compat.candidate_samplers import (
    all_candidate_sampler,
    fixed_unigram_candidate_sampler,
    learned_unigram_candidate_sampler,
    log_uniform_candidate_sampler,
    uniform_candidate_sampler,
)
from fewmax.tf_compat.sampled_losses import compute_accidental_hits, nce_loss, sampled_softmax_loss

__all__ = [
    "all_candidate_sampler",
    "compute_accidental_hits",
    "fixed_unigram_candidate_sampler",
    "learned_unigram_candidate_sampler",
    "log_uniform_candidate_sampler",
    "nce_loss",
    "sampled_softmax_loss",
    "uniform_candidate_sampler",
]
