"""The files of a takeover and of a step down. No service runs here."""

import shutil
from contextlib import closing
from itertools import count

import pytest

from gpubus.cluster.boot import lifecycle
from gpubus.cluster.local import control, head_epoch, step_down
from gpubus.cluster.local.listen_address import bus_address
from gpubus.cluster.local.settings_file import Draft
from gpubus.cluster.takeover.promote import take_over
from gpubus.home.addresses import LOOPBACK, Address
from gpubus.home.epoch_file import read_head_epoch
from gpubus.home.files import write_record
from gpubus.home.keys import ensure_key
from gpubus.home.network import Network, credentials, has_joined, own_network, roster_of
from gpubus.home.paths import Home, make_private
from gpubus.home.settings import read_settings
from gpubus.home.standby import StandbyFolder
from gpubus.messages.members import Member, Roster, Standby
from gpubus.model.errors import GpubusError
from gpubus.runtime.head_copy.make import make_copy
from gpubus.services.scheduler.journal.sqlite import Journal

HEADS_SETTINGS = """
[scheduler]
queue = "fifo"  # A comment.

[[router]]
name = "router0"
vlans = [10, 20]

[[host]]
name = "old"
emulate_gpus = 2
"""
STANDBYS_SETTINGS = 'joined = true\n[[host]]\nname = "box"\nvlan = 20\nemulate_gpus = 3\n'


def home_with(folder, settings):
    home = Home(make_private(folder), folder)
    home.settings.write_text(settings)
    return home


@pytest.fixture
def head(tmp_path):
    head = home_with(tmp_path / "head", HEADS_SETTINGS)
    control.configure(head, Draft(head))
    make_private(head.journal.parent)
    Journal(head.journal).close()
    head_epoch.claim_headship(head)
    return head


@pytest.fixture
def standby(tmp_path, head, monkeypatch):
    monkeypatch.setattr(lifecycle, "bring_up", lambda home, tell: None)
    home = home_with(tmp_path / "standby", STANDBYS_SETTINGS)
    network = own_network(head)
    key = ensure_key(home.node_key("box")).public
    box = Member(name="box", role="host", vlans=(20,), key=key, joined=True)
    joined = Network(
        user="", buses=(network.bus(20),), members=(box,), cluster=network.cluster_id()
    )
    write_record(home.network, joined)
    told = []
    for bus in network.buses:
        told.append(bus_address(bus.vlan, bus.key, Address(LOOPBACK), None, told))
    roster = Roster(
        version=7,
        members=(*network.everyone(), box),
        buses=network.buses,
        revoked=("a key",),
        standby=Standby(host="box", buses=tuple(told), since=5),
    )
    folder = StandbyFolder.of(home)
    write_record(folder.roster, roster)
    make_copy(head, folder.copy, with_store=False)
    return home


def promote(home, listen=None, after_epoch=None):
    told = []
    take_over(home, told.append, listen, after_epoch)
    return "\n".join(told)


def test_the_standby_becomes_a_head_with_its_own_host_and_the_old_heads_nodes_as_members(
    head, standby
):
    told = StandbyFolder.of(standby).read_roster().standby.buses

    said = promote(standby)

    network = own_network(standby)
    assert (network.buses, network.cluster_id()) == (told, own_network(head).cluster_id())
    assert credentials(standby).keys == credentials(head).keys
    settings = read_settings(standby.settings)
    assert [(host.name, len(host.emulate_gpus)) for host in settings.host] == [("box", 3)]
    assert [(router.name, router.vlans) for router in settings.router] == [("router0-2", (10, 20))]
    assert "# A comment." in standby.settings.read_text()
    with closing(Journal(standby.journal)) as journal:
        roster = journal.recover().roster
    assert roster == roster_of(standby, "bus10")
    assert [member.name for member in roster.members if member.joined] == ["router0", "old"]
    assert (roster.version, roster.revoked, roster.standby) == (8, ("a key",), None)
    assert standby.rollback_notice.exists()
    assert not standby.node_key("old").exists()
    assert not StandbyFolder.of(standby).copy.exists()
    assert "the copy of the journal is" in said
    assert "the copy has no Store" in said
    control.configure(standby, Draft(standby))
    assert own_network(standby) == network


def test_a_second_run_changes_nothing_unless_it_asks_for_a_later_epoch(head, standby):
    promote(standby)
    first = read_head_epoch(standby)
    promote(standby)
    assert read_head_epoch(standby) == first
    assert (first.epoch.number, first.predecessors) == (1, (own_network(head).bus(10),))
    promote(standby, after_epoch=4)
    assert read_head_epoch(standby).epoch.number == 5


@pytest.mark.parametrize(
    ("lost", "why"),
    [
        ("roster.json", "not a standby"),
        ("copy/copy.json", "no whole copy"),
        ("copy/keys/bus20.key", "bus20.key is missing"),
    ],
)
def test_with_no_whole_copy_nothing_changes(standby, lost, why):
    (standby.standby / lost).unlink()
    with pytest.raises(GpubusError, match=why):
        promote(standby)
    assert has_joined(standby)
    assert standby.settings.read_text() == STANDBYS_SETTINGS


def test_a_head_that_never_took_over_is_told_where_to_run_it(head):
    with pytest.raises(GpubusError, match="head already"):
        promote(head)


class PowerCut(BaseException):
    pass


def test_a_fenced_head_becomes_a_member_though_it_crashes_at_any_step(head, standby, monkeypatch):
    promote(standby)
    successor = read_head_epoch(standby).epoch
    admin, old_host = credentials(head).keys, credentials(head, "old").keys
    assert step_down.step_down_if_fenced(head) is None
    head_epoch.keep_newer_epoch(head, successor)
    steps_left = [0]

    def crashing(function):
        def step(*arguments):
            if steps_left[0] == 0:
                raise PowerCut
            steps_left[0] -= 1
            return function(*arguments)

        return step

    for owner, name in [
        (step_down, "write_record"),
        (step_down, "write_durably"),
        (shutil, "move"),
    ]:
        monkeypatch.setattr(owner, name, crashing(getattr(owner, name)))
    news = None
    for attempt in count():  # Each gets a step further than the one before.
        steps_left[0] = attempt // 3
        try:
            news = step_down.step_down_if_fenced(head)
            break
        except PowerCut:
            continue

    assert "no longer the head" in news
    assert has_joined(head)
    assert (credentials(head).keys, credentials(head, "old").keys) == (admin, old_host)
    assert credentials(head).network.bus(10) == successor.buses[0]
    assert credentials(head, "router0").network.buses == successor.buses
    (aside,) = head.set_aside.iterdir()
    assert Home(aside, aside).journal.exists()
    assert not head.journal.exists()
    assert not head.node_key("scheduler").exists()
    assert control.configure(head, Draft(head))
    assert step_down.step_down_if_fenced(head) is None


def test_a_head_that_changes_its_address_stays_in_its_epoch_but_outranks_its_past(head):
    def listen_at(host):
        draft = Draft(head)
        draft.table("bus", "vlan", 10)["listen"] = host
        control.configure(head, draft)
        return head_epoch.claim_headship(head).epoch

    assert listen_at("first.example").is_first()  # No member can be left behind on loopback.
    assert listen_at("second.example").rank() == (0, 0.0, 1)
    assert listen_at("second.example").rank() == (0, 0.0, 1)
