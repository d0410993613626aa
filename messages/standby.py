"""The frames by which a host becomes the standby, and keeps its copy of the head.

The admin names the standby to the scheduler, which puts it in the roster. The host learns of its
role from that roster, and reports to the scheduler from then on. It pulls its copy from the Store.

The copy has two **parts**, which are refreshed apart: the journal with the keys and settings, and
the Store's database. A file of either part is cut into **segments**, and a segment into **pages**.
The host compares the segments' digests with its own, and is sent only the pages that differ. The
Store's packs never change, so each is simply read once.
"""

from typing import Literal

from gpubus.messages.members import BusAddress, Listen, Standby
from gpubus.messages.records import Finite, Natural, Record

Part = Literal["journal", "store"]
STALE_AFTER_S = 60.0  # A copy is promised to be no older than this.


# Between a client and the scheduler.


class AppointStandby(Record, frozen=True, kw_only=True):
    """Admin to scheduler: make this host the standby. The answer is a StandbyStatus."""

    host: str
    listen: tuple[Listen, ...] = ()


class DismissStandby(Record, frozen=True, kw_only=True):
    """Admin to scheduler: end the standby's role. The answer is a StandbyStatus."""


class AskStandby(Record, frozen=True, kw_only=True):
    """Client to scheduler: send a StandbyStatus."""


# Between the standby and the scheduler.


class StandbyReport(Record, frozen=True, kw_only=True):
    """Standby to scheduler, every few seconds: how its copy stands."""

    since: Natural  # As in the Standby that named it.
    listen: tuple[Listen, ...] = ()  # Likewise.
    buses: tuple[BusAddress, ...] = ()  # Where it would have the head's buses listen.
    address_problem: str | None = None  # Why it has no `buses` to offer.
    problem: str | None = None  # Why the journal could not be copied the last time.
    age_s: Finite | None = None  # Of its journal and keys. None until it has them whole.
    store_age_s: Finite | None = None  # Of its copy of the Store's database.
    lacks: tuple[str, ...] = ()  # Each is a phrase that follows "The copy lacks".
    store_problem: str | None = None  # Why the rest of the Store's files are not on their way.
    received_bytes: Natural = 0  # Of the files that are on their way.
    awaited_bytes: Natural = 0  # What is still to come of them.
    is_refreshing_store: bool = False  # So `lacks` may be about to change.
    kept: tuple[str, ...] = ()  # The folders of newer copies, which a rolled-back head replaced.


class DeleteCopy(Record, frozen=True, kw_only=True):
    """Scheduler to a former standby: delete the copy. The answer is CopyDeleted."""

    ended: Natural  # As in `Roster.standby_ended`. A standby that was named later keeps its copy.


class CopyDeleted(Record, frozen=True, kw_only=True):
    """Former standby to scheduler: it has no copy of the head, and none of its keys."""


class StandbyStatus(Record, frozen=True, kw_only=True):
    """Scheduler to client: which host is the standby, and what that host last reported."""

    standby: Standby | None = None
    report: StandbyReport | None = None  # None if it has not been heard since the head started.
    heard_ago_s: Finite = 0.0  # The report's ages have grown by this much.
    behind: tuple[str, ...] = ()  # As in a MemberList.
    too_old: tuple[str, ...] = ()  # The hosts that would not follow a takeover.
    undeleted: tuple[str, ...] = ()  # Former standbys that have yet to delete their copies.
    waiting: str | None = None  # Why the head grants nothing yet, if it does not.


# Between the standby and the Store.


class AskCopy(Record, frozen=True, kw_only=True):
    """Standby to Store: take a new copy of this part if it has changed. Send a CopyOffer."""

    part: Part


class OfferedFile(Record, frozen=True, kw_only=True):
    name: str  # Its path in a copy of the head.
    size_bytes: Natural
    digest: bytes  # Of its segments' digests.


class CopyOffer(Record, frozen=True, kw_only=True):
    """Store to standby: one part's files. They can be read until that part is next asked for."""

    made_at: Finite  # When the head was last known to be like this, by its own clock.
    files: tuple[OfferedFile, ...]  # The part's database is the last.
    version: str  # Of the head's gpubus.
    machine: str  # The id of the head's machine.


class AskDigests(Record, frozen=True, kw_only=True):
    """Standby to Store: send the SegmentDigests of this file, from the segment `first` on."""

    file: OfferedFile
    first: Natural = 0


class SegmentDigests(Record, frozen=True, kw_only=True):
    """Store to standby: the digests of some segments in a row, end to end."""

    digests: bytes


class AskSegment(Record, frozen=True, kw_only=True):
    """Standby to Store: send the ChangedPages of one segment."""

    file: OfferedFile
    segment: Natural
    held: bytes = b""  # The digests of the pages that the standby has there, end to end.
    most_pages: Natural | None = None  # If more differ, the rest are asked for again.


class ChangedPages(Record, frozen=True, kw_only=True):
    """Store to standby: the pages of a segment that differ from the standby's."""

    pages: tuple[Natural, ...]  # Their numbers within the segment.
    deflated: bytes  # Their bytes end to end, compressed with zlib.


class ReadPack(Record, frozen=True, kw_only=True):
    """Standby to Store: send the PackPart at this offset."""

    name: str
    offset: Natural = 0


class PackPart(Record, frozen=True, kw_only=True):
    """Store to standby: a chunk of a pack. It is empty if the pack has been deleted."""

    data: bytes


ForTheStore = AskCopy | AskDigests | AskSegment | ReadPack
Standbys = (
    AppointStandby
    | DismissStandby
    | AskStandby
    | StandbyReport
    | DeleteCopy
    | CopyDeleted
    | StandbyStatus
    | ForTheStore
    | CopyOffer
    | SegmentDigests
    | ChangedPages
    | PackPart
)
