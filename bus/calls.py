"""Requests that are sent again until they are answered, and operations made of them.

An operation is a generator. It yields a condition whenever it has to wait, and its driver steps
the caller until that condition holds. So one text serves blocking, asyncio and simulated callers.
"""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from itertools import count
from math import inf
from typing import TypeVar

from gpubus.messages.asking import UnderWay, UpdateJobs
from gpubus.messages.frames import Body, Frame, JobRequest, Refused, RollCall
from gpubus.messages.members import BUS, STORE
from gpubus.model.effects import Effects, LinkUp, Send, note, warning
from gpubus.model.errors import GpubusError, InputError, Unreachable

T = TypeVar("T")
Condition = Callable[[], bool]
Operation = Generator[Condition, None, T]

WINDOW = 256  # Requests in flight to one addressee. The rest wait their turn.
RESEND_S = 1.0
LOST_CONTACT_S = 3.0
ERRORS = {"input": InputError, "cluster": GpubusError, "link": Unreachable}


class Call:
    """One request, and its answer once there is one."""

    def __init__(self, send: Send, patience_s: float) -> None:
        self.send = send
        self.patience_s = patience_s
        self.answer: Body | None = None
        self.first_sent_s = self.answered_s = inf
        self.progress_s = -inf  # When its addressee last said that it was under way.
        self.resend_at_s = -inf
        # The pause between resends doubles up to the longest, so bulk cannot choke a slow link.
        self.pause_s = self.longest_pause_s = RESEND_S

    def is_answered(self) -> bool:
        return self.answer is not None


class Caller:
    """A core that sends requests, sends them again, and matches the answers to them.

    A request that has had no answer after `patience_s` is given a Refused of the caller's own.
    That time starts afresh whenever the addressee says that the request is under way.
    """

    def __init__(self, patience_s: float, first_ref: int = 1) -> None:
        self.patience_s = patience_s
        self.now_s = -inf
        self.epoch = 0  # Goes up whenever the scheduler may have forgotten this caller.
        self._refs = count(first_ref)
        self._backlogs: dict[str, deque[Call]] = {}
        self._in_flight: dict[str, dict[int, Call]] = {}
        self._unreachable: set[str] = set()
        self._resend_at_s = inf  # No call in flight is due before this.

    def ask(self, dst: str, body: Body, patience_s: float | None = None) -> Call:
        """Queue a request. It leaves at the next step."""
        patience_s = self.patience_s if patience_s is None else patience_s
        call = Call(Send(dst, body, next(self._refs)), patience_s)
        self._backlogs.setdefault(dst, deque()).append(call)
        return call

    def give_up(self, call: Call, why: str = "nobody waits for the answer any more") -> None:
        """Stop sending a request, and give it a refusal if it has no answer yet."""
        if call.answer is None:
            call.answer = Refused(message=why, blame="link")
            self._in_flight.get(call.send.dst, {}).pop(call.send.ref, None)

    def step(self, events: Sequence[object], now_s: float) -> Effects:
        self.now_s = now_s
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
                    call.first_sent_s = now_s
                    calls[call.send.ref] = call
                    effects += self._send_if_due(call)
        if any(self._in_flight.values()):
            effects.wake_at_s = self._resend_at_s
        return effects

    def on_notice(self, frame: Frame) -> None:
        """Handle a frame that answers no request. Subclasses override this."""

    def on_answer(self, call: Call) -> None:
        """Handle a call that has just been answered. Subclasses override this."""

    def _start_over(self) -> None:
        """Make every request in flight due again, since its addressee may have missed it."""
        self.epoch += 1
        for calls in self._in_flight.values():
            for call in calls.values():
                call.resend_at_s = -inf
        self._resend_at_s = -inf

    def _on_frame(self, frame: Frame) -> Effects:
        if isinstance(frame.body, RollCall):
            self._start_over()
        elif isinstance(frame.body, UnderWay):
            if call := self._in_flight.get(frame.src, {}).get(frame.body.ref):
                call.progress_s = self.now_s
        elif not frame.ref:
            self.on_notice(frame)
        # Only its addressee can answer a request, or a bus or a router, to refuse it.
        addressees = self._in_flight if frame.role in (BUS, "router") else (frame.src,)
        for dst in addressees:
            if call := self._in_flight.get(dst, {}).pop(frame.ref, None):
                call.answer = frame.body
                call.answered_s = self.now_s
                self.on_answer(call)
        if frame.src in self._unreachable:
            self._unreachable.remove(frame.src)
            return Effects(notes=[note("contact_regained", peer=_spoken(frame.src))])
        return Effects()

    def _send_if_due(self, call: Call) -> Effects:
        effects = Effects()
        if self.now_s >= call.resend_at_s:
            dst = call.send.dst
            waited_s = self.now_s - max(call.first_sent_s, call.progress_s)
            if waited_s >= call.patience_s:
                self.give_up(call, f"{_spoken(dst)} did not answer in {call.patience_s:g} s.")
                return effects
            if waited_s >= LOST_CONTACT_S and dst not in self._unreachable:
                self._unreachable.add(dst)
                effects.notes.append(warning("contact_lost", peer=_spoken(dst)))
            call.resend_at_s = self.now_s + min(call.pause_s, call.patience_s - waited_s)
            call.pause_s = min(call.pause_s * 2, call.longest_pause_s)
            effects.send.append(_aged(call.send, self.now_s - call.first_sent_s))
        self._resend_at_s = min(self._resend_at_s, call.resend_at_s)
        return effects


def _aged(send: Send, waited_s: float) -> Send:
    """Mark a resent job or release with its age: the head may have been rolled back meanwhile."""
    body = send.body
    if isinstance(body, JobRequest) or (isinstance(body, UpdateJobs) and body.is_a_release()):
        return send._replace(body=body._replace(age_s=waited_s)) if waited_s else send
    return send


def call(
    caller: Caller,
    dst: str,
    body: Body,
    expected: type[T],
    patience_s: float | None = None,
    *,
    longest_pause_s: float = RESEND_S,
) -> Operation[T]:
    """Send one request, and return its answer, which must be of the `expected` kind."""
    request = caller.ask(dst, body, patience_s)
    request.longest_pause_s = longest_pause_s
    try:
        yield request.is_answered
    finally:
        caller.give_up(request)
    return answer_of(request, expected)


def until(condition: Condition) -> Operation[None]:
    """Wait for the condition, as an operation of its own."""
    yield condition


def answer_of(request: Call, expected: type[T]) -> T:
    """Return a call's answer. A refusal is raised as the error that its blame names."""
    if isinstance(request.answer, Refused):
        raise ERRORS[request.answer.blame](request.answer.message)
    if not isinstance(request.answer, expected):
        raise GpubusError(f"{request.send.dst} gave an answer of the wrong kind.")
    return request.answer


def _spoken(address: str) -> str:
    return "the Store" if address == STORE else address
