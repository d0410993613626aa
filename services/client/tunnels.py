"""Asks a lease's host for a tunnel. See `messages/streams.py`."""

from gpubus.bus.calls import RESEND_S, Call, Operation
from gpubus.messages import levels
from gpubus.messages.asking import HostList, ListHosts
from gpubus.messages.frames import Refused
from gpubus.messages.jobs import Lease
from gpubus.messages.members import SCHEDULER
from gpubus.messages.streams import Ending, OpenTunnel, TunnelClosed, TunnelOpened
from gpubus.services.client.core import ClientCore

PATIENCE_S = 15.0


def ask_for_tunnel(core: ClientCore, job_id: int, lease: Lease) -> Operation[int | Ending]:
    """Return the id of a new tunnel to the lease, or why there is none."""
    request = core.ask(lease.host, OpenTunnel(job_id=job_id, number=lease.number), PATIENCE_S)
    try:
        yield lambda: request.is_answered() or core.now_s >= request.first_sent_s + RESEND_S
        if not request.is_answered() and (yield from _is_too_old(core, lease.host, request)):
            return _too_old(lease.host)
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


def _is_too_old(core: ClientCore, host: str, request: Call) -> Operation[bool]:
    """Return whether the request has no answer because an old node drops what it does not know."""
    listing = core.ask(SCHEDULER, ListHosts(), PATIENCE_S)
    try:
        yield lambda: listing.is_answered() or request.is_answered()
    finally:
        core.give_up(listing)
    if request.is_answered() or not isinstance(listing.answer, HostList):
        return False
    views = [view for view in listing.answer.hosts if view.name == host]
    return any(not levels.STREAMS.is_known_at(view.level) for view in views)


def _too_old(host: str) -> Ending:
    message = (
        f"{host}, the head or a router on the way is older than gpubus {levels.STREAMS.release}, "
        "and cannot connect you to a job.\n"
        "Upgrade gpubus there, and run `gpubus restart`; jobs keep running."
    )
    return Ending(cause="denied", message=message)
