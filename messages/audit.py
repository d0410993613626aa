"""The audit trail's entries, and the bodies of the frames that ask for them."""

from gpubus.messages.records import Finite, Natural, Record


class AuditEntry(Record, frozen=True, kw_only=True):
    """One change that somebody made."""

    at: Finite
    user: str
    action: str  # The name of its command, where it has one.
    subject: str
    detail: str = ""
    job: Natural | None = None  # The job that made the change, in its owner's name.
    job_count: Natural = 0  # How many jobs the subject stands for.
    # Besides the admin and `user`, the entry is shown to these users, or to all.
    readers: tuple[str, ...] = ()
    is_public: bool = False


class ListAudit(Record, frozen=True, kw_only=True):
    """Client to scheduler: send an AuditPage of the entries that follow `after`, oldest first."""

    since_at: Finite = 0.0
    after: Natural = 0


class AuditPage(Record, frozen=True, kw_only=True):
    """Scheduler to client: those of the next entries that the client may see, if any."""

    entries: tuple[AuditEntry, ...]
    next_after: Natural | None = None  # What to ask for next. None on the last page.


Audit = ListAudit | AuditPage
