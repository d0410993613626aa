"""Connects a job to its owner's machine over streams: its TCP ports, and its standard input."""
