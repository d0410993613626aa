"""Readers of job traces: CSV, SWF and Slurm's sacct."""
