"""A home's unit, under the system's manager or under its user's."""

import os
from pathlib import Path

from gpubus.cluster.boot.entry import Entry, Way
from gpubus.cluster.boot.programs import ask, require
from gpubus.cluster.boot.units import unit_of
from gpubus.home.files import write_durably
from gpubus.model.errors import GpubusError

SYSTEM_UNITS = Path("/etc/systemd/system")
_BOOTED = ("initializing", "starting", "running", "degraded", "maintenance")


def manager() -> Way:
    """The one that will start a unit at boot. Raises, with the reason, if neither would."""
    if os.geteuid() == 0 and ask("systemctl", "is-system-running").output.strip() in _BOOTED:
        return "system"
    require("systemctl", "--user", "show-environment")
    user = str(os.getuid())
    if ask("loginctl", "show-user", user, "--property=Linger").output.strip() != "Linger=yes":
        # Without it, a user's manager starts at login and ends at logout.
        lingering = ask("loginctl", "--no-ask-password", "enable-linger", user)
        if not lingering.ok:
            raise GpubusError(f"lingering is off, and {lingering.complaint}.")
    return "user"


def unit_file(entry: Entry) -> Path:
    config = os.environ.get("XDG_CONFIG_HOME", "")
    own = Path(config if os.path.isabs(config) else os.path.expanduser("~/.config"), "systemd/user")
    return (SYSTEM_UNITS if entry.way == "system" else own) / _unit(entry)


def install(entry: Entry) -> None:
    path, text = Path(entry.unit_file), unit_of(entry)
    is_new = not path.exists()
    if is_new or path.read_bytes() != text.encode():
        write_durably(path, text)
        path.chmod(0o644)
    try:
        # By its path, so that a manager with another XDG_CONFIG_HOME links it. This also reloads.
        require(*_systemctl(entry), "enable", str(path))
    except GpubusError:
        if is_new:
            path.unlink()
        raise


def remove(entry: Entry) -> None:
    """It must have been stopped."""
    ask(*_systemctl(entry), "disable", _unit(entry))
    Path(entry.unit_file).unlink(missing_ok=True)
    ask(*_systemctl(entry), "daemon-reload")


def start(entry: Entry) -> bool:
    return ask(*_systemctl(entry), "start", _unit(entry)).ok


def stop(entry: Entry) -> None:
    ask(*_systemctl(entry), "stop", _unit(entry))


def main_pid(entry: Entry) -> int:
    """0 unless the unit is running."""
    shown = ask(*_systemctl(entry), "show", "--property=MainPID", _unit(entry)).output
    pid = shown.strip().removeprefix("MainPID=")
    return int(pid) if pid.isdigit() else 0


def _systemctl(entry: Entry) -> list[str]:
    return ["systemctl", "--no-ask-password", f"--{entry.way}"]


def _unit(entry: Entry) -> str:
    return f"{entry.name}.service"
