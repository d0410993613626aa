"""Sentences that say why a job waits, or why it can never run."""

from collections.abc import Collection

from gpubus.messages.jobs import Job
from gpubus.model.units import counted
from gpubus.services.scheduler.hosts import Host, Shape, enough, usable_together, with_room
from gpubus.services.scheduler.state import ClusterState

_LATER = "queue it for a future host with --wait-for-host."


def why_never(shape: Shape, hosts: Collection[Host]) -> str | None:
    if enough(hosts, Host.could_ever_fit, shape):
        return None
    if not hosts:
        return f"this cluster has no host.\nAdd one with `gpubus up --host`, or {_LATER}"
    nearby = [host for host in hosts if host.sees(shape)]
    if not nearby:
        return (
            "no host is on this machine, and jobs run in place, in their working directory.\n"
            f"Submit it on a host's machine, or {_LATER}"
        )
    if shape.nodes > 1:
        able = sum(host.could_ever_fit(shape) for host in hosts)
        return f"it asks for {_wish(shape)}, and {counted(able, 'host')} could take a part."
    if shape.gpus == 0:
        return f"no host takes jobs that need no GPU.\nRaise cpu_jobs in gpubus.toml, or {_LATER}"

    def size(host: Host) -> int:
        return len(usable_together(host.inventory.gpus, shape.gpus))

    largest = max(nearby, key=size)
    slices = len(largest.inventory.gpus) - size(largest)
    besides = f", and {counted(slices, 'MIG slice')} for one-GPU jobs" if slices else ""
    return (
        f"no host can ever run this job: it asks for {counted(shape.gpus, 'GPU')} on one host.\n"
        f"The largest has {counted(size(largest), 'GPU')} ({largest.name}){besides}.\n"
        f"Ask for fewer with --gpus, or {_LATER}"
    )


class Explainer:
    """Describes jobs as they stand at one instant. Reasons are worked out only when asked."""

    def __init__(self, state: ClusterState, now_s: float) -> None:
        self._hosts, self._now_s = state.hosts, now_s
        self._open = state.open_hosts(now_s)
        heads = state.queue.heads()
        self._obstacles = {shape: self._obstacle(shape) for _, shape in heads}
        self._first: dict[bool, tuple[int, Shape]] = {}  # Among GPU jobs, and among the rest.
        for job_id, shape in heads:
            if self._obstacles[shape] is None:
                self._first.setdefault(shape.gpus > 0, (job_id, shape))
        self._shortages = {kind: self._shortage(shape) for kind, (_, shape) in self._first.items()}

    def describe(self, job: Job) -> Job:
        if job.state == "queued":
            return job._replace(reason=self._why_queued(job))
        if job.state != "running":
            return job
        for lease in job.open_leases():
            if self._hosts[lease.host].silent_since_s is not None:
                cancel = "; it is cancelled when the host returns" if job.cancelled_by else ""
                reason = f"its host {lease.host} is silent, and it may still be running{cancel}"
                return job._replace(state="unknown", reason=reason)
        if job.cancelled_by:
            return job._replace(reason=f"stopping: cancelled by {job.cancelled_by}")
        return job

    def _why_queued(self, job: Job) -> str:
        shape = Shape.of(job.spec)
        if obstacle := self._obstacles[shape]:
            return obstacle
        first_id, _ = self._first[shape.gpus > 0]
        shortage = self._shortages[shape.gpus > 0]
        return shortage if first_id == job.id else f"behind job {first_id}, which is {shortage}"

    def _obstacle(self, shape: Shape) -> str | None:
        """Why this shape could not start even if every other job were gone."""
        able = [host for host in self._hosts.values() if host.could_ever_fit(shape)]
        if shape.nodes > 1 and not enough(self._open, Host.would_fit_if_idle, shape):
            return f"waiting for {_wish(shape)}: too few such hosts are serving"
        if not able:
            return "waiting for a host" + (f" with {counted(shape.gpus, 'GPU')}" * (shape.gpus > 0))
        serving = [host for host in able if host.is_open(self._now_s)]
        if not serving:
            host = able[0]
            return f"waiting for {host.name}, which is {'draining' if host.live else 'silent'}"
        if not any(host.would_fit_if_idle(shape) for host in serving):
            return f"waiting for {counted(shape.gpus, 'GPU')}: {_blockages(serving)}"
        return None

    def _shortage(self, shape: Shape) -> str:
        hosts = [
            host
            for host in self._hosts.values()
            if host.is_open(self._now_s) and host.would_fit_if_idle(shape)
        ]
        best = max(hosts, key=lambda host: len(host.free))
        ready = len(with_room(hosts, shape))
        if ready >= shape.nodes:
            return "about to start"
        if shape.nodes > 1:
            return f"waiting for {_wish(shape)}: {ready} of them free"
        if shape.gpus == 0:
            limit = counted(best.inventory.cpu_jobs, "job")
            return f"waiting for room: {best.name} runs {limit} without a GPU at most"
        free = f"{len(best.free)} of {len(best.inventory.gpus)} free on {best.name}"
        blockages = _blockages(hosts)
        return f"waiting for {counted(shape.gpus, 'GPU')}: {free}" + (
            blockages and f"; {blockages}"
        )


def _wish(shape: Shape) -> str:
    return f"{shape.nodes} hosts with {counted(shape.gpus, 'GPU')} each"


def _blockages(hosts: list[Host]) -> str:
    return "; ".join([blockage for host in hosts for blockage in host.blockages()][:4])
