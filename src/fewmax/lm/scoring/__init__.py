"""Scores of text under a trained model. Only `inference` and `decoding` import torch."""
