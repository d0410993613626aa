"""Takes a new job in, or refuses it.

Some requests cannot be judged at once. The hosts must say whether they have the job's paths, or
the Store must promise to keep its snapshot. Such a request is kept **pending**, with no answer, and
is judged again whenever one of them reports. Meanwhile its client goes on resending it. A request
has an idempotency key, so however often it comes it makes one job.
"""

from math import inf
from typing import NamedTuple

from gpubus.messages.asking import Accepted, SnapshotNeeded
from gpubus.messages.files import Pin, SnapshotId
from gpubus.messages.frames import Frame, JobRequest, Refused
from gpubus.messages.jobs import Doubt, Job
from gpubus.messages.limits import (
    MAX_SIBLINGS,
    bytes_besides_the_command,
    fault_in,
    fault_in_command,
    fault_in_parameters,
)
from gpubus.messages.members import member_of
from gpubus.messages.specs import JobSpec, pack_env, unpack_env
from gpubus.model.ages import Ages
from gpubus.model.effects import Effects, Send, answer
from gpubus.model.shared_paths import as_shared
from gpubus.services.scheduler.admission.earlier_jobs import with_earlier_jobs
from gpubus.services.scheduler.admission.path_checks import PathChecks
from gpubus.services.scheduler.admission.relations import with_relations
from gpubus.services.scheduler.admission.snapshot_pins import SnapshotPins
from gpubus.services.scheduler.capacity import environment_key
from gpubus.services.scheduler.capacity.shape import Shape
from gpubus.services.scheduler.explain.why_refused import why_never, why_not_allowed
from gpubus.services.scheduler.journal.siblings import sibling_of
from gpubus.services.scheduler.state import user_limits
from gpubus.services.scheduler.state.cluster import ClusterState, Watcher
from gpubus.services.scheduler.state.doubts import IN_FLIGHT_S, doubt_about_a_resend, with_doubt

MAX_KEY_CHARS = 100
HOSTS_ANSWER_S = 2.0  # After this, a host that has not told of a path may be said to have it.
PENDING_S = 3.0  # How long a pending request is kept after its client's last resend.
LEFT_OUT_NAMED = 20


class _Pending(NamedTuple):
    frame: Frame
    since_s: float  # When the request first came.
    heard_s: float  # When it last came.


