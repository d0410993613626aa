"""Makes a standby the head.

Everything that can be refused is checked first, while the home still serves as a member. The copy
is then edited in a draft and installed all at once (runtime/head_copy/install.py). So after a crash
the home is either the standby that it was or the head, and the command can be run again.
"""

import shutil
import socket
from collections.abc import Callable
from typing import NamedTuple

from gpubus.cluster.boot import lifecycle
from gpubus.cluster.local import head_epoch
from gpubus.cluster.local.listen_address import check_is_local
from gpubus.cluster.takeover.new_head import NewHead, adapt_to_this_machine
from gpubus.home import addresses
from gpubus.home.addresses import WILDCARDS, Address, parse_address
from gpubus.home.epoch_file import read_head_epoch
from gpubus.home.files import read_record
from gpubus.home.machine import now_s
from gpubus.home.network import Network, has_joined, own_network
from gpubus.home.paths import Home
from gpubus.home.presence import all_running
from gpubus.home.standby import Freshness, StandbyFolder
from gpubus.messages.members import Roster, Standby
from gpubus.messages.recovery import Rollback
from gpubus.model.errors import GpubusError, InputError
from gpubus.model.units import format_duration
from gpubus.runtime.head_copy.install import finish_install, install_copy
from gpubus.runtime.head_copy.layout import INFO_FILE, CopyInfo, read_info

Tell = Callable[[str], None]
_OR_RESTORE = "With a backup, any machine can be the head: gpubus restore FILE --listen ADDRESS"


class _Plan(NamedTuple):
    roster: Roster
    standby: Standby
    listen: dict[int, Address]  # By VLAN.


def take_over(home: Home, tell: Tell, listen: Address | None, after_epoch: int | None) -> None:
    """Make the home the head, unless an earlier run has, and start its services."""
    finish_install(home)
    if has_joined(home) or not home.network.exists():
        _promote(home, tell, _plan(home, listen), after_epoch or 0)
    elif listen:
        raise InputError("this home is the head already.\nTo move its bus: gpubus up --listen ADDR")
    elif after_epoch is not None:
        lifecycle.stop(home)
        head_epoch.begin_epoch(home, after=after_epoch)
    elif read_head_epoch(home).epoch.number == 0:
        raise InputError(
            "this home is the head already.\nRun this on the standby, once the head is dead."
        )
    folder = StandbyFolder.of(home)
    if (folder.copy / INFO_FILE).exists():
        for line in _what_is_lost(read_info(folder.copy), folder.read_freshness()):
            tell(line)
    lifecycle.bring_up(home, tell)
    _remove_the_copy(folder)


def _plan(home: Home, listen: Address | None) -> _Plan:
    """Return how this home would take over, or raise GpubusError if it cannot or must not."""
    folder = StandbyFolder.of(home)
    own = own_network(home)
    roster = folder.read_roster() if own else None
    standby = roster.standby if roster else None
    if not (own and roster and standby) or standby.host not in {m.name for m in own.members}:
        raise GpubusError(
            f"this home is not a standby, so it has no copy of the head in {folder.path}.\n"
            f"Run this on the host that `gpubus standby` named. {_OR_RESTORE}"
        )
    if not (folder.copy / INFO_FILE).exists():
        raise GpubusError(
            f"this standby has no whole copy of the head: the first one never finished.\n"
            f"If the head is alive, wait for it. {_OR_RESTORE}"
        )
    copy = Home(folder.copy, folder.copy)
    with folder.held_still():
        main_vlan = head_epoch.main_bus(read_record(copy.network, Network)).vlan
        alive = head_epoch.answering_head(copy, home)
    if alive:
        raise GpubusError(
            f"the head still answers, at {parse_address(alive.endpoint)}, so nothing was changed.\n"
            "To move the head here all the same, first run `gpubus down` there."
        )
    chosen = _listen_addresses(standby)
    if listen:
        told_port = chosen[main_vlan].port if main_vlan in chosen else None
        chosen = {vlan: Address(listen.host, each.port) for vlan, each in chosen.items()}
        chosen[main_vlan] = Address(listen.host, listen.port or told_port)
    if main_vlan not in chosen:
        raise InputError("this standby has no address yet.\nGive one: --listen ADDRESS")
    for address in chosen.values():
        _check_can_listen(address)
    return _Plan(roster, standby, chosen)


