"""Makes a copy of the head the head of a home, in a way that a crash cannot leave half done.

The copy is first duplicated in a draft folder, with the notice that its journal is rolled back
already beside that journal. Nothing in the home has changed by then. Renaming the draft to
`Home.incoming` decides the matter. Its parts are then moved into place one by one, and if that is
interrupted, `finish_install` moves the rest before any service starts.

Nothing is deleted. Whatever a part replaces goes to a new folder in `Home.set_aside`. What the
draft does not have, such as the Store or the key of this machine's own host, stays as it is.
"""

import filecmp
import os
import shutil
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import NamedTuple

from gpubus.home.files import (
    expect_new_database,
    locked,
    read_record,
    sync_folder,
    sync_tree,
    write_durably,
    write_record,
)
from gpubus.home.paths import Home, make_private
from gpubus.messages.members import Roster
from gpubus.messages.records import Record
from gpubus.messages.recovery import Rollback
from gpubus.model.errors import GpubusError
from gpubus.runtime.database import CannotWrite, is_sound, writers_lock
from gpubus.runtime.head_copy.layout import (
    CopyInfo,
    check_copy,
    copy_privately,
    lacks_packs_marker,
    link_or_copy,
    packs_folder,
    small_files,
)

_PLAN_FILE = "plan.json"


class Installed(NamedTuple):
    info: CopyInfo
    set_aside: Path | None  # The folder that has what was replaced, if anything was.


class _Plan(Record, frozen=True, kw_only=True):
    set_aside: str  # The name of a folder in `Home.set_aside`.


def install_copy(
    folder: Path, home: Home, rollback: Rollback, edit: Callable[[Home], None] | None = None
) -> Installed:
    """Check the copy in `folder`, and install it in `home`, whose services must have been stopped.

    `folder` is left as it is. `edit` is given the draft as a home: it may change the draft's
    settings, network and keys, or delete a part so that `home` keeps its own. If `edit` raises an
    error, `home` is unchanged.
    """
    info = check_copy(folder)
    if rollback.copied_at is None:
        rollback = rollback._replace(copied_at=info.made_at)

    def fill(draft: Home) -> None:
        _duplicate(Home(folder, folder), draft, with_store=info.has_store)
        if not info.has_store and not is_sound(home.shelf):
            expect_new_database(draft.shelf)
        _leave_out_older_rosters(draft, home)
        write_record(draft.rollback_notice, rollback)
        if edit:
            edit(draft)

    return Installed(info, install_parts(home, fill, reason=rollback.cause))


def install_parts(home: Home, fill: Callable[[Home], None], *, reason: str) -> Path | None:
    """Install whichever parts of a head `fill` writes to the draft that it is given.

    Return the folder that has what they replaced, or None if they replaced nothing.
    """
    finish_install(home)
    folder = make_private(home.state) / f".{home.incoming.name}"
    shutil.rmtree(folder, ignore_errors=True)  # The draft of an install that was killed.
    aside = _unused_folder(home, reason)
    try:
        draft = Home(make_private(folder), folder)
        fill(draft)
        for ours, theirs in ((home.journal, draft.journal), (home.shelf, draft.shelf)):
            if ours.exists() and theirs.exists():
                writers_lock(ours).close()  # This raises an error if its service still runs.
        write_record(folder / _PLAN_FILE, _Plan(set_aside=aside.name))
        sync_tree(folder)
        folder.rename(home.incoming)
        sync_folder(home.state)
    except OSError as error:
        raise CannotWrite(
            f"cannot write to {home.state}: {error.strerror}.\n"
            "Nothing was changed. Free some space there, and try again."
        ) from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    finish_install(home)
    return aside if aside.exists() else None


def finish_install(home: Home) -> None:
    """Move into place whatever is left in `Home.incoming`."""
    plan_file = home.incoming / _PLAN_FILE
    with locked(home.run / "install.lock"):
        try:
            if plan_file.exists():
                _move_into_place(home, home.set_aside / read_record(plan_file, _Plan).set_aside)
                plan_file.unlink()
        except OSError as error:
            raise GpubusError(
                f"cannot move the head's files from {home.incoming} into place: {error}.\n"
                "Nothing is lost. Mend that, and run `gpubus up`, which moves the rest."
            ) from None
        shutil.rmtree(home.incoming, ignore_errors=True)


def _duplicate(copy: Home, draft: Home, *, with_store: bool) -> None:
    for name, path in small_files(copy).items():
        copy_privately(path, draft.state / name)
    copy_privately(copy.journal, draft.journal)
    if with_store:
        duplicate_store(copy, draft)


def duplicate_store(copy: Home, draft: Home) -> None:
    copy_privately(copy.shelf, draft.shelf)
    if lacks_packs_marker(copy).exists():
        lacks_packs_marker(draft).touch(0o600)
    packs = make_private(packs_folder(draft))
    for pack in packs_folder(copy).glob("[!.]*"):
        link_or_copy(pack, packs / pack.name)


def _leave_out_older_rosters(draft: Home, home: Home) -> None:
    """Let each bus keep a roster that is newer than the copy's, with the revocations in it."""
    for path in (draft.state / "rosters").glob("*.json"):
        try:
            ours = read_record(home.roster(path.stem), Roster)
        except GpubusError:
            continue
        if ours.version > read_record(path, Roster).version:
            path.unlink()


def _unused_folder(home: Home, reason: str) -> Path:
    name = f"{time.strftime('%Y-%m-%d-%H%M%S')}-before-{reason.replace(' ', '-')}"
    names = (name if number == 1 else f"{name}-{number}" for number in count(1))
    return next(path for each in names if not (path := home.set_aside / each).exists())


def _move_into_place(home: Home, aside: Path) -> None:
    """Each step here can be repeated, after a crash at any point."""
    incoming = Home(home.incoming, home.incoming)
    # A database moves with its folder, so it is never parted from its log or its notice.
    for database in (incoming.journal, incoming.shelf):
        folder = database.parent
        target = home.state / folder.name
        if folder.exists():
            if os.path.lexists(target):
                make_private(aside.parent)
                target.rename(make_private(aside) / folder.name)
                sync_folder(aside)
            folder.rename(target)
    for name, path in small_files(incoming).items():
        target = home.user_key if path == incoming.user_key else home.state / name
        is_replaced = target.exists() and not filecmp.cmp(path, target, shallow=False)
        if is_replaced:
            make_private(aside.parent)
            make_private(aside)
            _copy_durably(target, aside / name)
        _copy_durably(path, target)  # The user's key may be on another file system.
    sync_folder(home.state)


def _copy_durably(source: Path, target: Path) -> None:
    write_durably(target, source.read_bytes().decode(errors="surrogateescape"))
