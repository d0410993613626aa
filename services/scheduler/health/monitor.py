"""Host health: decides whether failures are a host's fault, a card's, or the jobs' own.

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

steering.py keeps jobs from the spots. Nothing here looks at the queue, and nothing is journalled:
a scheduler that restarts learns the same again from a few failures.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping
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
    Case,
    GoodRun,
    Kind,
    Strike,
    is_on,
    kind_key,
    spots_of,
)
from gpubus.services.scheduler.health.mishaps import MOST_FAILURES_KEPT, Mishaps, Trickle
from gpubus.services.scheduler.health.set_asides import SetAside, SetAsides, fields_of
from gpubus.services.scheduler.health.steering import RETRY_PATIENCE_S, Steering
from gpubus.services.scheduler.health.trials import AFTER_FAILURES, AFTER_RETURNS, Trials
from gpubus.services.scheduler.queue.orders.prediction import RunTimePredictor

MAX_RETURNS = 6  # A job fails once hosts have returned it so often as their own fault.
MOST_SUSPECT_HOSTS = 8  # A kind that has run well nowhere is not right about more than these.
MOST_BAD_CARDS = 2  # If jobs fail on more, and run well on none, the fault is the host's.
MAX_KINDS = 2000
LOOK_EVERY_S = 1.0  # How often the running jobs are looked at, while a verdict depends on them.
TIDY_EVERY_S = 600.0
FORGET_S = 3600.0  # A case is dropped when its spot could have been tried for so long, and was not.
WORKED_LATELY_S = 600.0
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
        self._kinds: OrderedDict[Hashable, Kind] = OrderedDict()  # The latest used comes last.
        self._troubled: dict[Hashable, Kind] = {}  # Those that have cases.
        self._suspicious: dict[Hashable, Kind] = {}  # Those that have suspects.
        self._mishaps: dict[int, Mishaps] = {}  # By job.
        self._trickle = Trickle()
        self._set_asides = SetAsides(hosts, self._notes)
        self.steering = Steering(hosts, jobs, pool, predictor, self._troubled, self._mishaps)
        self._seen_well: set[tuple[int, int]] = set()  # Running jobs, each with its attempt.
        self._worked_for: dict[str, dict[str, float]] = {}  # By host and user: the last good end.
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
        """Forget all that is held against the host and its cards, on the admin's word."""
        for entry in self._set_asides.on_host(host.name):
            self._set_asides.lift(entry.spot, "it was resumed")
        for kind in self._troubled.values():
            for case in [case for case in kind.cases.values() if case.spot.host == host.name]:
                kind.drop(case, is_excused=False)
        for spot in [spot for spot in self._trickle.by_spot if spot.host == host.name]:
            self._trickle.clear(spot)
        for mishaps in self._mishaps.values():
            mishaps.forget(host.name)
        self._has_news = True

    # Leases.

    def on_granted(self, job: Job, now_s: float) -> float:
        """Begin a trial at each doubtful spot of the job's. Return when the next review is due."""
        if not (self._suspicious or self._set_asides.by_spot):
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
        if len(self._hosts) < 2 and not self._troubled:
            return  # There is nowhere else for a job to run, and nothing to compare with.
        run_s = outcome.run_s
        if run_s is None:
            run_s = 0.0 if job.started_at is None else now_s - job.started_at
        has_failed = outcome.cause in ("exited", "fault") and not outcome.is_success()
        is_no_evidence = outcome.is_hopeless or outcome.unseen or outcome.took_too_much_memory
        if outcome.is_success() or (run_s > AT_ONCE_S and not outcome.unseen):
            self._on_good_run(job, lease, now_s)
            self._worked_for.setdefault(lease.host, {})[job.user] = now_s
        elif has_failed and not (job.must_stop() or is_no_evidence):
            self._on_failure(job, lease, max(run_s, 0.0), _brief(why), now_s)
        if self._seen_well:
            self._seen_well.discard((job.id, job.attempts))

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
            self._withdraw_returns(kind, job.id)
            if not kind.good_runs:
                kind.hopeless_at_s = now_s
                self._dismiss(kind, list(kind.suspects.values()), "no host can start those jobs")
            hosts = some_of(sorted(mishaps.returned_by))
            return f"it could not be started in {MAX_RETURNS} tries, on {hosts}: {why}"
        if len(mishaps.returned_by) > 1:
            self._withdraw_returns(kind, job.id)
            return None
        spot = Spot(lease.host)
        case = kind.add_strike(spot, _strike(job, lease, why, spot, now_s))
        if case.standing != "returned":
            case.standing = "returned"
            case.trials = Trials(AFTER_RETURNS)
            case.trials.pause(now_s)
            self._add_suspect(kind, case, now_s)
        return None

    def _on_good_run(self, job: Job, lease: Lease, now_s: float) -> None:
        granted_at = job.granted_at or 0.0
        if self._set_asides.by_spot and self._set_asides.under(lease):
            self._set_asides.on_good_run(job.id, lease, granted_at)
            self._has_news = True
        if self._trickle.by_spot:
            self._follow_trickle(job, lease, now_s)
        if (job.id, job.attempts) in self._seen_well:
            return
        kind = self._kind_of(job)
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
            if reason and not any(self._running_on(spot)):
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
            self._dismiss(kind, baseless, "like jobs have failed elsewhere too")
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
        host, *cards = spots_of(lease)
        earlier = self._mishaps[job.id].failed_on if job.id in self._mishaps else []
        if len(earlier) == 1 and earlier[0].host != lease.host and kind.has_run_well(host):
            kind.excuse_one()
        of_host = kind.suspects.get(host)
        has_other_cards = len(self._hosts[lease.host].inventory.gpus) > len(cards)
        if not has_other_cards or (of_host and of_host.is_settled()):
            cards = []
        is_a_cards_fault = not of_host and any(card in kind.suspects for card in cards)
        strike = _strike(job, lease, why, cards[0] if cards else host, now_s)
        kind.shape = Shape.asked_by(job.spec)
        struck = cards if is_a_cards_fault else [host, *cards]
        for spot in () if earlier else struck:  # A retry may just fail as it did before.
            case = kind.add_strike(spot, strike)
            is_explained = spot == host and bool(cards) and case.has_a_common_card()
            if case.standing == "open" and kind.is_suspicious(case) and not is_explained:
                case.standing = "suspect"
                self._add_suspect(kind, case, now_s)
        if job.failures < job.spec.retries:
            mishaps = self._mishaps.setdefault(job.id, Mishaps())
            mishaps.failed_on = [*mishaps.failed_on[-MOST_FAILURES_KEPT:], lease]
            mishaps.granted_at = job.granted_at or 0.0
            mishaps.last_s = now_s
            for spot in cards or [host]:
                self._trickle.on_failure(spot, job.id, kind.key, job.submitted_at, why)

    def _fail_trials(self, job: Job, lease: Lease, now_s: float) -> None:
        kind = self._kind_of(job)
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

    def _withdraw_returns(self, kind: Kind, job_id: int) -> None:
        """Clear the hosts that have returned no job of the kind but this one."""
        returned = (case for case in kind.suspects.values() if case.standing == "returned")
        alone = [case for case in returned if all(s.job_id == job_id for s in case.strikes)]
        self._dismiss(kind, alone, f"other hosts cannot start job {job_id} either")

    # Verdicts.

    def review(self, now_s: float) -> Effects:
        """Reach the verdicts that the batch and the time allow. This comes before granting."""
        self.steering.now_s = now_s
        if not self._has_news and now_s < self._due_s:
            return Effects(wake_at_s=self._due_s)
        if now_s >= self._look_at_s:
            self._look_at_s = now_s + LOOK_EVERY_S
            self._look_at_running_jobs(now_s)
        self._end_void_trials()
        for kind in list(self._suspicious.values()):
            self._judge_returns(kind, now_s)
            self._judge_failures(kind, now_s)
        if now_s >= self._tidy_at_s:
            self._tidy_at_s = now_s + TIDY_EVERY_S
            self._tidy(now_s)
        self._publish(now_s)
        effects = Effects(notes=list(self._notes), wake_at_s=self._due_s)
        self._notes.clear()
        return effects

    def _look_at_running_jobs(self, now_s: float) -> None:
        """Count as good runs the jobs that have outlived the failures of their like."""
        users = {kind.user for kind in self._troubled.values()}
        on_trial: dict[int | None, float] = {
            entry.trials.job_id: entry.well_after_s for entry in self._set_asides.by_spot.values()
        }
        if not users and not on_trial:
            return
        seen_well = set()
        for host in self._hosts.values():
            for job_id, lease in host.leases.values():
                job = self._jobs[job_id]
                if job.started_at is None or not (job.user in users or job_id in on_trial):
                    continue
                kind = self._troubled.get(kind_key(job))
                well_after_s = max(kind.well_after_s if kind else 0, on_trial.get(job_id, 0))
                # A job on a silent host may have died long ago.
                if 0 < well_after_s <= min(now_s, host.heard_s) - job.started_at:
                    seen_well.add((job_id, job.attempts))
                    if (job_id, job.attempts) not in self._seen_well:
                        self._on_good_run(job, lease, now_s)
        self._seen_well |= seen_well

    def _end_void_trials(self) -> None:
        """End the trials that can give no verdict, as when the job was cancelled or lost."""
        for spot, trials in self._all_trials():
            if trials.job_id is not None:
                job = self._jobs.get(trials.job_id)
                is_there = job and any(is_on(lease, spot) for lease in job.open_leases())
                if not job or not is_there or (job.id, job.attempts) in self._seen_well:
                    trials.end()

    def _judge_returns(self, kind: Kind, now_s: float) -> None:
        returned = [case for case in kind.suspects.values() if case.standing == "returned"]
        is_believed = len(returned) == 1 or bool(kind.good_runs)
        for case in returned:
            if is_believed and not case.has_set_aside:
                reason = kind.reason_for(case)
                entry = SetAside(case.spot, reason, now_s, kind=kind.key, is_for_returns=True)
                entry.trials.pause(now_s)
                self._set_asides.add(entry)
            elif not is_believed:
                why = "other hosts cannot start those jobs either"
                self._set_asides.lift_if_resting_on(case.spot, kind.key, why)
            case.has_set_aside = is_believed

    def _judge_failures(self, kind: Kind, now_s: float) -> None:
        suspects = [case for case in kind.suspects.values() if case.standing == "suspect"]
        if suspects and self._fails_everywhere(kind):
            for case in [case for case in kind.cases.values() if not case.is_settled()]:
                kind.drop(case, is_excused=True)
            return
        for case in sorted(suspects, key=lambda case: case.spot.gpu is not None):  # Hosts first.
            is_still_suspect = case.standing == "suspect" and case.spot in kind.suspects
            if not (is_still_suspect and kind.has_enough_strikes(case)):
                continue
            if kind.has_a_witness(case) and not self._has_a_young_job(kind, case):
                for guilty in self._narrowed(kind, case):
                    self._convict(kind, guilty, now_s)

    def _fails_everywhere(self, kind: Kind) -> bool:
        assert kind.shape is not None
        hosts = {spot.host for spot in kind.suspects}
        if len(hosts) > MOST_SUSPECT_HOSTS and not kind.good_runs:
            return True
        elsewhere = kind.shape._replace(barred=frozenset(kind.suspects))
        if any(host.is_open() and host.ranks_if_idle(elsewhere) for host in self._hosts.values()):
            return False
        # One bad card can make a suspect of its host, until the jobs beside it have run well.
        return not any(self._has_a_young_job(kind, case) for case in kind.suspects.values())

    def _has_a_young_job(self, kind: Kind, case: Case) -> bool:
        """Whether the spot has a like job, other than its trial, that may yet run well."""
        return any(
            job.id != case.trials.job_id
            and (job.id, job.attempts) not in self._seen_well
            and kind_key(job) == kind.key
            for job in self._running_on(case.spot)
        )

    def _narrowed(self, kind: Kind, case: Case) -> list[Case]:
        """Return the cases to convict. A host's gives way to its cards', if they are few."""
        host = self._hosts.get(case.spot.host)
        if case.spot.gpu is not None or host is None:
            return [case]
        of_cards = [c for c in kind.cases.values() if c is not case and c.spot.host == host.name]
        cards = case.cards() | {each.spot.gpu for each in of_cards}
        if not of_cards or len(cards) > min(MOST_BAD_CARDS, len(host.inventory.gpus) // 2):
            self._dismiss(kind, of_cards, "the fault is its host's")
            return [case]
        kind.drop(case, is_excused=False)
        return [each for each in of_cards if len(each.strikes) > 1 and not each.is_settled()]

    def _convict(self, kind: Kind, case: Case, now_s: float) -> None:
        case.standing = "convicted"
        case.trials = Trials(AFTER_FAILURES)
        case.trials.pause(now_s)
        kind.suspects[case.spot] = case
        reason = kind.reason_for(case)
        entry = SetAside(
            case.spot,
            reason,
            now_s,
            kind=kind.key,
            needs_a_gpu=bool(case.cards()),
            well_after_s=kind.well_after_s,
        )
        if self._works_for_others(kind, case.spot, now_s) or not self._set_asides.add(entry):
            self._notes.append(warning("jobs_kept_away", **fields_of(case.spot), reason=reason))

    def _works_for_others(self, kind: Kind, spot: Spot, now_s: float) -> bool:
        """Whether some user's jobs run well on the host, and only this user's are known not to."""
        failing = {
            each.user
            for each in self._suspicious.values()
            if spot in each.suspects and each.suspects[spot].is_settled()
        }
        is_the_cards_fault = spot.gpu is not None and kind.has_run_well(Spot(spot.host))
        if is_the_cards_fault or len(failing) > 1:
            return False
        ends = self._worked_for.get(spot.host, {})
        users = {user for user, at_s in ends.items() if now_s < at_s + WORKED_LATELY_S}
        for job in self._running_on(Spot(spot.host)):
            if job.started_at is not None and now_s - job.started_at >= kind.well_after_s:
                users.add(job.user)
        return bool(users - failing)

    def _dismiss(self, kind: Kind, cases: Iterable[Case], why: str) -> None:
        for case in cases:
            kind.drop(case, is_excused=False)
            self._set_asides.lift_if_resting_on(case.spot, kind.key, why)

    def _tidy(self, now_s: float) -> None:
        for kind in list(self._troubled.values()):
            for case in list(kind.cases.values()):
                if now_s > max(case.strikes[-1].at_s, case.trials.due_s) + FORGET_S:
                    kind.drop(case, is_excused=False)
            if not kind.cases and now_s > kind.last_failure_s + FORGET_S:
                del self._troubled[kind.key]
        for job_id in [job_id for job_id in self._mishaps if job_id not in self._jobs]:
            del self._mishaps[job_id]
        self._seen_well = {each for each in self._seen_well if each[0] in self._jobs}
        for spot in [spot for spot in self._set_asides.by_spot if spot.host not in self._hosts]:
            self._set_asides.lift(spot, "its host was forgotten")

    def _publish(self, now_s: float) -> None:
        """Tell the hosts and the pool how things stand, and work out when to review next."""
        self._has_news = False
        self._suspicious = {key: kind for key, kind in self._suspicious.items() if kind.suspects}
        self._set_asides.tell_hosts(now_s)
        self._tell_hosts_of_jobs_kept_away()
        self.steering.set_aside = frozenset(self._set_asides.by_spot)
        self._pool.on_bars_changed()
        cases = [case for kind in self._suspicious.values() for case in kind.suspects.values()]
        trials = [each for _, each in self._all_trials()]
        is_watching = (
            now_s < self._watch_until_s
            or any(each.job_id is not None for each in trials)
            or any(case.standing == "suspect" for case in cases)
        )
        due_s = [each.due_s for each in trials if each.due_s > now_s]
        if is_watching:
            due_s.append(max(self._look_at_s, now_s))
        if self._troubled or self._mishaps:
            due_s.append(self._tidy_at_s)
        self._due_s = min(due_s, default=inf)

    def _tell_hosts_of_jobs_kept_away(self) -> None:
        remarks: dict[str, list[str]] = {name: [] for name in self._with_remarks}
        for kind in self._suspicious.values():
            for spot, case in kind.suspects.items():
                if case.is_settled() and spot not in self._set_asides.by_spot:
                    where = "it" if spot.gpu is None else f"GPU {spot.gpu}"
                    remark = f"some jobs are kept from {where}: {kind.reason_for(case)}"
                    remarks.setdefault(spot.host, []).append(remark)
        self._with_remarks = {name for name, said in remarks.items() if said}
        for name in remarks.keys() & self._hosts.keys():
            self._hosts[name].on_jobs_kept_away(remarks[name])

    # Looking things up.

    def _kind_of(self, job: Job) -> Kind:
        key = kind_key(job)
        kind = self._kinds.pop(key, None) or self._troubled.get(key) or Kind(key, job)
        self._kinds[key] = kind
        if len(self._kinds) > MAX_KINDS:
            _, oldest = self._kinds.popitem(last=False)
            if not oldest.suspects:
                self._troubled.pop(oldest.key, None)
        return kind

    def _kind_in_trouble(self, job: Job, now_s: float) -> Kind:
        kind = self._kind_of(job)
        self._troubled[kind.key] = kind
        self._has_news = True
        self._watch_until_s = max(self._watch_until_s, now_s + RETRY_PATIENCE_S + LOOK_EVERY_S)
        return kind

    def _add_suspect(self, kind: Kind, case: Case, now_s: float) -> None:
        case.suspected_s = now_s
        kind.suspects[case.spot] = case
        self._suspicious[kind.key] = kind

    def _running_on(self, spot: Spot) -> Iterator[Job]:
        host = self._hosts.get(spot.host)
        for job_id, lease in host.leases.values() if host else ():
            if is_on(lease, spot) and not lease.after:
                yield self._jobs[job_id]

    def _all_trials(self) -> Iterator[tuple[Spot, Trials]]:
        for spot, entry in self._set_asides.by_spot.items():
            yield spot, entry.trials
        for kind in self._suspicious.values():
            for spot, case in kind.suspects.items():
                yield spot, case.trials

    def _trials_under(self, job: Job, lease: Lease) -> Iterator[Trials]:
        for entry in self._set_asides.under(lease):
            yield entry.trials
        if kind := self._suspicious.get(kind_key(job)):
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
