"""Where a cluster keeps its files on this machine."""

import os
from pathlib import Path
from typing import NamedTuple

from gpubus.home.machine import network_file_system
from gpubus.model.errors import GpubusError
from gpubus.model.job_scripts import FOLDER_VARIABLE

WITNESS_VARIABLE = "GPUBUS_WITNESS_DIR"

JOB_KEY_FILE = "job.key"


class Home(NamedTuple):
    """The two folders that gpubus uses on a machine, and the paths in them. Both may be one."""

    state: Path  # The machine's own: settings, journal, logs. Always on a local disk.
    identity: Path  # The user's own: their key, good on every machine that mounts it.

    @classmethod
    def locate(cls, folder: str | os.PathLike[str] | None = None) -> "Home":
        """Return the home in `folder`, else this job's own if it uses one, else the account's."""
        if folder:
            path = Path(os.path.abspath(os.path.expanduser(folder)))
            return cls(path, path)
        if FOLDER_VARIABLE in os.environ:
            from gpubus.home.job_key import home_of_this_job

            if home := home_of_this_job():
                return home
        return cls.of_this_account()

    @classmethod
    def of_this_account(cls) -> "Home":
        """Return the home in GPUBUS_HOME, or else the default one."""
        if folder := os.environ.get("GPUBUS_HOME"):
            return cls.locate(folder)
        state = _xdg("XDG_STATE_HOME", "~/.local/state")
        if network_file_system(state):
            state = owned_folder(Path(f"/var/tmp/gpubus-{os.getuid()}"))
        return cls(state, _xdg("XDG_CONFIG_HOME", "~/.config"))

    @property
    def settings(self) -> Path:
        return self.state / "gpubus.toml"

    @property
    def applied_settings(self) -> Path:
        """A copy of the settings that the supervisor started with, in UTF-8."""
        return self.run / "applied.toml"

    @property
    def network(self) -> Path:
        return self.state / "network.json"

    @property
    def user_key(self) -> Path:
        return self.identity / "user.key"

    @property
    def membership(self) -> Path:
        """The file that names this user, and the buses, in a cluster whose head is elsewhere."""
        return self.identity / "member.json"

    @property
    def member_key(self) -> Path:
        return self.identity / "member.key"

    @property
    def job_key(self) -> Path:
        return self.identity / JOB_KEY_FILE

    def is_a_jobs(self) -> bool:
        """Return whether this is a lease's folder, which has a job's key and nothing else."""
        return os.path.exists(self.job_key)

    def refuse_in_a_job(self) -> None:
        """Raise GpubusError if this home is a job's, in which no service may start."""
        if self.is_a_jobs():
            raise GpubusError(
                "this command runs inside a job, which is in a cluster already and has no services "
                "of its own.\nFor a separate cluster, set GPUBUS_HOME to a new folder."
            )

    @property
    def shelf(self) -> Path:
        """The Store's database."""
        return self.state / "store" / "shelf.db"

    @property
    def cache(self) -> Path:
        """What commands remember to save time, or to tell a fetched file from an edited one."""
        return self.state / "cache"

    @property
    def journal(self) -> Path:
        return self.state / "scheduler" / "journal.db"

    @property
    def rollback_notice(self) -> Path:
        """The file that tells a starting scheduler that its journal is an older copy."""
        return self.state / "scheduler" / "rolled-back.json"

    @property
    def backups(self) -> Path:
        """The folder of the backups that a head makes by itself."""
        return self.state / "backups"

    @property
    def incoming(self) -> Path:
        """The folder that holds a copy of the head while that copy is being installed."""
        return self.state / "incoming"

    @property
    def set_aside(self) -> Path:
        """The folder that keeps whatever a restore, a takeover or a salvage has replaced."""
        return self.state / "set-aside"

    @property
    def standby(self) -> Path:
        """The folder in which a standby keeps its copy of the head."""
        return self.state / "standby"

    @property
    def logs(self) -> Path:
        return self.state / "logs"

    @property
    def run(self) -> Path:
        """The folder in which running services describe themselves."""
        return self.state / "run"

    @property
    def hosts(self) -> Path:
        return self.state / "hosts"

    def clock_log(self, part: str) -> Path:
        """Return the file in which a part of the head remembers how the clock has run."""
        return self.state / "clocks" / f"{part}.json"

    def node_key(self, name: str) -> Path:
        return self.state / "keys" / f"{name}.key"

    def roster(self, keeper: str) -> Path:
        return self.state / "rosters" / f"{keeper}.json"

    def environment(self) -> dict[str, str]:
        """Return the variables under which a child process finds this same home."""
        named = {"GPUBUS_HOME": str(self.state)} if self.state == self.identity else {}
        return {**os.environ, **named}


def witness_folder() -> Path:
    """Return the folder, outside every home, of the files that `witness.py` describes."""
    return Path(os.environ.get(WITNESS_VARIABLE) or f"/var/tmp/gpubus-witnesses-{os.getuid()}")


def make_private(folder: Path) -> Path:
    """Create a folder for its owner alone, unless it exists, and return it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def _xdg(variable: str, default: str) -> Path:
    named = os.environ.get(variable, "")
    return Path(named if os.path.isabs(named) else os.path.expanduser(default)) / "gpubus"


def owned_folder(folder: Path) -> Path:
    """Return the folder once it is known to be ours, since anyone may make one in /var/tmp."""
    if make_private(folder).lstat().st_uid != os.getuid():
        raise GpubusError(
            f"{folder} belongs to another user, so gpubus cannot keep its state there.\n"
            "Set GPUBUS_HOME to a folder of yours on a local disk."
        )
    return folder
