"""The frames that tell a host what to do with a lease. Repeating one is always safe."""

from gpubus.messages import levels
from gpubus.messages.copies import Source
from gpubus.messages.frames import LeaseGrant, Rank, StopLease
from gpubus.messages.hosts import Inventory
from gpubus.messages.jobs import Job, Lease
from gpubus.messages.specs import JobSpec, pack_env, unpack_env
from gpubus.model.effects import Send

BUILDS_BEFORE_AN_ATTEMPT = 3  # On one host. After so many, the job builds under its own lease.
_FIELDS_FOR_A_BUILD = (
    *("name", "cwd", "machine", "origin", "shared", "snapshot", "subfolder", "inputs", "data"),
    *("umask", "env_names", "needs", "git", "requirements", "requirements_kind", "image"),
)


def stop_frame(job: Job, lease: Lease) -> Send:
    return Send(lease.host, StopLease(job_id=job.id, user=job.user, number=lease.number))


def grant_for(
    job: Job,
    lease: Lease,
    host: Inventory,
    env: bytes,
    account: str | None,
    sources: tuple[Source, ...],
) -> LeaseGrant:
    """Return the grant for a lease's host, with as much of the environment as that host may see."""
    if lease.is_rendezvous:  # Its host knows the command, and needs nothing of the user's.
        spec = JobSpec(argv=(b"gpubus-rendezvous",), gpus=0, time_s=job.spec.time_s, grace_s=1.0)
        job = job._replace(spec=spec, resumed=(), keeps_folder=False)
        env = b""
    if not job.spec.keeps_environment_on(host.machine):
        names = set(job.spec.env_names)
        env = pack_env({name: value for name, value in unpack_env(env).items() if name in names})
    if (index := job.spec.array_index) is not None:
        env += b"\0GPUBUS_ARRAY_INDEX=%d" % index  # A name's last value counts.
    return LeaseGrant(
        job_id=job.id,
        user=job.user,
        lease=lease,
        spec=job.spec,
        attempt=job.attempts,
        env=env,
        ledger=host.ledger,
        account=account,
        term_s=job.term_s,
        rank=_rank(job, lease),
        folder=_folder(job, host),
        sources=sources,
        full_level=levels.LEVEL,
        waited_s=max((job.granted_at or 0.0) - job.submitted_at, 0.0),
        builds_apart=job.spec.may_wait_for_a_build() and _may_hand_back(job, lease, host),
    )


def _may_hand_back(job: Job, lease: Lease, host: Inventory) -> bool:
    """Whether the job can go back in the queue while the lease's host builds its environment.

    A gang cannot do so for a rank that joins it. Nor should a job whose builds keep coming to
    nothing, as when its environment depends on a variable that differs with every lease.
    """
    is_joining = job.elastic and lease not in job.founders()
    if is_joining or not levels.ENVIRONMENTS.is_known_at(host.known_level()):
        return False
    builds = [
        each for each in job.builds if (each.host, each.attempt) == (lease.host, job.attempts)
    ]
    return len(builds) < BUILDS_BEFORE_AN_ATTEMPT


def as_a_build(grant: LeaseGrant, lease: Lease) -> LeaseGrant:
    """Return the grant of a build, with the account, variables and files of a job's own grant.

    The job's command becomes the arguments of `true`, so that no node which knows nothing of builds
    could run it. The host still reads it, since `uv run --extra gpu` chooses what is installed.
    """
    of_job = grant.spec
    spec = JobSpec(
        argv=(b"true", *of_job.argv),
        gpus=0,
        grace_s=1.0,
        **{name: getattr(of_job, name) for name in _FIELDS_FOR_A_BUILD},
    )
    return grant._replace(
        lease=lease,
        spec=spec,
        attempt=0,  # Its folder is thus no attempt's.
        term_s=None,
        rank=None,
        folder=None,
        sources=tuple(source for source in grant.sources if source.kind == "input"),
        origin=b"",
        builds_apart=False,
    )


def public_grant(job: Job, *, is_handed_back: bool = False) -> LeaseGrant:
    """Return the copy of a grant that a client gets. It has no environment."""
    return LeaseGrant(
        job_id=job.id,
        user=job.user,
        lease=job.leases[0],
        spec=job.spec,
        attempt=job.attempts,
        peers=job.leases,
        builds=job.builds,
        is_handed_back=is_handed_back,
    )


def _folder(job: Job, host: Inventory) -> int | None:
    """Return the attempt whose folder the grant names, or None if it need name none."""
    if job.attempts in job.resumed:
        return job.folder_of(job.attempts)
    if job.keeps_folder and not levels.MOVING_FILES.is_known_at(host.known_level()):
        # A host of release 0.3 deletes a failed job's code from a folder that the grant did not
        # name. So the attempt names its own, and a retry finds that folder whole.
        return job.attempts
    return None


def _rank(job: Job, lease: Lease) -> Rank | None:
    """Return the lease's place in its gang, or None if the job is not a gang."""
    if job.meeting is None:
        return None
    if job.elastic:  # Ranks come and go, so each sees only its own GPU.
        number = 0 if lease.is_rendezvous else job.leases.index(lease)
        size = max(len(job.staying()), 1)
        return Rank(
            number=number,
            meeting=job.meeting,
            local_gpus=lease.gpus,
            local_number=0,
            local_count=1,
            elastic_size=size,
            is_rendezvous=lease.is_rendezvous,
        )
    local = [each for each in job.leases if each.host == lease.host]
    gpus = tuple(gpu for each in local for gpu in each.gpus)
    hosts = list(dict.fromkeys(each.host for each in job.leases))
    return Rank(
        number=job.leases.index(lease),
        meeting=job.meeting,
        local_gpus=gpus,
        local_number=local.index(lease),
        local_count=len(local),
        node=hosts.index(lease.host),
    )
