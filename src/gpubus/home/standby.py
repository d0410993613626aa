"""The folder in which a standby keeps its copy of the head, which `gpubus takeover` reads."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from gpubus.home.files import locked, read_record
from gpubus.home.paths import Home
from gpubus.messages.members import Roster
from gpubus.messages.records import Finite, Record


class Freshness(Record, frozen=True, kw_only=True):
    """When each part of the copy was last known to equal the head's, by the standby's own clock."""

    journal_at: Finite | None = None  # With the keys and the settings.
    store_at: Finite | None = None


class StandbyFolder(NamedTuple):
    """The paths in `Home.standby`. The host daemon writes them, and only their owner can read."""

    path: Path

    @classmethod
    def of(cls, home: Home) -> "StandbyFolder":
        return cls(home.standby)

    @property
    def copy(self) -> Path:
        """The copy of the head. It is whole at every instant once it has its `copy.json`."""
        return self.path / "copy"

    @property
    def roster(self) -> Path:
        """The newest roster, which may be newer than the copy's. It has the standby's addresses."""
        return self.path / "roster.json"

    @property
    def freshness(self) -> Path:
        return self.path / "freshness.json"

    @property
    def drafts(self) -> Path:
        """The folder of the files that are on their way. They are of no use to a takeover."""
        return self.path / "drafts"

    @property
    def kept(self) -> Path:
        """The folder of the copies that were newer than those of a head that was rolled back."""
        return self.path / "kept"

    def read_roster(self) -> Roster | None:
        return read_record(self.roster, Roster) if self.roster.exists() else None

    def read_freshness(self) -> Freshness:
        return read_record(self.freshness, Freshness) if self.freshness.exists() else Freshness()

    def held_still(self) -> AbstractContextManager[None]:
        """Keep the host daemon from changing the copy, for the length of the block."""
        return locked(self.path / "copy.lock")
