"""Wall clocks that jump, for one process or a whole cluster. The machine's own is never touched."""

import os
import time

from gpubus.home import machine
from gpubus.home.clock_log import _Saved
from gpubus.home.files import write_record

YEAR_S = 365 * 86400.0

_SITECUSTOMIZE = """
import time

_true_time = time.time


def _shifted_time():
    with open({path!r}) as file:
        return _true_time() + float(file.read())


time.time = _shifted_time
time.time_ns = lambda: int(_shifted_time() * 1e9)
"""


def has_run_for(path, seconds):
    """Write a clock log by which the clock has been steady for so long, until now."""
    now = time.time()
    spans = ((now - seconds, now),)
    write_record(
        path, _Saved(spans=spans, boot=machine.boot_id(), uptime_s=machine.seconds_since_boot())
    )


class FakeClock:
    """Shifts `time.time` in each process of a cluster that is started from now on.

    Each process runs the code in `also` too. The times of files stay true.
    """

    def __init__(self, cluster, also=""):
        folder = cluster.work.parent / "fake-clock"
        folder.mkdir()
        self._path = folder / "shift"
        self.shift(0)
        (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(path=str(self._path)) + also)
        paths = [str(folder), *filter(None, [cluster.env.get("PYTHONPATH")])]
        cluster.env["PYTHONPATH"] = os.pathsep.join(paths)

    def shift(self, seconds):
        draft = self._path.with_suffix(".new")
        draft.write_text(str(seconds))
        draft.replace(self._path)
