"""Turns a fenced head into a member of the head that has taken its place.

Its scheduler's and its Store's files, and the keys that made it a head, are set aside. Its hosts
and routers keep their keys and their ledgers, since the new head counts them among its members, and
its owner is still the admin. A file records that this has begun, and every step can be repeated, so
whatever starts next in the home finishes the work after a crash.
"""

import os
import shutil
import time
from pathlib import Path

from gpubus.cluster.local.head_epoch import main_bus, read_headship
from gpubus.cluster.local.settings_file import Draft
from gpubus.cluster.local.stop_processes import stop_services
from gpubus.home.addresses import parse_address
from gpubus.home.epoch_file import head_epoch_path, step_down_path
from gpubus.home.files import locked, read_record, sync_folder, write_durably, write_record
from gpubus.home.network import Network
from gpubus.home.paths import Home, make_private
from gpubus.home.presence import all_running
from gpubus.messages.epochs import Epoch
from gpubus.messages.members import SCHEDULER, STORE, bus_name
from gpubus.messages.records import Record
from gpubus.model.errors import GpubusError

_HEADS_ROLES = ("bus", "scheduler", "store")
_HEADS_SETTINGS = ("scheduler", "store", "bus")


class StepDown(Record, frozen=True, kw_only=True):
    """The file that exists while a home steps down."""

    successor: Epoch
    network: Network  # As the head had it.
    settings: str  # The member's.
    set_aside: str  # The name of a folder in `Home.set_aside`.


def step_down_if_fenced(home: Home) -> str | None:
    """Make the home a member if it is a fenced head, and return what to tell its owner if so."""
    if not (step_down_path(home).exists() or _successor(home)):
        return None
    with locked(home.run / "step-down.lock"):
        if step_down_path(home).exists():
            plan = read_record(step_down_path(home), StepDown)
        elif successor := _successor(home):
            plan = _begin(home, successor)
        else:  # Another process has just done it.
            return None
        try:
            _carry_out(home, plan)
        except OSError as error:
            raise GpubusError(
                f"this home is no longer the head, but cannot set its files aside: {error}.\n"
                "Nothing is lost. Mend that, and run `gpubus up`."
            ) from None
    new_head = parse_address(main_bus(_as_seen_from_afar(plan)).endpoint)
    return (
        f"this home is no longer the head: {new_head} has taken over, in epoch "
        f"{plan.successor.number}, and this home is now a member there.\n"
        f"Its journal, its Store and its backups are kept in {home.set_aside / plan.set_aside}."
    )


def _successor(home: Home) -> Epoch | None:
    try:
        headship = read_headship(home)
    except GpubusError:  # A damaged head starts no bus, and a restore must still get to mend it.
        return None
    return headship.successor if headship else None


def _begin(home: Home, successor: Epoch) -> StepDown:
    draft = Draft(home)
    for key in _HEADS_SETTINGS:
        draft.document.pop(key, None)
    draft.document["joined"] = True
    plan = StepDown(
        successor=successor,
        network=read_record(home.network, Network),
        settings=draft.text(),
        set_aside=f"{time.strftime('%Y-%m-%d-%H%M%S')}-fenced",
    )
    write_record(step_down_path(home), plan)
    return plan


def _carry_out(home: Home, plan: StepDown) -> None:
    running = [each.pid for each in all_running(home) if each.role in _HEADS_ROLES]
    stop_services(pid for pid in running if pid != os.getpid())
    aside = make_private(make_private(home.set_aside) / plan.set_aside)
    for path in (home.settings, home.network):
        if path.exists() and not (aside / path.name).exists():
            shutil.copy(path, aside)
    for path in _heads_files(home, plan.network):
        if path.exists():
            target = aside / path.relative_to(home.state)
            make_private(target.parent)
            shutil.move(path, target)
    sync_folder(aside)
    _join_the_successor(home, plan)
    step_down_path(home).unlink()
    sync_folder(home.state)


def _heads_files(home: Home, network: Network) -> list[Path]:
    buses = [bus_name(bus.vlan) for bus in network.buses]
    keys = [home.node_key(name) for name in (SCHEDULER, STORE, *buses)]
    folders = [home.journal.parent, home.shelf.parent, home.backups]
    return [*folders, *keys, *map(home.roster, buses), head_epoch_path(home)]


def _join_the_successor(home: Home, plan: StepDown) -> None:
    """Write the files of a home that has joined. `network.json`, which says so, comes last."""
    old = _as_seen_from_afar(plan)
    cluster = old.cluster_id()
    theirs = read_record(home.membership, Network) if home.membership.exists() else None
    if theirs and theirs.members[0].joined:  # As on a folder that is shared with another machine.
        for path in (home.membership, home.member_key):
            if path.exists():
                shutil.copy(path, path.with_name(f"{path.name}.former"))
    admin = old.member(old.user)
    membership = Network(user=admin.name, buses=(main_bus(old),), members=(admin,), cluster=cluster)
    write_record(home.membership, membership)
    write_durably(home.settings, plan.settings)
    nodes = [each._replace(joined=True) for each in old.members if each.role in ("host", "router")]
    vlans = {*admin.vlans, *(vlan for node in nodes for vlan in node.vlans)}
    buses = tuple(bus for bus in old.buses if bus.vlan in vlans)
    write_record(home.network, Network(user="", buses=buses, members=tuple(nodes), cluster=cluster))


def _as_seen_from_afar(plan: StepDown) -> Network:
    """Return the old head's network, with the addresses at which its successor has the buses."""
    moved = {bus.vlan: bus for bus in plan.successor.buses}
    return plan.network._replace(
        buses=tuple(moved.get(bus.vlan, bus) for bus in plan.network.buses)
    )
