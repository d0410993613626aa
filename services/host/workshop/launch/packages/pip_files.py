"""Builds a virtual environment from a requirements file in pip's format."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from gpubus.home.requirements.pip_files import read_pip_file
from gpubus.home.requirements.record import ARCHIVES
from gpubus.model.job_variables import Environment, with_additions
from gpubus.services.host.workshop.launch.environments import fill_script, host_python
from gpubus.services.host.workshop.launch.packages.builder import Builder, digests_of

# pip's own settings, and the variables that commonly steer the build of a source package.
_STEERS_INSTALL = re.compile(
    rb"PIP_.*|CC|CXX|C(XX|PP)?FLAGS|LDFLAGS|CMAKE_ARGS|CUDA_HOME|CUDA_PATH|FORCE_CUDA"
    rb"|TORCH_CUDA_ARCH_LIST|DS_BUILD_.*|HOROVOD_.*|FLASH_ATTENTION_.*"
)
_INSTALL = """\
export VIRTUAL_ENV={venv} PATH={venv}/bin:{path}
PATH={path} {python} -m venv {venv}
{venv}/bin/python -m pip install --no-input --disable-pip-version-check -r {file}
cd {venv}/lib/python*/site-packages
mkdir -p __pycache__
"""


class PipFileBuilder(Builder):
    def facts(self) -> Iterator[bytes]:
        yield os.fsencode(f"{host_python()} {sys.version}")
        variables = self.request.variables
        cwd = self.request.cwd
        found = read_pip_file(self.request.file, cwd, variables)
        named_by_pip = (
            variables.get("PIP_CONSTRAINT", "") + " " + variables.get("PIP_REQUIREMENT", "")
        )
        other_files = [*named_by_pip.split(), *_pip_config_files(variables)]
        yield from digests_of([*found.files, *(os.path.join(cwd, name) for name in other_files)])
        for folder in (*found.link_folders, *variables.get("PIP_FIND_LINKS", "").split()):
            yield from _archives_in(os.path.join(cwd, folder.removeprefix("file://")))
        for name, value in sorted(self.request.launch.env.items()):
            if os.fsdecode(name) in found.variables or _STEERS_INSTALL.fullmatch(name):
                yield name + b"=" + value

    def build_script(self, shared: Path) -> str:
        launch = self.request.launch
        path = launch.env.get(b"PATH", os.fsencode(os.defpath))
        return fill_script(
            _INSTALL, launch, venv=shared, path=path, python=host_python(), file=self.request.file
        )

    def can_be_copied(self) -> bool:
        return True

    def activated(self, env: Environment, folder: Path) -> Environment:
        env = {name: value for name, value in env.items() if name != b"PYTHONHOME"}
        return with_additions(env, {b"VIRTUAL_ENV": bytes(folder), b"PATH": bytes(folder / "bin")})


def _pip_config_files(variables: dict[str, str]) -> list[str]:
    home = variables.get("HOME", "/")
    config_home = variables.get("XDG_CONFIG_HOME") or f"{home}/.config"
    return [
        "/etc/xdg/pip/pip.conf",
        "/etc/pip.conf",
        f"{home}/.pip/pip.conf",
        f"{config_home}/pip/pip.conf",
        *filter(None, [variables.get("PIP_CONFIG_FILE")]),
    ]


def _archives_in(folder: str) -> Iterator[bytes]:
    """Describe the packages in a `--find-links` folder, which may be too large to read."""
    with contextlib.suppress(OSError):
        for name in sorted(name for name in os.listdir(folder) if name.endswith(ARCHIVES)):
            status = os.stat(os.path.join(folder, name))
            yield os.fsencode(f"{name} {status.st_size} {status.st_mtime_ns}")
