"""The keys that ssh and its proxy know each other by, and the entry for ssh's config file."""

import os
import shlex
import sys
from pathlib import Path
from typing import NamedTuple, Self

import asyncssh

from gpubus.home.files import locked, write_durably
from gpubus.home.paths import Home
from gpubus.model.errors import GpubusError

_HOST_KEY_ALIAS = "gpubus"  # Every job is reached through the same proxy, which has one key.
_HOME_VARIABLES = ("GPUBUS_HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME")


class Keys(NamedTuple):
    """The files of a user's ssh keys, in OpenSSH's formats. They open nothing but the proxy."""

    user_key: Path
    host_key: Path
    known_hosts: Path

    @classmethod
    def of(cls, home: Home) -> Self:
        """Return the user's keys, after making any that is missing."""
        folder = home.identity / "ssh"
        keys = cls(folder / "user_key", folder / "host_key", folder / "known_hosts")
        with locked(folder / "lock"):
            for path in (keys.user_key, keys.host_key):
                if not path.exists():
                    key = asyncssh.generate_private_key("ssh-ed25519")
                    write_durably(path, key.export_private_key().decode())
                    keys.known_hosts.unlink(missing_ok=True)
            if not keys.known_hosts.exists():
                write_durably(keys.known_hosts, f"{_HOST_KEY_ALIAS} {public_key(keys.host_key)}")
        return keys


def public_key(private_key: Path) -> str:
    """Return the public half of the key, as a line of `authorized_keys`."""
    try:
        return asyncssh.read_private_key(private_key).export_public_key().decode()
    except asyncssh.KeyImportError:
        raise GpubusError(
            f"{private_key} is damaged.\nDelete it, and gpubus makes a new one."
        ) from None


def config_entry(home: Home, user: str, job_id: int, rank: int | None) -> tuple[str, str]:
    """Return the name that ssh is to know the job by, and the entry that defines that name."""
    keys = Keys.of(home)
    name = f"gpubus-{job_id}"
    # An editor may start ssh with neither the user's PATH nor their variables.
    proxy = [sys.executable, "-P", "-m", "gpubus", "ssh-proxy", str(job_id)]
    if variables := [
        f"{variable}={os.path.abspath(os.path.expanduser(folder))}"
        for variable in _HOME_VARIABLES
        if (folder := os.environ.get(variable))
    ]:
        proxy = ["env", *variables, *proxy]
    if rank is not None:
        name += f"-{rank}"
        proxy += ["--rank", str(rank)]
    settings = {
        "ProxyCommand": _without_tokens(shlex.join(proxy)),
        "User": user,
        "IdentityFile": _quoted(keys.user_key),
        "IdentitiesOnly": "yes",
        "PreferredAuthentications": "publickey",
        "HostKeyAlias": _HOST_KEY_ALIAS,
        "UserKnownHostsFile": _quoted(keys.known_hosts),
        "StrictHostKeyChecking": "yes",
    }
    lines = [f"Host {name}", *(f"    {key} {value}" for key, value in settings.items())]
    return name, "\n".join(lines)


def _quoted(path: Path) -> str:
    escaped = str(path).replace("\\", "\\\\").replace('"', '\\"')
    return f'"{_without_tokens(escaped)}"'


def _without_tokens(text: str) -> str:
    """Return the text so that ssh takes no `%h` in it for a token."""
    return text.replace("%", "%%")
