"""Reads the files that `--requirements` takes: at submit to check them, and on a host to build.

`kinds.py` tells a file's kind by its name, and calls that kind's reader. Each reader returns a
`Requirements` record (`record.py`), or raises InputError.
"""
