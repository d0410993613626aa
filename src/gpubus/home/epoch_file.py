"""The files with the newest epoch that a home has heard of, and with a head's own.

messages/epochs.py says what an epoch is.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpubus.home.files import RECORD_FORMAT, check_format, locked, read_record, write_record
from gpubus.home.paths import Home
from gpubus.messages.epochs import Epoch, Whereabouts
from gpubus.messages.members import SCHEDULER, BusAddress
from gpubus.messages.records import Record, from_plain

FILE_NAME = "epoch.json"


class HeadEpoch(Record, frozen=True, kw_only=True):
    """A head's `head-epoch.json`."""

    epoch: Epoch = Epoch()
    # Where the heads before it were, the latest first. It keeps telling them that they are fenced.
    predecessors: tuple[BusAddress, ...] = ()


def read_head_epoch(home: Home) -> HeadEpoch:
    path = head_epoch_path(home)
    return read_record(path, HeadEpoch) if path.exists() else HeadEpoch()


def head_epoch_path(home: Home) -> Path:
    """Return the file with a head's own epoch. Unlike `epoch.json`, it is part of a copy."""
    return home.state / "head-epoch.json"


def step_down_path(home: Home) -> Path:
    """Return the file that exists while a fenced head is being made a member."""
    return home.state / "stepping-down.json"


def may_be_fenced(home: Home) -> bool:
    """Return False for most homes, so that they need not load the code that can tell for sure."""
    has_heard = (home.state / FILE_NAME).exists() and home.node_key(SCHEDULER).exists()
    return has_heard or step_down_path(home).exists()


class SavedWhereabouts(Record, frozen=True, kw_only=True):
    """An `epoch.json`. One that an earlier cluster left behind is ignored."""

    cluster: str
    whereabouts: Whereabouts


class EpochFile(NamedTuple):
    """One member's `epoch.json`, which is in the first of `folders` that can be written."""

    cluster: str
    folders: tuple[Path, ...]

    @classmethod
    def of_nodes(cls, home: Home, cluster: str) -> "EpochFile":
        return cls(cluster, (home.state,))

    @classmethod
    def of_user(cls, home: Home, cluster: str) -> "EpochFile":
        """Return the file that goes with the user's key. The machine's own may know more."""
        return cls(cluster, tuple(dict.fromkeys((home.identity, home.state))))

    def read(self) -> Whereabouts:
        found = (self._read(folder / FILE_NAME) for folder in self.folders)
        return max(filter(None, found), key=lambda each: each.epoch.rank(), default=Whereabouts())

    def keep(self, whereabouts: Whereabouts) -> bool:
        """Save this unless the file knows as much already. Return False if it cannot be saved.

        A member with a read-only home works all the same, but searches anew each time.
        """
        for folder in filter(Path.is_dir, self.folders):
            with suppress(OSError), locked(folder / "epoch.lock"):
                saved = self._read(folder / FILE_NAME) or Whereabouts()
                if saved != whereabouts and not saved.epoch.is_newer_than(whereabouts.epoch):
                    record = SavedWhereabouts(cluster=self.cluster, whereabouts=whereabouts)
                    write_record(folder / FILE_NAME, record)
                return True
        return False

    def _read(self, path: Path) -> Whereabouts | None:
        """Return what the file says, or None. A damaged file is replaced at the next hello."""
        try:
            plain = json.loads(path.read_bytes())
            found_format = int(plain["format"])
        except (OSError, ValueError, KeyError, TypeError):
            return None
        check_format(path, found_format, RECORD_FORMAT)
        try:
            saved = from_plain(SavedWhereabouts, plain)
        except ValueError:
            return None
        return saved.whereabouts if saved.cluster == self.cluster else None
