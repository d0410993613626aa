"""Says what this machine cannot keep from the jobs that it runs for other users."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from gpubus.home.files import read_record
from gpubus.home.paths import Home
from gpubus.home.settings import HostSettings, read_settings
from gpubus.messages.members import Roster
from gpubus.model.errors import GpubusError
from gpubus.services.host.account_names import account_name
from gpubus.services.host.accounts.confinement import policy_of
from gpubus.services.host.keeper import landlock

_NO_LANDLOCK = "there is no Landlock here (it needs Linux 5.13, with landlock in its `lsm=` list)"
_DESKTOP_SOCKET = re.compile(rb" @/tmp/(\.X11-unix/X|dbus-)")


def exposures(home: Home, *, expects_users: bool = False) -> list[str]:
    """Return sentences that say what other users' jobs can reach here, and how to avoid that.

    There are none if the kernel can confine those jobs fully, if the home has no host, or if the
    home is a head that has no other user and does not `expects_users`.
    """
    hosts = hosts_for_other_users(home, expects_users=expects_users)
    if not hosts:
        return []
    least_safe = next((host for host in hosts if not host.confine), hosts[0])
    return sentences_for(
        least_safe,
        landlock.kernel_version(),
        is_root=os.getuid() == 0,
        is_head=not read_settings(home.settings).joined,
        is_standby=home.standby.exists(),
        has_desktop=_has_desktop(),
    )


def hosts_for_other_users(home: Home, *, expects_users: bool = False) -> list[HostSettings]:
    """Return this home's hosts, unless it is a head that neither has nor expects other users."""
    try:
        settings = read_settings(home.settings)
    except (GpubusError, OSError):  # Whoever needs the settings says what is wrong with them.
        return []
    if sys.platform == "linux" and (settings.joined or expects_users or _has_invited_users(home)):
        return [host for host in settings.host if host.enabled]
    return []


def is_open_to_confined_jobs(home: Home, path: Path, *, expects_users: bool = False) -> bool:
    """Return whether jobs on this home's hosts could read even a private file of the account's."""
    # Not at the top: `up`, `invite` and `join` would take longer to start.
    from gpubus.services.host.workshop.launch.confinement.allow_list import AllowList

    hosts = hosts_for_other_users(home, expects_users=expects_users)
    # A root host's jobs have other accounts, and with no Landlock, no place is safer than another.
    if not hosts or os.getuid() == 0 or not landlock.kernel_version():
        return False
    shared_paths = tuple(map(os.fsencode, read_settings(home.settings).scheduler.shared_paths))
    for host in hosts:
        # This process's search paths are not the host's: they may have its working folder.
        policy = policy_of(home, host, is_root=False)._replace(code=())
        if host.confine and AllowList(policy, ()).opens_to_all(str(path), shared_paths):
            return True
    return False


def sentences_for(
    host: HostSettings,
    version: int,
    *,
    is_root: bool,
    is_head: bool,
    is_standby: bool = False,
    has_desktop: bool = False,
) -> list[str]:
    """Return what is exposed on a host whose kernel has this version of Landlock."""
    account = host.account if is_root else account_name()
    jobs = f"other users' jobs on {host.name}"
    if is_root:
        at_stake = "each other's files, logs and processes"
        remedy = (
            "to avoid that, give each user an account: gpubus invite --user NAME --account LOGIN"
        )
    else:
        keys = "the admin's key and the journal" if is_head else "the host's key"
        if is_standby and not is_head:
            keys = "the standby's copy of the admin's key and the journal"
        at_stake = f"all its files, {keys} included, and each other's work"
        remedy = (
            "to avoid that, have each user join from their own account on this machine, which "
            "gives them a runner, or run the host from an account that is used for nothing else"
        )
        if is_head:
            remedy += ", and the head with: gpubus up --no-host"
    if not (host.confine and version):
        why = _NO_LANDLOCK if host.confine else "`confine` is false"
        return [
            f"{why}, so {jobs} are not confined: as the account {account}, they can read and "
            f"change {at_stake}.",
            f"{remedy}.",
        ]
    gaps = []
    if version < landlock.TRUNCATION_VERSION:
        gaps.append("empty any of its files, gpubus's own included (closed in Linux 6.2)")
    if version < landlock.SIGNALS_VERSION:
        gaps.append("signal and kill its processes, other jobs included (closed in Linux 6.12)")
    if version < landlock.SOCKETS_VERSION:
        gaps.append(
            "connect to its sockets, such as those of systemd, D-Bus, ssh-agent and tmux, and "
            "through them run a command unconfined (closed in Linux 7.1)"
        )
    if has_desktop and not is_root:
        gaps.append("use its desktop session, if it has one, through X11's or D-Bus's open socket")
    if not gaps:
        return []
    sentences = [f"{jobs} are confined, but as the account {account} they can {gaps[0]}."]
    sentences += [f"they can also {gap}." for gap in gaps[1:]]
    sentences.append(f"{remedy}.")
    if version < landlock.RENAMES_VERSION:
        sentences.append(
            "before Linux 5.19, a confined job cannot rename a file to another folder."
        )
    return sentences


def _has_invited_users(home: Home) -> bool:
    for path in home.roster("any").parent.glob("*.json"):
        with suppress(GpubusError, OSError):
            roster = read_record(path, Roster)
            invited = (invitation.member for invitation in roster.invitations)
            if any(member.role == "user" for member in (*roster.members, *invited)):
                return True
    return False


def _has_desktop() -> bool:
    """Return whether a desktop listens on an abstract socket, which no confinement here closes."""
    try:
        return bool(_DESKTOP_SOCKET.search(Path("/proc/net/unix").read_bytes()))
    except OSError:
        return False
