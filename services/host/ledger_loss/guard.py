"""Opens a host's ledger, and never takes one that was lost for a new or a current one.

**When the daemon starts**, the ledger is lost if it is missing, empty or damaged, or if it is an
older copy. Three things expose a copy: its witness has counted more commits, a lease's folder has a
number that the ledger never spent, or a keeper is running a job that the ledger has no lease for.

The host then makes a successor. That has a new id, so it ignores every grant that was meant for the
lost ledger, and the scheduler knows that the host cannot account for the past. It has spent every
number that is known to have been used. It takes over the open leases that the witness has, and the
workshops adopt their jobs as after any restart. It keeps the `first_id`, from which the runners'
folders and the jobs' tokens and keys are derived. Any other job is a stray, and is stopped.

**While the daemon runs**, it knows all that matters without the file. If the file is deleted or
overwritten, the daemon writes it again, under the same id.
"""

import os
import shutil
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from gpubus.home.files import read_record, write_record
from gpubus.home.machine import boot_id, machine_id
from gpubus.messages.records import Malformed, Record
from gpubus.messages.recovery import PastLease, Sealed
from gpubus.model.ages import STEADY_CLOCK, Ages
from gpubus.model.effects import Note, warning
from gpubus.model.errors import GpubusError
from gpubus.runtime.database import Damaged, Unreadable, check_pages, reading, writers_lock
from gpubus.services.host.ledger import Essentials, Ledger, set_aside
from gpubus.services.host.ledger_loss import claims
from gpubus.services.host.ledger_loss.busy_keepers import BusyKeeper, busy_keepers
from gpubus.services.host.ledger_loss.witness import LedgerWitness
from gpubus.services.host.records import Change, LeaseRecord, SealedKind

MOST_DIGITS = 12  # A folder whose name ends in a longer number is none of ours.


class _FirstLedger(Record, frozen=True, kw_only=True):
    """A host's `first-ledger.json`, which gives the `first_id` when there is no witness."""

    id: str
    location: str


