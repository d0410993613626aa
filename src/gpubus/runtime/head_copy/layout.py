"""What a copy of the head holds.

A **copy** is a folder that is laid out as a head's home, so that `Home(folder, folder)` reads it.
Its `copy.json` is written last: a folder without that file is not a whole copy.
"""

import os
import shutil
import sqlite3
from collections.abc import Sequence
from pathlib import Path

import gpubus
from gpubus.home.files import read_record, write_record
from gpubus.home.keys import key_files, read_key
from gpubus.home.machine import machine_id
from gpubus.home.network import Network, own_network
from gpubus.home.paths import Home, make_private
from gpubus.messages.records import Finite, Record
from gpubus.model.errors import GpubusError
from gpubus.runtime.database import Damaged, check_pages, reading

INFO_FILE = "copy.json"
# Every file of these folders is part of the head.
FOLDERS_OF_SMALL_FILES = ("keys", "rosters")


class CopyInfo(Record, frozen=True, kw_only=True):
    """A copy's `copy.json`."""

    made_at: Finite
    cluster: str  # The scheduler's public key.
    version: str  # Of the gpubus that made the copy.
    machine: str  # The id of the head's machine.
    has_store: bool
    lacks: tuple[str, ...] = ()  # What the head had and the copy has not, as phrases for a user.


def describe(home: Home, made_at: float, *, has_store: bool, lacks: Sequence[str] = ()) -> CopyInfo:
    """Return the description of a copy of the head in `home`."""
    return CopyInfo(
        made_at=made_at,
        cluster=head_network(home).cluster_id(),
        version=gpubus.__version__,
        machine=machine_id(),
        has_store=has_store,
        lacks=tuple(lacks),
    )


def head_network(home: Home) -> Network:
    """Return the network of the head in `home`. Raise GpubusError if that is no head's home."""
    network = own_network(home)
    if network is None or network.cluster:
        raise GpubusError(
            f"{home.state} is not the home of a cluster's head.\n"
            "Run this on the head, under the account that runs its services."
        )
    return network


def write_info(folder: Path, info: CopyInfo) -> None:
    write_record(folder / INFO_FILE, info)


def read_info(folder: Path) -> CopyInfo:
    path = folder / INFO_FILE
    if not path.exists():
        raise GpubusError(f"{folder} is not a whole copy of a head: it has no {INFO_FILE}.")
    return read_record(path, CopyInfo)


def small_files(home: Home) -> dict[str, Path]:
    """Return the head's settings, keys and rosters that exist, by their names in a copy."""
    at_the_top = (home.settings, home.network, home.user_key, home.state / "head-epoch.json")
    files = {path.name: path for path in at_the_top}
    for folder in FOLDERS_OF_SMALL_FILES:
        files |= {f"{folder}/{path.name}": path for path in (home.state / folder).glob("[!.]*")}
    return {name: path for name, path in sorted(files.items()) if path.is_file()}


def packs_folder(home: Home) -> Path:
    return home.shelf.with_name("packs")


def lacks_packs_marker(home: Home) -> Path:
    """Return the file that tells a starting Store to forget the chunks whose packs are missing."""
    return home.shelf.with_name("lacks-packs")


def packs_of(shelf: sqlite3.Connection) -> set[str]:
    """Return the names of the packs in which the Store's database has chunks."""
    rows = shelf.execute("SELECT DISTINCT pack FROM contents WHERE pack IS NOT NULL")
    return {name for (name,) in rows}


def link_or_copy(source: Path, target: Path) -> None:
    """Give a file that never changes a second name. Across file systems, that takes a copy."""
    try:
        os.link(source, target)
    except FileNotFoundError:
        raise
    except OSError:
        copy_privately(source, target)


def copy_privately(source: Path, target: Path) -> None:
    """Copy a file, whole or not at all, to one that only its owner can read."""
    draft = make_private(target.parent) / f".{target.name}.draft"
    try:
        draft.touch(0o600)
        shutil.copyfile(source, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def check_copy(folder: Path) -> CopyInfo:
    """Raise GpubusError unless a head could start from this copy. Return its description."""
    info = read_info(folder)
    copy = Home(folder, folder)
    for path in (copy.settings, copy.network):
        if not path.exists():
            raise Damaged(f"{path} is missing.")
    for path in key_files(copy, read_record(copy.network, Network)):
        if not path.exists():
            raise Damaged(f"{path} is missing.")
        read_key(path)
    with reading(copy.journal) as journal:
        check_pages(journal, copy.journal)
    if info.has_store:
        with reading(copy.shelf) as shelf:
            check_pages(shelf, copy.shelf)
            missing = [name for name in packs_of(shelf) if not (packs_folder(copy) / name).exists()]
        if missing and not lacks_packs_marker(copy).exists():
            raise Damaged(f"{packs_folder(copy) / missing[0]} is missing.")
    return info
