"""The hosts and GPUs that are set aside for everyone's jobs, and their trials.

The granting cycle needs to know nothing of them. Each `Host` is told which of its spots are closed,
and offers no room there. When a trial is due the spot opens, and its next grant closes it again.
"""

from collections.abc import Hashable, Mapping

from gpubus.messages.jobs import Lease
from gpubus.model.effects import Note, note, warning
from gpubus.model.units import format_duration
from gpubus.services.scheduler.capacity.host import Aside, Host
from gpubus.services.scheduler.capacity.shape import Spot
from gpubus.services.scheduler.health.evidence import LEAST_WELL_S, is_on
from gpubus.services.scheduler.health.trials import AFTER_FAILURES, AFTER_RETURNS, Trials


class SetAside:
    """Why one spot is set aside, and what would clear it."""

    def __init__(
        self,
        spot: Spot,
        reason: str,
        since_s: float,
        *,
        kind: Hashable,
        needs_a_gpu: bool = False,
        is_for_returns: bool = False,
        well_after_s: float = LEAST_WELL_S,
    ) -> None:
        self.spot = spot
        self.reason = reason
        self.since_s = since_s
        self.kind = kind  # The key of the kind whose case it rests on, if it rests on one.
        self.needs_a_gpu = needs_a_gpu  # A job without one says nothing of a broken driver.
        self.is_for_returns = is_for_returns
        self.well_after_s = well_after_s
        self.trials = Trials(AFTER_RETURNS if is_for_returns else AFTER_FAILURES)

    def as_shown(self, now_s: float) -> Aside:
        trials = self.trials
        if trials.is_open(now_s):
            next_step = "it may take one other job, as a trial"
        elif trials.job_id is not None:
            next_step = f"job {trials.job_id} is trying it"
        else:
            next_step = f"it is tried again after a pause of {format_duration(trials.pause_s)}"
        return Aside(reason=f"{self.reason}; {next_step}", is_open=trials.is_open(now_s))


class SetAsides:
    """Keeps the set-asides, and keeps the hosts in step with them."""

    def __init__(self, hosts: Mapping[str, Host], notes: list[Note]) -> None:
        self.by_spot: dict[Spot, SetAside] = {}
        self._hosts = hosts
        self._notes = notes
        self._told: set[str] = set()  # The hosts that were last told of some set-aside.

    def add(self, entry: SetAside) -> bool:
        """Set a spot aside, unless it is so already or is the last host that takes jobs."""
        spot = entry.spot
        others = (host for host in self._hosts.values() if host.name != spot.host)
        has_another = any(host.is_open() and not host.is_set_aside() for host in others)
        if spot in self.by_spot or (spot.gpu is None and not has_another):
            return False
        self.by_spot[spot] = entry
        self._notes.append(warning("host_set_aside", **fields_of(spot), reason=entry.reason))
        return True

    def lift(self, spot: Spot, why: str) -> None:
        if self.by_spot.pop(spot, None):
            self._notes.append(note("host_cleared", **fields_of(spot), reason=why))

    def lift_if_resting_on(self, spot: Spot, kind: Hashable, why: str) -> None:
        if (entry := self.by_spot.get(spot)) and entry.kind == kind:
            self.lift(spot, why)

    def on_host(self, name: str) -> list[SetAside]:
        return [entry for entry in self.by_spot.values() if entry.spot.host == name]

    def under(self, lease: Lease) -> list[SetAside]:
        """Return the set-asides of the lease's host and of its GPUs."""
        return [entry for entry in self.by_spot.values() if is_on(lease, entry.spot)]

    def on_good_run(self, job_id: int, lease: Lease, granted_at: float) -> None:
        for entry in self.under(lease):
            if granted_at >= entry.since_s and (lease.gpus or not entry.needs_a_gpu):
                self.lift(entry.spot, f"job {job_id} ran well there")
            elif entry.trials.job_id == job_id:
                entry.trials.end()

    def tell_hosts(self, now_s: float) -> None:
        shown: dict[str, dict[int | None, Aside]] = {name: {} for name in self._told}
        for spot, entry in self.by_spot.items():
            shown.setdefault(spot.host, {})[spot.gpu] = entry.as_shown(now_s)
        self._told = {name for name, asides in shown.items() if asides}
        for name in sorted(shown.keys() & self._hosts.keys()):
            self._hosts[name].on_set_aside(shown[name])


def fields_of(spot: Spot) -> dict[str, object]:
    """Return the fields that name a spot in the log."""
    return {"host": spot.host} if spot.gpu is None else {"host": spot.host, "gpu": spot.gpu}
