"""Tells which tool a requirements file belongs to, and reads it with that tool's rules."""

import os
import re
from collections.abc import Mapping

from gpubus.home.requirements.pip_files import read_pip_file
from gpubus.home.requirements.record import Requirements
from gpubus.home.texts import read_text, read_utf8
from gpubus.messages.specs import RequirementsKind
from gpubus.model.errors import InputError

_PIXI_WORKSPACE = r"\[\s*tool\.pixi(\.workspace|\.project)?\s*[]]|(tool\.)?pixi\.workspace\b"
_CONDA_LIST = r"@EXPLICIT|# \$ conda create --name"  # As `conda list` writes with either option.
_AS_A_PROJECT = "Write a requirements.txt with the line `-e .`, and give that."
# Files that people may try, each with the way to one that works.
_WAYS_OUT = {
    r"setup\.(py|cfg)": _AS_A_PROJECT,
    r"poetry\.lock": (
        "Give the file that `poetry export -o requirements.txt` writes (with poetry-plugin-export)."
    ),
    r"pdm\.lock": "Give the file that `pdm export -o requirements.txt` writes.",
    r"Pipfile(\.lock)?": "Give the file that `pipenv requirements > requirements.txt` writes.",
    r".*\.toml": "Give a pyproject.toml, a uv.lock, a pixi.toml or a requirements.txt.",
    r"Dockerfile.*|.*\.sif": "To run in a container, give its image with --image.",
}


def kind_of(path: str | bytes) -> RequirementsKind | None:
    """Return the tool that builds an environment from this file, or None for a file of pip's."""
    path = os.fsdecode(path)
    name = os.path.basename(path)
    if name in ("pixi.toml", "pixi.lock"):
        return "pixi"
    if name.lower().endswith((".yml", ".yaml")):
        return "conda"
    if name == "pyproject.toml" and _has(path, _PIXI_WORKSPACE, is_utf8=True):
        return "pixi"
    if not name.endswith((".toml", ".lock")) and _has(path, _CONDA_LIST, is_utf8=False):
        return "conda"
    return "uv" if name in ("pyproject.toml", "uv.lock") else None


def read_requirements(path: str, cwd: str, env: Mapping[str, str]) -> Requirements:
    """Read and check a requirements file for a job that starts in `cwd` with the variables `env`.

    Raises InputError if the file cannot be used.
    """
    kind = kind_of(os.path.join(cwd, path))
    # Each reader is loaded only when it is needed, since a submit must start quickly.
    if kind == "conda":
        from gpubus.home.requirements.conda_files import read_conda_file

        return read_conda_file(path, cwd, env).requirements()
    if kind == "pixi":
        from gpubus.home.requirements.pixi_files import read_pixi_file

        return read_pixi_file(path, cwd)
    if kind == "uv":
        from gpubus.home.requirements.uv_projects import read_uv_project

        return read_uv_project(path, cwd)
    _refuse_other_tools_files(path)
    return read_pip_file(path, cwd, env)


def files_behind(path: str, cwd: str) -> list[str]:
    """Return the local files that an installer would read, with this process's variables."""
    return read_requirements(path, cwd, os.environ).files


def _has(path: str, pattern: str, *, is_utf8: bool) -> bool:
    """Return whether the file has a line that starts so. Its reader reports an unreadable file."""
    try:
        text = read_utf8(path, path) if is_utf8 else read_text(path)
    except InputError:
        return False
    return bool(re.search(rf"^[ \t]*(?:{pattern})", text, re.MULTILINE))


def _refuse_other_tools_files(path: str) -> None:
    name = os.path.basename(path)
    for pattern, way_out in _WAYS_OUT.items():
        if re.fullmatch(pattern, name):
            raise InputError(f"--requirements cannot build an environment from {name}.\n{way_out}")
