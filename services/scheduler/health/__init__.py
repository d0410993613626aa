"""Notices the hosts and cards on which jobs fail, and keeps jobs from them. See monitor.py."""
