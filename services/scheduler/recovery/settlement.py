"""All that changes, in one commit, when some hosts' histories are in.

Nothing of a history is journalled before this. So a scheduler that is killed while it is asking
simply asks again.
"""

from collections.abc import Collection, Iterable, Mapping

from gpubus.messages.frames import LeaseGrant, StopLease
from gpubus.messages.hosts import Inventory
from gpubus.model.effects import Effects, note
from gpubus.services.scheduler.journal.changes import HostChanged
from gpubus.services.scheduler.journal.recovery_records import RecoveryRecord, Suspect
from gpubus.services.scheduler.lifecycle.beacons import HostReports
from gpubus.services.scheduler.lifecycle.host_commands import forget_host
from gpubus.services.scheduler.lifecycle.liveness import fall_silent
from gpubus.services.scheduler.recovery.claims import Attempt, Claim, claims_in, latest_attempts
from gpubus.services.scheduler.recovery.histories import HostHistory
from gpubus.services.scheduler.recovery.job_ids import MARGIN_IDS, with_id, with_ids_skipped
from gpubus.services.scheduler.recovery.reconcile import Reconciliation
from gpubus.services.scheduler.state.cluster import ClusterState
from gpubus.services.scheduler.state.doubts import (
    NO_ENVIRONMENT,
    Suspects,
    doubt_about_a_resend,
    with_doubt,
    without_doubt_of,
)

# An id with no seal is believed only this far ahead, or one host could use up all the ids.
_BELIEVED_IDS = 20 * MARGIN_IDS
_REVOKER = "the admin"


def settle(
    state: ClusterState,
    reports: HostReports,
    histories: Mapping[str, HostHistory],
    unreached_before: Collection[str],
    now_s: float,
) -> Effects:
    """Reconcile with these histories, and hold whatever the other suspects may have run.

    The jobs' doubts already name the hosts in `unreached_before`, and no others.
    """
    record = state.rollback.record
    assert record
    claims = list(claims_in(histories.values(), state.seals))
    attempts = latest_attempts(claims)
    effects = Effects()
    for name, history in histories.items():
        effects += reports.take_presence(name, history.beacon, now_s)
    record = _with_ids_of(claims, _with_answers(record, histories))
    record = _with_keyless_hosts(claims, state, record)
    record = with_ids_skipped(record, state.last_job_id)
    effects += _add_hosts_of(attempts, state, record, now_s)
    assert state.rollback.record
    effects += _update_doubts(state, histories, unreached_before)

    reconciliation = Reconciliation(state, histories, now_s)
    effects += reconciliation.run(attempts, claims)
    effects += _carry_out_revocations(state, now_s)
    effects += _end_those_that_cannot_start(state, now_s)
    effects += state.rollback.store(_with_counts(state, reconciliation))
    for name in sorted(state.rollback.unreached & state.hosts.keys()):
        if state.hosts[name].is_live():  # It sends beacons, but its history has not come.
            effects += fall_silent(state.hosts[name], now_s)
    # The steps above speak of leases that later steps end. Each beacon brings what is still due.
    effects.send = [
        send
        for send in effects.send
        if not (isinstance(send.body, LeaseGrant | StopLease) and send.dst in state.hosts)
    ]
    effects.notes.append(
        note("reconciled", hosts=sorted(histories), unreached=sorted(state.rollback.unreached))
    )
    return effects


def _with_answers(record: RecoveryRecord, histories: Mapping[str, HostHistory]) -> RecoveryRecord:
    """Return the record less the hosts that have told everything. The others get their gaps."""
    suspects = []
    for suspect in record.suspects:
        if suspect.gap or (history := histories.get(suspect.name)) is None:
            suspects.append(suspect)
        elif gap := history.gap():
            suspects.append(Suspect(name=suspect.name, inventory=history.beacon.inventory, gap=gap))
    return record._replace(suspects=tuple(suspects))


def _with_ids_of(claims: Iterable[Claim], record: RecoveryRecord) -> RecoveryRecord:
    most = record.highest_id + _BELIEVED_IDS
    ids = (claim.job_id() for claim in claims if claim.origin or claim.job_id() <= most)
    return with_id(record, max(ids, default=0))


