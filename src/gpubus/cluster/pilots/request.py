"""Checks the options of `gpubus pilots` against the cluster and Slurm, before any pilot is sent."""

import errno
import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from gpubus.api.connection.blocking import Session
from gpubus.cluster.pilots import slurm
from gpubus.cluster.pilots.demand import Offer
from gpubus.cluster.pilots.hardware import Hardware
from gpubus.cluster.pilots.timetable import Timetable
from gpubus.home.addresses import parse_address
from gpubus.messages.members import PILOT_PREFIX, SCHEDULER, BusAddress, Roster
from gpubus.model.emulated_gpus import as_offered, parse_emulated_gpus
from gpubus.model.errors import GpubusError, InputError, no_vlan_message
from gpubus.model.units import format_duration
from gpubus.services.client import operations

DEFAULT_TIME_S = 4 * 3600.0


class PilotOptions(NamedTuple):
    """The command's options, as given. None asks for the default."""

    partition: str
    cap: int
    gpus: int | None
    emulate_gpus: str | None
    time_s: float | None
    idle_s: float
    vlan: int | None
    folder: Path
    options: tuple[str, ...]  # For sbatch.


class FleetConfig(NamedTuple):
    """The command's options, checked and with their defaults filled in."""

    prefix: str  # Starts the name of each of this fleet's pilots, as a member and as a Slurm job.
    cap: int
    request: slurm.Request
    offer: Offer
    emulate_gpus: str | None
    idle_s: float
    folder: Path


def fleet_config(session: Session, options: PilotOptions) -> FleetConfig:
    """Return the fleet's configuration, or raise if its pilots could not be submitted or join."""
    slurm.require_commands()
    partition = options.partition
    time_s = _time_s(options)
    bus = _bus(session.run(operations.list_members(session.core)).roster, options.vlan)
    is_loopback = parse_address(bus.endpoint).is_loopback()
    if is_loopback and not slurm.is_this_machine(partition):
        listen = "up" if options.vlan is None else f"vlan add {bus.vlan}"
        raise GpubusError(
            f"pilots could not join: the bus of VLAN {bus.vlan} listens only at {bus.endpoint}, "
            f"and the nodes of {partition} are other machines.\n"
            f"Give it an address that they reach: gpubus {listen} --listen ADDRESS"
        )
    emulated = as_offered("", parse_emulated_gpus(options.emulate_gpus or 0))
    default_gpus = 0 if emulated else 1
    gpus = default_gpus if options.gpus is None else options.gpus
    request = slurm.Request(partition=partition, gpus=gpus, time_s=time_s, options=options.options)
    offer = Offer(
        gpus=len(emulated) or gpus,
        cpu_jobs=slurm.try_out(request),
        vlan=bus.vlan,
        run_s=Timetable.of(time_s).cancel_s,
        can_meet=not is_loopback,
    )
    if emulated:
        offer = offer._replace(kinds=(Hardware.with_gpus(emulated),))
    # Pilots that our squeue cannot show need another prefix, or we would revoke them as gone.
    identity = (session.network.cluster_id(), slurm.cluster_name(), os.getuid(), partition)
    prefix = f"{PILOT_PREFIX}{hashlib.sha256(repr(identity).encode()).hexdigest()[:6]}-"
    return FleetConfig(
        prefix=prefix,
        cap=options.cap,
        request=request,
        offer=offer,
        emulate_gpus=options.emulate_gpus if emulated else None,
        idle_s=options.idle_s,
        folder=options.folder,
    )


@contextmanager
def partition_lock(config: FleetConfig, folder: Path) -> Iterator[None]:
    """Hold a lock in `folder` that keeps a second fleet off the same partition.

    Two fleets would each fill the cap, and revoke the pilots that the other has just invited.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f".{config.prefix}lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise GpubusError(
                f"another `gpubus pilots` is already serving {config.request.partition}.\n"
                "Stop that one first. Its running pilots go on, and this one takes them over."
            ) from None
        except OSError as error:  # Lustre is often mounted with no locks.
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
                raise
        yield


def _time_s(options: PilotOptions) -> float:
    """Return each pilot's time limit, checked against the partition's."""
    limits = slurm.time_limits()
    if (limit_s := limits.get(options.partition)) is None:
        raise InputError(
            f"Slurm has no partition named {options.partition!r}.\n"
            f"Give --partition one of: {', '.join(sorted(limits))}."
        )
    # A QOS or a reservation may lift the partition's limit. Else Slurm would queue it for ever.
    may_be_lifted = any(option.startswith(("-q", "--qos", "--res")) for option in options.options)
    if options.time_s and options.time_s > limit_s and not may_be_lifted:
        raise InputError(
            f"--time {format_duration(options.time_s)} is over the limit of {options.partition}.\n"
            f"Ask for {format_duration(limit_s)} at most."
        )
    return options.time_s or min(DEFAULT_TIME_S, limit_s)


def _bus(roster: Roster, vlan: int | None) -> BusAddress:
    vlan = vlan or roster.named(SCHEDULER)[0].vlans[0]
    if (bus := roster.bus(vlan)) is None:
        raise InputError(no_vlan_message(vlan))
    return bus
