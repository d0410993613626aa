"""Runs a VLAN's bus as a service, with its switch, its roster and its listening addresses.

A head's bus also watches for a newer epoch (messages/epochs.py). It asks at its standby's address
before it listens, so that a head which was dead during a takeover serves nobody, and asks again for
as long as the standby's host is not connected. Once it is fenced it closes, and has the supervisor
start the home afresh, as a member.
"""

import asyncio
import os
from contextlib import suppress
from functools import partial

from gpubus.bus.headship import Headship
from gpubus.bus.link import Link
from gpubus.bus.server import Binding, VlanBus
from gpubus.bus.switch import Switch
from gpubus.cluster.local import head_epoch
from gpubus.cluster.local.listen_address import bindings, ports_of
from gpubus.home.addresses import Address
from gpubus.home.files import read_record
from gpubus.home.keys import read_key
from gpubus.home.machine import now_s
from gpubus.home.network import Network, keep_roster, roster_of
from gpubus.home.presence import RESTART_SIGNAL, SUPERVISOR, running
from gpubus.messages.epochs import Epoch
from gpubus.messages.members import SCHEDULER, BusAddress
from gpubus.model.errors import GpubusError
from gpubus.runtime.process import Process

ASK_EVERY_S = 3.0


async def serve(process: Process, vlan: int, listen: Address, link: Link | None) -> None:
    home, name = process.home, process.name
    network = read_record(home.network, Network)
    headship = head_epoch.claim_headship(home)
    switch = Switch(vlan, roster_of(home, name), process.origin_s, link, headship)
    watch = _EpochWatch(process, network, switch, headship) if headship else None
    if watch:
        await process.unless_stopped(watch.ask_the_standby())
    if not (headship and headship.successor):
        await _listen(process, switch, network.bus(vlan), listen, watch)
    if headship and headship.successor:
        await process.unless_stopped(_give_way(process, headship.successor))


async def _listen(
    process: Process,
    switch: Switch,
    address: BusAddress,
    listen: Address,
    watch: "_EpochWatch | None",
) -> None:
    """Serve until the service is told to stop, or the head is fenced."""
    member_port, subscriber_port = ports_of(address)
    binding = Binding(
        bindings(listen, member_port),
        bindings(listen, subscriber_port),
        read_key(process.home.node_key(process.name)),
    )
    keep = partial(keep_roster, process.home, process.name)
    bus = VlanBus(switch, binding, process.note, keep, watch.keep if watch else lambda _: None)
    process.log.info("listening", ports=address.endpoint, subscribers=address.publish_endpoint)
    process.presence.reach("ready")
    await (process.unless_stopped(watch.until_fenced()) if watch else process.stopping.wait())
    bus.close()


class _EpochWatch:
    """Finds out whether another machine has become the head, and tells the heads before this."""

    def __init__(
        self, process: Process, network: Network, switch: Switch, headship: Headship
    ) -> None:
        self._home = process.home
        self._log = process.log
        self._switch = switch
        self._headship = headship
        self._scheduler = network.member(SCHEDULER)
        self._keys = read_key(self._home.node_key(SCHEDULER))
        self._main_bus = head_epoch.main_bus(network)
        self._saved_predecessors = headship.predecessors
        self._is_fenced = asyncio.Event()

    def keep(self, newer: Epoch) -> None:
        """Act on a newer epoch that the headship has believed."""
        head_epoch.keep_newer_epoch(self._home, newer)
        if self._headship.successor:
            self._is_fenced.set()
        elif (claim := head_epoch.claim_headship(self._home)) and not claim.successor:
            self._headship.epoch = claim.epoch
            self._log.warning("epoch_adopted", number=newer.number)

    async def ask_the_standby(self) -> None:
        standby = self._switch.roster.standby
        if standby and not self._switch.hears_from(standby.host, now_s()):
            await self._ask_at(standby.buses)

    async def until_fenced(self) -> None:
        asking = asyncio.create_task(self._keep_asking())
        try:
            await self._is_fenced.wait()
        finally:
            asking.cancel()

    async def _keep_asking(self) -> None:
        while True:
            await asyncio.sleep(ASK_EVERY_S)
            self._hear_the_home()
            if self._switch.vlan == self._main_bus.vlan:
                await asyncio.gather(self.ask_the_standby(), self._tell_the_predecessors())

    async def _tell_the_predecessors(self) -> None:
        predecessors = self._headship.predecessors
        if predecessors != self._saved_predecessors:
            with suppress(OSError, GpubusError):
                head_epoch.keep_predecessors(self._home, predecessors)
                self._saved_predecessors = predecessors
        await self._ask_at(predecessors)

    def _hear_the_home(self) -> None:
        """Take in an epoch that another of the home's buses, or one of its ports, has saved."""
        try:
            on_disk = head_epoch.read_headship(self._home)
        except GpubusError:  # A file that is damaged now is reported when the bus next starts.
            return
        if on_disk:
            self._hear(on_disk.successor or on_disk.epoch)

    async def _ask_at(self, addresses: tuple[BusAddress, ...]) -> None:
        ours = self._main_bus
        others = [a for a in addresses if a.vlan == ours.vlan and a.endpoint != ours.endpoint]
        for address in others:
            scout = await asyncio.to_thread(
                head_epoch.ask_at, address, self._scheduler, self._keys, self._headship.epoch
            )
            if scout and scout.answer and scout.answer.epoch:
                self._hear(scout.answer.epoch)

    def _hear(self, epoch: Epoch) -> None:
        if self._headship.hear(epoch):
            self.keep(epoch)


async def _give_way(process: Process, successor: Epoch) -> None:
    """End the home's time as the head. With a supervisor, wait for it to stop this service."""
    home = process.home
    process.log.warning("fenced", epoch=successor.number, head=successor.buses[0].endpoint)
    process.presence.reach("starting", "another machine has taken over as the head.")
    # On a full disk the bus stays closed, since a restart would forget why.
    while not head_epoch.keep_newer_epoch(home, successor):
        await asyncio.sleep(ASK_EVERY_S)
    if supervisor := running(home, SUPERVISOR):
        os.kill(supervisor.pid, RESTART_SIGNAL)
        await process.stopping.wait()
    else:
        from gpubus.cluster.local.step_down import step_down_if_fenced

        news = step_down_if_fenced(home) or "this home is no longer the head."
        raise GpubusError(f"{news}\nStart what is left of its services with: gpubus restart")