class Admission:
    """Judges job requests, and keeps those that are pending."""

    def __init__(
        self, state: ClusterState, paths: PathChecks, pins: SnapshotPins, ages: Ages
    ) -> None:
        self._state = state
        self._ages = ages
        self._paths = paths
        self._pins = pins
        self._pending: dict[tuple[str, str], _Pending] = {}  # By user and key.
        self._asked: dict[Send, None] = {}  # In this batch, so that a sweep asks each thing once.

    def submit(self, frame: Frame, request: JobRequest, now_s: float) -> Effects:
        key = (member_of(frame.src), request.key)
        since_s = self._pending[key].since_s if key in self._pending else now_s
        effects = self._judge(frame, since_s, now_s)
        if effects is None:
            self._pending[key] = _Pending(frame, since_s, now_s)
            return Effects()
        self._pending.pop(key, None)
        return effects

    def is_busy(self) -> bool:
        return bool(self._pending or self._asked)

    def end_batch(self, now_s: float, *, has_news: bool) -> Effects:
        """Send this batch's questions. With news from a host or the Store, judge again."""
        effects = Effects()
        # Only a client's resend repeats a question, or each answer would set off more.
        questions = list(self._asked)
        for key, pending in list(self._pending.items()):
            if now_s >= pending.heard_s + PENDING_S:
                del self._pending[key]
            elif has_news and (verdict := self._judge(pending.frame, pending.since_s, now_s)):
                del self._pending[key]
                effects += verdict
        effects.send += questions
        self._asked = {}
        still_pending = self._pending.values()
        self._pins.end_batch({pin for each in still_pending for pin in _pins_of(each.frame)})
        effects.wake_at_s = min((each.heard_s + PENDING_S for each in still_pending), default=inf)
        return effects

    def _judge(self, frame: Frame, since_s: float, now_s: float) -> Effects | None:
        """Answer a request, or return None if it must stay pending."""
        state = self._state
        request = frame.body
        assert isinstance(request, JobRequest)
        user = member_of(frame.src)
        if (job_id := state.job_id_of(user, request.key)) is not None:  # This is a resend.
            return self._confirm(frame, request, job_id, left_out=())
        if request.follows and state.job_id_of(user, request.follows) is None:
            # If it overtook a request that was lost, both will be sent again.
            return None if self._is_pending(user, request.follows) else Effects()

        env = request.env if request.env_of is None else self._earlier_env(request.env_of, user)
        if isinstance(env, Refused):
            return answer(frame, env)
        if request.env_of is not None and request.env:  # A rerun's own variables go over the old.
            env = pack_env(unpack_env(env) | unpack_env(request.env))
        if refusal := self._refusal(request, env, user):
            return answer(frame, refusal)
        if request.or_snapshot and _needs_a_snapshot(request.spec):
            return answer(frame, SnapshotNeeded())
        spec = with_earlier_jobs(request.spec, user, state)
        if isinstance(spec, Refused):
            return answer(frame, spec)
        if spec.interactive and spec.gpus and spec.idle_limit_s is None:
            spec = spec._replace(idle_limit_s=state.config.interactive_idle_limit_s)
        if spec is not request.spec:
            request = request._replace(spec=spec)
        if request.spec.shared:
            shared = as_shared(request.spec.shared, state.config.shared_paths)
            request = request._replace(spec=request.spec._replace(shared=shared))
        shape = Shape.asked_by(request.spec)
        if request.parent is not None and request.spec.snapshot:  # As `Shape.of` will have it.
            shape = shape.constrained(moves_files=True)
        if request.spec.image:
            shape = shape.constrained(unconfined=user)
        questions = self._questions(frame, shape, since_s, now_s)
        if isinstance(questions, Refused):
            return answer(frame, questions)
        if questions:
            self._asked.update(dict.fromkeys(questions))
            return None
        if (verdict := self._no_place(request, shape, user)) is not None:
            return answer(frame, verdict)

        new = Job(
            id=state.last_job_id + 1,
            user=user,
            spec=request.spec,
            submitted_at=now_s,
            own_vlan=frame.path[0],
        )
        job = with_relations(new, request, state)
        if isinstance(job, Refused):
            return answer(frame, job)
        if request.age_s:
            job = with_doubt(job, self._doubt_about_a_resend(request, now_s))
        if request.siblings and job.spec.may_wait_for_a_build():
            key = environment_key.of_siblings(job, request.siblings, env)
            job = job._replace(environment_key=key)
        effects = state.accept([(request.key, job)], env, now_s)
        if request.siblings:
            effects += state.accept(self._siblings(job, request, env), env, now_s)
        effects += self._confirm(frame, request, job.id, self._left_out(request, shape))
        return effects

    def _doubt_about_a_resend(self, request: JobRequest, now_s: float) -> Doubt | None:
        """Return a doubt if the history that a rollback lost may have run this request."""
        record = self._state.rollback.record
        age_s = request.age_s + IN_FLIGHT_S
        if record is None or not self._ages.may_be_recent(record.report.noticed_at, age_s, now_s):
            return None
        return doubt_about_a_resend(record, request.spec)

    def _confirm(
        self, frame: Frame, request: JobRequest, job_id: int, left_out: tuple[str, ...]
    ) -> Effects:
        """Tell the client its job's id and how many siblings came in, and have it watch them."""
        state = self._state
        siblings = len(request.siblings)
        if siblings:
            last_id = state.job_id_of(member_of(frame.src), request.siblings[-1].key)
            if last_id != job_id + siblings:
                siblings = 0
        effects = answer(frame, Accepted(job_id=job_id, left_out=left_out, siblings=siblings))
        watcher = Watcher(frame.src, request.quiet)
        effects += state.watch(watcher, range(job_id, job_id + 1 + siblings))
        return effects

    def _siblings(self, first: Job, request: JobRequest, env: bytes) -> list[tuple[str, Job]]:
        """Return all the siblings with their keys, or none if any is in doubt or has come before.

        The client then sends each as a request of its own.
        """
        state = self._state
        keys = [sibling.key for sibling in request.siblings]
        room = min(MAX_SIBLINGS, user_limits.room_in_queue(state, first.user))
        if not 0 < len(keys) <= room or len(set(keys)) < len(keys):
            return []
        if max(map(len, keys)) > MAX_KEY_CHARS or state.knows_any(first.user, keys):
            return []
        jobs = []
        other_bytes = bytes_besides_the_command(first.spec, env)
        for job_id, sibling in enumerate(request.siblings, first.id + 1):
            own_bytes = sum(len(key) + len(value) for key, value in sibling.parameters)
            if fault_in_command(sibling.argv, sibling.name, other_bytes + own_bytes):
                return []
            if sibling.parameters and fault_in_parameters(sibling.parameters):
                return []
            job = sibling_of(
                first, job_id, sibling.argv, sibling.name, sibling.array_index, sibling.parameters
            )
            jobs.append((sibling.key, job))
        return jobs

    def _is_pending(self, user: str, key: str) -> bool:
        """Whether the key is that of a pending request, or of one's last sibling."""
        return (user, key) in self._pending or any(
            sender == user
            and isinstance(request := pending.frame.body, JobRequest)
            and request.siblings
            and request.siblings[-1].key == key
            for (sender, _), pending in self._pending.items()
        )

    def _earlier_env(self, job_id: int, user: str) -> bytes | Refused:
        """Return the environment of a job that the user wants to run again."""
        job = self._state.job(job_id)
        if job is None or job.user != user:
            return Refused(
                message=f"job {job_id} is not yours, and only its owner may run it again."
            )
        if job.lacks_environment:
            return Refused(
                message=f"the environment of job {job_id} was lost in a rollback.\n"
                "Submit its command afresh."
            )
        env = self._state.env_of(job_id)
        erased = f"the environment of job {job_id} has been erased.\nSubmit its command afresh."
        return Refused(message=erased) if env is None else env

    def _refusal(self, request: JobRequest, env: bytes, user: str) -> Refused | None:
        """Return a refusal if the request is malformed, or is beyond its user's limits."""
        if fault := fault_in(request.spec, env):
            return Refused(message=fault, blame="input")
        if _needs_a_snapshot(request.spec) and not request.or_snapshot:
            return Refused(
                message="a job that runs in place cannot have inputs or data sets, or resume "
                "another.\nAdd --snapshot.",
                blame="input",
            )
        if len(request.key) > MAX_KEY_CHARS:
            return Refused(
                message=f"a request's key has {MAX_KEY_CHARS} characters at most.", blame="input"
            )
        return user_limits.refusal_of_a_job(self._state, user, request.spec)

    def _questions(
        self, frame: Frame, shape: Shape, since_s: float, now_s: float
    ) -> list[Send] | Refused:
        """Return what the hosts and the Store must still be asked, or the Store's refusal."""
        questions = []
        if shape.constraints and (paths := shape.constraints.paths()):
            for_hosts = self._paths.ask_for(paths, since_s)
            if now_s < since_s + HOSTS_ANSWER_S:
                questions += for_hosts
        for pin in _pins_of(frame):
            verdict = self._pins.pin(pin)
            if isinstance(verdict, Refused):
                return verdict
            if isinstance(verdict, Send):
                questions.append(verdict)
        return questions

    def _no_place(
        self, request: JobRequest, shape: Shape, user: str
    ) -> Refused | SnapshotNeeded | None:
        """Return the answer for a job that could not run as it is, or None if it could."""
        if beyond := why_not_allowed(shape, user, self._state):
            return Refused(message=beyond, blame="input")
        needs_snapshot = request.or_snapshot and self._is_out_of_sight(shape)
        shape = shape.anywhere() if needs_snapshot else shape
        if not request.spec.wait_for_host and (never := why_never(shape, self._state)):
            return Refused(message=never, blame="input")
        return SnapshotNeeded() if needs_snapshot else None

    def _is_out_of_sight(self, shape: Shape) -> bool:
        """Whether no host that the job may use can see its folder."""
        hosts = self._state.hosts.values()
        constraints = shape.constraints
        if constraints is None:
            return False
        if not hosts and not self._state.roster.version:
            return False  # Until anyone is invited, a future host can only be on this machine.
        return not any(
            host.is_named_by(constraints) and host.sees_folder(constraints, if_unknown=True)
            for host in hosts
        )

    def _left_out(self, request: JobRequest, shape: Shape) -> tuple[str, ...]:
        """Return the hosts that could run the job only if it had a snapshot, to tell its user."""
        if not request.or_snapshot or request.follows or len(self._state.hosts) < 2:
            return ()
        anywhere = shape.anywhere()
        names = [
            host.name
            for host in self._state.hosts.values()
            if not host.ranks_ever(shape) and host.ranks_ever(anywhere)
        ]
        return tuple(names[:LEFT_OUT_NAMED])


def _needs_a_snapshot(spec: JobSpec) -> bool:
    """Whether the job runs in place, and yet asks for files that only a snapshot job is given."""
    return not spec.snapshot and bool(spec.inputs or spec.data or spec.resumes is not None)


def _pins_of(frame: Frame) -> list[Pin]:
    """Return what the Store must promise to keep for a request: its snapshot and its data sets."""
    assert isinstance(frame.body, JobRequest)
    spec = frame.body.spec
    if not spec.snapshot:
        return []
    user = member_of(frame.src)
    pins = [Pin(snapshot=SnapshotId(user=user, root=spec.snapshot))]
    for mount in spec.data:
        version = SnapshotId(user=mount.data.owner, root=mount.data.root)
        pins.append(Pin(snapshot=version, for_user=user))
    return pins
