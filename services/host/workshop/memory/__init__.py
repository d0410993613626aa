"""Measures the memory of a workshop's jobs, and ranks their processes for the kernel."""