class GuardedLedger:
    """The ledger in a host's folder, with its witness.

    `strays` are the keepers whose jobs must be stopped before the host offers a GPU. `host_key` is
    the host's public key, `cluster` its cluster's id, and `accounts_dir` its setting.
    """

    def __init__(self, folder: Path, *, host_key: str, cluster: str, accounts_dir: Path) -> None:
        self._host = folder.name
        self._folder = folder.resolve()
        self._path = self._folder / "ledger.db"
        self._location = f"{machine_id()}:{self._folder}"
        self._accounts_dir = accounts_dir.resolve()
        self._moved_from: Path | None = None  # If the folder was moved within this machine.
        self._notes: list[Note] = []
        self._witness = LedgerWitness(self._path, f"{machine_id()}:{host_key}")
        self.ledger, problem = self._open()
        self.strays = self._check(problem)
        self.ledger.serve_cluster(cluster)
        self._note_own_write()

    def close(self) -> None:
        self.ledger.close()
        self._witness.close()

    def take_notes(self) -> list[Note]:
        """Return what the host has yet to log."""
        notes, self._notes = self._notes, []
        return notes

    def commit(self, changes: list[Change]) -> None:
        self._mend_if_overwritten()
        self.ledger.commit(changes)
        self._note_own_write()

    def tidy(self, now_s: float, ages: Ages = STEADY_CLOCK) -> None:
        """Write the file again if someone has touched it, and keep the history within limits."""
        self._mend_if_overwritten()
        self._mend_if_deleted()
        self.ledger.tidy(now_s, ages)
        if self._stamps != self._stamps_of_own_files():
            self._note_own_write()

    def sealed(self, kind: SealedKind) -> Sealed | None:
        return self.ledger.sealed(kind)

    def forgotten_through(self) -> int:
        return self.ledger.forgotten_through()

    def past_leases(
        self, after: int, numbers: Collection[int], now_s: float
    ) -> Iterator[PastLease]:
        """Yield from the history. One that turns out to be damaged is forgotten."""
        self._mend_if_overwritten()
        last = 0
        try:
            for past in self.ledger.past_leases(after, numbers, now_s):
                yield past
                last = past.lease.number
        except (sqlite3.DatabaseError, Malformed) as error:
            self._start_afresh(f"is damaged: {error}")
            rest = [number for number in numbers if number > last]
            yield from self.ledger.past_leases(max(after, last), rest, now_s)

    def _open(self) -> tuple[Ledger, str | None]:
        """Return the ledger, or else a blank one and what is wrong with the file."""
        if not self._path.exists():
            return Ledger(self._path), f"{self._path} is missing."
        try:
            with suppress(Unreadable), reading(self._path) as db:  # Opening it will say why not.
                check_pages(db, self._path)
            return Ledger(self._path), None
        except Damaged as error:
            with writers_lock(self._path):
                aside = set_aside(self._path)
            return Ledger(self._path), f"{error} It was set aside as {aside.name}."

    def _check(self, problem: str | None) -> list[BusyKeeper]:
        """Make a successor if the ledger is not the current one, and return the stray keepers."""
        ledger = self.ledger
        is_blank = ledger.location is None and not ledger.spent().highest
        problem = self._settle() or problem
        witnessed = self._witness.read()
        if witnessed and (is_blank or witnessed.commits > ledger.commits):
            problem = problem or f"{self._path} is an older copy."
        else:
            witnessed = None
        recorded_id = self._recorded_first_id()
        first_id = witnessed.first_id if witnessed else recorded_id or ledger.first_id
        essentials = witnessed or Essentials(first_id=first_id)
        leases = _running(ledger.open_leases_after(essentials))
        strays = self._unaccounted_for(leases, first_id)
        highest = _highest_number_in(self._folder)
        if strays or first_id != ledger.first_id or highest > ledger.spent().highest:
            problem = problem or f"{self._path} is an older copy."
        is_new = is_blank and not (witnessed or recorded_id or strays or highest)
        if problem and not is_new:
            # The claims come first: after a crash, the successor is taken for a current ledger.
            claims.mark_lost_claims(leases, self._folder)
            accounts = (self._accounts_dir / first_id).glob("*/")
            ledger.succeed(essentials, max([highest, *map(_highest_number_in, accounts)]))
            adopted = sorted({lease.job_id for lease in leases})
            self._notes.append(
                warning("ledger_lost", problem=problem, adopting=adopted, stopping=len(strays))
            )
        if recorded_id != first_id:
            record = _FirstLedger(id=first_id, location=self._location)
            with suppress(OSError):
                write_record(self._folder / "first-ledger.json", record)
        return strays

    def _settle(self) -> str | None:
        """Record where the ledger is. If it has come from elsewhere, return a sentence on that."""
        before = self.ledger.location
        if before is None or before == self._location:
            self.ledger.settle_at(self._location)
            return None
        former = Path(before.removeprefix(f"{machine_id()}:"))
        if former.is_absolute() and former.resolve() == self._folder:
            self.ledger.record_location(self._location)  # A link leads here, so the jobs can too.
            return None
        if former.is_absolute() and not former.exists():
            self._moved_from = former
        self.ledger.settle_at(self._location, is_a_copy=self._moved_from is None)
        shutil.rmtree(self._folder / "keepers", ignore_errors=True)  # They are the original's.
        return f"{self._path} was copied or moved from {before}."

    def _recorded_first_id(self) -> str | None:
        with suppress(GpubusError):
            first = read_record(self._folder / "first-ledger.json", _FirstLedger)
            return first.id if first.location == self._location else None
        return None

    def _unaccounted_for(self, leases: list[LeaseRecord], first_id: str) -> list[BusyKeeper]:
        def is_ours(workshop: Path) -> bool:
            return (
                workshop in (self._folder, self._moved_from)
                or workshop.parent == self._accounts_dir / first_id
                or workshop.name == f"{self._host}.{first_id}"
            )

        return claims.unaccounted_for(busy_keepers(is_ours), leases, self._folder, first_id)

    def _note_own_write(self) -> None:
        self._witness.write(self.ledger.essentials())
        self._stamps = self._stamps_of_own_files()

    def _stamps_of_own_files(self) -> dict[str, int]:
        """Return when each of the ledger's open files was last written, unless it was deleted."""
        stamps = {}
        for path, inode in self.ledger.inodes.items():
            with suppress(OSError):
                status = os.stat(path)
                if status.st_ino == inode:
                    stamps[path] = status.st_mtime_ns
        return stamps

    def _mend_if_overwritten(self) -> None:
        stamps = self._stamps_of_own_files()
        if any(self._stamps.get(path, stamp) != stamp for path, stamp in stamps.items()):
            self._start_afresh("was written by another program")

    def _start_afresh(self, problem: str) -> None:
        self.ledger.start_afresh()
        self._note_own_write()
        self._notes.append(warning("ledger_rewritten", problem=f"{self._path} {problem}."))

    def _mend_if_deleted(self) -> None:
        """Copy the open files back into place, unless their whole folder is gone."""
        if len(self._stamps_of_own_files()) == len(self.ledger.inodes) or not self._folder.exists():
            return
        if self.ledger.copy_back():
            self._note_own_write()
            self._unaccounted_for(_running(self.ledger.leases()), self.ledger.first_id)
            problem = f"{self._path} was deleted or replaced."
            self._notes.append(warning("ledger_rewritten", problem=problem))


def _running(leases: list[LeaseRecord]) -> list[LeaseRecord]:
    """Return the leases whose jobs may be running."""
    boot = boot_id()
    return [lease for lease in leases if lease.outcome is None and lease.boot == boot]


def _highest_number_in(workshop: Path) -> int:
    """Return the highest number among the workshop's lease folders, which are named JOB.NUMBER."""
    highest = 0
    for user_folder in workshop.glob("jobs/*/"):
        with suppress(OSError):
            for name in os.listdir(user_folder):
                number = name.partition(".")[2]
                if number.isdecimal() and len(number) <= MOST_DIGITS:
                    highest = max(highest, int(number))
    return highest
