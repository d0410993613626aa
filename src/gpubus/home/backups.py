"""The names of the backups that a head makes by itself, in `Home.backups`."""

import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpubus.home.paths import Home
from gpubus.model.units import format_duration

_NAME = "head-%Y-%m-%dT%H%M%SZ.tar.gz"


class Backup(NamedTuple):
    made_at: float
    path: Path

    def age(self) -> str:
        return format_duration(max(time.time() - self.made_at, 1) // 1)


def backup_path(home: Home, made_at: float) -> Path:
    return home.backups / time.strftime(_NAME, time.gmtime(made_at))


def own_backups(home: Home) -> list[Backup]:
    """Return the backups, the newest first. Any that are dated in the future come last."""
    backups = []
    for path in home.backups.glob("head-*.tar.gz"):
        from calendar import timegm  # Here, since most starts of a service need no backup.

        with suppress(ValueError):
            backups.append(Backup(timegm(time.strptime(path.name, _NAME)), path))
    now = time.time()
    return sorted(backups, key=lambda each: (each.made_at <= now, each.made_at), reverse=True)


def how_to_restore(home: Home, options: str = "") -> str:
    """Return the end of a sentence that begins "Restore ...", with the command."""
    import shlex

    if not (backups := own_backups(home)):
        return f"from a file that `gpubus backup` wrote: gpubus restore FILE{options}"
    newest = backups[0]
    command = f"gpubus restore {shlex.quote(str(newest.path))}{options}"
    return f"from the newest backup here, which is {newest.age()} old: {command}"
