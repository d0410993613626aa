"""What a bus publishes of a frame, and under which topic."""

from gpubus.messages.frames import KIND_OF, Beacon, Frame, JobDone, JobRequest, JobStart, LeaseGrant
from gpubus.messages.members import member_of
from gpubus.messages.streams import Packet


def topic(vlan: int, frame: Frame) -> bytes:
    """Return a frame's topic. Every part ends in a dot, so VLAN 1 never matches VLAN 10."""
    return f"vlan.{vlan}.{KIND_OF[type(frame.body)]}.{member_of(frame.src)}.".encode()


def parties(frame: Frame) -> tuple[str, ...]:
    """Return the host and the user that a lifecycle frame is about. Other frames have none."""
    match frame.body:
        case Beacon() | JobRequest():
            return (member_of(frame.src),)
        case LeaseGrant(user=user, lease=lease):
            return (lease.host, user)
        case JobStart(user=user) | JobDone(user=user):
            return (frame.src, user)
    return ()


def public_part(frame: Frame) -> Frame:
    """Return the frame without its job's environment or its streams, which may hold secrets."""
    if isinstance(frame.body, JobRequest | LeaseGrant):
        return frame._replace(body=frame.body._replace(env=b""))
    if isinstance(frame.body, Packet):
        return frame._replace(body=frame.body._replace(parts=()))
    return frame
