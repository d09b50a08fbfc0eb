"""Screening on a CPU, in 8-bit integers. Only `calls.py` imports torch."""
