"""Host health: decides whether failures are a host's fault, a GPU's, or the jobs' own.

A broken host fails a job in a moment and is then the only host with room, so it would eat a whole
sweep while the good hosts work on their first jobs. Yet a broken script looks just the same from
that host. Only like jobs elsewhere can tell the two apart. evidence.py defines the words, and a
case goes through these steps:

1. After two or three strikes the spot is a **suspect**. It gets the kind's jobs one at a time, as
   trials, and from far apart in their sweep, since parameters that crash tend to be neighbours.
2. Once chance is ruled out, the spot gets no more of them while the evidence comes in.
3. If the kind has no other spot left, the fault is its own, and its strikes are excused. If a like
   job runs well elsewhere, the spot is **convicted**, and the kind is kept from it.
4. A convicted spot is also set aside for everyone, unless another user's jobs run well there. As
   the evidence is one user's, any other job may try the spot at once, and clears it by running.

A host that returns a job as its own fault needs no such proof, and is set aside at once. But if a
second host returns the same job, or a kind that runs nowhere, then the job is to blame after all.

This file builds the cases from the ends of leases. verdicts.py judges them, and steering.py keeps
jobs from the spots. Nothing here looks at the queue, and nothing is journalled: a scheduler that
restarts learns the same again from a few failures.
"""

from collections.abc import Iterator, Mapping
from math import inf

from gpubus.messages.jobs import Job, Lease
from gpubus.messages.outcomes import Outcome
from gpubus.model.effects import Effects, Note, note, warning
from gpubus.model.text import some_of
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.capacity.pool import Pool
from gpubus.services.scheduler.capacity.shape import Shape, Spot
from gpubus.services.scheduler.health.evidence import (
    AT_ONCE_S,
    GoodRun,
    Kind,
    Strike,
    is_on,
    kind_key,
    spots_of,
)
from gpubus.services.scheduler.health.kinds import Kinds
from gpubus.services.scheduler.health.mishaps import MOST_FAILURES_KEPT, Mishaps, Trickle
from gpubus.services.scheduler.health.set_asides import SetAside, SetAsides
from gpubus.services.scheduler.health.steering import RETRY_PATIENCE_S, Steering
from gpubus.services.scheduler.health.trials import AFTER_RETURNS, Trials
from gpubus.services.scheduler.health.verdicts import Judge
from gpubus.services.scheduler.health.witnesses import Witnesses
from gpubus.services.scheduler.queue.orders.prediction import RunTimePredictor

MAX_RETURNS = 6  # A job fails once hosts have returned it so often as their own fault.
LOOK_EVERY_S = 1.0  # How often the running jobs are looked at, while a verdict depends on them.
TIDY_EVERY_S = 600.0
MAX_WHY_CHARS = 200