def _listen_addresses(standby: Standby) -> dict[int, Address]:
    """Return where each bus binds: where members were told, or on a wildcard if that was chosen."""
    chosen = {each.vlan: parse_address(each.address) for each in standby.listen}
    listen = {}
    for bus in standby.buses:
        told = parse_address(bus.endpoint)
        wanted = chosen.get(bus.vlan) or chosen.get(None) or told
        listen[bus.vlan] = told._replace(host=wanted.host) if wanted.host in WILDCARDS else told
    return listen


def _check_can_listen(address: Address) -> None:
    advice = "Or give --listen ADDRESS:PORT, and then run `gpubus join --head` on every member."
    try:
        check_is_local(address)
    except InputError as error:
        raise InputError(f"the head's bus cannot listen on {address}: {error}\n{advice}") from None
    if address.port is None:
        return
    host = addresses.numeric(address.host)
    for port in (address.port, address.port + 1):
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            socket.create_server((host, port), family=family).close()
        except OSError as error:
            raise GpubusError(
                f"the head's bus cannot listen on {address._replace(port=port)}: "
                f"{error.strerror}.\nStop the program that has that port. {advice}"
            ) from None


def _promote(home: Home, tell: Tell, plan: _Plan, after_epoch: int) -> None:
    folder = StandbyFolder.of(home)
    outcomes: list[NewHead] = []

    def edit(draft: Home) -> None:
        new_head = adapt_to_this_machine(
            draft,
            home,
            plan.listen,
            buses=plan.standby.buses,
            roster=plan.roster,
            after_epoch=after_epoch,
        )
        outcomes.append(new_head)

    was_running = bool(all_running(home))
    lifecycle.stop(home)
    try:
        rollback = Rollback(cause="takeover", copied_at=folder.read_freshness().journal_at)
        install_copy(folder.copy, home, rollback, edit)
    except GpubusError as error:
        if was_running and has_joined(home) and not home.incoming.exists():
            _serve_again(home, tell)
        raise type(error)(f"the takeover failed: {error}\n{_OR_RESTORE}") from None
    (new_head,) = outcomes
    for warning in new_head.warnings:
        tell(warning)
    if names := [member.name for member in new_head.left_behind]:
        tell(
            f"the old head's own hosts and routers can rejoin by themselves: {', '.join(names)}.\n"
            "If that machine is gone for good, remove each: gpubus revoke NAME"
        )


def _serve_again(home: Home, tell: Tell) -> None:
    try:
        lifecycle.bring_up(home, tell)
    except GpubusError:  # With the head dead, a member's services never get as far as ready.
        tell("this home is still the standby.")


def _what_is_lost(info: CopyInfo, freshness: Freshness) -> list[str]:
    def age(at: float | None) -> str:
        return format_duration(max(now_s() - (at or info.made_at), 0))

    lines = [
        f"the copy of the journal is {age(freshness.journal_at)} old. Later changes are lost, and "
        "so are later jobs that reached no host."
    ]
    if info.has_store:
        lines.append(
            f"the copy of the Store is {age(freshness.store_at)} old. Later snapshots, data sets, "
            "checkpoints and copies of logs are lost."
        )
    else:
        lines.append("the copy has no Store: snapshots, data sets and copies of logs are lost.")
    return lines + [f"the copy lacks {each}." for each in info.lacks]


def _remove_the_copy(folder: StandbyFolder) -> None:
    """Delete what the standby kept, but for copies that were newer than a rolled-back head."""
    (folder.copy / INFO_FILE).unlink(missing_ok=True)  # So that half a copy is never taken for one.
    for path in folder.path.glob("*"):
        if path == folder.kept and any(path.iterdir()):
            continue
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
