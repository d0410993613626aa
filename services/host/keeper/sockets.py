"""The Unix sockets on which a keeper listens, in its lease's folder."""

from __future__ import annotations

import contextlib
import os
import socket
import struct

from . import landlock

_UCRED = struct.Struct("iII")  # The kernel's `struct ucred`: a pid, a uid and a gid.


def listen_in(folder: str, name: str) -> socket.socket:
    """Return a listener that never blocks."""
    listener = socket.socket(socket.AF_UNIX)
    fd = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        listener.bind(f"/proc/self/fd/{fd}/{name}")  # A socket's path must be short.
    finally:
        os.close(fd)
    listener.listen()
    listener.setblocking(False)
    return listener


def connect_in(folder: str, name: str) -> socket.socket:
    """Return a connection that never blocks, or raise OSError. This is for a workshop."""
    fd = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        connection.connect(f"/proc/self/fd/{fd}/{name}")
    except OSError:
        connection.close()
        raise
    finally:
        os.close(fd)
    return connection


def is_from_a_confined_job(connection: socket.socket) -> bool:
    """Return whether the peer is a confined job, which an older Landlock lets reach any socket."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    pid, _, _ = _UCRED.unpack(credentials)
    with contextlib.suppress(OSError):
        return landlock.is_confined(pid) and not landlock.is_confined(os.getpid())
    return True  # The peer has gone, and its connection may live on in its child.