class HostHealth:
    """Hears how every lease ends. `review` then reaches the verdicts, once in a batch."""

    def __init__(
        self,
        hosts: Mapping[str, Host],
        jobs: Mapping[int, Job],
        pool: Pool,
        predictor: RunTimePredictor,
    ) -> None:
        self._hosts = hosts
        self._jobs = jobs
        self._pool = pool
        self._notes: list[Note] = []
        self._kinds = Kinds()
        self._witnesses = Witnesses(hosts, jobs)
        self._mishaps: dict[int, Mishaps] = {}  # By job.
        self._trickle = Trickle()
        self._set_asides = SetAsides(hosts, self._notes)
        self._judge = Judge(
            hosts,
            kinds=self._kinds,
            witnesses=self._witnesses,
            set_asides=self._set_asides,
            notes=self._notes,
        )
        self.steering = Steering(hosts, jobs, pool, predictor, self._kinds.troubled, self._mishaps)
        self._problems: dict[str, str] = {}  # By host: what its beacons say is wrong.
        self._boots: dict[str, str] = {}  # By host.
        self._with_remarks: set[str] = set()  # The hosts that were told of jobs kept from them.
        self._has_news = False
        self._due_s = inf
        self._look_at_s = -inf
        self._watch_until_s = -inf
        self._tidy_at_s = -inf

    # Hosts.

    def on_beacon(self, host: Host) -> None:
        """Log a problem that the host reports. A host that has rebooted may be tried at once."""
        name, problem = host.name, host.health.problem
        if problem != self._problems.get(name):
            self._has_news = True
            if problem is None:
                del self._problems[name]
                self._notes.append(note("host_cleared", host=name, reason="its problem has gone"))
            else:
                if name not in self._problems:  # Its words may change with each beacon.
                    self._notes.append(warning("host_set_aside", host=name, reason=problem))
                self._problems[name] = problem
        if self._boots.setdefault(name, host.inventory.boot) != host.inventory.boot:
            self._boots[name] = host.inventory.boot
            for spot, trials in self._all_trials():
                if spot.host == name:
                    trials.cut_pause_short()
                    self._has_news = True

    def on_resume(self, host: Host) -> None:
        """Forget all that is held against the host and its GPUs, on the admin's word."""
        for entry in self._set_asides.on_host(host.name):
            self._set_asides.lift(entry.spot, "it was resumed")
        self._kinds.forget_host(host.name)
        for spot in [spot for spot in self._trickle.by_spot if spot.host == host.name]:
            self._trickle.clear(spot)
        for mishaps in self._mishaps.values():
            mishaps.forget(host.name)
        self._has_news = True

    # Leases.

    def on_granted(self, job: Job, now_s: float) -> float:
        """Begin a trial at each doubtful spot of the job's. Return when the next review is due."""
        if not (self._kinds.suspicious or self._set_asides.by_spot):
            return self._due_s
        for lease in job.leases:
            for trials in self._trials_under(job, lease):
                if trials.job_id is None:
                    trials.begin(job.id)
                    self._has_news = True
        if self._has_news:
            self._publish(now_s)
        return self._due_s

    def on_end(self, job: Job, lease: Lease, outcome: Outcome, why: str, now_s: float) -> None:
        """Learn from the end of a lease, which `why` puts into words if it was no success."""
        if len(self._hosts) < 2 and not self._kinds.troubled:
            return  # There is nowhere else for a job to run, and nothing to compare with.
        run_s = outcome.run_s
        if run_s is None:
            run_s = 0.0 if job.started_at is None else now_s - job.started_at
        has_failed = outcome.cause in ("exited", "fault") and not outcome.is_success()
        is_no_evidence = outcome.is_hopeless or outcome.unseen or outcome.took_too_much_memory
        if outcome.is_success() or (run_s > AT_ONCE_S and not outcome.unseen):
            self._on_good_run(job, lease, now_s)
            self._witnesses.on_good_end(job, lease.host, now_s)
        elif has_failed and not (job.must_stop() or is_no_evidence):
            self._on_failure(job, lease, max(run_s, 0.0), _brief(why), now_s)
        self._witnesses.forget(job)

    def on_returned(self, job: Job, lease: Lease, outcome: Outcome, now_s: float) -> str | None:
        """Learn that a host could not start a job. Return why the job must fail, if it must."""
        if self._hosts[lease.host].health.problem:
            return None  # Its beacons keep it closed for just as long as the problem lasts.
        why = _brief(outcome.detail or "it gave no reason")
        kind = self._kind_in_trouble(job, now_s)
        mishaps = self._mishaps.setdefault(job.id, Mishaps())
        mishaps.returned_by.add(lease.host)
        mishaps.returns += 1
        mishaps.last_s = now_s
        self._fail_trials(job, lease, now_s)
        if job.submitted_at <= kind.hopeless_at_s:
            return f"no host could start jobs like it. On {lease.host}: {why}"
        if mishaps.returns >= MAX_RETURNS:
            self._judge.withdraw_returns(kind, job.id)
            if not kind.good_runs:
                kind.hopeless_at_s = now_s
                self._judge.dismiss(
                    kind, list(kind.suspects.values()), "no host can start those jobs"
                )
            hosts = some_of(sorted(mishaps.returned_by))
            return f"it could not be started in {MAX_RETURNS} tries, on {hosts}: {why}"
        if len(mishaps.returned_by) > 1:
            self._judge.withdraw_returns(kind, job.id)
            return None
        spot = Spot(lease.host)
        case = kind.add_strike(spot, _strike(job, lease, why, spot, now_s))
        if case.standing != "returned":
            case.standing = "returned"
            case.trials = Trials(AFTER_RETURNS)
            case.trials.pause(now_s)
            self._kinds.add_suspect(kind, case, now_s)
        return None

    def _on_good_run(self, job: Job, lease: Lease, now_s: float) -> None:
        granted_at = job.granted_at or 0.0
        if self._set_asides.by_spot and self._set_asides.under(lease):
            self._set_asides.on_good_run(job.id, lease, granted_at)
            self._has_news = True
        if self._trickle.by_spot:
            self._follow_trickle(job, lease, now_s)
        if self._witnesses.is_seen_well(job):
            return
        kind = self._kinds.of(job)
        for case in kind.on_good_run(GoodRun(job.id, lease, granted_at, job.submitted_at)):
            kind.drop(case, is_excused=not case.is_settled())
            self._has_news = True
        if kind.suspects and kind.awaits_a_witness():
            self._has_news = True

    def _follow_trickle(self, job: Job, lease: Lease, now_s: float) -> None:
        for spot in spots_of(lease):
            self._trickle.clear(spot)
        earlier = self._mishaps[job.id].failed_on if job.id in self._mishaps else ()
        for spot in (spot for each in earlier for spot in spots_of(each)):
            reason = self._trickle.on_run_elsewhere(spot, job.id)
            if reason and not any(self._witnesses.running_on(spot)):
                entry = SetAside(spot, reason, now_s, kind=None, needs_a_gpu=bool(lease.gpus))
                entry.trials.pause(now_s)
                self._has_news |= self._set_asides.add(entry)

    def _on_failure(self, job: Job, lease: Lease, run_s: float, why: str, now_s: float) -> None:
        kind = self._kind_in_trouble(job, now_s)
        if job.started_at is not None:
            self._on_host_can_start_jobs(kind, job, lease)
        if kind.may_be_mended(job):
            cases = (kind.cases.get(spot) for spot in spots_of(lease))
            for case in [case for case in cases if case and not case.is_settled()]:
                kind.drop(case, is_excused=False)
        if kind.on_failure(job.id, run_s, now_s):
            convicted = [case for case in kind.suspects.values() if case.standing == "convicted"]
            baseless = [case for case in convicted if not kind.has_a_witness(case)]
            self._judge.dismiss(kind, baseless, "like jobs have failed elsewhere too")
        self._watch_until_s = max(self._watch_until_s, now_s + kind.well_after_s + LOOK_EVERY_S)
        # Any rank can bring a gang down, and a job with `--host` has no like elsewhere.
        if not job.spec.gang and not job.spec.host and len(self._hosts) > 1:
            self._add_strikes(kind, job, lease, why, now_s)
        self._fail_trials(job, lease, now_s)

    def _on_host_can_start_jobs(self, kind: Kind, job: Job, lease: Lease) -> None:
        """Drop what a host's returns have brought on it, since a later job did start there."""
        spot = Spot(lease.host)
        granted_at = job.granted_at or 0.0
        case = kind.suspects.get(spot)
        if case and case.standing == "returned" and granted_at > case.strikes[-1].granted_at:
            kind.drop(case, is_excused=False)
        entry = self._set_asides.by_spot.get(spot)
        if entry and entry.is_for_returns and granted_at >= entry.since_s:
            self._set_asides.lift(spot, f"job {job.id} started there")

    def _add_strikes(self, kind: Kind, job: Job, lease: Lease, why: str, now_s: float) -> None:
        host, *gpus = spots_of(lease)
        earlier = self._mishaps[job.id].failed_on if job.id in self._mishaps else []
        if len(earlier) == 1 and earlier[0].host != lease.host and kind.has_run_well(host):
            kind.excuse_one()
        of_host = kind.suspects.get(host)
        has_other_gpus = len(self._hosts[lease.host].inventory.gpus) > len(gpus)
        if not has_other_gpus or (of_host and of_host.is_settled()):
            gpus = []
        is_a_gpus_fault = not of_host and any(gpu in kind.suspects for gpu in gpus)
        strike = _strike(job, lease, why, gpus[0] if gpus else host, now_s)
        kind.shape = Shape.asked_by(job.spec)
        struck = gpus if is_a_gpus_fault else [host, *gpus]
        for spot in () if earlier else struck:  # A retry may just fail as it did before.
            case = kind.add_strike(spot, strike)
            is_explained = spot == host and bool(gpus) and case.has_a_common_gpu()
            if case.standing == "open" and kind.is_suspicious(case) and not is_explained:
                case.standing = "suspect"
                self._kinds.add_suspect(kind, case, now_s)
        if job.failures < job.spec.retries:
            mishaps = self._mishaps.setdefault(job.id, Mishaps())
            mishaps.failed_on = [*mishaps.failed_on[-MOST_FAILURES_KEPT:], lease]
            mishaps.granted_at = job.granted_at or 0.0
            mishaps.last_s = now_s
            for spot in gpus or [host]:
                self._trickle.on_failure(spot, job.id, kind.key, job.submitted_at, why)

    def _fail_trials(self, job: Job, lease: Lease, now_s: float) -> None:
        kind = self._kinds.of(job)
        for entry in self._set_asides.under(lease):
            if entry.trials.job_id == job.id:
                entry.trials.end()
                entry.trials.pause(now_s)
        for spot in spots_of(lease):
            if (case := kind.suspects.get(spot)) and case.trials.job_id == job.id:
                case.trials.end()
                if case.strikes[-1].job_id == job.id:
                    case.failed_trials += 1
                if case.is_settled() or kind.has_enough_strikes(case):
                    case.trials.pause(now_s)

    # The review.

    def review(self, now_s: float) -> Effects:
        """Reach the verdicts that the batch and the time allow. This comes before granting."""
        self.steering.now_s = now_s
        if not self._has_news and now_s < self._due_s:
            return Effects(wake_at_s=self._due_s)
        if now_s >= self._look_at_s:
            self._look_at_s = now_s + LOOK_EVERY_S
            self._look_at_running_jobs(now_s)
        self._end_void_trials()
        self._judge.judge_all(now_s)
        if now_s >= self._tidy_at_s:
            self._tidy_at_s = now_s + TIDY_EVERY_S
            self._tidy(now_s)
        self._publish(now_s)
        effects = Effects(notes=list(self._notes), wake_at_s=self._due_s)
        self._notes.clear()
        return effects

    def _look_at_running_jobs(self, now_s: float) -> None:
        """Count as good runs the jobs that have outlived the failures of their like."""
        users = {kind.user for kind in self._kinds.troubled.values()}
        on_trial: dict[int | None, float] = {
            entry.trials.job_id: entry.well_after_s for entry in self._set_asides.by_spot.values()
        }
        if not users and not on_trial:
            return
        seen_well = []
        for host in self._hosts.values():
            for job_id, lease in host.leases.values():
                job = self._jobs[job_id]
                if job.started_at is None or not (job.user in users or job_id in on_trial):
                    continue
                kind = self._kinds.troubled.get(kind_key(job))
                well_after_s = max(kind.well_after_s if kind else 0, on_trial.get(job_id, 0))
                # A job on a silent host may have died long ago.
                if 0 < well_after_s <= min(now_s, host.heard_s) - job.started_at:
                    seen_well.append(job)
                    if not self._witnesses.is_seen_well(job):
                        self._on_good_run(job, lease, now_s)
        for job in seen_well:  # Only now, so that each rank of a gang has counted.
            self._witnesses.on_seen_well(job)

    def _end_void_trials(self) -> None:
        """End the trials that can give no verdict, as when the job was cancelled or lost."""
        for spot, trials in self._all_trials():
            if trials.job_id is not None:
                job = self._jobs.get(trials.job_id)
                is_there = job and any(is_on(lease, spot) for lease in job.open_leases())
                if not job or not is_there or self._witnesses.is_seen_well(job):
                    trials.end()

    def _tidy(self, now_s: float) -> None:
        self._kinds.forget_old_cases(now_s)
        for job_id in [job_id for job_id in self._mishaps if job_id not in self._jobs]:
            del self._mishaps[job_id]
        self._witnesses.forget_ended_jobs()
        for spot in [spot for spot in self._set_asides.by_spot if spot.host not in self._hosts]:
            self._set_asides.lift(spot, "its host was forgotten")

    def _publish(self, now_s: float) -> None:
        """Tell the hosts and the pool how things stand, and work out when to review next."""
        self._has_news = False
        self._kinds.unlist_those_without_suspects()
        self._set_asides.tell_hosts(now_s)
        self._tell_hosts_of_jobs_kept_away()
        self.steering.set_aside = frozenset(self._set_asides.by_spot)
        self._pool.on_bars_changed()
        cases = [
            case for kind in self._kinds.suspicious.values() for case in kind.suspects.values()
        ]
        trials = [each for _, each in self._all_trials()]
        is_watching = (
            now_s < self._watch_until_s
            or any(each.job_id is not None for each in trials)
            or any(case.standing == "suspect" for case in cases)
        )
        due_s = [each.due_s for each in trials if each.due_s > now_s]
        if is_watching:
            due_s.append(max(self._look_at_s, now_s))
        if self._kinds.troubled or self._mishaps:
            due_s.append(self._tidy_at_s)
        self._due_s = min(due_s, default=inf)

    def _tell_hosts_of_jobs_kept_away(self) -> None:
        remarks: dict[str, list[str]] = {name: [] for name in self._with_remarks}
        for kind in self._kinds.suspicious.values():
            for spot, case in kind.suspects.items():
                if case.is_settled() and spot not in self._set_asides.by_spot:
                    where = "it" if spot.gpu is None else f"GPU {spot.gpu}"
                    remark = f"some jobs are kept from {where}: {kind.reason_for(case)}"
                    remarks.setdefault(spot.host, []).append(remark)
        self._with_remarks = {name for name, said in remarks.items() if said}
        for name in remarks.keys() & self._hosts.keys():
            self._hosts[name].on_jobs_kept_away(remarks[name])

    # Looking things up.

    def _kind_in_trouble(self, job: Job, now_s: float) -> Kind:
        kind = self._kinds.of(job)
        self._kinds.add_troubled(kind)
        self._has_news = True
        self._watch_until_s = max(self._watch_until_s, now_s + RETRY_PATIENCE_S + LOOK_EVERY_S)
        return kind

    def _all_trials(self) -> Iterator[tuple[Spot, Trials]]:
        for spot, entry in self._set_asides.by_spot.items():
            yield spot, entry.trials
        for kind in self._kinds.suspicious.values():
            for spot, case in kind.suspects.items():
                yield spot, case.trials

    def _trials_under(self, job: Job, lease: Lease) -> Iterator[Trials]:
        for entry in self._set_asides.under(lease):
            yield entry.trials
        if kind := self._kinds.suspicious.get(kind_key(job)):
            for spot in spots_of(lease):
                if case := kind.suspects.get(spot):
                    yield case.trials


def _strike(job: Job, lease: Lease, why: str, counts_at: Spot, now_s: float) -> Strike:
    return Strike(
        job_id=job.id,
        gpus=lease.gpus,
        granted_at=job.granted_at or 0.0,
        submitted_at=job.submitted_at,
        at_s=now_s,
        why=why,
        counts_at=counts_at,
    )


def _brief(why: str) -> str:
    line = " ".join(why.split()).rstrip(".")
    return line if len(line) <= MAX_WHY_CHARS else f"{line[:MAX_WHY_CHARS]}…"
