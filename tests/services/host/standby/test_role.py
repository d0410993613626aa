"""How a host takes the scheduler's orders about its role as the standby."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from gpubus.home.files import write_record
from gpubus.home.machine import now_s
from gpubus.home.network import Network
from gpubus.home.paths import Home
from gpubus.home.standby import StandbyFolder
from gpubus.messages.frames import Frame, RollCall
from gpubus.messages.joining import RosterHeld
from gpubus.messages.members import Roster, Standby
from gpubus.messages.standby import CopyDeleted, DeleteCopy, StandbyReport
from gpubus.model.effects import Effects
from gpubus.services.host.standby.hook import StandbyHook

ROSTER = Roster(version=7, standby=Standby(host="box", since=5))


class Daemon:
    """The hook, around a core that only remembers its events."""

    def __init__(self, home):
        self.folder = StandbyFolder.of(home)
        self.for_the_core = []
        self._sent = asyncio.Queue()
        self._process = SimpleNamespace(home=home, name="box", log=Mock())
        self.start()

    def start(self):
        self.hook = StandbyHook(self, self._process, self._wake, lambda: "127.0.0.1")

    def step(self, events, now_s):
        self.for_the_core += [event.body for event in events]
        return Effects()

    def tell(self, *bodies):
        frames = [
            Frame(src="scheduler", role="scheduler", dst="box", body=body, path=(10,))
            for body in bodies
        ]
        for send in self.hook.step(frames, now_s()).send:
            self._sent.put_nowait(send.body)

    async def next_sent(self, kind):
        while not isinstance(body := await self._sent.get(), kind):
            pass
        return body

    def _wake(self):
        asyncio.get_running_loop().call_soon(self.tell)


@pytest.fixture
async def daemon(tmp_path):
    home = Home(tmp_path, tmp_path)
    write_record(home.network, Network(user="", buses=(), members=(), cluster="key"))
    daemon = Daemon(home)
    yield daemon
    daemon.hook.close()


async def test_a_roster_is_on_the_disk_before_it_is_held_and_an_older_one_never_replaces_it(daemon):
    daemon.tell(ROSTER, RollCall())
    assert await daemon.next_sent(RosterHeld) == RosterHeld(version=7)
    assert daemon.folder.read_roster() == ROSTER
    assert daemon.for_the_core == [RollCall()]
    daemon.tell(ROSTER._replace(version=6))
    assert await daemon.next_sent(RosterHeld) == RosterHeld(version=7, roster=ROSTER)
    assert daemon.folder.read_roster() == ROSTER


async def test_the_role_outlasts_a_restart_and_only_its_own_end_deletes_the_copy(daemon):
    write_record(daemon.folder.roster, ROSTER)
    write_record(daemon.folder.copy / "user.key", ROSTER)
    daemon.start()
    assert (await daemon.next_sent(StandbyReport)).since == 5
    daemon.tell(DeleteCopy(ended=4), ROSTER)
    await daemon.next_sent(RosterHeld)
    assert daemon.folder.copy.exists()
    daemon.tell(DeleteCopy(ended=5))
    await daemon.next_sent(CopyDeleted)
    assert not daemon.folder.path.exists()
