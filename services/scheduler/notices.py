"""`--notify`. A notice is a small job, queued in the commit that ends the job that it tells of.

So it is never lost or sent twice, it has its owner's account, and the scheduler runs nothing.
"""

import json

from gpubus.messages.jobs import Job, JobSpec, pack_env
from gpubus.model import carried
from gpubus.model.effects import Effects
from gpubus.model.units import format_duration
from gpubus.services.scheduler.admission import MAX_KEY_CHARS
from gpubus.services.scheduler.state import ClusterState

TIME_LIMIT_S = 300.0
_ARGV = tuple(map(str.encode, carried.command_for(carried.NOTICE, "python3")))
_ENDED = carried.ENDED_VARIABLE.encode()


def queue_notices(state: ClusterState, now_s: float) -> Effects:
    effects, ended, state.to_notify = Effects(wake_at_s=now_s), state.to_notify, []
    for job in ended:
        if job.sweep and job.cancelled_by and not job.attempts:  # There may be thousands.
            continue
        facts = pack_env({_ENDED: json.dumps(_facts_of(job)).encode()})
        notice = Job(state.last_job_id + 1, job.user, _spec_for(job), now_s, own_vlan=job.own_vlan)
        env = (state.env_of(job.id) or b"") + b"\0" + facts
        key = f"notice of {job.id}".ljust(MAX_KEY_CHARS + 1)  # So it is no client's.
        effects += state.accept([(key, notice)], env, now_s)
    return effects


def _spec_for(job: Job) -> JobSpec:
    """It has the job's folder and variables, and none of its needs."""
    spec = job.spec
    return JobSpec(
        _ARGV,
        spec.cwd,
        f"notify-{job.id}",
        gpus=0,
        machine=spec.machine,
        umask=spec.umask,
        time_s=TIME_LIMIT_S,
        origin=spec.origin,
        shared=spec.shared,
        snapshot=spec.snapshot,
        env_names=(*spec.env_names, _ENDED),
    )


def _facts_of(job: Job) -> dict[str, object]:
    jct_s = (job.finished_at or job.submitted_at) - job.submitted_at
    text = f"job {job.id} ({job.spec.name}) {job.state} after {format_duration(jct_s)}"
    return {
        "id": job.id,
        "name": job.spec.name,
        "user": job.user,
        "state": job.state,
        "exit_code": job.exit_code(),
        "reason": job.reason,
        "run_s": job.outcome and job.outcome.run_s,
        "jct_s": jct_s,
        "text": f"{text}: {job.reason}" if job.reason else text,
    }
