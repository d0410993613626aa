"""A hint at the run time of a command that has never run: how soon its user submitted the next job.

A job's **gap** is the time from its submission to that of its user's next job of as many GPUs. A
user's jobs of one size range from seconds to days, so their mean says little about any one. But the
jobs that follow each other within minutes are mostly trials and small steps of a script, and the
job after which its user falls silent is often the long one.

Gaps are sorted into **bands**, each four times as wide as the one before. A band only sets the
first guess. `prediction.py` learns how long the jobs of each band really run, so the hint fades for
a user of whom it is not true.
"""

from bisect import bisect_left
from typing import NamedTuple

from gpubus.messages.jobs import Job

BAND_ENDS_S = tuple(60.0 * 4**band for band in range(7))  # The last band is all beyond 2.8 days.
# A gap 4 times as long suggests a job twice as long. A gap of 4 to 16 minutes suggests nothing.
FACTORS = tuple(2.0 ** (band - 2) for band in range(len(BAND_ENDS_S) + 1))
OPEN_GAP_FACTOR = 2  # A gap that has not ended is taken to be half over.


class _Newest(NamedTuple):
    job_id: int
    submitted_at: float


class SubmitGaps:
    """Keeps the bands of unfinished jobs. A sweep's jobs have none, since they come all at once."""

    def __init__(self) -> None:
        self._newest: dict[tuple[str, int], _Newest] = {}  # By user and GPUs. Its gap is open.
        self._bands: dict[int, int] = {}  # By job, for the gaps that have ended.

    def on_queued(self, job: Job) -> None:
        """Open the job's gap, and end that of its user's job before it."""
        if job.sweep or job.attempts or job.id in self._bands:
            return
        group = _group_of(job)
        earlier = self._newest.get(group)
        if earlier and earlier.job_id >= job.id:  # The job was held, or waited for another.
            return
        self._newest[group] = _Newest(job.id, job.submitted_at)
        if earlier:
            self._bands[earlier.job_id] = _band_of(job.submitted_at - earlier.submitted_at)

    def on_ended(self, job: Job) -> None:
        self._bands.pop(job.id, None)
        if self.is_open(job):
            del self._newest[_group_of(job)]

    def final_band(self, job: Job) -> int | None:
        """Return the job's band if its gap has ended."""
        return self._bands.get(job.id)

    def band(self, job: Job, now_s: float) -> int | None:
        """Return the job's band as far as it is known now, or None if the job has no gap."""
        if self.is_open(job):
            return _band_of(OPEN_GAP_FACTOR * (now_s - job.submitted_at))
        return self._bands.get(job.id)

    def is_open(self, job: Job) -> bool:
        """Whether the job is its user's newest of its size, so that its gap is still growing."""
        newest = self._newest.get(_group_of(job))
        return newest is not None and newest.job_id == job.id


def _group_of(job: Job) -> tuple[str, int]:
    return job.user, job.spec.total_gpus()


def _band_of(gap_s: float) -> int:
    return bisect_left(BAND_ENDS_S, gap_s)
