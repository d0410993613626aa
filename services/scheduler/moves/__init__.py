"""Moves preemptible jobs to faster GPUs that have fallen idle."""
