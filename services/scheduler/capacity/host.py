"""One host as the scheduler sees it: its phase, its leases, and what they leave free.

The scheduler's own record of leases says what is free, and not the host's word. A lease that the
host still holds after the scheduler has ended it is a **stray**. A stray keeps its capacity until
the host reports it gone.

A `Host` changes only through its own methods, and each tells the pool. So the pool's caches stay
true without any help from the caller.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple, Protocol

from gpubus.messages import levels
from gpubus.messages.frames import Beacon
from gpubus.messages.hosts import GpuUse, GpuView, Health, HeldLease, HostView, Inventory
from gpubus.messages.jobs import Lease
from gpubus.messages.outcomes import Metrics, Usage
from gpubus.model.software import Need
from gpubus.services.scheduler.capacity.free import Capacity, Claim
from gpubus.services.scheduler.capacity.host_phases import HOST_TRANSITIONS, LIVE_PHASES, HostPhase
from gpubus.services.scheduler.capacity.shape import Constraints, Shape, Spot

MOST_REASONS = 3
_UNKNOWN_HEALTH = Health()


class PathReport(NamedTuple):
    """What a host last said about one path."""

    proof: str | None  # As in PathSeen.
    at_s: float


class Aside(NamedTuple):
    """How a host or a GPU stands that health/ has set aside."""

    reason: str
    is_open: bool  # It may be granted one job, as a trial.


class JobLease(NamedTuple):
    job_id: int
    lease: Lease


class HostObserver(Protocol):
    """Whoever caches facts about hosts. That is the pool."""

    def on_host_changed(self, host: "Host") -> None: ...

    def on_leases_changed(self, host: "Host") -> None: ...


class Host:
    """A host that the scheduler knows, in any phase of `host_phases.py`."""

    def __init__(
        self,
        name: str,
        inventory: Inventory,
        last_lease: int,
        observer: HostObserver,
        now_s: float,
        *,
        is_drained: bool = False,
        is_forgotten: bool = False,
    ) -> None:
        self.name = name
        self.inventory = inventory
        self.last_lease = last_lease
        self.phase: HostPhase = "forgotten" if is_forgotten else "awaited"
        self.is_drained = is_drained  # The admin's order. It outlasts a silence and a restart.
        self.heard_s = now_s
        self.silent_since_s: float | None = None
        self.away: tuple[str, ...] = ()  # The users whose runner there is not running.
        self.health = _UNKNOWN_HEALTH  # As in its last beacon.
        self.asides: Mapping[int | None, Aside] = {}  # By GPU. None is for the whole host.
        self._closed: set[int | None] = set()  # Those of `asides` that are not open.
        self._unconfined_users: frozenset[str] | None = None  # None stands for all users.
        self._kept_away: Sequence[str] = ()  # Why some jobs are kept from the host.
        self.paths: Mapping[bytes, PathReport] = {}
        self.use: Mapping[int, GpuUse] = {}  # By GPU.
        self.usage: Mapping[int, Usage] = {}  # By lease number.
        self.metrics: Mapping[int, Metrics] = {}  # By lease number.
        self._ready_files: set[bytes] = set()  # As in `Constraints.files`.
        self._closed_environments: set[bytes] = set()  # As in `Constraints.environment`.
        self._leases: dict[int, JobLease] = {}
        self.leases: Mapping[int, JobLease] = self._leases  # By lease number.
        self.strays: dict[int, HeldLease] = {}  # By lease number.
        self._bookings: dict[int, list[Lease]] = {}
        self.bookings: Mapping[int, Sequence[Lease]] = self._bookings  # By each job that is moving.
        self._granted_ahead: dict[tuple[int, ...], set[int]] = {}  # Lease numbers, by their GPUs.
        self._starts_journalled: dict[int, int] = {}  # By job: the attempt whose start is on disk.
        self._observer = observer
        self._is_observed = False  # Nothing is cached about a host before its first change.
        self._measure()

    # The host's life.

    def is_open(self) -> bool:
        """Whether the host takes new jobs."""
        return self.phase == "serving" and None not in self._closed

    def is_set_aside(self) -> bool:
        """Whether jobs fail on the host, or it says that they would. It may be open for a trial."""
        return self.is_live() and (None in self.asides or self.health.problem is not None)

    def is_live(self) -> bool:
        """Whether the host is sending beacons."""
        return self.phase in LIVE_PHASES

    def is_silent(self) -> bool:
        """Whether the host's beacons have been missed. A forgotten host can be silent too."""
        return self.silent_since_s is not None

    def is_forgotten(self) -> bool:
        return self.phase == "forgotten"

    def is_emptying(self) -> bool:
        """Whether the admin, or the host itself, wants it to be rid of its jobs."""
        return self.is_drained or (self.phase == "closing" and self.health.problem is None)

    def moves_files(self) -> bool:
        """Whether the host's gpubus can copy folders, and build them from inputs and data sets."""
        return levels.MOVING_FILES.is_known_at(self.inventory.known_level())

    def on_beacon(self, beacon: Beacon, now_s: float) -> bool:
        """Take in a beacon. Return whether it changed the host's phase or its capacity."""
        self.health = beacon.health or _UNKNOWN_HEALTH
        is_closing = beacon.closing or self.health.problem is not None
        phase: HostPhase = "closing" if is_closing else self._phase_when_running()
        is_new_phase = phase != self.phase
        is_new_away = beacon.away != self.away
        self._enter(phase)
        self.heard_s = now_s
        self.silent_since_s = None
        self.away = beacon.away
        self.last_lease = max(self.last_lease, beacon.highest_lease)
        is_new_capacity = self._take_report(beacon.inventory, beacon.use, beacon.leases)
        if is_new_phase or is_new_capacity or is_new_away:
            self._changed()
        return is_new_phase or is_new_capacity

    def on_members(self, admins: Iterable[str], with_accounts: Iterable[str]) -> None:
        """Work out whose jobs the host does not confine, as its inventory or the roster changes."""
        users = None
        if unconfined := self.inventory.unconfined:
            users = frozenset(unconfined.users).union(
                admins if unconfined.has_admins else (),
                with_accounts if unconfined.has_accounts else (),
            )
        if users != self._unconfined_users:
            self._unconfined_users = users
            self._changed()

    def on_silence(self, now_s: float) -> None:
        self.silent_since_s = now_s
        if not self.is_forgotten():
            self._enter("silent")
        self._changed()

    def on_drain(self, is_drained: bool) -> None:
        """Take the admin's order to drain the host, or to resume it."""
        self.is_drained = is_drained
        if self.phase in ("serving", "draining"):
            self._enter(self._phase_when_running())
        self._changed()

    def on_set_aside(self, asides: Mapping[int | None, Aside]) -> None:
        """Replace all that is set aside of the host."""
        self.asides = asides
        closed = {gpu for gpu, aside in asides.items() if not aside.is_open}
        if closed != self._closed:
            self._closed = closed
            self._measure()
            self._changed()

    def on_jobs_kept_away(self, reasons: Sequence[str]) -> None:
        self._kept_away = reasons

    def on_forget(self) -> None:
        was_open = self.is_open()
        self.is_drained = False
        self._enter("forgotten")
        if was_open:
            self._changed()

    def on_paths(self, paths: Mapping[bytes, PathReport]) -> None:
        """Replace all that is known of the host's paths."""
        before = self.paths
        self.paths = paths
        is_same = before.keys() == paths.keys() and all(
            before[path].proof == report.proof for path, report in paths.items()
        )
        if not is_same:
            self._changed()

    def on_files(self, key: bytes, *, is_ready: bool) -> None:
        """Record whether a job with that key could start here with no long download."""
        if is_ready != (key in self._ready_files):
            self._ready_files ^= {key}
            self._changed()

    def on_environment(self, key: bytes, *, is_closed: bool) -> None:
        """Record whether the jobs with that environment key are kept from the host."""
        if is_closed != (key in self._closed_environments):
            self._closed_environments ^= {key}
            self._changed()

    def empty_copy(self, observer: HostObserver, now_s: float) -> "Host":
        """Return a copy with no leases, for a forecast. It takes jobs if this host does."""
        copy = Host(self.name, self.inventory, self.last_lease, observer, now_s)
        copy._take_report(self.inventory, self._use_without(self.asides).values(), ())
        copy.paths = self.paths
        copy.away = self.away
        copy._unconfined_users = self._unconfined_users
        copy._ready_files = set(self._ready_files)
        copy._closed_environments = set(self._closed_environments)
        if self.is_open() and not self.is_set_aside():
            copy._enter("serving")
        copy._changed()
        return copy

    def _phase_when_running(self) -> HostPhase:
        return "draining" if self.is_drained else "serving"

    def _enter(self, phase: HostPhase) -> None:
        is_allowed = phase == self.phase or phase in HOST_TRANSITIONS[self.phase]
        assert is_allowed, f"host {self.name}: {self.phase} to {phase}"
        self.phase = phase

    def _changed(self) -> None:
        self._is_observed = True
        self._observer.on_host_changed(self)

    def _take_report(
        self, inventory: Inventory, use: Iterable[GpuUse], held: Iterable[HeldLease]
    ) -> bool:
        """Record what the host says that it has and holds. Return whether its capacity changed."""
        before = self._what_decides_capacity()
        self.inventory = inventory
        self.use = {sample.gpu: sample for sample in use}
        self.usage = {lease.number: usage for lease in held if (usage := _usage_of(lease))}
        self.metrics = {lease.number: lease.metrics for lease in held if lease.metrics}
        self.strays = {
            lease.number: lease
            for lease in held
            if lease.number not in self._leases and not lease.is_build
        }
        if has_changed := before != self._what_decides_capacity():
            self._measure()
        return has_changed

    def _what_decides_capacity(self) -> object:
        gpus = [(use.gpu, not use.blocked, use.outside_bytes) for use in self.use.values()]
        return self.inventory, gpus, list(self.strays)

    def _measure(self) -> None:
        """Work out what the host would have in each of three cases."""
        self.bare = Capacity(self.name, self.inventory, {})  # With nobody on it.
        use = self._use_without(self._closed)
        self.idle = Capacity(self.name, self.inventory, use)  # With only outsiders.
        self.free = self.idle.copy()  # With its leases too, as it is now.
        for claim in self.claims():
            self.free.take(claim)

    def _use_without(self, set_aside: Iterable[int | None]) -> Mapping[int, GpuUse]:
        """Return the use of the GPUs, with those set-aside GPUs as blocked ones."""
        use = dict(self.use)
        for gpu in set_aside:
            if gpu is not None:
                use[gpu] = use.get(gpu, GpuUse(gpu=gpu))._replace(
                    blocked=f"is set aside: {self.asides[gpu].reason}",
                    outside_bytes=None,
                    faulty=True,
                )
        return use

    # Which jobs suit the host.

    def is_named_by(self, constraints: Constraints) -> bool:
        """Whether the job's `--host`, `--vlan`, `--exclude` and earlier attempt allow this host."""
        return (
            constraints.host in (None, self.name)
            and constraints.vlan in (None, self.inventory.vlan)
            and self.name not in constraints.exclude
            and (not constraints.resumes_on or self.name in constraints.resumes_on)
        )

    def sees_folder(self, constraints: Constraints, *, if_unknown: bool) -> bool:
        """Whether the host has the job's folder, or `if_unknown` if it has yet to say."""
        if constraints.machine in (None, self.inventory.machine):
            return True
        if constraints.shared is None:
            return False
        report = self.paths.get(constraints.shared.path)
        return report.proof == constraints.shared.proof if report else if_unknown

    def lacks(self, constraints: Constraints, *, if_unknown: bool) -> list[bytes]:
        """Return the needed paths that are not there, and `if_unknown` those not yet reported."""
        return [
            path
            for path in constraints.needs
            if (self.paths[path].proof is None if path in self.paths else if_unknown)
        ]

    def unmet_needs(self, constraints: Constraints) -> list[Need]:
        """Return the software that the job needs and the host lacks."""
        level = self.inventory.known_level()
        tools = self.inventory.tools
        return [need for need in constraints.software if not need.is_met_by(level, tools)]

    def confines(self, user: str) -> bool:
        return self._unconfined_users is not None and user not in self._unconfined_users

    def suits(self, shape: Shape, *, perhaps: bool = False) -> bool:
        """Whether the host meets the shape's constraints, whatever it has free.

        With `perhaps`, anything that the host has yet to report, or may put right, counts in its
        favour.
        """
        constraints = shape.constraints
        if shape.is_elastic and not levels.ELASTIC_GANGS.is_known_at(self.inventory.level):
            return False
        if shape.barred and Spot(self.name) in shape.barred:
            return False
        return constraints is None or (
            self.is_named_by(constraints)
            and self.sees_folder(constraints, if_unknown=perhaps)
            and not (constraints.needs and self.lacks(constraints, if_unknown=not perhaps))
            and (perhaps or constraints.away not in self.away)
            and (not constraints.moves_files or self.moves_files())
            and not (constraints.software and self.unmet_needs(constraints))
            and not (constraints.unconfined and self.confines(constraints.unconfined))
            and (perhaps or constraints.files is None or constraints.files in self._ready_files)
            and (perhaps or constraints.environment not in self._closed_environments)
        )

    def ranks_ever(self, shape: Shape) -> int:
        """Return how many of the shape's ranks the host could take at best."""
        return self.bare.ranks(shape) if self.suits(shape, perhaps=True) else 0

    def ranks_if_idle(self, shape: Shape) -> int:
        """Return how many of the shape's ranks the host could take if all its jobs ended."""
        return self.idle.ranks(shape) if self.suits(shape) else 0

    def ranks_now(self, shape: Shape) -> int:
        """Return how many of the shape's ranks the host has room for."""
        ranks = self.free.ranks(shape)
        return ranks if ranks and self.suits(shape) else 0

    # The host's leases.

    def claims(self) -> list[Claim]:
        leases = [entry.lease for entry in self._leases.values()]
        return [*leases, *self.strays.values(), *chain.from_iterable(self._bookings.values())]

    def job_ids(self) -> list[int]:
        return list(dict.fromkeys(entry.job_id for entry in self._leases.values()))

    def next_lease(self, gpus: tuple[int, ...], shape: Shape) -> Lease:
        """Return the lease that one rank would get on those GPUs. `add_lease` makes it real."""
        return Lease(
            host=self.name,
            vlan=self.inventory.vlan,
            number=self.last_lease + 1,
            gpus=gpus,
            gpu_memory_bytes=shape.resources.gpu_memory_bytes,
            cpus=shape.resources.cpus,
            memory_bytes=shape.resources.memory_bytes,
        )

    def take_build_lease(self) -> Lease:
        """Return a new lease for a build. It takes no capacity, and only `builds/` follows it."""
        lease = self.next_lease((), Shape(gpus=0))._replace(is_build=True)
        self.last_lease = lease.number
        return lease

    def add_lease(self, job_id: int, lease: Lease) -> None:
        self._leases[lease.number] = JobLease(job_id, lease)
        self.last_lease = max(self.last_lease, lease.number)
        if lease.after:
            self._granted_ahead.setdefault(lease.gpus, set()).add(lease.number)
        self.free.take(lease)
        self._leases_changed()

    def release(self, number: int) -> None:
        """Free the capacity of a lease or a stray, which the host has reported to be over."""
        entry = self._leases.pop(number, None)
        claim = entry.lease if entry else self.strays.pop(number)
        self._unlist_as_granted_ahead(claim)
        self.free.give_back(claim)
        self._leases_changed()

    def make_stray(self, job_id: int, user: str, lease: Lease) -> None:
        """Take a lease from its job, and keep its capacity, since the host may hold it still."""
        del self._leases[lease.number]
        self._unlist_as_granted_ahead(lease)
        self.strays[lease.number] = HeldLease(
            number=lease.number,
            job_id=job_id,
            user=user,
            gpus=lease.gpus,
            gpu_memory_bytes=lease.gpu_memory_bytes,
            cpus=lease.cpus,
            memory_bytes=lease.memory_bytes,
        )
        self._leases_changed()

    def add_booking(self, job_id: int, lease: Lease) -> None:
        """Keep the capacity of a lease for a job that is moving, which may be granted it later."""
        booking = lease._replace(number=0)
        self._bookings.setdefault(job_id, []).append(booking)
        self.free.take(booking)
        self._leases_changed()

    def drop_bookings(self, job_id: int) -> None:
        for booking in self._bookings.pop(job_id, ()):
            self.free.give_back(booking)
        self._leases_changed()

    def count_granted_ahead(self, gpus: tuple[int, ...]) -> int:
        """Return how many leases wait on the host for those GPUs."""
        return len(self._granted_ahead.get(gpus, ()))

    def would_free(self, gpus: tuple[int, ...]) -> bool:
        """Whether those GPUs would be free if their leases ended."""
        return not self.strays and self.idle.whole_gpus.issuperset(gpus)

    def promote_next(self, gpus: tuple[int, ...]) -> JobLease:
        """Make an ordinary lease of the first that was granted ahead on those GPUs."""
        waiting = self._leases[min(self._granted_ahead[gpus])]
        self._unlist_as_granted_ahead(waiting.lease)
        promoted = JobLease(waiting.job_id, waiting.lease._replace(after=0, patience_s=0.0))
        self._leases[promoted.lease.number] = promoted
        return promoted

    def has_journalled_start(self, job_id: int, attempt: int) -> bool:
        return self._starts_journalled.get(job_id) == attempt

    def on_start_journalled(self, job_id: int, attempt: int) -> None:
        self._starts_journalled[job_id] = attempt

    def forget_old_starts(self) -> None:
        """Forget the journalled starts of the jobs that have left the host."""
        for job_id in self._starts_journalled.keys() - self.job_ids():
            del self._starts_journalled[job_id]

    def _unlist_as_granted_ahead(self, lease: Claim) -> None:
        if numbers := self._granted_ahead.get(lease.gpus):
            numbers.discard(lease.number)

    def _leases_changed(self) -> None:
        if self._is_observed:
            self._observer.on_leases_changed(self)

    # What users are shown.

    def blockages(self) -> list[str]:
        """Return a phrase for each GPU that cannot be handed out, which says why."""
        return [
            f"on {self.name}, GPU {use.gpu} {use.blocked}"
            for use in self._use_without(self._closed).values()
            if use.blocked
        ]

    def reason(self) -> str | None:
        """Return why the host takes no jobs, or why some are kept from it."""
        if not self.is_live():
            return "it was forgotten" if self.is_forgotten() else "no beacon comes from it"
        if self.health.problem is not None:
            return self.health.problem
        if None in self.asides:
            return self.asides[None].reason
        if self.phase != "serving":
            return "it is shutting down" if self.phase == "closing" else "the admin has drained it"
        set_aside = [
            f"GPU {gpu} is set aside: {aside.reason}" for gpu, aside in self.asides.items()
        ]
        return "; ".join([*set_aside, *self._kept_away][:MOST_REASONS]) or None

    def view(self) -> HostView:
        """Return the host as `gpubus hosts` lists it, without the leases granted ahead."""
        inventory = self.inventory
        claims = self.claims()
        current = [entry for entry in self._leases.values() if not entry.lease.after]
        use = self._use_without(self.asides)
        health = self.health if self.is_live() else _UNKNOWN_HEALTH
        is_up = self.is_open() and not self.is_set_aside()
        gpus = tuple(
            GpuView(
                gpu=gpu,
                use=use.get(gpu.index, GpuUse(gpu=gpu.index)),
                reason=self.asides[gpu.index].reason if gpu.index in self.asides else None,
                jobs=tuple(entry.job_id for entry in current if gpu.index in entry.lease.gpus),
                reserved_bytes=sum(
                    claim.gpu_memory_bytes for claim in claims if gpu.index in claim.gpus
                ),
            )
            for gpu in inventory.gpus
        )
        return HostView(
            name=self.name,
            vlan=inventory.vlan,
            state="up" if is_up else "draining" if self.is_live() else "silent",
            free_slots=len(self.free.whole_gpus - self.asides.keys()) if is_up else 0,
            gpus=gpus,
            jobs=tuple(dict.fromkeys(entry.job_id for entry in current)),
            machine=inventory.machine,
            uid=inventory.uid,
            cpus=inventory.cpus,
            reserved_cpus=inventory.cpus - self.free.millicpus / 1000,
            memory_bytes=inventory.memory_bytes,
            reserved_memory_bytes=inventory.memory_bytes - self.free.memory_bytes,
            version=inventory.version,
            level=inventory.known_level(),
            is_set_aside=self.is_set_aside(),
            reason=self.reason(),
            address=inventory.address,
            disk_free_bytes=health.disk_free_bytes,
            memory_free_bytes=health.memory_free_bytes,
            has_cgroups=inventory.has_cgroups,
            tools=inventory.tools,
            network=inventory.network,
        )


def _usage_of(lease: HeldLease) -> Usage | None:
    """Return the lease's usage, with any trouble with its checkpoint added to the warning."""
    if not lease.checkpoint_problem:
        return lease.usage
    usage = lease.usage or Usage()
    problem = f"its checkpoint could not be copied: {lease.checkpoint_problem}"
    return usage._replace(warning=f"{problem}; {usage.warning}" if usage.warning else problem)
