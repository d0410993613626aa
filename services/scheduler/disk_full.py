"""The scheduler while its journal cannot be written: it answers questions, and changes nothing."""

from collections.abc import Sequence

from gpubus.messages.asking import Accepted, CancelJobs, UpdateJobs
from gpubus.messages.frames import Ack, Beacon, Frame, JobRequest, Refused, Renewal
from gpubus.messages.members import member_of
from gpubus.model.effects import Effects, Send, answer
from gpubus.services.scheduler.core import QUESTIONS, SchedulerCore
from gpubus.services.scheduler.lifecycle.beacons import is_another_host


class FullDiskCore:
    """Stands in for the core. Nothing is lost, since hosts resend outcomes until acknowledged."""

    def __init__(self, core: SchedulerCore, why: str) -> None:
        self._core = core
        self._refusal = Refused(
            message=f"the scheduler cannot write to its disk, so nothing was done: {why}\n"
            "Running jobs go on. Free some space there, and it recovers by itself."
        )

    def step(self, events: Sequence[object], now_s: float) -> Effects:
        effects = Effects()
        for frame in (event for event in events if isinstance(event, Frame)):
            effects += self._core.if_allowed(frame, self._on_frame, now_s)
        return effects

    def _on_frame(self, frame: Frame, now_s: float) -> Effects:
        if isinstance(frame.body, QUESTIONS):
            return self._core.on_question(frame, now_s)
        if isinstance(frame.body, Beacon):
            return self._on_beacon(frame, frame.body, now_s)
        if isinstance(frame.body, JobRequest):
            return self._on_request(frame, frame.body)
        if isinstance(frame.body, CancelJobs | UpdateJobs):
            resends_answer = self._core.job_commands.answer_on_a_full_disk(frame, frame.body)
            return answer(frame, resends_answer or self._refusal)
        if frame.ref and frame.role not in ("host", "store"):
            return answer(frame, self._refusal)
        return Effects()

    def _on_request(self, frame: Frame, request: JobRequest) -> Effects:
        """Refuse a new job, but confirm a resend, or its user would submit that job again."""
        job_id = self._core.state.job_id_of(member_of(frame.src), request.key)
        return answer(frame, self._refusal if job_id is None else Accepted(job_id=job_id))

    def _on_beacon(self, frame: Frame, beacon: Beacon, now_s: float) -> Effects:
        """Renew a known host's leases. That needs no record, as the next core waits a full term."""
        host = self._core.state.hosts.get(frame.src)
        if not host or is_another_host(host.inventory, beacon.inventory):
            return answer(frame, self._refusal) if frame.ref else Effects()
        self._core.state.on_beacon(host, beacon, now_s)  # So that `hosts` shows whose disk is full.
        effects = answer(frame, Ack()) if frame.ref else Effects()
        if beacon.renewal:
            held = tuple(each.number for each in beacon.leases if each.number in host.leases)
            effects.send.append(Send(host.name, Renewal(renewal=beacon.renewal, numbers=held)))
        return effects
