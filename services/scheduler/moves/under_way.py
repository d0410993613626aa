"""Sees each move through, from the booking of the new GPUs until the job runs on them.

A move has three stages, and the job's record says which it is in.

1. **Preparing.** The job still runs, while its new hosts download its data sets and inputs. Most
   jobs have none, and go straight on. Nothing has been lost yet, so the move is called off for any
   reason, such as a waiting job that could use the GPUs.
2. **Stopping.** The job is preempted for its own sake, and saves its work.
3. **Copying.** The job is queued but set aside, while its folder goes to the new hosts. It is then
   granted the GPUs that were booked for it. If that cannot be done, it goes back to its old ones.
   If it cannot have those either, it waits in the queue as any preempted job does.
"""

from collections import Counter
from collections.abc import Sequence
from math import inf

from gpubus.messages.jobs import Job, Lease, Move
from gpubus.model.effects import Effects, note
from gpubus.model.units import format_duration, format_size
from gpubus.services.scheduler.capacity.placement import Place
from gpubus.services.scheduler.capacity.shape import Shape
from gpubus.services.scheduler.files.going_on import uncopied_folders
from gpubus.services.scheduler.files.logistics import Logistics
from gpubus.services.scheduler.moves import gains
from gpubus.services.scheduler.moves.destinations import Destinations, shape_for_a_move
from gpubus.services.scheduler.state.cluster import ClusterState

COPY_OVERRUN = 4  # A copy is given up once it has taken so many times as long as expected.
MAX_ERROR_CHARS = 200


