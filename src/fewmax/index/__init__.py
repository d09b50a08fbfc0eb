"""Approximate top-k: faiss makes a shortlist, which the head's own rows then score."""

from fewmax.index.index import Index

__all__ = ["Index"]
