"""Screening: draw each example's negatives from rough scores of a wide pool of classes."""
