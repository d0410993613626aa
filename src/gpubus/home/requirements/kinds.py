"""Tells which tool a requirements file belongs to, and reads it with that tool's rules."""

import os
from collections.abc import Mapping

from gpubus.home.requirements.pip_files import read_pip_file
from gpubus.home.requirements.record import Requirements
from gpubus.messages.specs import RequirementsKind


def kind_of(path: str | bytes) -> RequirementsKind | None:
    """Return the tool that builds an environment from this file, or None for a file of pip's."""
    return None


def read_requirements(path: str, cwd: str, env: Mapping[str, str]) -> Requirements:
    """Read and check a requirements file for a job that starts in `cwd` with the variables `env`.

    Raises InputError if the file cannot be used.
    """
    return read_pip_file(path, cwd, env)


def files_behind(path: str, cwd: str) -> list[str]:
    """Return the local files that an installer would read, with this process's variables."""
    return read_requirements(path, cwd, os.environ).files
