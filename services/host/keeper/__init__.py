"""The keeper: the small process that runs one job at a time and outlives the host daemon.

This package uses only the standard library, with relative imports, on Python 3.9 and later:
for a warm start it runs in the job's own interpreter, where gpubus may not be installed.
"""
