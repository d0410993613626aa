"""Where the ranks of an elastic gang meet. It runs beside them, and needs neither torch nor a GPU.

Each rank keeps one TCP connection to it, on which both send lines of JSON. `core.py` lists them.
"""
