"""Which jobs may have run in a history that the journal has lost, and what their owners are told.

A job is **in doubt** if a suspect host could have run it. While it waits, it is held. A doubt about
an unreached host ends when that host tells its history. Any other lasts until `gpubus release`.
"""

from collections.abc import Callable, Iterable

from gpubus.messages import levels
from gpubus.messages.hosts import Inventory
from gpubus.messages.jobs import Doubt, Job
from gpubus.messages.specs import JobSpec
from gpubus.model.text import some_of
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.capacity.shape import Shape
from gpubus.services.scheduler.journal.recovery_records import Gap, RecoveryRecord, Suspect

NO_ENVIRONMENT = (
    "it cannot start again, because its environment was lost in a rollback: submit it again"
)
RELEASE_IS_OUT_OF_DATE = (
    "the head was rolled back, and may be holding jobs that have run already.\n"
    "Look at `gpubus jobs`, and give the command again."
)
IN_FLIGHT_S = 0.5  # A request is taken to be older by this much than its client said.
CANCELLER = "a request that was lost in a rollback"
STOPPED = "it was stopped before a rollback"
CANCELLED_OR_NOT = Doubt(why="it was stopped, and the head no longer knows if it was cancelled")
_GAPS: dict[Gap, str] = {
    "too old": "whose gpubus is too old to keep a history",
    "forgetful": "which has lost part of its history",
}


class Suspects:
    """Says which of some hosts could have run a job. It asks once for each shape."""

    def __init__(self, suspects: Iterable[Suspect]) -> None:
        self._suspects = [each for each in suspects if not each.is_gone]
        self._doubts: dict[Shape, Doubt | None] = {}

    def doubt_about(self, spec: JobSpec) -> Doubt | None:
        shape = Shape.asked_by(spec)
        if shape not in self._doubts:
            able = [each for each in self._suspects if _could_run(each, shape)]
            unreached = tuple(each.name for each in able if each.gap is None)
            whys = (f"it may have run on {e.name}, {_GAPS[e.gap]}" for e in able if e.gap)
            self._doubts[shape] = Doubt(unreached=unreached, why=next(whys, None)) if able else None
        return self._doubts[shape]


def doubt_about_a_resend(record: RecoveryRecord, spec: JobSpec) -> Doubt | None:
    """Return the doubt about a request that the lost history may have accepted."""
    if record.keyless:
        hosts = some_of(record.keyless)
        return Doubt(why=f"its request was resent, and may have been run already on {hosts}")
    if record.has_found_every_job():
        return None
    return Suspects(record.suspects).doubt_about(spec)


def with_doubt(job: Job, more: Doubt | None) -> Job:
    """Return the job with this doubt added to any that it has. A waiting job is held for it."""
    if more is None:
        return job
    doubt = job.doubt or Doubt(was_held=job.held)
    unreached = tuple(sorted({*doubt.unreached, *more.unreached}))
    doubt = doubt._replace(unreached=unreached, why=doubt.why or more.why)
    return job._replace(doubt=doubt, held=job.state == "queued")


def without_doubt_of(job: Job, reached: Iterable[str]) -> Job:
    """Return the job once those hosts have answered. With no doubt left, it is no longer held."""
    if job.doubt is None:
        return job
    unreached = tuple(sorted(set(job.doubt.unreached).difference(reached)))
    if unreached or job.doubt.why:
        return job._replace(doubt=job.doubt._replace(unreached=unreached))
    return job._replace(doubt=None, held=job.doubt.was_held and job.state == "queued")


def why_held(job: Job, is_gone: Callable[[str], bool]) -> str:
    """Return the reason that a job in doubt is shown with, and what its owner can do."""
    assert job.doubt
    hosts = some_of(job.doubt.unreached)
    if job.lacks_environment:
        return f"held after a rollback: it may have gone on on {hosts}, not heard from since"
    release = f"gpubus release {job.id}"
    if job.doubt.why:
        return f"held after a rollback: {job.doubt.why}; to run it all the same: {release}"
    if gone := [name for name in job.doubt.unreached if is_gone(name)]:
        return (
            f"held after a rollback: it may have run on {some_of(gone)}, which the admin has given "
            f"up on; to run it all the same: {release}"
        )
    return (
        f"held after a rollback: it may have run on {hosts}, not heard from since; "
        f"wait for that host, or run it all the same: {release}"
    )


class _NoObserver:
    def on_host_changed(self, host: Host) -> None:
        """Do nothing, since nobody caches facts about a host that is made for one question."""

    on_leases_changed = on_host_changed


def _could_run(suspect: Suspect, shape: Shape) -> bool:
    if suspect.inventory is None:
        return shape.constraints is None or shape.constraints.host in (None, suspect.name)
    inventory: Inventory = suspect.inventory._replace(level=levels.LEVEL)  # It may be upgraded.
    return Host(suspect.name, inventory, 0, _NoObserver(), 0.0).ranks_ever(shape) > 0
