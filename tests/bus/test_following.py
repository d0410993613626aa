"""Real ports and subscribers that follow a head from one bus to another, on loopback."""

import asyncio
import socket
from contextlib import closing

import pytest

from gpubus.api.connection.blocking import Session
from gpubus.bus.calls import call
from gpubus.bus.headship import Headship, proven
from gpubus.bus.port import Port
from gpubus.bus.server import Binding, VlanBus
from gpubus.bus.subscriber import Subscriber
from gpubus.bus.switch import Switch
from gpubus.cluster.local.listen_address import bus_address
from gpubus.cluster.membership.moved_head import follow_head
from gpubus.home.addresses import LOOPBACK, Address, parse_address
from gpubus.home.epoch_file import EpochFile
from gpubus.home.files import write_record
from gpubus.home.keys import KeyPair
from gpubus.home.network import Network, credentials
from gpubus.home.paths import Home
from gpubus.messages.asking import ListHosts
from gpubus.messages.epochs import Epoch, Whereabouts
from gpubus.messages.frames import BusQuery, BusReport
from gpubus.messages.members import BUS, Member, Roster, Standby
from gpubus.model.effects import Send
from gpubus.model.errors import GpubusError, Unreachable
from support.waiting import eventually

SECRET = "the scheduler's secret key"


class TwoHeads:
    """Ann's home, which joined at `old`, and the buses that a test starts at `old` and `new`."""

    def __init__(self, folder):
        self.home = Home(folder, folder)
        self._bus_keys = KeyPair.new()
        self.old = bus_address(10, self._bus_keys.public, Address(LOOPBACK), None, ())
        self.new = bus_address(10, self._bus_keys.public, Address(LOOPBACK), None, ())
        keys = KeyPair.new()
        self.ann = Member(name="ann", role="user", vlans=(10,), key=keys.public, joined=True)
        write_record(self.home.member_key, keys)
        network = Network(user="ann", buses=(self.old,), members=(self.ann,), cluster="lab")
        write_record(self.home.membership, network)
        self.file = EpochFile.of_user(self.home, "lab")
        self.first = proven(Epoch(buses=(self.old,)), SECRET)
        self.second = proven(Epoch(number=1, buses=(self.new,)), SECRET)
        self.buses = []

    def start(self, epoch, *, standby=(), admits=True, proves_with=SECRET):
        (address,) = epoch.buses
        roster = Roster(
            members=(self.ann,) if admits else (), standby=Standby(host="b", buses=standby)
        )
        switch = Switch(10, roster, headship=Headship(epoch, address, proves_with))
        binding = Binding([address.endpoint], [address.publish_endpoint], self._bus_keys)
        self.buses.append(VlanBus(switch, binding, lambda _: None, lambda _: None))
        return switch

    async def ask(self):
        """Run a command of Ann's, and return the address at which it was answered."""

        def command():
            with closing(Session(credentials(self.home), patience_s=60)) as session:
                session.run(call(session.core, BUS, BusQuery(), BusReport))
                return session.network.bus(10)

        return await asyncio.to_thread(command)


@pytest.fixture
async def heads(tmp_path):
    heads = TwoHeads(tmp_path)
    yield heads
    for bus in heads.buses:
        bus.close()


async def test_a_command_learns_the_standby_and_finds_it_when_the_head_is_silent(heads):
    heads.start(heads.first, standby=(heads.new,))
    assert await heads.ask() == heads.old
    heads.buses.pop().close()
    heads.start(heads.second)

    with socket.create_server(tuple(parse_address(heads.old.endpoint))):  # It never says a word.
        assert await heads.ask() == heads.new

    assert heads.file.read() == Whereabouts(epoch=heads.second)
    assert credentials(heads.home).network.bus(10) == heads.new
    written = (heads.home.state / "epoch.json").stat()
    await heads.ask()
    assert (heads.home.state / "epoch.json").stat().st_ino == written.st_ino


async def test_a_key_that_the_new_head_does_not_know_is_told_so(heads):
    heads.file.keep(Whereabouts(epoch=heads.first, standby=(heads.new,)))
    heads.start(heads.second, admits=False)
    with pytest.raises(Unreachable, match="refused this key"):
        await heads.ask()


async def test_a_member_that_looks_for_its_head_fences_the_old_one(heads):
    heads.file.keep(Whereabouts(epoch=heads.second))
    old = heads.start(heads.first)
    asking = asyncio.create_task(heads.ask())

    assert await eventually(lambda: old.headship.successor) == heads.second

    heads.start(heads.second)
    assert await asking == heads.new


async def test_a_port_sends_nothing_but_hellos_to_a_bus_of_an_older_epoch(heads):
    old = heads.start(heads.first, proves_with="so that it is not fenced")
    mine = credentials(heads.home)._replace(whereabouts=Whereabouts(epoch=heads.second))

    with closing(Port(mine)) as port:
        events = []

        def is_refusing():
            port.send(Send("scheduler", ListHosts()))
            events.extend(port.receive())
            port.send(Send("scheduler", ListHosts()))
            return port.trouble_cause == "old_head"

        await eventually(is_refusing)

    assert (events, old.report().frames, port.linked) == ([], 0, False)


async def test_a_home_is_pointed_at_a_moved_head_but_never_at_an_older_one(heads):
    async def point_at(bus):
        return await asyncio.to_thread(follow_head, heads.home, parse_address(bus.endpoint))

    with pytest.raises(Unreachable, match="nothing was changed"):
        await point_at(heads.new)
    old = heads.start(heads.first)
    heads.start(heads.second)

    await point_at(heads.new)

    with pytest.raises(GpubusError, match="--after-epoch 1"):
        await point_at(heads.old)
    assert credentials(heads.home).network.bus(10) == heads.new
    assert old.headship.successor is None


async def test_a_subscriber_follows_too(heads):
    heads.file.keep(Whereabouts(epoch=heads.first, standby=(heads.new,)))
    new = heads.start(heads.second)
    with closing(Subscriber(credentials(heads.home), "vlan.")) as subscriber:
        await eventually(lambda: subscriber.receive(0.01) or new.subscriptions)
    assert subscriber.port.bus == heads.new
