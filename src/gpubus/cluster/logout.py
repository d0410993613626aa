"""Whether systemd would kill a user's background processes when they log out."""

import getpass
import os
from pathlib import Path

from gpubus.cluster.boot.entry import entry_of
from gpubus.home.paths import Home


def logout_warning(root: Path = Path("/")) -> str | None:
    if "XDG_SESSION_ID" not in os.environ:  # Not in a login session, so none can end.
        return None
    drop_ins = [
        path
        for folder in ("usr/lib", "run", "etc")
        for path in (root / folder / "systemd/logind.conf.d").glob("*.conf")
    ]
    settings = {"KillExcludeUsers": "root"}
    for path in (root / "etc/systemd/logind.conf", *sorted(drop_ins, key=lambda p: p.name)):
        if os.access(path, os.R_OK):
            pairs = (line.partition("=") for line in path.read_text(errors="replace").splitlines())
            settings.update({key.strip(): value.strip() for key, _, value in pairs})
    user = getpass.getuser()
    if only := settings.get("KillOnlyUsers", "").split():
        killed = user in only
    else:
        killed = settings.get("KillUserProcesses", "").lower() in ("1", "yes", "true", "on")
    if not killed or user in settings["KillExcludeUsers"].split():
        return None
    if (entry := entry_of(Home.locate())) and entry.way != "cron":  # A unit is in no session.
        return None
    return (
        "this machine kills your processes when you log out, and so this cluster and its jobs.\n"
        "To keep them, have systemd run it, before you start any job: gpubus up --at-boot\n"
        f"If that falls back on cron, first have root run: loginctl enable-linger {user}"
    )
