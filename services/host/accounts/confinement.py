"""Decides which jobs are confined, and what the host's workshops must keep from them.

A job is confined if it runs under an account that is not its owner's alone: the account of a host
without root, or the one that a root host uses for every user who was invited with none.

The **account's owner** is not confined. On the head that is the admin. On a joined host it is the
user who has joined from the host's own home. Where no user has, the admin stands in, since the
admin set the host up or invited whoever did. The admin stands in for a root host's shared account
too. Only the scheduler knows the admin's name, and one of release 0.3 does not say it; so behind
such a scheduler or router, a host that needs the name confines nobody, as release 0.3 did.
"""

import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from math import inf
from pathlib import Path

import gpubus
from gpubus.home.files import read_record
from gpubus.home.network import Network
from gpubus.home.paths import Home, witness_folder
from gpubus.home.settings import HostSettings
from gpubus.messages.frames import LeaseGrant
from gpubus.messages.hosts import Unconfined
from gpubus.model.errors import GpubusError
from gpubus.model.job_variables import CONFINE_VARIABLE
from gpubus.services.host.keeper import landlock
from gpubus.services.host.workshop.facts import ConfinementPolicy

MEMBERSHIP_FRESH_S = 1.0


class Trust:
    """Knows whose jobs may have the whole of the account that they run under."""

    def __init__(self, home: Home, settings: HostSettings, *, is_root: bool) -> None:
        self._home = home
        self._settings = settings
        self._is_root = is_root
        self._network = read_record(home.network, Network)
        self._member: str | None = None
        self._member_read_s = -inf

    def confines(self, grant: LeaseGrant, *, is_shared: bool) -> bool:
        """Return whether to confine this job. `is_shared` says that others use its account too."""
        settings = self._settings
        if not settings.confine:
            return False
        if CONFINE_VARIABLE in grant.spec.env_names:  # So an admin can try what other users get.
            return True
        if not is_shared or grant.user in settings.trusted_users:
            return False
        if not self._network.cluster:  # This is the head.
            return grant.user != self._network.user
        member = self._joined_user()
        if member is not None and not self._is_root:
            return grant.user != member
        may_be_the_admin = grant.is_admins or not grant.full_level
        return grant.user != member and not may_be_the_admin

    def unconfined(self, runners_users: Iterable[str]) -> Unconfined | None:
        """Return the users for whom `confines` is false, or None if that is everyone."""
        if not self._settings.confine:
            return None
        is_the_head = not self._network.cluster
        owner = self._network.user if is_the_head else self._joined_user()
        users = {*self._settings.trusted_users, *runners_users, *filter(None, [owner])}
        return Unconfined(
            users=tuple(sorted(users)),
            has_admins=not is_the_head and (owner is None or self._is_root),
            has_accounts=self._is_root,
        )

    def _joined_user(self) -> str | None:
        """Return the user who has joined from this home, which they may do at any time."""
        if time.monotonic() - self._member_read_s > MEMBERSHIP_FRESH_S:
            self._member_read_s = time.monotonic()
            with suppress(GpubusError, OSError):
                if self._home.membership.exists():
                    membership = read_record(self._home.membership, Network)
                    is_ours = membership.cluster == self._network.cluster
                    self._member = membership.user if is_ours else None
        return self._member


def policy_of(home: Home, settings: HostSettings, *, is_root: bool) -> ConfinementPolicy:
    """Return the rules by which this host's workshops confine jobs."""
    hidden: list[str | Path] = [home.state, home.identity, witness_folder(), *settings.confine_hide]
    # The account may have another cluster's home in one of the usual places.
    hidden += map(os.path.expanduser, ("~/.local/state/gpubus", "~/.config/gpubus"))
    hidden.append(f"/var/tmp/gpubus-{os.getuid()}")
    if is_root:
        hidden.append(settings.accounts_dir)
    return ConfinementPolicy(
        landlock_version=landlock.kernel_version(),
        is_shared_account=is_root,
        hidden=tuple(os.fsencode(os.path.abspath(path)) for path in hidden),
        code=tuple(map(os.fsencode, _code_folders())),
        readable=tuple(map(os.fsencode, settings.confine_read)),
        writable=tuple(map(os.fsencode, settings.confine_write)),
    )


def _code_folders() -> list[str]:
    """Return the folders from which this process, or a later one of its kind, loads code."""
    package = Path(gpubus.__file__).parent
    linked_parts = filter(Path.is_symlink, package.iterdir())  # As in a clone of the repository.
    folders = [sys.prefix, sys.base_prefix, str(package), *map(str, linked_parts), *sys.path]
    for variable in ("PATH", "LD_LIBRARY_PATH"):
        folders += os.environ.get(variable, "").split(":")
    return [path for path in dict.fromkeys(folders) if os.path.isabs(path) and os.path.exists(path)]
