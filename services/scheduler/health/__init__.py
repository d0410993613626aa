"""Notices the hosts and GPUs on which jobs fail, and keeps jobs from them. See monitor.py."""