class MovesUnderWay:
    """Takes each move to its next stage when it can, and otherwise gives it up."""

    def __init__(self, state: ClusterState, logistics: Logistics) -> None:
        self._state = state
        self._logistics = logistics
        self._rests_until_s: dict[int, float] = {}  # By each job whose files could not be staged.

    def begin(self, job: Job, move: Move) -> Effects:
        effects = self._state.update(job._replace(move=move))
        effects.notes.append(
            note(
                "move_begun",
                job=job.id,
                from_model=move.from_model,
                to_model=move.to_model,
                speedup=round(move.speedup, 2),
                saved_s=round(move.saved_s),
                cost_s=round(move.cost_s, 1),
            )
        )
        return effects

    def rests_until_s(self, job: Job) -> float:
        return self._rests_until_s.get(job.id, -inf)

    # Stage 1.

    def advance_the_running(self, destinations: Destinations, now_s: float) -> Effects:
        """Stop the jobs whose new hosts are ready for them."""
        effects = Effects()
        for job, move in self._moves():
            if job.state == "running" and job.preemption_cause != "move":
                effects += self._prepare(job, move, destinations, now_s)
        return effects

    def _prepare(self, job: Job, move: Move, destinations: Destinations, now_s: float) -> Effects:
        state = self._state
        if self._awaits_a_host(job, move):
            return Effects()
        if why := self._why_call_off(job, move, destinations, now_s):
            return self._call_off(job, why, now_s)
        if why := self._why_no_files(job, move):
            rests = self._rests_until_s.items()
            self._rests_until_s = {job_id: at_s for job_id, at_s in rests if at_s > now_s}
            self._rests_until_s[job.id] = now_s + state.config.move_times.rest_after_failure_s
            return self._call_off(job, why, now_s)
        if self._has_its_files(job, move):
            return state.preempt(job, job.id, now_s, cause="move")
        return Effects()

    def _why_call_off(
        self, job: Job, move: Move, destinations: Destinations, now_s: float
    ) -> str | None:
        state = self._state
        if not state.config.move_jobs:
            return "moves have been turned off"
        if not gains.may_be_stopped(state, job):
            return "the job is no longer running as it was"
        if why := self._why_unusable(job, move.bookings):
            return why
        shape = shape_for_a_move(state, job)
        if any(destinations.is_wanted(state.hosts[e.host], e.gpus, shape) for e in move.bookings):
            return "a waiting job can use the GPU"
        gain = gains.gain_of(state, job, move.speedup, now_s)
        return None if gain.is_worthwhile() else "the job is near its end by now"

    def _call_off(self, job: Job, why: str, now_s: float) -> Effects:
        """Drop a move for which the job has not been stopped. Its record keeps no trace."""
        effects = self._state.update(job._replace(move=None))
        effects.notes.append(note("move_given_up", job=job.id, reason=why))
        effects.wake_at_s = now_s  # The next granting cycle hands out the GPUs that were booked.
        return effects

    # Stages 2 and 3.

    def advance_the_stopped(self, now_s: float) -> Effects:
        """Start the jobs that have stopped and have their files, here or where they were."""
        effects = Effects()
        for job, move in self._moves():
            if job.state == "queued":
                effects += self._start_when_ready(job, move, now_s)
            elif job.preemption_cause == "move" and (why := self._why_not_stopping(job)):
                effects += self._state.update(_after_a_failure(job, move, why))
                effects.notes.append(note("move_given_up", job=job.id, reason=why))
        return effects

    def _why_not_stopping(self, job: Job) -> str | None:
        """Return why no GPU should be booked any longer for a job that has been told to stop."""
        if job.cancelled_by:
            return "the job was cancelled"
        silent = [e.host for e in job.open_leases() if self._state.hosts[e.host].is_silent()]
        return f"{silent[0]} went silent" if silent else None

    def _start_when_ready(self, job: Job, move: Move, now_s: float) -> Effects:
        if job.held:
            return self._give_up(job, move, "the job was held", now_s)
        if self._awaits_a_host(job, move):
            return Effects()
        why = self._why_unusable(job, move.bookings)
        if not why and self._has_its_files(job, move):
            return self._arrive(job, move, now_s)
        why = why or self._why_no_files(job, move) or self._why_too_slow(job, move, now_s)
        if why:
            return self._give_up(job, move, why, now_s)
        return Effects(wake_at_s=self._deadline_s(job, move))

    def _arrive(self, job: Job, move: Move, now_s: float) -> Effects:
        state = self._state
        if job.copies and job.restart:
            copy_s = max(now_s - _stopped_at_s(move), 0.0)
            job = job._replace(restart=job.restart._replace(copy_s=copy_s))
        job = job._replace(
            move=None,
            moves=(*job.moves, move._replace(bookings=())),
            why_these_gpus=f"it moved there from {move.from_model}",
        )
        effects = self._grant(job, move.bookings, now_s)
        state.restarts.learn(job)
        hosts = list(dict.fromkeys(lease.host for lease in move.bookings))
        effects.notes.append(note("job_moved", job=job.id, to_model=move.to_model, hosts=hosts))
        return effects

    def _give_up(self, job: Job, move: Move, why: str, now_s: float) -> Effects:
        """Start a stopped job on its old GPUs, or else let it wait in the queue."""
        old = job.leases_of(move.attempt)
        has_its_folder = not job.spec.snapshot or bool(job.resumes_on())
        can_go_back = has_its_folder and not job.held and not self._why_unusable(job, old)
        job = _after_a_failure(job, move, why)._replace(
            setback=f"stopped for a move to {move.to_model}, which was given up: {why}"
        )
        if can_go_back:
            reason = f"its move to {move.to_model} was given up"
            effects = self._grant(job._replace(why_these_gpus=reason), old, now_s)
        else:
            effects = self._state.amend(job)
        effects.notes.append(note("move_given_up", job=job.id, reason=why))
        return effects

    def _grant(self, job: Job, leases: Sequence[Lease], now_s: float) -> Effects:
        state = self._state
        places = [Place(state.hosts[lease.host], lease.gpus) for lease in leases]
        effects = state.grant(job, state.queue.shape_of(job), places, now_s)
        effects.wake_at_s = state.health.on_granted(state.jobs[job.id], now_s)
        return effects

    def _why_too_slow(self, job: Job, move: Move, now_s: float) -> str | None:
        """Return why the folder's copy is not worth waiting for, now that its size is known."""
        copy_s = self._state.restarts.copy_s(job)
        if job.restart and job.is_tied() and copy_s > move.saved_s:
            size = format_size(job.restart.folder_bytes)
            return f"copying its folder of {size} would take longer than the move saves"
        if now_s >= (deadline_s := self._deadline_s(job, move)):
            waited = format_duration(round(deadline_s - _stopped_at_s(move)))
            return f"its files did not arrive within {waited}"
        return None

    def _deadline_s(self, job: Job, move: Move) -> float:
        state = self._state
        copy_s = min(COPY_OVERRUN * state.restarts.copy_s(job), move.saved_s)
        return _stopped_at_s(move) + state.config.move_times.copy_patience_s + copy_s

    # How the hosts stand.

    def _moves(self) -> list[tuple[Job, Move]]:
        jobs = (self._state.jobs[job_id] for job_id in sorted(self._state.moving.job_ids))
        return [(job, job.move) for job in jobs if job.move]

    def _awaits_a_host(self, job: Job, move: Move) -> bool:
        """Whether a scheduler that has just started has yet to hear from one of a move's hosts."""
        names = {lease.host for lease in (*move.bookings, *job.leases_of(move.attempt))}
        return any(host and host.phase == "awaited" for host in map(self._state.hosts.get, names))

    def _why_unusable(self, job: Job, leases: Sequence[Lease]) -> str | None:
        """Return why the job could not start on the GPUs of those leases, its files apart."""
        shape = Shape.asked_by(job.spec)
        for name, ranks in Counter(lease.host for lease in leases).items():
            host = self._state.hosts.get(name)
            if host is None:
                return f"{name} was forgotten"
            if not host.is_open():
                return f"{name} takes no jobs: {host.reason()}"
            if not host.suits(shape_for_a_move(self._state, job), perhaps=True):
                return f"{name} no longer suits the job"
            free = host.free.copy()
            for lease in (*host.bookings.get(job.id, ()), *job.open_leases()):
                if lease.host == name:
                    free.give_back(lease)
            gpus = {gpu for lease in leases if lease.host == name for gpu in lease.gpus}
            if free.ranks(shape) < ranks or not gpus.issubset(free.gpus_for(shape)):
                return f"{name} no longer has room for the job"
        return None

    def _has_its_files(self, job: Job, move: Move) -> bool:
        """Whether the new hosts have all the files that the job needs at this stage."""
        names = tuple(lease.host for lease in move.bookings)
        if job.state == "queued" and job.resumes_on() and names == job.earlier_hosts():
            return True
        if job.is_tied():
            return False
        shape = self._state.queue.shape_of(job)
        return all(self._state.hosts[name].suits(shape) for name in names)

    def _why_no_files(self, job: Job, move: Move) -> str | None:
        """Return why the job's files will not soon reach its new hosts, if that is known."""
        if job.is_tied():
            return self._why_no_copy(job)
        constraints = self._state.queue.shape_of(job).constraints
        key = constraints.files if constraints else None
        supply = self._logistics.supplies.get(key) if key else None
        if supply is None or self._has_its_files(job, move):
            return None
        if supply.need.doom or self._logistics.has_stalled_copies(supply.need):
            return "the job's inputs cannot be copied"
        for lease in move.bookings:
            staging = supply.stagings.get(self._state.hosts[lease.host])
            if staging and staging.error:
                return f"{lease.host} could not download the job's files: {_brief(staging.error)}"
        return None

    def _why_no_copy(self, job: Job) -> str | None:
        for request in uncopied_folders(job):
            name = request.folder.host
            host = self._state.hosts.get(name)
            if host is None or not host.is_live():
                return f"{name} went silent with the job's folder"
            if (copying := self._logistics.copies.progress(request)) and copying.error:
                return f"its folder could not be copied from {name}: {_brief(copying.error)}"
        return None


def _after_a_failure(job: Job, move: Move, why: str) -> Job:
    return job._replace(move=None, moves=(*job.moves, move._replace(bookings=(), failure=why)))


def _stopped_at_s(move: Move) -> float:
    return move.at if move.stopped_at is None else move.stopped_at


def _brief(error: str) -> str:
    return " ".join(error.split())[:MAX_ERROR_CHARS]
