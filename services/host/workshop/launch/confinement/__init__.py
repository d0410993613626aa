"""Confines a job that runs under an account which is not its owner's. Start at `confiner.py`."""
