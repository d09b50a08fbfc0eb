"""Subwords as in fastText: character n-grams that are hashed into the rows of a table."""
