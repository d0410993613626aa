"""Builds the environment of a conda file, with micromamba, mamba or conda."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from gpubus.home.requirements.conda_files import EXPLICIT, read_conda_file
from gpubus.model.errors import GpubusError
from gpubus.model.job_variables import Environment
from gpubus.model.software import CONDA
from gpubus.services.host.workshop.launch.packages.builder import Request, digests_of
from gpubus.services.host.workshop.launch.packages.conda_prefix import PLATFORM, PrefixBuilder
from gpubus.services.host.workshop.launch.packages.installer import shell_line
from gpubus.services.host.workshop.launch.packages.uv_pip import PipInstall

_STEERS_SOLVE = re.compile(r"CONDA_OVERRIDE_\w+|(CONDA|MAMBA)_(CHANNEL\w*|PINNED_PACKAGES|SUBDIR)")
_SETTINGS_FILES = (".condarc", ".mambarc", ".conda/.condarc", ".config/conda/.condarc")
_NAMES_PIP = re.compile(r"(.+::)?pip\b(?![-_.]).*")
_PINS_A_BUILD = re.compile(r"[^=<>]+=[^=<>]+=\w+")
_LINUX_PLATFORM = re.compile(r"/(linux-\w+)/[^/]+$")
_EXPORT_HINT = (
    "gpubus: the file names exact builds, which exist only for the system that wrote it. "
    "`conda env export --from-history` writes a file that suits any system."
)


class CondaBuilder(PrefixBuilder):
    """The tool installs the file's own packages. The `pip:` section then goes on top of those."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._file = read_conda_file(request.file, request.cwd, request.variables)
        self._beside = os.path.dirname(self._file.path)
        self._pip = PipInstall(request, self._file.pip, self._beside)
        self.projects = self._file.pip.projects

    def facts(self) -> Iterator[bytes]:
        file = self._file
        yield repr((CONDA, file.channels, file.packages, file.pip_lines)).encode()
        yield from self.settings_facts(_STEERS_SOLVE)
        variables = self.request.variables
        settings = [os.path.join(variables.get("HOME", "/"), name) for name in _SETTINGS_FILES]
        yield from digests_of([*settings, *(variables.get(x, "") for x in ("CONDARC", "MAMBARC"))])
        if file.pip_lines:
            yield from self._pip.facts()

    def prefix(self, shared: Path) -> Path:
        return shared / "env"

    def build_script(self, shared: Path) -> str:
        script = f"{shell_line('mkdir', shared)}\n"
        script += self.tool_script(shared, self._create_script(shared))
        if self._file.pip_lines:
            # A package's source may need the compilers that the hooks set up.
            script += f"unset PIP_USER PYTHONUSERBASE\nset +e\n{self.job_script(shared)}set -e\n"
            script += self._pip.uv_script()
            script += self._pip.script_over_installed(self.prefix(shared) / "bin/python")
        return script + self.protection_script(shared)

    def uv_script(self) -> str:
        return self._pip.uv_script()

    def job_script(self, shared: Path) -> str:
        return self.as_activation(self.packages_hooks(shared))

    def activated(self, env: Environment, folder: Path) -> Environment:
        return self.in_prefix(env, folder, self._file.variables)

    def _create_script(self, shared: Path) -> str:
        """Return the commands that have the tool make the prefix."""
        file = self._file
        # With hard links, write protection would reach the cache, and so would a job's writes.
        variables = {"CONDA_ALWAYS_COPY": "true", "MAMBA_ALWAYS_COPY": "true"}
        variables["CONDA_PKGS_DIRS"] = str(self.request.cache / "conda")
        command = [
            self.required_program(CONDA),
            "create",
            "--yes",
            f"--prefix={self.prefix(shared)}",
        ]
        if os.path.basename(command[0]) == "conda":  # It would fill the log with its spinner.
            command.append("--quiet")
        channels = [channel for channel in file.channels if channel != "nodefaults"]
        if channels and "nodefaults" in file.channels:
            command += ["--override-channels", *(f"--channel={each}" for each in channels)]
        elif channels:  # An address may hold a token, and any account can see a command's words.
            variables["CONDA_CHANNELS"] = ",".join(channels)
        if file.is_explicit:
            self._check_platform()
            command += [
                "--file",
                self.request.write_scratch("conda.txt", [EXPLICIT, *file.packages]),
            ]
        else:
            lacks_pip = file.pip_lines and not any(map(_NAMES_PIP.fullmatch, file.packages))
            command += [*file.packages, "pip"] if lacks_pip else file.packages
        lines = [shell_line("export", f"{name}={value}") for name, value in variables.items()]
        lines += [shell_line("cd", self._beside), f"{shell_line(*command)} </dev/null"]
        if any(map(_PINS_A_BUILD.fullmatch, file.packages)):
            lines[-1] += f" || {{ {shell_line('echo', _EXPORT_HINT)}; exit 1; }}"
        return f"{shell_line('.', self.request.write_scratch('conda.sh', lines))}\n"

    def _check_platform(self) -> None:
        """The tools install an explicit list even if its programs cannot run here."""
        for address in self._file.packages:
            if (match := _LINUX_PLATFORM.search(address)) and match[1] != PLATFORM:
                raise GpubusError(
                    f"its list of conda packages is for {match[1]}, and this host is {PLATFORM}. "
                    "Choose another host with --host, or give an environment.yml."
                )
