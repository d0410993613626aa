"""Judges the cases against hosts and GPUs: it convicts a spot, dismisses its case, or waits.

These are steps 3 and 4 of the account in monitor.py, which builds the cases.
"""

from collections.abc import Iterable, Mapping

from gpubus.model.effects import Note, warning
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.capacity.shape import Spot
from gpubus.services.scheduler.health.evidence import (
    Case,
    Kind,
    kind_key,
)
from gpubus.services.scheduler.health.kinds import Kinds
from gpubus.services.scheduler.health.set_asides import SetAside, SetAsides, fields_of
from gpubus.services.scheduler.health.trials import AFTER_FAILURES, Trials
from gpubus.services.scheduler.health.witnesses import Witnesses

MOST_SUSPECT_HOSTS = 8  # A kind that has run well nowhere is not right about more than these.
MOST_BAD_GPUS = 2  # If jobs fail on more, and run well on none, the fault is the host's.


class Judge:
    """Settles cases, and adds or lifts the set-asides that rest on them."""

    def __init__(
        self,
        hosts: Mapping[str, Host],
        *,
        kinds: Kinds,
        witnesses: Witnesses,
        set_asides: SetAsides,
        notes: list[Note],
    ) -> None:
        self._hosts = hosts
        self._kinds = kinds
        self._witnesses = witnesses
        self._set_asides = set_asides
        self._notes = notes

    def judge_all(self, now_s: float) -> None:
        for kind in list(self._kinds.suspicious.values()):
            self._judge_returns(kind, now_s)
            self._judge_failures(kind, now_s)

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
            if kind.has_a_witness(case) and not self._may_soon_be_excused(kind, case):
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
        # One bad GPU can make a suspect of its host, until the jobs beside it have run well.
        return not any(self._has_a_young_job(kind, case) for case in kind.suspects.values())

    def _may_soon_be_excused(self, kind: Kind, case: Case) -> bool:
        """Whether a running job may yet speak for the spot.

        One on another host with strikes would, by showing that the kind also fails by itself.
        """
        others = (each for each in kind.cases.values() if each.spot.host != case.spot.host)
        return self._has_a_young_job(kind, case) or any(
            not self._witnesses.is_seen_well(job) and kind_key(job) == kind.key
            for other in others
            if not other.is_settled()
            for job in self._witnesses.running_on(other.spot)
        )

    def _has_a_young_job(self, kind: Kind, case: Case) -> bool:
        """Whether the spot has a like job, other than its trial, that may yet run well."""
        return any(
            job.id != case.trials.job_id
            and not self._witnesses.is_seen_well(job)
            and kind_key(job) == kind.key
            for job in self._witnesses.running_on(case.spot)
        )

    def _narrowed(self, kind: Kind, case: Case) -> list[Case]:
        """Return the cases to convict. A host's gives way to its GPUs', if they are few."""
        host = self._hosts.get(case.spot.host)
        if case.spot.gpu is not None or host is None:
            return [case]
        of_gpus = [c for c in kind.cases.values() if c is not case and c.spot.host == host.name]
        gpus = case.gpus() | {each.spot.gpu for each in of_gpus}
        if not of_gpus or len(gpus) > min(MOST_BAD_GPUS, len(host.inventory.gpus) // 2):
            self.dismiss(kind, of_gpus, "the fault is its host's")
            return [case]
        kind.drop(case, is_excused=False)
        return [each for each in of_gpus if len(each.strikes) > 1 and not each.is_settled()]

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
            needs_a_gpu=bool(case.gpus()),
            well_after_s=kind.well_after_s,
        )
        if self._works_for_others(kind, case.spot, now_s) or not self._set_asides.add(entry):
            self._notes.append(warning("jobs_kept_away", **fields_of(case.spot), reason=reason))

    def _works_for_others(self, kind: Kind, spot: Spot, now_s: float) -> bool:
        """Whether some user's jobs run well on the host, and only this user's are known not to."""
        failing = {
            each.user
            for each in self._kinds.suspicious.values()
            if spot in each.suspects and each.suspects[spot].is_settled()
        }
        is_the_gpus_fault = spot.gpu is not None and kind.has_run_well(Spot(spot.host))
        if is_the_gpus_fault or len(failing) > 1:
            return False
        users = self._witnesses.users_served_by(spot.host, kind.well_after_s, now_s)
        return bool(users - failing)

    def dismiss(self, kind: Kind, cases: Iterable[Case], why: str) -> None:
        for case in cases:
            kind.drop(case, is_excused=False)
            self._set_asides.lift_if_resting_on(case.spot, kind.key, why)

    def withdraw_returns(self, kind: Kind, job_id: int) -> None:
        """Clear the hosts that have returned no job of the kind but this one."""
        returned = (case for case in kind.suspects.values() if case.standing == "returned")
        alone = [case for case in returned if all(s.job_id == job_id for s in case.strikes)]
        self.dismiss(kind, alone, f"other hosts cannot start job {job_id} either")
