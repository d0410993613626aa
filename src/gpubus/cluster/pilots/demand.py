"""Which waiting jobs a pilot could run, and so how many pilots to submit or cancel. It is pure."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Literal, NamedTuple

from gpubus.cluster.pilots.hardware import Hardware
from gpubus.messages.specs import JobSpec
from gpubus.model.text import path_text
from gpubus.model.units import counted, format_duration

Stage = Literal["pending", "starting", "up", "leaving"]


class Offer(NamedTuple):
    """What one new pilot brings."""

    gpus: int
    cpu_jobs: int
    vlan: int
    run_s: float  # The longest that a job can run on it.
    can_meet: bool = True  # Whether a gang may span several: not over loopback.
    kinds: tuple[Hardware, ...] = (Hardware(),)  # Of the pilots that have joined, if any has.

    def ranks_of(self, spec: JobSpec) -> int:
        room = self.gpus // spec.gpus if spec.gpus else self.cpu_jobs
        return room if spec.gang == "ranks" else min(room, 1)

    def card_bytes(self) -> int:
        return max(kind.card_bytes() for kind in self.kinds)


class Pilot(NamedTuple):
    name: str
    stage: Stage
    free_gpus: int
    free_cpu_jobs: int
    reserved_cpus: float = 0.0
    reserved_memory_bytes: int = 0


class Decision(NamedTuple):
    submit: int = 0
    cancel: tuple[str, ...] = ()


def why_not(
    spec: JobSpec, offer: Offer, cap: int, proof_of: Callable[[bytes], str | None]
) -> str | None:
    """None if pilots could run it. `proof_of` tells how they would see a path."""
    if spec.machine and not (spec.shared and proof_of(spec.shared.path) == spec.shared.proof):
        return "it runs in place, in a folder that pilots do not see; use --snapshot"
    if spec.host:
        return f"it is tied to the host {spec.host}"
    if spec.vlan not in (None, offer.vlan):
        return f"it is tied to VLAN {spec.vlan}, and pilots join VLAN {offer.vlan}"
    if spec.gpus > offer.gpus:
        return f"it asks for {counted(spec.gpus, 'GPU')} on one host, and a pilot has {offer.gpus}"
    if spec.nodes > offer.ranks_of(spec) * (cap if offer.can_meet else 1):
        return "its gang is larger than the pilots that could work together"
    if spec.time_s and spec.time_s > offer.run_s:
        return f"its --time is over the {format_duration(offer.run_s)} that a pilot can give"
    for path in spec.needs:
        if proof_of(path) is None:
            return f"it needs {path_text(path)}, which pilots do not see"
    lacks = [kind.lack(spec) for kind in offer.kinds]
    return lacks[-1] if all(lacks) else None


@dataclass
class _Room:
    gpus: int
    cpu_jobs: int
    cpus: float
    memory_bytes: float
    card_bytes: int
    spare_bytes: list[int] = field(default_factory=list)  # On each card that is shared.
    is_needed: bool = False

    @classmethod
    def of(cls, pilot: Pilot, offer: Offer) -> "_Room":
        cpus = max(kind.cpus or inf for kind in offer.kinds)
        memory_bytes = max(kind.memory_bytes or inf for kind in offer.kinds)
        left = (cpus - pilot.reserved_cpus, memory_bytes - pilot.reserved_memory_bytes)
        return cls(pilot.free_gpus, pilot.free_cpu_jobs, *left, offer.card_bytes())

    def take(self, spec: JobSpec, ranks: int) -> int:
        """As many of the ranks as fit. Returns how many that is."""
        taken = 0
        while taken < (ranks if spec.gang == "ranks" else 1) and self._take_a_rank(spec):
            taken += 1
        self.is_needed |= taken > 0
        return taken

    def _take_a_rank(self, spec: JobSpec) -> bool:
        share = spec.gpu_memory_bytes
        shared = [n for n, spare in enumerate(self.spare_bytes) if 0 < share <= spare][: spec.gpus]
        whole = spec.gpus - len(shared)
        if whole > self.gpus or not (spec.gpus or self.cpu_jobs):
            return False
        if spec.cpus > max(self.cpus, 0) or spec.memory_bytes > max(self.memory_bytes, 0):
            return False
        for card in shared:
            self.spare_bytes[card] -= share
        self.spare_bytes += [self.card_bytes - share] * (whole if share else 0)
        self.gpus -= whole
        self.cpu_jobs -= not spec.gpus
        self.cpus -= spec.cpus
        self.memory_bytes -= spec.memory_bytes
        return True


def decide(waiting: Iterable[JobSpec], pilots: Sequence[Pilot], offer: Offer, cap: int) -> Decision:
    """Packs the jobs into the pilots that there are, and then into as few new ones as will do.

    Pilots could run each of `waiting`. `pilots` is oldest first, so that those that are cancelled
    have waited the least. One that is leaving takes no job, yet counts against the cap.
    """
    started = [pilot for pilot in pilots if pilot.stage != "pending"]
    pending = [pilot for pilot in pilots if pilot.stage == "pending"]
    kept = pending[: max(cap - len(started), 0)]  # The cap may be lower than it was.
    rooms = {
        pilot.name: _Room.of(pilot, offer)
        for pilot in (*started, *kept)
        if pilot.stage != "leaving"
    }
    unborn = Pilot("", "pending", offer.gpus, offer.cpu_jobs)
    new = [_Room.of(unborn, offer) for _ in range(cap - len(pilots))]
    every_room = [*rooms.values(), *new]
    for spec in waiting:
        # A gang that fits only in part keeps that part: busy pilots will have room for the rest.
        ranks = spec.nodes
        for room in every_room:
            if not (ranks := ranks - room.take(spec, ranks)):
                break
    cancel = (p.name for p in pending if p.name not in rooms or not rooms[p.name].is_needed)
    return Decision(sum(room.is_needed for room in new), tuple(cancel))
