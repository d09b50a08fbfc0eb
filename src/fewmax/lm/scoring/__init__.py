"""Scores of text under a trained model. Only `network_scorer` and `streams` import torch."""
