"""Notices that the journal is an older copy, and brings it up to date from the hosts."""
