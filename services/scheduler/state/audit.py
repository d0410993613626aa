"""The audit trail: who changed what. An entry is journalled in the same commit as its change.

A request that was refused, or that found nothing to change, gets no entry. A submission gets none
either, since the job's own record says who made it and when.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from gpubus.messages import asking, files, joining, speeds, standby
from gpubus.messages.audit import AuditEntry, AuditPage, ListAudit
from gpubus.messages.frames import Body, Frame, Refused
from gpubus.messages.job_keys import JobAddress
from gpubus.messages.jobs import Job
from gpubus.messages.members import Roster, member_of
from gpubus.messages.recovery import RecoveryReport
from gpubus.model.effects import Effects
from gpubus.model.units import format_duration
from gpubus.services.scheduler.journal.changes import SettingsSeen
from gpubus.services.scheduler.state.cluster import ClusterState

PAGE_ENTRIES = 200
RANGES_NAMED = 20
MOST_READERS = 50
MOST_CHARS = 300  # Of a subject or a detail that a user or a setting supplies.
SENDERS_REMEMBERED = 256
_PUBLIC_ACTIONS = ("drain", "resume", "forget", "doctor")


def of_job_command(
    state: ClusterState,
    frame: Frame,
    request: asking.CancelJobs | asking.UpdateJobs,
    jobs: Sequence[Job],
    now_s: float,
) -> Effects:
    """Return the one entry for a command that is about to change these jobs, given in order."""
    if not jobs:
        return Effects()
    user = member_of(frame.src)
    owners = {job.user for job in jobs} if frame.role == "admin" else set()
    action, detail = "cancel", ""
    if isinstance(request, asking.UpdateJobs):
        action, detail = _describe_update(request)
    entry = AuditEntry(
        at=now_s,
        user=user,
        job=_acting_job(state, frame),
        action=action,
        subject=_describe_jobs(jobs),
        detail=detail,
        job_count=len(jobs),
        readers=tuple(sorted(owners - {user})[:MOST_READERS]),
    )
    return Effects(persist=[entry])


class OtherCommands:
    """Makes the entries of the commands that are not about unfinished jobs."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[int, Body]] = {}  # By sender, to tell a resend.

    def with_entry(self, frame: Frame, effects: Effects, now_s: float) -> Effects:
        """Return the effects of a request, with an entry added if the request changed anything."""
        body = frame.body
        is_refused = any(isinstance(send.body, Refused) for send in effects.send)
        # A Prune has been to the hosts and the Store first, whatever is left for it to do here.
        if is_refused or not (effects.persist or isinstance(body, files.Prune)):
            return effects
        if self._latest.get(frame.src) == (frame.ref, body):
            return effects
        if entry := _entry_for(frame, effects, now_s):
            effects.persist.append(entry)
            self._latest[frame.src] = (frame.ref, body)
            if len(self._latest) > SENDERS_REMEMBERED:
                del self._latest[next(iter(self._latest))]
        return effects


def of_rollback(roster: Roster, report: RecoveryReport) -> AuditEntry:
    """Return the entry that marks the gap which a rollback leaves in the trail."""
    return AuditEntry(
        at=report.noticed_at,
        user=_admin_of(roster),
        action="rollback",
        subject="the head",
        detail=f"{report.rollback.cause}; entries just before this one may be lost",
        is_public=True,
    )


def of_settings(
    roster: Roster, before: SettingsSeen, after: SettingsSeen, now_s: float
) -> list[AuditEntry]:
    """Return an entry for each setting that has changed. Only the admin can write their file."""
    old, new = dict(before.values), dict(after.values)
    return [
        AuditEntry(
            at=now_s,
            user=_admin_of(roster),
            action="setting",
            subject=key[:MOST_CHARS],
            detail=f"{new.get(key, 'not set')[:MOST_CHARS]}, "
            f"was {old.get(key, 'not set')[:MOST_CHARS]}",
        )
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    ]


def settings_in(document: Mapping[str, object]) -> SettingsSeen:
    """Return what a settings file sets, under keys such as `scheduler.user.ann.max_gpus`."""
    return SettingsSeen(values=tuple(sorted(_flattened(document, ""))))


def page_for(state: ClusterState, frame: Frame, query: ListAudit) -> AuditPage:
    user = member_of(frame.src)
    rows = list(state.archive.audit_entries(query.after, query.since_at, PAGE_ENTRIES))
    entries = tuple(
        entry._replace(readers=())
        for _, entry in rows
        if frame.role == "admin" or entry.is_public or user in (entry.user, *entry.readers)
    )
    return AuditPage(entries=entries, next_after=rows[-1][0] if len(rows) == PAGE_ENTRIES else None)


