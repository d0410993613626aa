"""Reads a job's command if it is `uv run`, whose options may choose parts of the project."""

import getopt
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from gpubus.home.requirements.record import normal_name
from gpubus.home.requirements.uv_projects import Selection
from gpubus.services.host.keeper.protocol import LaunchSpec
from gpubus.services.host.workshop.launch.script_texts import script_text

_CHOOSING = (
    *("extra=", "no-extra=", "all-extras", "package=", "all-packages"),
    *("group=", "no-group=", "all-groups", "no-default-groups", "dev", "no-dev"),
)
_HARMLESS = ("locked", "frozen", "no-sync", "offline", "quiet", "module", "env-file=")
_ASKS_FOR_MORE = re.compile(rb"\buv run\b[\s\S]{0,300}--(extra|(only-)?group|package|all-|upgrade)")


class UvRun(NamedTuple):
    """A `uv run` that finds all that it asks for in the job's environment."""

    selection: Selection
    options: list[str]  # Those that make the selection. `uv sync` takes them too.
    is_frozen: bool
    command: list[bytes]


def read_uv_run(argv: Sequence[bytes]) -> UvRun | None:
    """Return None for any other command, and for a `uv run` whose options need uv's own work."""
    if [os.path.basename(argv[0]), *argv[1:2]] != [b"uv", b"run"]:
        return None
    try:
        pairs, command = getopt.getopt(
            list(map(os.fsdecode, argv[2:])), "qm", [*_CHOOSING, *_HARMLESS]
        )
    except getopt.GetoptError:
        return None
    given = {name for name, _ in pairs}

    def values_of(option: str) -> set[str]:
        texts = (value for name, value in pairs if name == option)
        return {normal_name(each) for text in texts for each in text.split(",")}

    selection = Selection(
        extras=values_of("--extra"),
        without_extras=values_of("--no-extra"),
        groups=values_of("--group") | ({"dev"} if "--dev" in given else set()),
        without_groups=values_of("--no-group") | ({"dev"} if "--no-dev" in given else set()),
        packages=values_of("--package"),
        all_extras="--all-extras" in given,
        all_groups="--all-groups" in given,
        all_packages="--all-packages" in given,
        default_groups="--no-default-groups" not in given,
    )
    options = [
        f"{name}={value}" if value else name
        for name, value in pairs
        if name[2:] in _CHOOSING or f"{name[2:]}=" in _CHOOSING
    ]
    if not command:
        return None
    return UvRun(selection, sorted(options), "--frozen" in given, list(map(os.fsencode, command)))


def may_choose_parts(launch: LaunchSpec) -> bool:
    """Return whether the job may give uv options such as `--extra`. It reads the job's scripts."""
    words = b" ".join(launch.argv).split()[:50]
    scripts = [launch.argv[0], b"Makefile", *(x for x in words if x.endswith((b".sh", b".py")))]
    texts = [script_text(os.path.join(launch.cwd, script)) for script in scripts]
    return any(map(_ASKS_FOR_MORE.search, [b" ".join(launch.argv), *texts]))
