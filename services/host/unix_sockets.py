"""Abstract Unix sockets, which need no folder, and who is at the other end of one."""

import os
import socket
import struct
from typing import NamedTuple

from gpubus.services.host.keeper.landlock import is_confined

_UCRED = struct.Struct("iII")  # The kernel's `struct ucred`: a pid, a uid and a gid.


class Peer(NamedTuple):
    pid: int
    uid: int


def new_address() -> str:
    """Return an address that is random, so that nobody can take it first."""
    return f"gpubus-{os.urandom(12).hex()}"


def bind(address: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(f"\0{address}")
    except OSError:
        listener.close()
        raise
    return listener


def peer_of(connection: socket.socket) -> Peer:
    """Return the process at the other end, as the kernel vouches for it."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    pid, uid, _ = _UCRED.unpack(credentials)
    return Peer(pid, uid)


def is_a_confined_job(peer: Peer) -> bool:
    """Return whether a peer has this process's uid only because it is another user's job.

    A peer that has gone counts as one, since its connection may live on in its child.
    """
    if peer.uid != os.getuid() or not peer.pid:  # A pid of 0 is outside our container.
        return False
    try:
        return is_confined(peer.pid) and not is_confined(os.getpid())
    except OSError:
        return True
