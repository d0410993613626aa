"""Asks a lease's host for a tunnel. See `messages/streams.py`."""

from gpubus.bus.calls import Operation
from gpubus.messages.frames import Refused
from gpubus.messages.jobs import Lease
from gpubus.messages.streams import Ending, OpenTunnel, TunnelClosed, TunnelOpened
from gpubus.services.client.core import ClientCore

PATIENCE_S = 15.0


def ask_for_tunnel(core: ClientCore, job_id: int, lease: Lease) -> Operation[int | Ending]:
    """Return the id of a new tunnel to the lease, or why there is none."""
    request = core.ask(lease.host, OpenTunnel(job_id=job_id, number=lease.number), PATIENCE_S)
    try:
        yield request.is_answered
    finally:
        core.give_up(request)
    match request.answer:
        case TunnelOpened(tunnel=tunnel):
            return tunnel
        case TunnelClosed(ending=ending):
            return ending
        case Refused(message=message, blame=blame):
            return Ending(cause="lost" if blame == "link" else "denied", message=message)
    return Ending(cause="denied", message=f"{lease.host} gave an answer of the wrong kind.")
