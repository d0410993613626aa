"""A workshop: all that touches jobs' processes and files, for one Unix account.

The host daemon has its own. For any other account there is one in a runner.
"""
