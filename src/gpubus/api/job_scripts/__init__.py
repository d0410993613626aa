"""Programs that a job carries in its environment, and that any Python from 3.9 can run.

They are read as text and never imported. A job's Python may not have gpubus, so they use the
standard library alone.
"""

from functools import cache
from pathlib import Path

from gpubus.model.job_scripts import CALL, NOTEBOOK, NOTICE

_FILES = {CALL: "call.py", NOTEBOOK: "notebook.py", NOTICE: "notice.py"}


@cache
def source_of(program: str) -> str:
    """Return a script's text. `program` is the name of the variable that it travels in."""
    return Path(__file__).with_name(_FILES[program]).read_text()
