"""The job that a notice runs as: its command, its variables, and the places where it may run."""

import json

from gpubus.messages.jobs import Job
from gpubus.messages.specs import JobSpec, pack_env, unpack_env
from gpubus.model import job_scripts
from gpubus.model.units import format_duration

TIME_LIMIT_S = 300.0
_ARGV = tuple(map(str.encode, job_scripts.command_for(job_scripts.NOTICE, "python3")))
_ENDED = job_scripts.ENDED_VARIABLE.encode()
_OWN_VARIABLES = (job_scripts.NOTICE.encode(), job_scripts.NOTIFY_VARIABLE.encode(), _ENDED)
_PLAIN_PATH = b"/usr/local/bin:/usr/bin:/bin"


def is_a_notice(spec: JobSpec) -> bool:
    return spec.argv == _ARGV


def notice_of(job: Job, packed_env: bytes) -> tuple[JobSpec, bytes]:
    """Return the spec and the environment of the notice that tells how `job` ended.

    The notice runs where the job could, unless the job was lost: that place may be gone for good.
    """
    spec = JobSpec(
        argv=_ARGV,
        name=f"notify-{job.id}",
        gpus=0,
        time_s=TIME_LIMIT_S,
        cwd=job.spec.cwd,
        machine=job.spec.machine,
        umask=job.spec.umask,
        origin=job.spec.origin,
        shared=job.spec.shared,
        snapshot=job.spec.snapshot,
        subfolder=job.spec.subfolder,
        host=job.spec.host,
        vlan=job.spec.vlan,
        exclude=job.spec.exclude,
        env_names=(*job.spec.env_names, _ENDED),
    )
    if job.state == "lost":
        spec = without_its_folder(spec)
    env = unpack_env(packed_env) | {_ENDED: json.dumps(_facts_of(job)).encode()}
    return spec, environment_for(spec, pack_env(env))


def on_any_host(spec: JobSpec) -> JobSpec:
    """Return the notice without its job's choice of hosts. It still needs the folder."""
    return spec._replace(host=None, vlan=None, exclude=())


def without_its_folder(spec: JobSpec) -> JobSpec:
    """Return the notice as one that any host can run, in `/`."""
    return on_any_host(spec)._replace(
        cwd=b"/", machine=None, origin=None, shared=None, snapshot=None, subfolder=b"", env_names=()
    )


def environment_for(spec: JobSpec, packed_env: bytes) -> bytes:
    """Return the variables that a job's host is given.

    Those are all of them, except for a notice that has left its job's folder. The job's variables
    describe another machine then, and may hold secrets that were never meant to leave it.
    """
    if not is_a_notice(spec) or spec.machine or spec.snapshot:
        return packed_env
    env = unpack_env(packed_env)
    return pack_env({name: env.get(name, b"") for name in _OWN_VARIABLES} | {b"PATH": _PLAIN_PATH})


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
