"""When a pilot does what, so that it is gone before Slurm's time limit."""

from typing import NamedTuple


class Timetable(NamedTuple):
    """In seconds from the pilot's start."""

    close_s: float  # It takes no more jobs.
    cancel_s: float  # It cancels those that still run.
    kill_s: float  # It cuts their grace short, to have time to report and to save their outputs.
    limit_s: float

    @classmethod
    def of(cls, limit_s: float) -> "Timetable":
        return cls(
            limit_s - min(limit_s / 4, 900),
            limit_s - min(limit_s / 8, 180),
            limit_s - min(limit_s / 16, 120),
            limit_s,
        )
