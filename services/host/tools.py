"""Finds the tools that a host offers to jobs: conda, pixi and the container runtimes.

A daemon that was started over ssh or at boot has a bare PATH, so the folders where each tool's
installer puts it are searched too.
"""

import os
import shutil
from collections.abc import Iterable, Sequence

from gpubus.messages.hosts import Gpu
from gpubus.model.software import APPTAINER, CONDA, PIXI, PODMAN, PODMAN_WITHOUT_GPUS
from gpubus.services.host import podman_gpus
from gpubus.services.host.container_runtimes import problem_with

# The programs that can stand for each tool, the best first.
_PROGRAMS = {
    CONDA: ("micromamba", "mamba", "conda"),
    PIXI: ("pixi",),
    APPTAINER: ("apptainer", "singularity"),
    PODMAN: ("podman",),
}
_USUAL_FOLDERS = (
    "~/.local/bin",
    "~/bin",
    "~/.pixi/bin",
    "~/miniforge3/bin",
    "~/mambaforge/bin",
    "~/miniconda3/bin",
    "~/anaconda3/bin",
    "/opt/conda/bin",
    "/usr/local/bin",
    "/usr/bin",
)


def find_tools(tool_folders: Iterable[str] | None, gpus: Sequence[Gpu] = ()) -> dict[str, str]:
    """Return the path of each tool that jobs can use on a host with these GPUs. This blocks."""
    tools = {
        tool: path
        for tool, path in installed_tools(tool_folders).items()
        if tool not in (APPTAINER, PODMAN) or problem_with(tool, path) is None
    }
    if PODMAN in tools and not podman_gpus.are_specified(gpus):
        tools[PODMAN_WITHOUT_GPUS] = tools.pop(PODMAN)
    return tools


def installed_tools(tool_folders: Iterable[str] | None) -> dict[str, str]:
    """Return the path of each tool that this machine has. It reads folders, so it may block.

    `tool_folders` is the host's setting of that name. If it is set, no other folder is searched.
    """
    if tool_folders is None:
        tool_folders = (*os.get_exec_path(), *_USUAL_FOLDERS)
    folders = (os.path.expanduser(folder) for folder in tool_folders)
    search_path = os.pathsep.join(filter(os.path.isabs, folders))
    found = {}
    for tool, programs in _PROGRAMS.items():
        paths = (shutil.which(program, path=search_path) for program in programs)
        if path := next(filter(None, paths), None):
            found[tool] = path
    return found


def installation_of(program: str) -> str:
    """Return what a tool must read in order to run: its conda environment, or just its file."""
    path = os.path.realpath(program)
    prefix = os.path.dirname(os.path.dirname(path))
    return prefix if os.path.isdir(f"{prefix}/conda-meta") else path
