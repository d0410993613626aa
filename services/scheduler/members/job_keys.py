"""What a job may ask with its own key. messages/job_keys.py says how its requests get here.

A job acts as its owner, but only on its **descendants**: the jobs that it submitted, theirs, and so
on. It may also look at its own record, and name itself in `--after` and `--inputs`. Every request
with the role "job" passes through `JobKeys` first, which refuses it or narrows it. The rest of the
scheduler then handles it as any user's.
"""

from collections.abc import Iterable
from itertools import chain

from gpubus.messages import asking, calls, files
from gpubus.messages.codec import BadFrame, decode
from gpubus.messages.frames import Body, Frame, JobRequest, ReadLog, Refused
from gpubus.messages.job_keys import (
    KEY_HAS_ENDED,
    MAX_DEPTH,
    CheckRequest,
    JobAddress,
    RequestChecked,
)
from gpubus.messages.jobs import Job, Selection
from gpubus.messages.specs import JobSpec, Ranges
from gpubus.model.effects import Effects, answer
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.state.cluster import ClusterState
from gpubus.services.scheduler.state.selection import finished, unfinished, unknown_ids

_AboutOneJob = (
    ReadLog | files.ListOutputs | files.ReadOutput | files.Fetched | calls.Relay | calls.ReadResult
)


class _NotAllowed(Exception):
    """A job may not make this request. The message is for the job."""


