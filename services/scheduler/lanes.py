"""How waiting jobs are grouped, so that a queue order has only a few of them to rank."""

from collections.abc import Hashable
from typing import NamedTuple

from gpubus.messages.jobs import Job
from gpubus.services.scheduler.shapes import Shape

Rank = tuple[float, ...]


class Line(NamedTuple):
    """One user's jobs of one shape and priority."""

    user: str
    shape: Shape
    priority: int


class Entry(NamedTuple):
    place: float
    job_id: int
    serial: int  # A job that left and came back has two entries, until the old one surfaces.
    job: Job
    lane: "Lane"


class Lane:
    """The jobs of a line that the queue order cannot tell apart. Only the head is ranked."""

    __slots__ = ("heap", "kind", "line", "ranked_at_s", "run_s", "siblings", "turn")

    def __init__(self, line: Line, kind: Hashable, siblings: dict[Hashable, "Lane"]) -> None:
        self.line, self.kind = line, kind
        self.siblings = siblings  # All the line's lanes, by kind.
        self.heap: list[Entry] = []
        self.turn: tuple[int, Rank, int] | None = None  # Its head's priority, rank and id.
        self.ranked_at_s = 0.0
        self.run_s = 0.0  # As QueueOrder.run_s, of its head.

    @property
    def head(self) -> Job:
        return self.heap[0].job
