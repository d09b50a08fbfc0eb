"""The files that `evaluate` reads: rated pairs and analogies."""
