"""`--notify`. A notice is a small job, queued in the commit that ends the job that it tells of.

So it is never lost or sent twice, it has its owner's account, and the scheduler runs nothing.
"""

import json

from gpubus.messages.jobs import Job
from gpubus.messages.specs import JobSpec, pack_env, unpack_env
from gpubus.model import carried
from gpubus.model.effects import Effects
from gpubus.model.units import format_duration
from gpubus.services.scheduler.admission import MAX_KEY_CHARS
from gpubus.services.scheduler.state import ClusterState

TIME_LIMIT_S = 300.0
_ARGV = tuple(map(str.encode, carried.command_for(carried.NOTICE, "python3")))
_ENDED = carried.ENDED_VARIABLE.encode()
_ITS_OWN = (carried.NOTICE.encode(), carried.NOTIFY_VARIABLE.encode())
_PLAIN_PATH = {b"PATH": b"/usr/local/bin:/usr/bin:/bin"}
_OF_ITS_PLACE = ("cwd", "machine", "umask", "origin", "shared", "snapshot", "host", "vlan")


def queue_notices(state: ClusterState, now_s: float) -> Effects:
    effects, ended, state.to_notify = Effects(wake_at_s=now_s), state.to_notify, []
    for job in ended:
        if (job.sweep and not job.attempts) or state.is_an_outsider(job.user):
            continue  # Of the first there may be thousands, and the second has been revoked.
        spec, env = _notice_of(job, unpack_env(state.env_of(job.id) or b""))
        notice = Job(state.last_job_id + 1, job.user, spec, now_s, own_vlan=job.own_vlan)
        key = f"notice of {job.id}".ljust(MAX_KEY_CHARS + 1)  # So it is no client's.
        effects += state.accept([(key, notice)], pack_env(env), now_s)
    state.queue.rank(now_s)
    return effects


def _notice_of(job: Job, env: dict[bytes, bytes]) -> tuple[JobSpec, dict[bytes, bytes]]:
    """It runs where the job could, with its variables. A lost job's place may be gone for good."""
    spec = JobSpec(_ARGV, name=f"notify-{job.id}", gpus=0, time_s=TIME_LIMIT_S)
    facts = {_ENDED: json.dumps(_facts_of(job)).encode()}
    if job.state == "lost":
        return spec, {name: env.get(name, b"") for name in _ITS_OWN} | _PLAIN_PATH | facts
    place = {field: getattr(job.spec, field) for field in _OF_ITS_PLACE}
    return spec._replace(**place, env_names=(*job.spec.env_names, _ENDED)), env | facts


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
