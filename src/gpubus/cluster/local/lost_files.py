"""Finds the files that a head has lost, so that it is never started as a new and empty one.

`network.json` says which keys must exist. Nothing says so of a database, which its own service
makes. So before a home first gets the key of its scheduler or its Store, `expect_new_databases`
leaves a marker beside the place of that service's database. The service deletes the marker once it
has made the database, and from then on a missing database is a lost one. A first `up` can therefore
be interrupted at any point, and run again.
"""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from gpubus.home.backups import how_to_restore, own_backups
from gpubus.home.files import (
    NewerFormat,
    expect_new_database,
    locked,
    new_database_marker,
    read_record,
)
from gpubus.home.keys import KeyPair, key_files
from gpubus.home.network import Network, roster_of
from gpubus.home.paths import Home
from gpubus.messages.members import SCHEDULER, STORE, bus_name
from gpubus.model.errors import GpubusError

Part = Literal["journal", "store", "network", "key"]
ALL_PARTS: tuple[Part, ...] = ("journal", "store", "network", "key")
_SQLITE_MAGIC = b"SQLite format 3\0"
_MOST_NAMED = 4


class Loss(NamedTuple):
    part: Part
    path: Path
    state: Literal["missing", "empty", "damaged"]


def finish_interrupted_install(home: Home) -> None:
    """Finish a restore, a takeover or a salvage that a crash interrupted, if there is one."""
    if home.incoming.exists():
        from gpubus.runtime.head_copy.install import finish_install

        finish_install(home)


def check_nothing_is_lost(home: Home, parts: Collection[Part] = ALL_PARTS) -> None:
    """Raise GpubusError, saying how to go on, if the head in `home` has lost one of these parts."""
    with locked(home.run / "install.lock"):  # Files are missing while others replace them.
        losses = [loss for loss in lost_files(home) if loss.part in parts]
    if losses:
        raise GpubusError(explain(home, losses))


def lost_files(home: Home) -> list[Loss]:
    """Return what the head has lost. A home that is new, or is no head, has lost nothing."""
    losses = []
    try:
        network = read_record(home.network, Network)
    except NewerFormat:
        raise
    except GpubusError:
        if not _has_been_a_head(home):
            return []
        network = None
        losses.append(_loss("network", home.network))
    if network and network.cluster:
        return []
    if _has_lost_database(home, SCHEDULER, home.journal):
        losses.insert(0, _loss("journal", home.journal))
    has_store = network.store if network else home.node_key(STORE).exists()  # Not in release 0.1.
    if has_store and _has_lost_database(home, STORE, home.shelf):
        losses.append(_loss("store", home.shelf))
    keys = key_files(home, network) if network else [home.node_key(SCHEDULER), home.user_key]
    return losses + [_loss("key", path) for path in keys if not _holds_a_key(path)]


def expect_new_databases(home: Home) -> None:
    """Let the scheduler and the Store make their databases, if they are about to get their keys."""
    for name, database in ((SCHEDULER, home.journal), (STORE, home.shelf)):
        if not home.node_key(name).exists() and not database.exists():
            expect_new_database(database)


def explain(home: Home, losses: list[Loss]) -> str:
    """Return what is lost, and each way to go on."""
    import shlex

    facts = [f"{loss.path} is {loss.state}" for loss in losses[:_MOST_NAMED]]
    if len(losses) > _MOST_NAMED:
        facts.append(f"{len(losses) - _MOST_NAMED} more files are lost")
    parts = {loss.part for loss in losses}
    if parts == {"store"}:  # The head's own backups do not have the Store.
        restore = "from a file that `gpubus backup` wrote: gpubus restore FILE --only-lost"
    else:
        restore = how_to_restore(home, "" if "journal" in parts else " --only-lost")
    steps = ["gpubus down", shlex.join(["mv", str(home.state), f"{home.state}.old"])]
    if home.identity != home.state and home.membership.exists():
        steps.append(shlex.join(["mv", str(home.membership), f"{home.state}.old"]))
    take_over = ""
    if parts & {"journal", "store"} and (standby := _standby_of(home)):
        take_over = (
            f"Or use the copy on the standby: run `gpubus takeover` on {standby}, and then run "
            "here the `gpubus join --head` that it prints.\n"
        )
    return (
        f"this head cannot start: {', and '.join(facts)}.\n"
        f"Restore it {restore}\n{take_over}"
        f"With no backup, `gpubus up --replace-lost` goes on, but "
        f"{cost_of_replacing(home, losses)}.\n"
        f"To start a new, empty cluster on purpose: {'; '.join(steps)}; gpubus up"
    )


def cost_of_replacing(home: Home, losses: list[Loss]) -> str:
    """Return what the cluster loses if new files take the place of these."""
    costs = []
    for loss in losses:
        if loss.part == "journal":
            costs.append("queued jobs are lost, with all history that no host remembers")
        elif loss.part == "store":
            costs.append("snapshots and data sets are lost")
        elif loss.part == "network":
            costs.append("the head gets other ports, unless its settings name them")
        elif loss.path == home.node_key(SCHEDULER) or loss.path.stem.rstrip("0123456789") == "bus":
            costs.append("every other machine and user must join again")
        else:
            costs.append("any copy of a lost key stops working")
    return "; ".join(dict.fromkeys(costs))


def _standby_of(home: Home) -> str | None:
    """Return the name of the head's standby, as the scheduler's bus last heard it."""
    with suppress(GpubusError):
        vlan = read_record(home.network, Network).member(SCHEDULER).vlans[0]
        if standby := roster_of(home, bus_name(vlan)).standby:
            return standby.host
    return None


def _loss(part: Part, path: Path) -> Loss:
    if not path.exists():
        return Loss(part, path, "missing")
    return Loss(part, path, "damaged" if path.stat().st_size else "empty")


def _has_been_a_head(home: Home) -> bool:
    """Return whether a head has run in this home, whose `network.json` cannot say so."""
    if new_database_marker(home.journal).exists():
        return False
    if home.journal.exists():
        return True
    return (home.node_key(SCHEDULER).exists() and _has_run(home, SCHEDULER, home.journal)) or (
        not home.membership.exists() and bool(own_backups(home))
    )


def _has_lost_database(home: Home, service: str, database: Path) -> bool:
    if new_database_marker(database).exists():
        return False
    try:
        with database.open("rb") as file:
            return file.read(len(_SQLITE_MAGIC)) != _SQLITE_MAGIC
    except FileNotFoundError:
        # Release 0.3 left no marker, and its first `up` may have ended before the service began.
        return _has_run(home, service, database) or bool(own_backups(home))


def _has_run(home: Home, service: str, database: Path) -> bool:
    traces = (database.parent, home.logs / f"{service}.jsonl", home.run / f"{service}.pid")
    return any(map(os.path.lexists, traces))


def _holds_a_key(path: Path) -> bool:
    try:
        keys = read_record(path, KeyPair)
    except NewerFormat:
        raise
    except GpubusError:
        return path.exists() and not os.access(path, os.R_OK)  # That has an error of its own.
    return keys.is_whole()
