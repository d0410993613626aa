"""Reserves the ports that a job declares with `--port`, and picks a free one for `--port 0`.

A job listens some time after it starts, so a port on which nothing listens may yet be spoken for.
The workshop cannot hold the port itself, since the job must be able to bind it. It holds an
abstract Unix socket that is named after the port. Such a name is seen by exactly the processes that
share the port: those of every account and every cluster on the machine's network.
"""

import contextlib
import errno
import json
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from gpubus.messages.frames import LeaseGrant
from gpubus.messages.specs import ANY_PORT, pack_env, unpack_env
from gpubus.model.errors import GpubusError
from gpubus.model.job_variables import PORT_PLACEHOLDER, PORT_VARIABLE
from gpubus.services.host import unix_sockets
from gpubus.services.host.records import LeaseRecord
from gpubus.services.host.workshop.files.layout import Layout
from gpubus.services.host.workshop.start_faults import HostFault

# These are above torchrun's ports, and below those that Linux gives to outgoing connections.
FREE_PORTS = range(15000, 18000)
_FILE = "ports"  # In the lease's folder, for the next workshop.


class _Reservation(NamedTuple):
    job_id: int
    locks: dict[int, socket.socket]  # By port.
    free_port: int | None


class JobPorts:
    """The reserved ports of one workshop's leases."""

    def __init__(self, layout: Layout, host_name: str) -> None:
        self._layout = layout
        self._host_name = host_name
        self._reservations: dict[int, _Reservation] = {}  # By lease number.

    def reserve(self, lease: LeaseRecord, grant: LeaseGrant) -> LeaseGrant:
        """Return the grant with the job's port filled in. Raise GpubusError if a port is taken.

        Every rank of a gang gets a free port, but only rank 0 reserves the numbered ones.
        """
        declared = list(dict.fromkeys(each.port for each in grant.spec.ports))
        if not declared or lease.synthetic or lease.is_build:
            return grant
        locks: dict[int, socket.socket] = {}
        self._reservations[lease.number] = _Reservation(lease.job_id, locks, free_port=None)
        is_first_rank = grant.rank is None or grant.rank.number == 0
        for port in declared:
            if port != ANY_PORT and is_first_rank:
                locks[port] = self._take_numbered(port)
        free_port = None
        if ANY_PORT in declared:
            free_port, lock = _take_free(first=lease.job_id)
            locks[free_port] = lock
            self._reservations[lease.number] = _Reservation(lease.job_id, locks, free_port)
            grant = _with_placeholder_filled(grant, free_port)
        self._file(lease).write_text(json.dumps({"ports": list(locks), "free": free_port}))
        env = unpack_env(grant.env) | {PORT_VARIABLE: b"%d" % (free_port or declared[0])}
        return grant._replace(env=pack_env(env))

    def adopt(self, lease: LeaseRecord) -> None:
        """Reserve again what an earlier workshop had reserved for the lease."""
        with contextlib.suppress(OSError, ValueError):
            saved = json.loads(self._file(lease).read_bytes())
            locks = _lock_all_that_are_free(saved["ports"])
            self._reservations[lease.number] = _Reservation(lease.job_id, locks, saved["free"])

    def free_port_of(self, lease: LeaseRecord) -> int | None:
        """Return the port that the job was given for `--port 0`."""
        reservation = self._reservations.get(lease.number)
        return reservation.free_port if reservation else None

    def release(self, lease: LeaseRecord) -> None:
        if reservation := self._reservations.pop(lease.number, None):
            for lock in reservation.locks.values():
                lock.close()

    def _file(self, lease: LeaseRecord) -> Path:
        return Path(self._layout.folder(lease).path, _FILE)

    def _take_numbered(self, port: int) -> socket.socket:
        try:
            return _take(port)
        except PermissionError:
            problem = f"only root may listen on port {port} of {self._host_name}"
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            holders = (each for each in self._reservations.values() if port in each.locks)
            user = next((f"job {each.job_id}" for each in holders), "another program")
            problem = f"port {port} of {self._host_name} is in use by {user}"
        raise GpubusError(
            f"{problem}. For a free port, give --port 0, and write {{port}} in the command "
            "where the port's number goes"
        )


def _take_free(first: int) -> tuple[int, socket.socket]:
    for position in range(first, first + len(FREE_PORTS)):
        port = FREE_PORTS[position % len(FREE_PORTS)]
        with contextlib.suppress(OSError):
            return port, _take(port)
    raise HostFault(f"no port from {FREE_PORTS[0]} to {FREE_PORTS[-1]} is free for --port 0")


def _take(port: int) -> socket.socket:
    """Return the port's lock, or raise OSError if a server could not listen on the port."""
    with contextlib.ExitStack() as undo:
        lock = undo.enter_context(_lock(port))
        _try_to_bind(port)
        undo.pop_all()
    return lock


def _try_to_bind(port: int) -> None:
    """Bind the port on every address for a moment, as a server would."""
    has_ipv6 = socket.has_dualstack_ipv6()
    with socket.socket(socket.AF_INET6 if has_ipv6 else socket.AF_INET) as probe:
        # This looks past the lingering connections of a server that has ended.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if has_ipv6:
            probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        probe.bind(("", port))


def _lock(port: int) -> socket.socket:
    return unix_sockets.bind(f"gpubus-port-{port}")


def _lock_all_that_are_free(ports: Iterable[int]) -> dict[int, socket.socket]:
    locks = {}
    for port in ports:
        with contextlib.suppress(OSError):
            locks[port] = _lock(port)
    return locks


def _with_placeholder_filled(grant: LeaseGrant, port: int) -> LeaseGrant:
    def filled(text: bytes) -> bytes:
        return PORT_PLACEHOLDER.sub(b"%d" % port, text)

    spec = grant.spec
    setup = spec.setup and filled(spec.setup)
    return grant._replace(spec=spec._replace(argv=tuple(map(filled, spec.argv)), setup=setup))
