"""Makes a home's `gpubus.toml`, and saves the flags of `gpubus up` in it, comments kept."""

import os
from typing import Any, NamedTuple

import tomlkit

from gpubus.cluster.plan import login_name, nodes_of, plain_name
from gpubus.home.files import read_text
from gpubus.home.paths import Home
from gpubus.home.settings import SETTINGS_FORMAT, parse_settings
from gpubus.model.errors import InputError

_FIRST = """\
# The services of this home. After an edit, run `gpubus restart`.
format = {format}

[scheduler]

[[host]]
name = "{host}"
"""


class Flags(NamedTuple):
    """None leaves a setting as it is."""

    emulate_gpus: str | None = None
    host: bool | None = None
    queue: str | None = None
    placement: str | None = None


def settings_text(home: Home, flags: Flags) -> str:
    """What `gpubus.toml` should hold. It is checked, and not yet written."""
    text = read_text(home.settings) if home.settings.exists() else _first_text()
    settings = parse_settings(text, home.settings)
    document: Any = tomlkit.parse(text)
    for key, value in (("queue", flags.queue), ("placement", flags.placement)):
        if value is not None:
            document.setdefault("scheduler", tomlkit.table())[key] = value
    if not settings.host and (flags.host or flags.emulate_gpus):
        document["host"] = [{"name": _host_name()}]
    hosts = document.get("host", [])
    if flags.emulate_gpus is not None:
        if len(hosts) > 1:
            raise InputError(
                f"--emulate-gpus cannot tell which of the {len(hosts)} hosts you mean.\n"
                f"Set emulate_gpus for each in {home.settings}."
            )
        if flags.host is False:
            raise InputError("--emulate-gpus needs a host, and --no-host leaves none.\nDrop one.")
        hosts[0]["emulate_gpus"] = flags.emulate_gpus
        flags = flags._replace(host=True)
    for host in hosts:
        if flags.host:
            host.pop("enabled", None)
        elif flags.host is not None:
            host["enabled"] = False
    text = tomlkit.dumps(document)
    nodes_of(parse_settings(text, home.settings), home.settings)
    return text


def _first_text() -> str:
    return _FIRST.format(format=SETTINGS_FORMAT, host=_host_name())


def _host_name() -> str:
    name = plain_name(os.uname().nodename.partition(".")[0], "host0")
    taken = name in (login_name(), "scheduler", "supervisor") or name.rstrip("0123456789") == "bus"
    return f"{name}-host" if taken else name
