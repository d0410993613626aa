"""Whether systemd would kill a user's background processes when they log out."""

import getpass
import os
from pathlib import Path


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
    return (
        "this machine kills your processes when you log out, and so this cluster and its jobs.\n"
        "To keep them, run `loginctl enable-linger` and `gpubus down`, and then start it with:\n"
        "systemd-run --user --scope gpubus up"
    )
