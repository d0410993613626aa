"""The files beside the journal that can show a rollback: the notice, and the two witnesses.

This is the shell's side of the package. The core gets what the files say as `Surroundings`.
"""

import secrets
from contextlib import suppress

from gpubus.home.epoch_file import read_head_epoch
from gpubus.home.files import read_record
from gpubus.home.keys import KeyPair
from gpubus.home.machine import boot_id, machine_id
from gpubus.home.paths import Home
from gpubus.home.witness import Witness
from gpubus.messages.members import Roster
from gpubus.messages.recovery import Rollback
from gpubus.model.errors import GpubusError
from gpubus.services.scheduler.recovery.surroundings import Surroundings, Witnessed


class EvidenceFiles:
    """Reads the files for a new core, and keeps them up to date with its commits."""

    def __init__(self, home: Home, keys: KeyPair) -> None:
        self._home = home
        self._notice_path = home.rollback_notice
        self._secret = keys.secret.encode()
        self._marks = Witness(home.journal, keys.public, Witnessed)
        self._rosters = Witness(home.journal, keys.public, Roster)
        self._has_notice = False
        self._witnessed: Witnessed | None = None
        self._roster: Roster | None = None

    def read(self) -> Surroundings:
        self._has_notice = self._notice_path.exists()
        return Surroundings(
            secret=self._secret,
            run=secrets.token_hex(6),
            machine=machine_id(),
            boot=boot_id(),
            notice=self._read_notice() if self._has_notice else None,
            witnessed=self._marks.read(),
            witnessed_roster=self._rosters.read(),
            epoch=self._read_epoch(),
        )

    def on_committed(self, witnessed: Witnessed | None, roster: Roster) -> None:
        """Follow a step whose changes are on disk. A core's first step journals the notice."""
        if witnessed and witnessed != self._witnessed:
            self._witnessed = witnessed
            self._marks.write(witnessed)
            if roster is not self._roster:
                self._roster = roster
                self._rosters.write(roster)
        if self._has_notice:
            self._has_notice = False
            with suppress(OSError):  # If it stays, the next start only recovers once more.
                self._notice_path.unlink()

    def close(self) -> None:
        self._marks.close()
        self._rosters.close()

    def _read_epoch(self) -> int:
        try:
            return read_head_epoch(self._home).epoch.number
        except GpubusError:  # The bus reports a damaged file.
            return 0

    def _read_notice(self) -> Rollback:
        try:
            return read_record(self._notice_path, Rollback)
        except GpubusError:  # That it is there says enough.
            return Rollback(cause="copied back")
