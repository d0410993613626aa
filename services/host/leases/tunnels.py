"""Decides who may open a tunnel to a lease: its job's owner, and not even the admin besides."""

from collections.abc import Mapping

from gpubus.messages.frames import Frame
from gpubus.messages.members import member_of
from gpubus.messages.streams import Ending, OpenTunnel, TunnelClosed, job_ended
from gpubus.model.effects import Effects, answer
from gpubus.services.host.leases.intake import Intake
from gpubus.services.host.records import LeaseRecord, ServeFrame


def on_open_tunnel(
    frame: Frame, request: OpenTunnel, running: Mapping[int, LeaseRecord], intake: Intake
) -> Effects:
    """Pass the request on to a workshop, or refuse it."""
    lease = running.get(request.number)
    is_waiting = any(each.number == request.number for each in intake.granted_ahead)
    if is_waiting or not intake.spent.has(request.number):
        return Effects()  # The client may have had its copy of the grant first, and asks again.
    if lease is None or lease.job_id != request.job_id:
        return answer(frame, TunnelClosed(ending=job_ended(request.job_id)))
    if lease.user != member_of(frame.src):
        message = f"job {lease.job_id} is {lease.user}'s, and only its owner may connect to it."
        return answer(frame, TunnelClosed(ending=Ending(cause="denied", message=message)))
    return Effects(act=[ServeFrame(frame)])