def _flattened(table: Mapping[str, object], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            for each in value:  # A bus is known by its VLAN, and a GPU's table by its model.
                name = each.get("name", each.get("vlan", each.get("model")))
                yield from _flattened(each, f"{prefix}{key}.{name}.")
        elif key != "name":  # A name is in the keys of its table already.
            yield prefix + key, str(value).lower() if isinstance(value, bool) else str(value)


def _entry_for(frame: Frame, effects: Effects, now_s: float) -> AuditEntry | None:
    user = member_of(frame.src)
    detail = ""
    match frame.body:
        case asking.DrainHost(name=subject, draining=draining):
            action = "drain" if draining else "resume"
        case asking.ForgetHost(name=subject):
            action = "forget"
        case joining.Invite(member=member, for_s=for_s):
            action, subject = "invite", member.name
            account = f", account {member.account}" if member.account else ""
            detail = f"as {member.role}{account}, for {format_duration(for_s)}"
        case joining.Join():
            joined = next((note for note in effects.notes if note.event == "member_joined"), None)
            if joined is None:  # It had joined already, and missed the answer.
                return None
            user = subject = str(joined.fields["name"])
            action, detail = "join", f"as {joined.fields['role']}"
        case joining.Revoke(name=subject):
            action = "revoke"
        case joining.AddVlan(bus=bus):
            action, subject, detail = "vlan", f"VLAN {bus.vlan}", f"at {bus.endpoint}"
        case standby.AppointStandby(host=subject):
            action = "standby"
        case standby.DismissStandby():
            action, subject, detail = "standby", "the standby", "--off"
        case speeds.ModelsMeasured() as measured:
            action, subject = "doctor", "the GPUs' speeds"
            detail = _describe_measurements(measured, effects)
        case files.Prune() as prune:
            return _entry_for_prune(user, prune, now_s)
        case _:
            return None
    return AuditEntry(
        at=now_s,
        user=user,
        action=action,
        subject=subject,
        detail=detail[:MOST_CHARS],
        is_public=action in _PUBLIC_ACTIONS,
    )


def _entry_for_prune(user: str, prune: files.Prune, now_s: float) -> AuditEntry:
    options = [f"--older-than {format_duration(prune.older_than_s)}"] if prune.older_than_s else []
    if prune.history:
        options.append("--history")
    if prune.unfetched:
        options.append("--unfetched")
    owner = prune.user[:MOST_CHARS] if prune.user else None
    return AuditEntry(
        at=now_s,
        user=user,
        action="prune",
        subject=f"{owner or 'everyone'}'s ended jobs",
        detail=" ".join(options),
        readers=(owner,) if owner else (),
        is_public=owner is None,
    )


def _describe_measurements(request: speeds.ModelsMeasured, effects: Effects) -> str:
    """List those of the request's measurements that the scheduler has taken."""
    (taken,) = [each for each in effects.persist if isinstance(each, speeds.ModelsMeasured)]
    return ", ".join(
        f"{model}: {speed:.3g}" for model, speed in request.speeds if (model, speed) in taken.speeds
    )


def _describe_update(request: asking.UpdateJobs) -> tuple[str, str]:
    """Return the name of the command, and its options."""
    options = []
    if request.priority is not None:
        options.append(f"--priority {request.priority}")
    if request.time_s is not None:
        options.append(f"--time {format_duration(request.time_s)}")
    if request.max_parallel is not None:
        options.append(f"--max-parallel {request.max_parallel}")
    action = {None: "update", True: "hold", False: "release"}[request.held]
    return action, " ".join(options)


def _describe_jobs(jobs: Sequence[Job]) -> str:
    if len(jobs) == 1:
        return f"job {jobs[0].id}"
    ranges = list(islice(_id_ranges(jobs), RANGES_NAMED + 1))
    if len(ranges) > RANGES_NAMED:
        ranges[-1] = f"...,{jobs[-1].id}"
    return f"jobs {','.join(ranges)}"


def _id_ranges(jobs: Sequence[Job]) -> Iterator[str]:
    low = high = jobs[0].id
    for job in islice(jobs, 1, None):
        if job.id != high + 1:
            yield f"{low}-{high}" if low < high else str(low)
            low = job.id
        high = job.id
    yield f"{low}-{high}" if low < high else str(low)


def _acting_job(state: ClusterState, frame: Frame) -> int | None:
    address = JobAddress.from_text(frame.src) if frame.role == "job" else None
    return state.hosts[address.host].leases[address.number].job_id if address else None


def _admin_of(roster: Roster) -> str:
    return next((member.name for member in roster.members if member.role == "admin"), "admin")
