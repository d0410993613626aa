"""Replays a trace through the scheduler's own core. Start at `run.py`."""
