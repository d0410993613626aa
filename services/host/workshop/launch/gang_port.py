"""A rank's part in gathering its gang: rank 0 finds a port, and the others try to reach it."""

import asyncio
import contextlib
import os
import socket
import time

from gpubus.home import addresses
from gpubus.home.addresses import Address
from gpubus.messages.frames import LeaseGrant, Rank
from gpubus.model.elastic import ADDRESS_VARIABLE
from gpubus.model.errors import GpubusError
from gpubus.services.host.workshop.start_faults import HostFault

REACH_WITHIN_S = 10.0


class GangPort:
    """The port on which a gang meets, which is kept from other gangs until `close`.

    Two sockets are bound to the port. One listens, so that the other ranks can test their route to
    it before any rank starts. The other only holds the port, and sets SO_REUSEADDR, so that the
    job's own server can bind the port as well once the listening has stopped.
    """

    def __init__(self, host: str, ports: tuple[int, int], job_id: int) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        first, last = ports
        count = last - first + 1
        for step in range(count):
            self.port = first + (job_id + step) % count
            self._holder = socket.socket(family)
            self._listener = socket.socket(family)
            with contextlib.suppress(OSError):
                self._holder.bind(("", self.port))  # This fails if any other socket has the port.
                for each in (self._holder, self._listener):
                    each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                self._listener.bind(("", self.port))
                self._listener.listen(1024)  # The kernel completes connections, with no `accept`.
                return
            self.close()
        raise HostFault(f"no port from {first} to {last} is free for its gang to meet on")

    def stop_listening(self) -> None:
        self._listener.close()

    def close(self) -> None:
        self._listener.close()
        self._holder.close()


async def reach(meeting: Address) -> None:
    """Connect to the gang's port once, or raise GpubusError with advice."""
    try:
        async with asyncio.timeout(REACH_WITHIN_S):
            await _connect(meeting)
    except OSError as error:
        why = os.strerror(error.errno) if error.errno else "no answer, as behind a firewall"
        raise GpubusError(
            f"it cannot connect to {meeting}, where its gang meets: {why}. Open the gang_ports "
            "of rank 0's host, or set that host's address to one that the others reach"
        ) from None


async def _connect(meeting: Address) -> None:
    retry_until_s = time.monotonic() + REACH_WITHIN_S / 3
    while True:
        try:
            _, writer = await asyncio.open_connection(meeting.host, meeting.port)
        except OSError:  # If rank 0's daemon has just restarted, the gang is being called off.
            if time.monotonic() > retry_until_s:
                raise
            await asyncio.sleep(0.5)
        else:
            writer.close()
            return


def gang_variables(grant: LeaseGrant, rank: Rank, port: int) -> dict[str, str]:
    """Return what `init_process_group` and Lightning read, and with --nodes what torchrun does."""
    variables: dict[str, object] = {
        "MASTER_ADDR": rank.meeting.address,
        "MASTER_PORT": port,
        "RANK": rank.number,
        "WORLD_SIZE": rank.elastic_size or grant.spec.nodes,
        "LOCAL_RANK": rank.local_number,
        "LOCAL_WORLD_SIZE": rank.local_count,
    }
    if rank.elastic_size:
        variables[ADDRESS_VARIABLE] = Address(rank.meeting.address, port)
    else:
        # A scheduler of release 0.3 does not number the hosts, which mostly have as many ranks.
        node = rank.number // rank.local_count if rank.node is None else rank.node
        variables |= {"NODE_RANK": node, "GROUP_RANK": node}
    if grant.spec.gang == "nodes":
        variables |= {
            "PET_MASTER_ADDR": rank.meeting.address,
            "PET_MASTER_PORT": port,
            "PET_NNODES": grant.spec.nodes,
            "PET_NODE_RANK": rank.number,
            "PET_NPROC_PER_NODE": max(grant.spec.gpus, 1),
        }
    return {key: str(value) for key, value in variables.items()}


def interface_variables(rank: Rank) -> dict[str, str]:
    """Return the variables that name the network interface which leads to rank 0.

    Without them gloo would go by the host's name, which often resolves to nothing or to loopback.
    """
    name = addresses.interfaces().get(addresses.towards(Address(rank.meeting.address)) or "")
    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"} if name else {}
