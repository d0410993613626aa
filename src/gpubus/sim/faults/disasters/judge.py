"""Checks gpubus's promises across rollbacks, lost ledgers and takeovers.

docs/internals/testing.md lists the promises. Where the manual makes an exception, the judge allows
that exception alone, and counts each use of it.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from gpubus.messages.jobs import Job
from gpubus.messages.members import Roster
from gpubus.messages.records import unpack
from gpubus.services.scheduler.journal.changes import Change, JobAdded, JobChanged
from gpubus.services.scheduler.journal.recovery_records import Mark, RecoveryRecord
from gpubus.services.scheduler.recovery.claims import UNKNOWN_SPEC
from gpubus.services.scheduler.recovery.job_ids import ROUND_IDS
from gpubus.services.scheduler.state.doubts import CANCELLER
from gpubus.sim.faults.disasters.head import Head
from gpubus.sim.faults.disasters.host import Host, Loss
from gpubus.sim.faults.preemption_judge import PreemptionJudge
from gpubus.sim.faults.violations import check
from gpubus.sim.faults.work import GPU_BYTES
from gpubus.sim.machine import Run

_FirstLease = tuple[int, str, int]  # A job's id, and the host and number of a lease of it.


class Judge:
    """Follows every head's commits and every machine's runs. It knows each job by its name."""

    def __init__(
        self,
        head: Head,
        hosts: Mapping[str, Host],
        preemption_judge: PreemptionJudge,
        counts: Counter[str],
    ) -> None:
        self._preemption_judge = preemption_judge
        self._head = head  # The one of the newest epoch.
        self._hosts = hosts
        self._counts = counts
        self._sent: set[str] = set()
        self._names: dict[int, str] = {}  # By id, in any history.
        self._shown: dict[int, str] = {}  # The same, as users and machines first heard them.
        self._ran: dict[str, list[Run]] = defaultdict(list)
        self._attempts: dict[_FirstLease, _FirstLease] = {}  # Each lease's attempt, by its first.
        self._in_the_journal: set[str] = set()  # Accepted, and in every copy that was put back.
        self._in_a_history: dict[str, set[str]] = defaultdict(set)  # By host: the jobs that it ran.
        self._forgotten: set[str] = set()  # The jobs of which a host has kept no whole account.
        self._succeeded: set[str] = set()  # In any history.
        self._stopped: set[str] = set()  # The jobs that some history had a reason to stop.
        self._forgetful = {name for name, host in hosts.items() if host.is_old}  # Hosts.
        self._revoked: set[str] = set()  # The users whose revocation is on some disk.
        self._epochs: dict[str, int] = {}  # By member: the newest epoch that it has talked to.
        # The hosts with a sign of a rollback that the head has yet to notice, or None if it has.
        self._signs: set[str] | None = None
        self._is_blind = False  # The head has gone on without noticing.
        self._was_copied_back = False
        self._is_old_head_unsure = False  # It had yet to recover from a rollback of its own.
        # The exceptions that the manual makes.
        self._released: set[str] = set()
        self._taken_up_blindly: set[str] = set()
        self._sent_to_both_heads: set[str] = set()
        self._run_by_an_old_head: set[str] = set()
        self._unsuspected: set[str] = set()  # The hosts that some copy had as forgotten.
        self._unknown_to_a_copy: set[str] = set()
        self._wiped: set[str] = set()  # The hosts that have lost all their files.
        for host in hosts.values():
            host.machine.on_start = partial(self._on_start, host)

    # What people do.

    def on_sent(self, name: str) -> None:
        self._sent.add(name)
        if self._is_blind:
            self._taken_up_blindly.add(name)

    def on_accepted(self, name: str, job_id: int) -> None:
        self._on_id_shown(job_id, name)

    def _on_id_shown(self, job_id: int, name: str) -> None:
        """Check an id as it reaches a user or a machine. Until then a crash may take it back."""
        first = self._shown.setdefault(job_id, name)
        check(first == name or self._taken_up_blindly & {first, name}, f"id {job_id} was reused")

    def on_rolled_back(self, head: Head, *, is_a_copy_back: bool) -> None:
        """Take note of the copy that `head` now has. That head is the one of the newest epoch."""
        if head is not self._head:
            record = self._head.journal.recover().recovery
            self._is_old_head_unsure = self._signs is not None or bool(
                record and record.report.is_asking
            )
        self._head = head
        self._preemption_judge.on_rolled_back()
        self._was_copied_back |= is_a_copy_back
        self._in_the_journal &= {job.spec.name for job in head.jobs()}
        self._forget_lost_revocations()
        recovered = head.journal.recover()
        commits = recovered.mark.commits
        last_leases = {host.name: host.last_lease for host in recovered.hosts}
        self._unsuspected.update(recovered.forgotten)
        self._unknown_to_a_copy |= self._hosts.keys() - last_leases.keys()
        self._signs = set()
        for name, host in self._hosts.items():
            mark = host.ledger.sealed("mark")
            has_later_lease = 0 < last_leases.get(name, 0) < host.ledger.spent().highest
            if recovered.recovery and name in recovered.recovery.unreached():
                # The last rollback explains any earlier mark, and any lease number: its lost
                # history used some, and each question about that history spends more.
                has_later_lease = False
                since_at = recovered.recovery.report.noticed_at
                if not mark or unpack(Mark, mark.packed).rolled_back_at != since_at:
                    continue
            if (mark and mark.version > commits) or has_later_lease:
                self._signs.add(name)

    def on_ledger_lost(self, name: str, loss: Loss) -> None:
        if loss == "everything":
            self._wiped.add(name)
        self._forgetful.add(name)
        self._forgotten |= self._in_a_history.pop(name, set())
        self._forget_lost_revocations()
        if self._signs:
            self._signs.discard(name)

    def on_witness_lost(self) -> None:
        self._forget_lost_revocations()

    def _forget_lost_revocations(self) -> None:
        """Excuse each revocation that is no longer on any disk that the head could hear from."""
        head = self._head
        rosters = [head.journal.recover().roster, head.bus_roster(), head.witness.roster]
        for host in self._hosts.values():
            sealed = host.ledger.sealed("roster")
            rosters.append(unpack(Roster, sealed.packed) if sealed else None)
            if head.machine != host.name:
                rosters.append(host.standby_roster)
        self._revoked &= {key for roster in rosters if roster for key in roster.revoked}

    # What heads do.

    def on_linked(self, member: str, head: Head) -> None:
        number = head.headship.epoch.number
        check(number >= self._epochs.get(member, 0), f"{member} went back to an old head")
        self._epochs[member] = number

    def on_commit(self, head: Head, changes: Sequence[Change]) -> None:
        """Look at a commit, before the journal has it."""
        is_current = head is self._head
        for change in changes:
            match change:
                case RecoveryRecord(report=report) if report.is_asking and is_current:
                    self._signs = None
                    self._is_blind = False
                case Roster(revoked=revoked) if is_current:
                    self._revoked.update(revoked)
                case JobAdded(job=job) | JobChanged(job=job):
                    if is_current and self._signs is not None:
                        self._on_gone_on_blindly(self._signs)
                    if not is_current and self._is_old_head_unsure:
                        self._taken_up_blindly.add(job.spec.name)
                    if isinstance(change, JobAdded):
                        self._on_added(job, is_current=is_current)
                    self._on_journalled(job, is_current=is_current)
                    self._preemption_judge.on_journalled(job, is_current=is_current)

    def _on_gone_on_blindly(self, signs: set[str]) -> None:
        """Check that nothing could have told the head of its rollback."""
        state = self._head.state()
        assert state
        check(not self._head.notice, "the head went on from a copy, though it was told of it")
        heard = [name for name in signs if name in state.hosts and state.hosts[name].is_live()]
        check(not heard, f"the head went on from a copy, though {heard} showed that it was one")
        if not self._is_blind:
            self._counts["rollbacks that no sign showed"] += 1
        self._is_blind = True
        self._taken_up_blindly |= self._sent

    def _on_added(self, job: Job, *, is_current: bool) -> None:
        name = job.spec.name
        if name == UNKNOWN_SPEC.name:
            return
        first = self._names.setdefault(job.id, name)
        if first != name:
            if self._has_jumped_blindly(job.id):
                self._counts["ids reused after an unheard jump"] += 1
                self._taken_up_blindly |= {first, name}
            if self._taken_up_blindly & {first, name}:
                self._taken_up_blindly |= {first, name}
            self._names[job.id] = name
        if is_current:
            self._in_the_journal.add(name)
        else:
            self._sent_to_both_heads.add(name)
        if job.lacks_environment:
            self._counts["found in a history"] += 1

    def _has_jumped_blindly(self, job_id: int) -> bool:
        """Whether the id is from the jump after a copy-back, of which the head has not heard."""
        state = self._head.state()
        record = state.rollback.record if state else None
        jump = job_id // ROUND_IDS * ROUND_IDS
        return bool(record and self._was_copied_back and record.highest_id < jump - 1)

    def _on_journalled(self, job: Job, *, is_current: bool) -> None:
        name = self._name_of(job)
        for lease in job.leases:
            first = job.leases[0]
            self._attempts[job.id, lease.host, lease.number] = (job.id, first.host, first.number)
        if job.state == "lost" and name not in self._stopped:
            check(self._may_be_lost(job, name), f"{name} was lost for no reason: {job.reason}")
        if job.state == "succeeded" and not job.spec.max_nodes:  # A spare rank may start late.
            self._succeeded.add(name)
        has_a_failed_rank = job.spec.gang and job.outcome and not job.outcome.is_success()
        is_cancelled = job.cancelled_by not in (None, CANCELLER)
        if is_cancelled or job.state == "lost" or (has_a_failed_rank and not job.cancelled_by):
            self._stopped.add(name)
        if not is_current and job.spec.failover and job.fenced:
            self._run_by_an_old_head.add(name)

    def _may_be_lost(self, job: Job, name: str) -> bool:
        is_unrecorded = any(lease.host in self._forgetful for lease in job.open_leases())
        is_given_up = any(word in str(job.reason) for word in ("silent", "forgotten"))
        started = {(run.grant.lease.host, run.lease.number) for run in self._ran[name]}
        ranks = {(lease.host, lease.number) for lease in job.leases}
        is_half_started = bool(job.spec.gang) and not ranks <= started
        return is_unrecorded or is_given_up or is_half_started or name in self._taken_up_blindly

    def on_released(self, job: Job) -> None:
        """Take note that the admin has asked for a job in doubt to run all the same."""
        self._released.add(self._name_of(job))
        self._counts["released in doubt"] += 1

    def _name_of(self, job: Job) -> str:
        is_unnamed = job.spec.name == UNKNOWN_SPEC.name
        return self._names.get(job.id, job.spec.name) if is_unnamed else job.spec.name

    # What machines do.

    def _on_start(self, host: Host, run: Run) -> None:
        if run.grant.lease.is_rendezvous:
            return
        name = run.grant.spec.name
        check(name in self._sent, f"a job that nobody submitted runs on {host.name}")
        self._on_id_shown(run.lease.job_id, name)
        for gpu in run.lease.gpus:
            here = [each.lease for each in host.machine.running() if gpu in each.lease.gpus]
            taken_bytes = sum(each.gpu_memory_bytes or GPU_BYTES for each in (*here, run.lease))
            check(taken_bytes <= GPU_BYTES, f"{name} overfills a GPU on {host.name}")
        if why := self._why_not_again(name, run):
            exception = self._exception_for(name)
            check(exception, f"{name} {why}")
            self._counts[f"ran again: {exception}"] += 1
        self._check_turn(name, run)
        self._preemption_judge.on_start(run)
        self._ran[name].append(run)
        (self._forgotten if host.is_old else self._in_a_history[host.name]).add(name)

    def _attempt_of(self, run: Run) -> _FirstLease:
        return self._attempts[run.lease.job_id, run.grant.lease.host, run.lease.number]

    def _why_not_again(self, name: str, run: Run) -> str | None:
        """Return how this start breaks the promise that nothing runs twice, or None."""
        spec = run.grant.spec
        if name in self._succeeded:
            return "ran again after a journal had it as succeeded"
        failed = set()
        for other in self._ran[name]:
            if self._attempt_of(other) == self._attempt_of(run):
                if other.rank_number() == run.rank_number() and not spec.max_nodes:
                    return "was started twice"
                continue
            if not (spec.failover or spec.preemptible or spec.retries):
                return "was started twice"
            if other.outcome is None and not spec.max_nodes:
                return "started again while its first copy was alive"
            # With failover an end may go unheard, and a rank's may be put down to a preemption.
            has_exited = other.outcome and other.outcome.cause == "exited"
            if other.outcome and has_exited and not (spec.failover or spec.gang):
                if other.outcome.is_success():
                    return "ran again after it had succeeded"
                if not self._preemption_judge.is_after_a_move(other):
                    failed.add(self._attempt_of(other))
        return "was retried too often" if len(failed) > spec.retries else None

    def _exception_for(self, name: str) -> str | None:
        exceptions = {
            "released in doubt": self._released,
            "no sign of the rollback": self._taken_up_blindly,
            "accepted by both heads": self._sent_to_both_heads,
            "failed over by an old head": self._run_by_an_old_head,
        }
        hosts = {run.grant.lease.host for run in self._ran[name]}
        if hosts & self._unsuspected:
            return "a forgotten host"
        if hosts & self._unknown_to_a_copy & self._wiped:
            return "a host that passes for new"
        return next((why for why, names in exceptions.items() if name in names), None)

    def _check_turn(self, name: str, run: Run) -> None:
        for job_id, _ in run.grant.spec.after:
            awaited = self._names[job_id]
            if self._taken_up_blindly.isdisjoint((name, awaited)):
                check(any(map(_is_a_success, self._ran[awaited])), f"{name} did not wait")

    # The end.

    def check_held(self, job: Job) -> None:
        """Check a job that is still in doubt once every host has told its history."""
        assert job.doubt
        self._counts["held in doubt"] += 1
        name = self._name_of(job)
        may_have_been_stopped = job.spec.preemptible or job.spec.failover
        has_cause = self._forgetful or may_have_been_stopped or name in self._taken_up_blindly
        check(job.held and job.doubt.why and has_cause, f"{name} is in doubt for no reason")

    def check_endings(self, jobs: Sequence[Job], roster: Roster) -> None:
        for user in self._revoked:
            check(not roster.named(user), f"{user} was revoked, and is a member again")
            self._counts["revocations kept"] += 1
        names = {self._name_of(job) for job in jobs}
        known = self._in_the_journal.union(*self._in_a_history.values())
        for name in sorted(known - names - self._taken_up_blindly):
            check(False, f"{name} has vanished, though the journal or a host had it")
        self._counts["lost in a rollback"] += len(set(self._names.values()) - names)
        for job in jobs:
            self._counts[job.state] += 1
            if self._name_of(job) not in self._taken_up_blindly:
                self._check_ending(job, self._name_of(job))

    def _check_ending(self, job: Job, name: str) -> None:
        runs = [run for run in self._ran[name] if run.lease.job_id == job.id]
        successes = Counter(self._attempt_of(run) for run in runs if _is_a_success(run))
        has_succeeded = max(successes.values(), default=0) >= job.spec.nodes
        check(has_succeeded or job.state != "succeeded", f"{name} did not really succeed")
        # A request that was accepted twice: this job's own answer may never have arrived.
        is_a_twin = any(each != job.id and its == name for each, its in self._names.items())
        is_asked = name in self._stopped or is_a_twin or job.spec.name == UNKNOWN_SPEC.name
        check(job.state != "cancelled" or is_asked, f"nobody asked to cancel {name}")
        may_be_unheard = job.spec.failover or job.spec.max_nodes or name in self._forgotten
        if has_succeeded and not (may_be_unheard or is_asked or self._exception_for(name)):
            check(job.state == "succeeded", f"{name} has succeeded, and is {job.state}")


def _is_a_success(run: Run) -> bool:
    return run.outcome is not None and run.outcome.is_success()