class JobKeys:
    """Judges jobs' requests: those sent here, and those that a host or the Store asks about."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state

    def narrowed(self, frame: Frame) -> Frame | Refused:
        """Return a job's request to the scheduler as it may be carried out, or a refusal."""
        try:
            parent, host = self._sender_of(frame)
            return frame._replace(body=self._narrowed(frame.body, parent, host))
        except _NotAllowed as why:
            return Refused(message=str(why))

    def check(self, frame: Frame, check: CheckRequest) -> Effects:
        """Tell a host or the Store whether to serve a job's request."""
        refusal = None
        try:
            request = decode(check.request)
            parent, _ = self._sender_of(request)
            body = request.body
            if not isinstance(body, _AboutOneJob) or body.user != parent.user:
                raise _NotAllowed("a job's key cannot do that.")
            self._require_descendant(body.job_id, parent)
        except (_NotAllowed, BadFrame) as why:
            refusal = str(why)
        return answer(frame, RequestChecked(request=check.request, refusal=refusal))

    def _sender_of(self, frame: Frame) -> tuple[Job, Host]:
        """Return the job that sent a frame, and its host, if the lease that it names is open."""
        address = JobAddress.from_text(frame.src)
        host = self._state.hosts.get(address.host) if address else None
        held = host.leases.get(address.number) if host and address else None
        job = self._state.jobs.get(held.job_id) if held else None
        if not (address and host and job) or job.user != address.user:
            raise _NotAllowed(KEY_HAS_ENDED)
        # An elastic gang's rendezvous, or a rank that the gang has let go, does not speak for it.
        if not any(
            (each.host, each.number) == (host.name, address.number) for each in job.staying()
        ):
            raise _NotAllowed(KEY_HAS_ENDED)
        return job, host

    def _narrowed(self, body: Body, parent: Job, host: Host) -> Body:
        match body:
            case JobRequest():
                return self._child_request(body, parent, host)
            case asking.ListJobs(selection=selection):
                # Leaving out a job that was asked for by its id would say that it was pruned.
                alone = tuple((low, high) for low, high in selection.ranges if low == high)
                self._require_family(alone, parent)
                return body._replace(selection=selection._replace(under=parent.id))
            case asking.CancelJobs(selection=selection) | asking.UpdateJobs(selection=selection):
                for job in self._jobs_in(selection.ranges):
                    self._require_descendant(job.id, parent)
                return body._replace(selection=selection._replace(under=parent.id))
            case asking.WatchJobs(job_ids=job_ids):
                for job_id in job_ids:
                    self._require_descendant(job_id, parent)
            case files.Fetched(job_id=job_id):
                self._require_descendant(job_id, parent)
            case asking.ListHosts():
                pass
            case _:
                raise _NotAllowed("a job's key cannot do that.")
        return body

    def _child_request(self, request: JobRequest, parent: Job, host: Host) -> JobRequest:
        # A resend must get its first answer, even if the parent has been cancelled since.
        is_new = self._state.job_id_of(parent.user, _own_key(parent, request.key)) is None
        if is_new and parent.cancelled_by:
            raise _NotAllowed(f"job {parent.id} has been cancelled, so it can submit no more jobs.")
        if len(parent.ancestors) >= MAX_DEPTH:
            raise _NotAllowed(
                f"job {parent.id} is {MAX_DEPTH} generations of jobs deep, which is the limit.\n"
                "Have one job submit them all, or go on with --retries instead of a new job."
            )
        spec = request.spec
        inputs = tuple(span for each in spec.inputs for span in each.jobs)
        for ranges in (spec.after + spec.after_any, inputs):
            self._require_family(ranges, parent)
        for job_id in (request.env_of, spec.resumes):
            if job_id is not None:
                self._require_descendant(job_id, parent)
        parents_sets = {mount.data for mount in parent.spec.data}
        for mount in spec.data:
            if mount.data not in parents_sets:
                raise _NotAllowed(
                    f"job {parent.id} does not have that version of the data set "
                    f"{mount.data.name}, so its children cannot.\nGive the parent --data too."
                )
        return request._replace(
            spec=self._confined(_on_parents_hosts(spec, parent), parent, host),
            parent=parent.id,
            key=_own_key(parent, request.key),
            follows=request.follows and _own_key(parent, request.follows),
            sweep=None if request.sweep is None else _own_key(parent, request.sweep),
            siblings=tuple(
                each._replace(key=_own_key(parent, each.key)) for each in request.siblings
            ),
        )

    def _confined(self, spec: JobSpec, parent: Job, host: Host) -> JobSpec:
        """Return a child's spec with no claim to a machine or an account that its parent lacks.

        A root host runs a job as root, and any host gives it the submitter's whole environment,
        only on its `origin`. So a child keeps an origin only if its parent is running there.
        """
        machine = host.inventory.machine
        # A host only claims its machine. Claiming a root host's must not lead to root there.
        may_be_anothers = any(
            other is not host and (other.inventory.machine, other.inventory.uid) == (machine, 0)
            for other in self._state.hosts.values()
        )
        keeps_origin = spec.origin == parent.spec.origin == machine and not may_be_anothers
        if spec.snapshot:
            return spec._replace(
                machine=None, shared=None, origin=machine if keeps_origin else None
            )
        if parent.spec.snapshot:
            raise _NotAllowed(
                f"job {parent.id} has a snapshot, so its children cannot run in place.\n"
                "Leave out --in-place."
            )
        if spec.machine not in (machine, parent.spec.machine) or spec.machine is None:
            raise _NotAllowed(
                f"a child of job {parent.id} can run in place only where that job does.\n"
                "Add --snapshot."
            )
        shared = parent.spec.shared
        is_shared = spec.shared and shared and _is_inside(spec.cwd, shared.path)
        return spec._replace(
            machine=machine,
            shared=shared if is_shared else None,
            # With no origin at all, a root host would take `machine` for it.
            origin=machine if keeps_origin else f"job {parent.id}",
        )

    def _require_descendant(self, job_id: int, parent: Job) -> None:
        if job_id == parent.id:
            raise _NotAllowed(
                f"job {job_id} can do that to its descendants, but not to itself.\n"
                "Its owner can, from outside the job."
            )
        job = self._state.job(job_id)
        if job is None or parent.id not in job.ancestors:
            raise _NotAllowed(
                f"job {job_id} is not a descendant of job {parent.id}, and a job's key reaches "
                "only those.\nIn a job, `gpubus jobs --all` lists them."
            )

    def _require_family(self, ranges: Ranges, parent: Job) -> None:
        """Refuse ranges that hold any job besides the parent and its descendants."""
        for job in self._jobs_in(ranges):
            if job.id != parent.id and parent.id not in job.ancestors:
                self._require_descendant(job.id, parent)

    def _jobs_in(self, ranges: Ranges) -> Iterable[Job]:
        if not ranges:
            return ()
        if refusal := unknown_ids(self._state, ranges):
            raise _NotAllowed(refusal.message)
        selection = Selection(ranges=ranges)
        return chain(unfinished(self._state, selection), finished(self._state, selection))


def _on_parents_hosts(spec: JobSpec, parent: Job) -> JobSpec:
    """Return a child's spec with its parent's `--host`, `--vlan` and `--exclude`, or refuse."""
    limits = (("--host", parent.spec.host, spec.host), ("--vlan", parent.spec.vlan, spec.vlan))
    for flag, parents, childs in limits:
        if parents is not None and childs not in (None, parents):
            raise _NotAllowed(
                f"job {parent.id} was submitted with {flag} {parents}, so its children can run "
                f"only there.\nSubmit the parent without {flag}."
            )
    if spec.host in parent.spec.exclude:
        raise _NotAllowed(
            f"job {parent.id} was submitted with --exclude {spec.host}, so its children cannot "
            "run there.\nSubmit the parent without --exclude."
        )
    return spec._replace(
        host=parent.spec.host or spec.host,
        vlan=parent.spec.vlan or spec.vlan,
        exclude=tuple(sorted({*parent.spec.exclude, *spec.exclude})),
    )


def _is_inside(path: bytes, folder: bytes) -> bool:
    return b".." not in path.split(b"/") and (path + b"/").startswith(folder.rstrip(b"/") + b"/")


def _own_key(parent: Job, key: str) -> str:
    """Return an idempotency key that cannot name a job or a sweep of the owner's other work."""
    return f"{parent.id}:{key}"
