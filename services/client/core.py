"""The JobClient's core: sends requests until they are answered, and tracks jobs to their end."""

from collections import deque
from collections.abc import Sequence
from itertools import count
from math import inf

from gpubus.messages.frames import (
    Accepted,
    Body,
    Frame,
    JobEnded,
    JobRequest,
    LeaseGrant,
    Refused,
    RollCall,
)
from gpubus.messages.jobs import FINAL_STATES, Job, Lease
from gpubus.messages.members import BUS
from gpubus.model.effects import Effects, LinkUp, Send, note, warning

WINDOW = 256  # Requests in flight to one addressee. The rest wait their turn.
RESEND_S = 1.0
LOST_CONTACT_S = 3.0


class Watch:
    """One job, as far as this client has heard."""

    def __init__(self, job_id: int) -> None:
        self.job_id = job_id
        self.lease: Lease | None = None
        self.ended: Job | None = None
        self.renew_at_s = -inf  # A notice can be lost, so whoever waits asks again then.
        self.epoch = 0
        self.sent_s: float | None = None  # Set for this client's own jobs.
        self.jct_s: float | None = None  # From request sent to end heard, on this client's clock.


class Call:
    """One request, and its answer once there is one."""

    def __init__(self, send: Send, patience_s: float) -> None:
        self.send, self.patience_s = send, patience_s
        self.answer: Body | None = None
        self.watch: Watch | None = None  # Of the job that a JobRequest made.
        self.first_sent_s = inf
        self.resend_at_s = -inf


class ClientCore:
    def __init__(self, nonce: str, patience_s: float) -> None:
        """`nonce` must be unique to this client: its requests' idempotency keys start with it."""
        self.patience_s = patience_s
        self.now_s = -inf
        self.epoch = 0  # Goes up whenever the scheduler may have forgotten this client.
        self.news: list[Call | Watch] = []  # Answered, or ended, in the last step.
        self._nonce, self._numbers = nonce, count(1)
        self._backlogs: dict[str, deque[Call]] = {}
        self._in_flight: dict[str, dict[int, Call]] = {}
        self._watches: dict[int, Watch] = {}
        self._unreachable: set[str] = set()
        self._resend_at_s = inf  # No call in flight is due before this.

    def new_key(self) -> str:
        return f"{self._nonce}-{next(self._numbers)}"

    def ask(self, dst: str, body: Body, patience_s: float | None = None) -> Call:
        patience_s = self.patience_s if patience_s is None else patience_s
        call = Call(Send(dst, body, next(self._numbers)), patience_s)
        self._backlogs.setdefault(dst, deque()).append(call)
        return call

    def give_up(self, call: Call, why: str = "nobody waits for the answer any more") -> None:
        if call.answer is None:
            call.answer = Refused(why, "link")
            self._in_flight.get(call.send.dst, {}).pop(call.send.ref, None)

    def watch(self, job_id: int) -> Watch:
        return self._watches.setdefault(job_id, Watch(job_id))

    def watch_from(self, job: Job) -> Watch:
        """Starts from a listing, which may already say how the job ended."""
        watch = self.watch(job.id)
        self.learn(job)
        return watch

    def adopt(self, watch: Watch) -> Watch:
        """This core's own watch of the same job, which another client may have submitted."""
        return watch if watch.ended else self.watch(watch.job_id)

    def learn(self, job: Job) -> None:
        watch = self._watches.get(job.id)
        if watch and job.leases:
            watch.lease = job.leases[0]
        if watch and job.state in FINAL_STATES:
            watch.ended = job
            self.news.append(watch)
            del self._watches[job.id]
            if watch.sent_s is not None:
                watch.jct_s = self.now_s - watch.sent_s

    def step(self, events: Sequence[object], now_s: float) -> Effects:
        self.now_s, self.news = now_s, []
        effects = Effects()
        for event in events:
            if isinstance(event, Frame):
                effects += self._on_frame(event)
            elif isinstance(event, LinkUp):
                self._start_over()
        if now_s >= self._resend_at_s:
            self._resend_at_s = inf
            for calls in self._in_flight.values():
                for call in list(calls.values()):
                    effects += self._send_if_due(call)
        for dst, backlog in self._backlogs.items():
            calls = self._in_flight.setdefault(dst, {})
            while backlog and len(calls) < WINDOW:
                if (call := backlog.popleft()).answer is None:
                    call.first_sent_s, calls[call.send.ref] = now_s, call
                    effects += self._send_if_due(call)
        if any(self._in_flight.values()):
            effects.wake_at_s = self._resend_at_s
        return effects

    def _start_over(self) -> None:
        self.epoch += 1
        for calls in self._in_flight.values():
            for call in calls.values():
                call.resend_at_s = -inf
        self._resend_at_s = -inf

    def _on_frame(self, frame: Frame) -> Effects:
        match frame.body:
            case RollCall():
                self._start_over()
            case LeaseGrant(job_id=job_id, lease=lease) if job_id in self._watches:
                self._watches[job_id].lease = lease
            case JobEnded(job):
                self.learn(job)
            case _ if frame.ref:
                self._on_answer(frame)
        if frame.src in self._unreachable:
            self._unreachable.remove(frame.src)
            return Effects(notes=[note("contact_regained", peer=frame.src)])
        return Effects()

    def _on_answer(self, frame: Frame) -> None:
        # Only its addressee can answer a request, or the bus, to say that it was refused.
        for dst in self._in_flight if frame.src == BUS else (frame.src,):
            if call := self._in_flight.get(dst, {}).pop(frame.ref, None):
                call.answer = frame.body
                self.news.append(call)
                if isinstance(frame.body, Accepted) and isinstance(call.send.body, JobRequest):
                    call.watch = self.watch(frame.body.job_id)
                    call.watch.sent_s = call.first_sent_s
                    self.renewed(call.watch)

    def renewed(self, watch: Watch) -> None:
        watch.epoch, watch.renew_at_s = self.epoch, self.now_s + 2 * RESEND_S

    def is_stale(self, watch: Watch) -> bool:
        return watch.epoch != self.epoch or self.now_s >= watch.renew_at_s

    def _send_if_due(self, call: Call) -> Effects:
        effects = Effects()
        if self.now_s >= call.resend_at_s:
            dst, waited_s = call.send.dst, self.now_s - call.first_sent_s
            if waited_s >= call.patience_s:
                self.give_up(call, f"{dst} did not answer in {call.patience_s:g} s.")
                return effects
            if waited_s >= LOST_CONTACT_S and dst not in self._unreachable:
                self._unreachable.add(dst)
                effects.notes.append(warning("contact_lost", peer=dst))
            call.resend_at_s = self.now_s + min(RESEND_S, call.patience_s - waited_s)
            effects.send.append(call.send)
        self._resend_at_s = min(self._resend_at_s, call.resend_at_s)
        return effects
