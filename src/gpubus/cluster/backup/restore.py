"""Puts a backup in place as a home's head.

The whole file is unpacked and checked before anything in the home changes. What is installed then
depends on the home:

- The head's own home keeps whatever is newer than the backup and still good: its settings, its
  keys, addresses and rosters, and its Store if that has all that the backup's has.
- An empty home on the head's own machine gets the backup as it is.
- Any other home is adapted as in a takeover, since the old head's own hosts are not here.
"""

import filecmp
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpubus.cluster.backup import archive
from gpubus.cluster.backup.archive import Progress
from gpubus.cluster.backup.make import Contents, contents_of, work_folder
from gpubus.cluster.backup.new_address import listen_addresses, move_buses
from gpubus.cluster.boot import lifecycle
from gpubus.cluster.local import head_epoch
from gpubus.cluster.local.lost_files import lost_files
from gpubus.cluster.local.nodes import nodes_of
from gpubus.cluster.takeover.new_head import adapt_to_this_machine
from gpubus.home.addresses import Address, parse_address
from gpubus.home.backups import own_backups
from gpubus.home.files import NewerFormat, check_format, read_record
from gpubus.home.keys import KeyPair, key_files
from gpubus.home.machine import machine_id
from gpubus.home.network import Network, own_network
from gpubus.home.paths import Home
from gpubus.home.presence import running
from gpubus.home.settings import read_settings
from gpubus.messages.members import SCHEDULER, bus_name
from gpubus.messages.recovery import Rollback
from gpubus.model.errors import GpubusError, InputError
from gpubus.runtime.database import Damaged, is_sound, reading
from gpubus.runtime.head_copy.install import duplicate_store, install_copy, install_parts
from gpubus.runtime.head_copy.layout import (
    CopyInfo,
    check_copy,
    copy_privately,
    packs_folder,
    packs_of,
    small_files,
)
from gpubus.runtime.head_copy.make import snapshots_of
from gpubus.services.scheduler.journal.salvage import check_journal
from gpubus.services.store import schema

Tell = Callable[[str], None]


def restore(
    home: Home, path: Path, listen: Address | None, tell: Tell, progress: Progress
) -> Contents:
    """Make the backup at `path` the home's head, with its services stopped. Return its contents."""
    _refuse_a_running_head(home)
    with _unpacked(home, path, progress) as (copy, info):
        is_own_home = _is_the_heads_own(home, info)
        if not is_own_home:
            _refuse_a_head_elsewhere(copy, home)
        head = home if is_own_home and _has_good_settings(home) else copy
        addresses = listen_addresses(head, listen)
        lifecycle.stop(home)
        if is_own_home:
            _refuse_a_head_elsewhere(copy, home)
        notes = []

        def edit(draft: Home) -> None:
            notes.append(_choose_a_store(draft, home, info))
            if is_own_home or (info.machine == machine_id() and not home.network.exists()):
                notes.append(_keep_own_settings(draft, home) if is_own_home else "")
                move_buses(draft, addresses)
                head_epoch.begin_epoch(home, draft=draft)
            else:
                notes.extend(_adapt(draft, home, addresses))

        installed = install_copy(copy.state, home, Rollback(cause="restore"), edit)
        if installed.set_aside:
            notes.append(f"what the backup replaced is kept in {installed.set_aside}.")
        for note in filter(None, notes):
            tell(note)
        return contents_of(copy, info)


