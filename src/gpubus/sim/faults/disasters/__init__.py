"""The fault trials in which a disk loses its past: rollbacks, lost ledgers and takeovers.

An ordinary trial has one journal, which is the truth about every job. Here there may be several,
and each may go back in time. So the judge knows a job by its name, which is its request's key, and
goes by what the machines ran.

The cores, the journal, the ledger, the switch and both sides of the epochs are the real code.
`head.py`, `host.py` and `port.py` stand in for the shells that read files and open sockets.
"""
