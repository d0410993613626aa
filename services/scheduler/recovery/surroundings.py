"""What a starting scheduler knows besides its journal. Its shell reads all this from files."""

from typing import NamedTuple

from gpubus.messages.members import Roster
from gpubus.messages.records import Record
from gpubus.messages.recovery import Rollback
from gpubus.services.scheduler.journal.recovery_records import Mark


class Witnessed(Record, frozen=True, kw_only=True):
    """The journal's last mark, as kept outside the home. It is not synced to the disk."""

    mark: Mark
    boot: str  # So it is up to date only until the machine next starts.


class Surroundings(NamedTuple):
    """The plain values from which a core judges its journal."""

    secret: bytes  # The scheduler's secret key, for seals.
    run: str  # Differs at each start.
    machine: str
    boot: str
    notice: Rollback | None = None  # From whoever put an older journal in place.
    witnessed: Witnessed | None = None
    witnessed_roster: Roster | None = None
    epoch: int = 0  # The number of the head's own.

    def last_mark(self, journal: Mark) -> Mark | None:
        """Return the last mark that was committed on this machine, if the witness is sure of it.

        A crash may come between a commit and its witness, but nothing was sent in that case.
        """
        seen = self.witnessed
        if seen and seen.boot == self.boot and seen.mark.commits + 1 >= journal.commits:
            return seen.mark
        return None
