"""Pilots: hosts that are borrowed from a Slurm cluster for as long as jobs wait."""
