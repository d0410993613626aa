"""Reads the audit trail."""

from gpubus.bus.calls import Operation, call
from gpubus.messages import levels
from gpubus.messages.audit import AuditEntry, AuditPage, ListAudit
from gpubus.messages.members import SCHEDULER
from gpubus.services.client import operations
from gpubus.services.client.core import ClientCore


def list_audit(core: ClientCore, since_at: float) -> Operation[list[AuditEntry]]:
    """Return the entries that this user may see, in the order in which they were made."""
    yield from operations.require(core, levels.AUDIT)
    entries: list[AuditEntry] = []
    after: int | None = 0
    while after is not None:
        query = ListAudit(since_at=since_at, after=after)
        page = yield from call(core, SCHEDULER, query, AuditPage)
        entries += page.entries
        after = page.next_after
    return entries
