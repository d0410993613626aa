"""Trains one model on unequal GPUs. `run.py` is the way in, and `trainer.py` the loop behind it."""
