"""What the journal keeps of a cancel or an update, so that each is carried out whole, and once.

A field that is added later must have a default.
"""

from gpubus.messages.asking import CancelJobs, UpdateJobs
from gpubus.messages.frames import Refused
from gpubus.messages.records import Finite, Natural, Record

KEPT_COMMANDS = 10_000  # A resend of any of the latest so many is given its first answer.


class Plan(Record, frozen=True, kw_only=True):
    """What is left to do of a command. It has either `cancel` or `update`."""

    cancel: CancelJobs | None = None
    update: UpdateJobs | None = None
    sender: str  # This field and the next say where the answer goes.
    ref: Natural
    low_id: Natural  # The jobs that are left have ids from this one to `high_id`.
    high_id: Natural
    last_job_id: Natural  # The newest job when the command came.
    sweeps: tuple[Natural, ...] = ()  # Those whose `max_parallel` it sets.
    rolled_back_at: Finite | None = None  # As in the Mark, when the command came.

    def request(self) -> CancelJobs | UpdateJobs:
        request = self.cancel or self.update
        assert request
        return request


class Tally(Record, frozen=True, kw_only=True):
    """What a command has done so far."""

    queued: Natural = 0  # This field and the next count jobs by the state that it found them in.
    running: Natural = 0
    stopping: tuple[Natural, ...] = ()  # As in Cancelled.
    refusal: Refused | None = None  # Why it has left some or all of its jobs as they were.


class JobCommand(Record, frozen=True, kw_only=True):
    """One cancel or update. It is written in the same commit as each change that it makes."""

    number: Natural  # Counts the commands, in the order in which they came.
    digest: bytes  # Of the sender's address, the frame's `ref` and the request.
    plan: Plan | None = None  # None once the command is over.
    tally: Tally = Tally()
