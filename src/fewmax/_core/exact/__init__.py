"""Sums and searches over all classes, in bounded memory."""