def restore_lost_files(home: Home, path: Path, tell: Tell, progress: Progress) -> None:
    """Take from the backup only what the head has lost. Its journal is not rolled back."""
    losses = lost_files(home)
    lost = [loss.path for loss in losses if loss.part in ("key", "network")]
    if any(loss.part == "journal" for loss in losses) or not home.journal.exists():
        raise InputError(f"{home.state} has no journal to keep.\nLeave out --only-lost.")
    if not home.settings.exists():
        lost.append(home.settings)
    has_lost_store = home.shelf.parent.exists() and not is_sound(home.shelf)
    has_lost_store = has_lost_store or any(loss.part == "store" for loss in losses)
    if not (lost or has_lost_store):
        raise InputError(
            "this head has lost no file, so nothing was changed.\n"
            "To roll its journal back, leave out --only-lost."
        )
    with _unpacked(home, path, progress) as (copy, info):
        _is_the_heads_own(home, info)
        names = [_name_in_a_copy(home, each) for each in lost]
        if home.network in lost:  # Then only the backup's says which other keys there were.
            keys = {name for name in small_files(copy) if name.startswith("keys/")}
            names += sorted(keys.difference(small_files(home), names))
        restored = [name for name in names if (copy.state / name).exists()]
        lacking = [name for name in names if name not in restored]
        if has_lost_store and not info.has_store:
            lacking.append("the Store")
        with_store = has_lost_store and info.has_store
        if not (restored or with_store):
            raise GpubusError(
                f"{path} does not have {', '.join(lacking)}, so nothing was changed.\n"
                "Use another backup, or go on without: gpubus up --replace-lost"
            )

        def fill(draft: Home) -> None:
            for name in restored:
                copy_privately(copy.state / name, draft.state / name)
            if with_store:
                duplicate_store(copy, draft)

        lifecycle.stop(home)
        set_aside = install_parts(home, fill, reason="restore")
    tell(f"put back: {', '.join([*restored, 'the Store'] if with_store else restored)}.")
    if with_store:
        tell("snapshots, data sets and copies of logs from after the backup are lost.")
    if set_aside:
        tell(f"what the backup replaced is kept in {set_aside}.")


@contextmanager
def _unpacked(home: Home, path: Path, progress: Progress) -> Iterator[tuple[Home, CopyInfo]]:
    """Lend the checked copy that `path` holds. A folder, such as an unpacked backup, is a copy."""
    if not path.exists():
        newest = [f" The newest here is {backup.path}" for backup in own_backups(home)[:1]]
        raise InputError(f"there is no file {path}.\nGive a backup's path.{''.join(newest)}")
    if path.is_dir():
        yield Home(path, path), _checked(path, path)
        return
    if not path.is_file():
        raise InputError(f"{path} is not a plain file.\nSave the backup to a file, and give that.")
    with work_folder(home, home.state) as folder:
        try:
            archive.read_archive(path, folder, progress)
        except OSError as error:
            raise GpubusError(
                f"cannot unpack {path} in {home.state}: {error.strerror}.\nNothing was changed."
            ) from None
        yield Home(folder, folder), _checked(folder, path)


def _checked(folder: Path, path: Path) -> CopyInfo:
    copy = Home(folder, folder)
    try:
        info = check_copy(folder)
        check_journal(copy.journal)
        if info.has_store:
            with reading(copy.shelf) as shelf:
                (found,) = shelf.execute("PRAGMA user_version").fetchone()
            check_format(copy.shelf, found, len(schema.MIGRATIONS))
    except NewerFormat:
        raise archive.too_new(path) from None
    except GpubusError as error:
        if folder == path and not isinstance(error, Damaged):
            raise
        evidence = str(error).partition("\n")[0].replace(f"{folder}/", "its ").rstrip(".")
        raise archive.damaged(path, evidence) from None
    return info


def _refuse_a_running_head(home: Home) -> None:
    """A scheduler that cannot start, or whose journal is gone, is no reason to refuse."""
    scheduler = running(home, SCHEDULER)
    has_lost_journal = home.journal in [loss.path for loss in lost_files(home)]
    if scheduler and scheduler.stage == "ready" and not has_lost_journal:
        raise GpubusError(
            f"the head in {home.state} is running, so nothing was changed.\n"
            "A restore loses what was submitted after the backup. If you mean that, first run: "
            "gpubus down"
        )


def _refuse_a_head_elsewhere(copy: Home, home: Home) -> None:
    if alive := head_epoch.answering_head(copy, home):
        raise GpubusError(
            f"this cluster's head is running, at {parse_address(alive.endpoint)}, so nothing was "
            "changed.\nTwo heads would run its jobs twice. First run `gpubus down` there."
        )


