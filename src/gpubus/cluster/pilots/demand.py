"""Which waiting jobs a pilot could run, and so how many pilots to submit or cancel. It is pure."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gpubus.messages.jobs import JobSpec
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

    def ranks_of(self, spec: JobSpec) -> int:
        room = self.gpus // spec.gpus if spec.gpus else self.cpu_jobs
        return room if spec.gang == "ranks" else min(room, 1)


class Pilot(NamedTuple):
    name: str
    stage: Stage
    free_gpus: int
    free_cpu_jobs: int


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
    return None


@dataclass
class _Room:
    gpus: int
    cpu_jobs: int
    is_needed: bool = False

    def take(self, spec: JobSpec, ranks: int) -> int:
        """As many of the ranks as fit. Returns how many that is."""
        fit = self.gpus // spec.gpus if spec.gpus else self.cpu_jobs
        taken = min(fit, ranks if spec.gang == "ranks" else 1)
        self.gpus -= taken * spec.gpus
        self.cpu_jobs -= 0 if spec.gpus else taken
        self.is_needed |= taken > 0
        return taken


def decide(waiting: Iterable[JobSpec], pilots: Sequence[Pilot], offer: Offer, cap: int) -> Decision:
    """Packs the jobs into the pilots that there are, and then into as few new ones as will do.

    Pilots could run each of `waiting`. `pilots` is oldest first, so that those that are cancelled
    have waited the least. One that is leaving takes no job, yet counts against the cap.
    """
    started = [pilot for pilot in pilots if pilot.stage != "pending"]
    pending = [pilot for pilot in pilots if pilot.stage == "pending"]
    kept = pending[: max(cap - len(started), 0)]  # The cap may be lower than it was.
    rooms = {
        pilot.name: _Room(pilot.free_gpus, pilot.free_cpu_jobs)
        for pilot in (*started, *kept)
        if pilot.stage != "leaving"
    }
    new = [_Room(offer.gpus, offer.cpu_jobs) for _ in range(cap - len(pilots))]
    every_room = [*rooms.values(), *new]
    for spec in waiting:
        # A gang that fits only in part keeps that part: busy pilots will have room for the rest.
        ranks = spec.nodes
        for room in every_room:
            if not (ranks := ranks - room.take(spec, ranks)):
                break
    cancel = (p.name for p in pending if p.name not in rooms or not rooms[p.name].is_needed)
    return Decision(sum(room.is_needed for room in new), tuple(cancel))