def _with_keyless_hosts(
    claims: Iterable[Claim], state: ClusterState, record: RecoveryRecord
) -> RecoveryRecord:
    hosts = {
        claim.past.lease.host
        for claim in claims
        if not claim.origin and claim.may_matter() and state.job(claim.job_id()) is None
    }
    return record._replace(keyless=tuple(sorted(hosts.union(record.keyless))))


def _add_hosts_of(
    attempts: Iterable[Attempt], state: ClusterState, record: RecoveryRecord, now_s: float
) -> Effects:
    """Store the record, once each host on which an attempt has a lease is known to the state."""
    effects = Effects()
    for lease in (lease for attempt in attempts for lease in attempt.job.open_leases()):
        if lease.host in state.hosts:
            continue
        if (suspect := record.unreached().get(lease.host)) is None:
            suspect = Suspect(name=lease.host)
            record = record._replace(suspects=(*record.suspects, suspect))
        inventory = suspect.inventory or Inventory(
            machine="", boot="", ledger="", vlan=lease.vlan, gpus=()
        )
        state.register_host(lease.host, inventory, now_s)
        effects.persist.append(HostChanged(lease.host, inventory))
    effects += state.rollback.store(record)
    return effects


def _update_doubts(
    state: ClusterState, histories: Mapping[str, HostHistory], unreached_before: Collection[str]
) -> Effects:
    """End the doubts about the hosts that have answered, and raise those that are new."""
    record = state.rollback.record
    assert record
    is_first = record.report.is_asking
    new = Suspects(
        each
        for each in record.suspects
        if is_first or (each.gap is None and each.name not in unreached_before)
    )
    gaps = {each.name: Suspects([each]) for each in record.suspects if each.gap}
    effects = Effects()
    for job in list(state.jobs.values()):
        changed = job
        if job.doubt:
            for name in gaps.keys() & job.doubt.unreached:
                changed = with_doubt(changed, gaps[name].doubt_about(job.spec))
            is_a_resend = job.id > record.highest_id
            if is_a_resend and set(record.keyless).intersection(job.doubt.unreached):
                changed = with_doubt(changed, doubt_about_a_resend(record, job.spec))
        if job.id <= record.highest_id and (is_first or job.state == "queued"):
            changed = with_doubt(changed, new.doubt_about(job.spec))
        changed = without_doubt_of(changed, histories)
        if changed != job:
            effects += state.amend(changed)
    return effects


def _carry_out_revocations(state: ClusterState, now_s: float) -> Effects:
    """Do again what each revocation in the lost history did."""
    assert state.rollback.record
    effects = Effects()
    names = {name for name in state.rollback.record.revoked if state.is_an_outsider(name)}
    for name in sorted(names & state.hosts.keys()):
        effects += forget_host(state, state.hosts[name], f"its host {name} was revoked", now_s)
    for job_id in [job.id for job in state.jobs.values() if job.user in names]:
        effects += state.cancel(state.jobs[job_id], _REVOKER, now_s)
    return effects


def _end_those_that_cannot_start(state: ClusterState, now_s: float) -> Effects:
    """End each waiting job that has no environment, once no host can show a later attempt."""
    effects = Effects()
    for job in [job for job in state.jobs.values() if job.lacks_environment]:
        if job.state == "queued" and not (job.doubt and job.doubt.unreached):
            why = f"{job.setback}; {NO_ENVIRONMENT}" if job.setback else NO_ENVIRONMENT
            effects += state.finish(job, "failed", why, now_s, now_s)
    return effects


def _with_counts(state: ClusterState, reconciliation: Reconciliation) -> RecoveryRecord:
    record = state.rollback.record
    assert record
    unfinished = [state.jobs[job_id] for job_id in reconciliation.changed if job_id in state.jobs]
    record = record._replace(
        found=record.found + reconciliation.found, spared=(*record.spared, *reconciliation.spared)
    )
    return record.with_report(
        is_asking=False,
        adopted=record.report.adopted + sum(job.state == "running" for job in unfinished),
        ended=record.report.ended + len(reconciliation.changed) - len(unfinished),
    )