def _is_the_heads_own(home: Home, info: CopyInfo) -> bool:
    """Return whether the backup's head has run in `home`. Refuse the home of another cluster."""
    cluster = None
    is_a_head = home.journal.exists()
    with suppress(GpubusError):
        membership = read_record(home.membership, Network)
        cluster = membership.cluster if membership.members[0].joined else None
    with suppress(GpubusError):
        cluster = read_record(home.node_key(SCHEDULER), KeyPair).public
        is_a_head = True
    with suppress(GpubusError):
        if network := own_network(home):
            cluster = network.cluster_id()
            is_a_head = not network.cluster
    if cluster not in (None, info.cluster):
        raise InputError(
            f"{home.state} belongs to another cluster than the backup, so nothing was changed.\n"
            "Set GPUBUS_HOME to a new folder, and restore there. Or, if that cluster is of no "
            "use, run `gpubus down` and move this home away."
        )
    return is_a_head


def _has_good_settings(home: Home) -> bool:
    try:
        nodes_of(read_settings(home.settings), home.settings)
        return home.settings.exists() and own_network(home) is not None
    except GpubusError:
        return False


def _keep_own_settings(draft: Home, home: Home) -> str:
    """Members use the addresses that the head has now, and its newer hosts may be running jobs."""
    if not _has_good_settings(home):
        return ""
    is_different = not filecmp.cmp(home.settings, draft.settings, shallow=False)
    copy_privately(home.settings, draft.settings)
    copy_privately(home.network, draft.network)
    _keep_own_keys(draft, home)
    if not is_different:
        return ""
    return f"{home.settings} differs from the backup's gpubus.toml, and is kept as it is."


def _keep_own_keys(draft: Home, home: Home) -> None:
    """A key that was replaced on purpose stays so. But members know a bus by the backup's key."""
    network = read_record(home.network, Network)
    lost = [loss.path for loss in lost_files(home)]
    buses = [home.node_key(bus_name(bus.vlan)) for bus in network.buses]
    for path in key_files(home, network):
        target = draft.state / _name_in_a_copy(home, path)
        if path not in lost and not (path in buses and target.exists()):
            copy_privately(path, target)


def _name_in_a_copy(home: Home, path: Path) -> str:
    return path.name if path == home.user_key else str(path.relative_to(home.state))


def _choose_a_store(draft: Home, home: Home, info: CopyInfo) -> str:
    """Leave the backup's Store out if the home's is as good, and return what to tell."""
    has_own = is_sound(home.shelf)
    if info.has_store and has_own and _holds_all_of(home, draft):
        shutil.rmtree(draft.shelf.parent)
        return "the Store here has all that the backup's has, so it is kept as it is."
    if info.has_store:
        lacking = [f"the backup lacks {each}." for each in info.lacks]
        newer = ["snapshots, data sets and copies of logs from after the backup are not restored."]
        return "\n".join(lacking + newer if has_own else lacking)
    if has_own:
        return "the backup has no Store, so the one here is kept as it is."
    return (
        "the backup has no Store, so the head starts with an empty one.\n"
        "Jobs that need a snapshot or a data set will fail. Push the data and submit them again."
    )


def _holds_all_of(home: Home, copy: Home) -> bool:
    """Return whether the home's Store has every snapshot, data set and log of the copy's."""
    logs = "SELECT user, job, host, number, stream FROM logs"
    with reading(home.shelf) as ours, reading(copy.shelf) as theirs:
        return (
            snapshots_of(theirs) <= snapshots_of(ours)
            and set(theirs.execute(logs)) <= set(ours.execute(logs))
            and packs_of(ours) <= {pack.name for pack in packs_folder(home).glob("*")}
        )


def _adapt(draft: Home, home: Home, addresses: dict[int, Address]) -> list[str]:
    new_head = adapt_to_this_machine(draft, home, addresses)
    notes = list(new_head.warnings)
    if names := [member.name for member in new_head.left_behind]:
        notes.append(
            f"the old head's own hosts and routers stay on that machine: {', '.join(names)}.\n"
            "If it is gone for good, remove each: gpubus revoke NAME"
        )
    return notes
