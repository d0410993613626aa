"""Sentences that say why a job waits."""

from gpubus.messages.jobs import Job
from gpubus.model.text import path_text
from gpubus.model.units import counted, format_duration
from gpubus.services.scheduler.hosts import Host
from gpubus.services.scheduler.refusals import wish
from gpubus.services.scheduler.shapes import Shape
from gpubus.services.scheduler.silence import fence_s
from gpubus.services.scheduler.state import ClusterState


class Explainer:
    """Describes jobs as they stand at one instant. Reasons are worked out only when asked."""

    def __init__(self, state: ClusterState) -> None:
        self._hosts, self._open, self._islands = state.hosts, state.open_hosts(), state.islands
        self._reasons: dict[Shape, tuple[int | None, str]] = {}  # With the job that it is behind.
        first_on: dict[tuple[str, bool], tuple[int, str]] = {}  # For GPU jobs, and for the rest.
        for job_id, shape in state.queue.heads():
            if obstacle := self._obstacle(shape):
                self._reasons[shape] = (None, obstacle)
                continue
            places = [(host.name, shape.gpus > 0) for host in self._open if host.suits(shape)]
            ahead = [first_on[place] for place in places if place in first_on]
            if len(ahead) == len(places) or (ahead and self._has_room(shape)):
                self._reasons[shape] = ahead[0]
            else:
                self._reasons[shape] = (job_id, self._shortage(shape))
            for place in places:
                first_on.setdefault(place, self._reasons[shape])  # type: ignore[arg-type]

    def describe(self, job: Job) -> Job:
        if job.state == "queued":
            first_id, why = self._reasons[Shape.of(job.spec, job.user)]
            mine = first_id in (None, job.id)
            return job._replace(reason=why if mine else f"behind job {first_id}, which is {why}")
        if job.state != "running":
            return job
        for lease in job.open_leases():
            if self._hosts[lease.host].is_silent():
                reason = f"its host {lease.host} is silent, and it may still be running"
                return job._replace(state="unknown", reason=reason + _when_silent(job))
        if job.cancelled_by:
            return job._replace(reason=f"stopping: cancelled by {job.cancelled_by}")
        if job.must_stop():
            return job._replace(reason=f"stopping: {job.culprit()}it failed")
        return job._replace(reason="gathering its ranks" if job.is_gathering() else None)

    def _has_room(self, shape: Shape) -> bool:
        return self._islands.enough(self._open, Host.has_room, shape)

    def _obstacle(self, shape: Shape) -> str | None:
        """Why this shape could not start even if every other job were gone."""
        if self._islands.enough(self._open, Host.would_fit_if_idle, shape):
            return None
        if shape.nodes > 1:
            return f"waiting for {wish(shape)}: too few such hosts are serving"
        able = [host for host in self._hosts.values() if host.could_ever_fit(shape)]
        if not able:
            return "waiting for a host" + _wanted_of_a_host(shape)
        serving = [host for host in able if host.is_open()]
        if not serving:
            host = able[0]
            return f"waiting for {host.name}, which is {'draining' if host.live else 'silent'}"
        if shape.limits and (away := [h.name for h in serving if shape.limits.user in h.away]):
            return f"waiting for its owner's runner on {away[0]}: `gpubus up` there starts it"
        if blockages := _blockages(serving):
            return f"waiting for {counted(shape.gpus, 'GPU')}: {blockages}"
        return f"waiting for {serving[0].name} to say whether it has the job's paths"

    def _shortage(self, shape: Shape) -> str:
        if self._has_room(shape):
            return "about to start"
        hosts = [host for host in self._open if host.would_fit_if_idle(shape)]
        best = max(hosts, key=lambda host: len(host.free))
        if shape.nodes > 1:
            ready = self._islands.most(hosts, Host.has_room, shape)
            return f"waiting for {wish(shape)}: {ready} of them free"
        if shape.gpus == 0:
            limit = counted(best.inventory.cpu_jobs, "job")
            return f"waiting for room: {best.name} runs {limit} without a GPU at most"
        free = f"{len(best.free)} of {len(best.inventory.gpus)} free on {best.name}"
        blockages = _blockages(hosts)
        return f"waiting for {counted(shape.gpus, 'GPU')}: {free}" + (
            blockages and f"; {blockages}"
        )


def _when_silent(job: Job) -> str:
    if job.term_s and not job.cancelled_by:
        return f"; it starts elsewhere after {format_duration(fence_s(job))} of silence"
    return "; it is cancelled when the host returns" if job.cancelled_by else ""


def _wanted_of_a_host(shape: Shape) -> str:
    wanted = f" with {counted(shape.gpus, 'GPU')}" * (shape.gpus > 0)
    if limits := shape.limits:
        wanted += f", named {limits.host}" * bool(limits.host)
        wanted += f", on VLAN {limits.vlan}" * bool(limits.vlan)
        wanted += "".join(f", that has {path_text(path)}" for path in limits.needs[:1])
    return wanted


def _blockages(hosts: list[Host]) -> str:
    return "; ".join([blockage for host in hosts for blockage in host.blockages()][:4])
