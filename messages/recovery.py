"""What hosts remember for a head whose journal may one day be rolled back.

A journal is **rolled back** when an older copy of it takes its place: by `gpubus restore`, by
`gpubus takeover`, or by someone copying files. It then lacks what happened since the copy was made,
so the hosts keep three things from which the scheduler can recover:

- A **mark** says how far the journal had come. A host repeats its newest in each beacon, and a
  starting scheduler that hears of a mark beyond its journal knows that it was rolled back.
- The newest **roster**, with the members who joined and the keys that were revoked.
- A **history** of the host's own leases, those that have ended too.

A mark and a roster are sealed with the scheduler's secret key, so that no host can make one up.
"""

from typing import Literal

from gpubus.messages.jobs import Lease
from gpubus.messages.outcomes import Outcome, Start
from gpubus.messages.records import Finite, Natural, Record
from gpubus.messages.specs import JobSpec, Ranges


class Rollback(Record, frozen=True, kw_only=True):
    """Why a journal is an older copy. Whoever puts one in place writes this beside it first."""

    cause: Literal["restore", "takeover", "salvage", "new journal", "copied back"]
    copied_at: Finite | None = None  # When the copy was made, if that is known.


class RecoveryReport(Record, frozen=True, kw_only=True):
    """How the scheduler stands after the latest rollback. It is part of a HostList."""

    rollback: Rollback
    noticed_at: Finite
    # The scheduler is still waiting for its hosts' histories, and starts no job. That ends by
    # itself, and the counts below are not final until it has.
    is_asking: bool = False
    adopted: Natural = 0  # Jobs that were found running, where the journal did not have them so.
    ended: Natural = 0  # Jobs that had ended since the copy was made.
    held: Natural = 0  # Jobs that are held at the moment, because they may have run.
    lost: Natural = 0  # Ids that are known to have been given out, and of which no host has heard.
    skipped: Ranges = ()  # Ids that may have been given out, and so are never used again.
    unreached: tuple[str, ...] = ()  # Hosts that have yet to tell what they ran.
    too_old: tuple[str, ...] = ()  # Hosts of release 0.3, which keep no history.
    forgetful: tuple[str, ...] = ()  # Hosts whose history lacks some of what they ran.


class Sealed(Record, frozen=True, kw_only=True):
    """A mark or a roster, which only the scheduler reads. A host keeps the highest version."""

    version: Natural
    packed: bytes
    seal: bytes


class KeepMark(Record, frozen=True, kw_only=True):
    """Scheduler to host: keep this mark, and this roster if there is one."""

    mark: Sealed
    roster: Sealed | None = None


class PastLease(Record, frozen=True, kw_only=True):
    """A lease in a host's history. The job's environment is never kept."""

    job_id: Natural
    user: str
    attempt: Natural
    lease: Lease
    spec: JobSpec | None = None  # None if the lease was cancelled before its grant came.
    origin: bytes = b""  # As in the LeaseGrant.
    rank: Natural | None = None  # In a gang.
    term_s: Finite | None = None
    granted_ago_s: Finite = 0.0
    start: Start | None = None
    outcome: Outcome | None = None  # None while the lease is open.
    ended_ago_s: Finite = 0.0


class AskHistory(Record, frozen=True, kw_only=True):
    """Scheduler to host: send a History of the leases above `after`, and of those in `numbers`."""

    after: Natural
    numbers: tuple[Natural, ...] = ()
    with_roster: bool = False
    # Before it answers, the host spends every lease number up to this one. So a grant from the lost
    # history that is still on its way can start nothing.
    refuse_through: Natural = 0


class History(Record, frozen=True, kw_only=True):
    """Host to scheduler: one page of the answer to an AskHistory, in the order of the numbers."""

    ledger: str
    leases: tuple[PastLease, ...]
    more: bool = False  # Ask again, for what comes after the last of `leases`.
    # The history has a limited size. A lease up to this number may be missing, and yet have run.
    forgotten_through: Natural = 0
    roster: Sealed | None = None


Recovery = KeepMark | AskHistory | History
