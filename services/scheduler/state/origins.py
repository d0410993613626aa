"""A grant's origin: the job's record, which the host keeps in case the journal is rolled back.

The origin is sealed for one lease, so a host cannot claim a job that it was never granted. It lacks
the job's spec, which the grant has already.
"""

from gpubus.messages.jobs import Job, Lease
from gpubus.messages.records import Natural, Record, pack
from gpubus.messages.specs import JobSpec
from gpubus.services.scheduler.journal.seals import Seals

MAX_ORIGIN_BYTES = 2**17  # A frame has room for this beside the largest job.
_NO_SPEC = JobSpec(argv=())


class Origin(Record, frozen=True, kw_only=True):
    """A job as it stood when one of its grants was sent."""

    job: Job
    key: str  # Its idempotency key.
    commits: Natural  # The journal's count at the time, which puts origins in order.


def sealed_origin(seals: Seals, job: Job, lease: Lease, key: str, commits: int) -> bytes:
    """Return the origin for a grant, or nothing for the largest gangs, whose records do not fit."""
    bare = job._replace(spec=_NO_SPEC, metrics=None, usage=None, doubt=None)
    packed = pack(Origin(job=bare, key=key, commits=commits))
    if len(packed) > MAX_ORIGIN_BYTES:
        return b""
    return seals.seal_bytes(packed, _purpose(lease.host, lease.number))


def opened_origin(seals: Seals, host: str, number: int, sealed: bytes) -> Origin | None:
    """Return the origin, or None if it was not sealed for that lease of that host."""
    return seals.open_bytes(Origin, _purpose(host, number), sealed)


def _purpose(host: str, number: int) -> str:
    return f"Origin {host} {number}"
