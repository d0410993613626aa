"""Notices that a host's ledger is missing, damaged or an older copy, and recovers from that."""
