"""Builds a virtual environment from a requirements file in pip's format."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from gpubus.home.requirements.pip_files import read_pip_file
from gpubus.model.job_variables import Environment
from gpubus.services.host.workshop.launch.environments import host_python
from gpubus.services.host.workshop.launch.packages.builder import Builder, Request, in_venv
from gpubus.services.host.workshop.launch.packages.installer import seed_script, shell_line
from gpubus.services.host.workshop.launch.packages.uv_pip import PipInstall


class PipFileBuilder(Builder):
    """The environment has the host's Python, and the pip that `python -m venv` would give it."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        found = read_pip_file(request.file, request.cwd, request.variables)
        self.projects = found.projects
        self._install = PipInstall(request, found)

    def facts(self) -> Iterator[bytes]:
        yield os.fsencode(f"{host_python()} {sys.version}")
        yield from self._install.facts()

    def build_script(self, shared: Path) -> str:
        python = shared / "bin/python"
        return (
            f"{shell_line(host_python(), '-m', 'venv', '--without-pip', shared)}\n"
            f'export VIRTUAL_ENV={shell_line(shared)} PATH={shell_line(shared / "bin")}:"$PATH"\n'
            + self._install.uv_script()
            + seed_script(python, with_setuptools=True)
            + self._install.script(python)
        )

    def uv_script(self) -> str:
        return self._install.uv_script()

    def can_be_copied(self) -> bool:
        return True

    def activated(self, env: Environment, folder: Path) -> Environment:
        return in_venv(env, folder)
