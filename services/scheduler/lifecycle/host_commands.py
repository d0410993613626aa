"""What the admin may do to hosts: drain, resume and forget them."""

from gpubus.messages.asking import DrainHost, HostJobs
from gpubus.messages.frames import Frame, Refused
from gpubus.model.effects import Effects, answer, note
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.journal.changes import HostMarked
from gpubus.services.scheduler.lifecycle.liveness import fall_silent, lose_jobs
from gpubus.services.scheduler.state.cluster import ClusterState
from gpubus.services.scheduler.state.job_folders import without_its_folder


def drain(state: ClusterState, frame: Frame, request: DrainHost) -> Effects:
    """Drain a host or resume it, and answer with the jobs that it still has."""
    host = state.hosts.get(request.name)
    if host is None or host.is_forgotten():
        return answer(frame, _no_such_host(request.name))
    host.on_drain(request.draining)
    if not request.draining:
        state.health.on_resume(host)
    effects = answer(frame, HostJobs(job_ids=tuple(host.job_ids())))
    effects.persist.append(HostMarked(host.name, "draining" if request.draining else ""))
    return effects


def forget(state: ClusterState, frame: Frame, name: str, now_s: float) -> Effects:
    """Forget a host that has gone, and answer with the jobs that it had."""
    if (host := state.hosts.get(name)) is None:
        is_a_resend = state.is_retired(name)
        return answer(frame, HostJobs(job_ids=()) if is_a_resend else _no_such_host(name))
    if host.is_live() and (host.leases or host.phase != "closing"):
        message = (
            f"{name} is still sending beacons, so it would come straight back.\n"
            f"Stop it with `gpubus down` there, or cut it off with: gpubus revoke {name}"
        )
        return answer(frame, Refused(message=message))
    effects = answer(frame, HostJobs(job_ids=tuple(host.job_ids())))
    effects += forget_host(state, host, f"its host {name} was forgotten", now_s)
    return effects


def forget_host(state: ClusterState, host: Host, why: str, now_s: float) -> Effects:
    """Give up on a host: lose its jobs, and free those that wait to resume there."""
    host.on_forget()
    effects = Effects(persist=[HostMarked(host.name, "forgotten")])
    effects.notes.append(note("host_forgotten", host=host.name))
    effects += fall_silent(host, now_s)
    effects += lose_jobs(state, host, why, now_s)
    for job in [job for job in state.jobs.values() if host.name in job.resumes_on()]:
        effects += state.amend(without_its_folder(job))
    state.retire_if_forgotten(host)
    return effects


def _no_such_host(name: str) -> Refused:
    return Refused(
        message=f"there is no host named {name}.\n`gpubus hosts` lists them.", blame="input"
    )
