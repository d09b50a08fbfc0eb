"""A sampled loss for Hugging Face language models, in one line."""

from fewmax.hf.patching import patch, unpatch

__all__ = ["patch", "unpatch"]
