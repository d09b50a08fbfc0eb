"""Training: `run.py` sets a run up, and `epochs.py` runs it with a trainer of `cpu/` or `gpu/`."""
