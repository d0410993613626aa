"""Builds the environment of a pyproject.toml or a uv.lock, with `uv sync`."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from gpubus.home.requirements.uv_projects import Selection, UvProject
from gpubus.model.job_variables import Environment, with_additions
from gpubus.services.host.workshop.launch.environments import host_python
from gpubus.services.host.workshop.launch.packages import installer
from gpubus.services.host.workshop.launch.packages.builder import (
    Builder,
    Request,
    digests_of,
    in_venv,
)
from gpubus.services.host.workshop.launch.packages.installer import shell_line
from gpubus.services.host.workshop.launch.packages.pip_settings import (
    UV_INDEX_VARIABLES,
    PipSettings,
)
from gpubus.services.host.workshop.launch.packages.uv_program import uv_for
from gpubus.services.host.workshop.launch.packages.uv_run import may_choose_parts, read_uv_run

_INDEX_KEYS = ("index-url", "extra-index-url", "find-links", "no-index")
_IF_STALE = (
    "gpubus: if uv finds the lock out of date only because this host has other settings than the "
    "machine that wrote it, add --env UV_FROZEN=1"
)


class UvProjectBuilder(Builder):
    """The environment is what `uv sync` makes, less the local folders, and with a pip."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._project = UvProject(request.file, request.cwd)
        self._found = self._project.requirements()
        self._run = read_uv_run(request.launch.argv)
        self._by_name = self._project.projects(self._run.selection if self._run else Selection())
        is_free_to_choose = request.is_interactive or may_choose_parts(request.launch)
        self._needs_a_sync = is_free_to_choose and not self._run
        self._pip = PipSettings(request.variables, request.cwd)
        self.projects = list(self._by_name.values())

    def facts(self) -> Iterator[bytes]:
        project = self._project
        member = os.path.relpath(project.own.folder, project.root.folder)
        uv = uv_for(self.request.environments)
        yield os.fsencode(f"{uv} {host_python()} {sys.version} {member} {self._sync_options()}")
        # Sorted, so that the pyproject.toml and the uv.lock of one project name one environment.
        yield from digests_of([*sorted(self._found.files), *self._settings_files()])
        yield from installer.dependency_facts(self._found.projects)
        yield from installer.setting_facts(self.request, self._pip, self._found.link_folders)

    def build_script(self, shared: Path) -> str:
        project = self._project
        sync = shell_line("uv", "sync", *self._sync_options())
        if project.lock:
            # Another index than the lock's would make uv call the lock stale.
            script = self._setup_script(self._pip.network_variables())
            script += f"{shell_line('cd', project.own.folder)}\n"
            sync += f" || {{ {shell_line('echo', _IF_STALE)}; exit 1; }}"
        else:
            script = self.uv_script() + f"{shell_line('cd', self._stand_in())}\n"
            sync += " $uv_flags"
        python = shared / "bin/python"
        own_uv = shell_line(uv_for(self.request.environments), shared / "bin/uv")
        return f"""\
{script}unset VIRTUAL_ENV UV_FROZEN UV_LOCKED
export UV_PROJECT_ENVIRONMENT={shell_line(shared)}
(PATH={shell_line(_hosts_python_folder())}:"$PATH"; {sync})
if [ ! -e {shell_line(shared / "bin/pip")} ]; then
{installer.seed_script(python, with_setuptools=False)}fi
[ -e {shell_line(shared / "bin/uv")} ] || ln -s {own_uv}
"""

    def uv_script(self) -> str:
        variables = self._pip.network_variables()
        flags = ""
        indexes = self._project.root.get(list, "tool", "uv", "index")
        has_default = any(isinstance(each, dict) and each.get("default") for each in indexes)
        if not (has_default or self._has_index_settings()):
            of_pip = self._pip.index_variables()
            if indexes:  # The project's own go first, and pip's only stands in for PyPI.
                of_pip = {k: v for k, v in of_pip.items() if k == "UV_DEFAULT_INDEX"}
            elif self._pip.is_on("no-index"):
                flags = "--no-index"
            variables |= of_pip
        script = self._setup_script(variables)
        return f"{script}export uv_flags={flags}\n{shell_line('cd', self._project.root.folder)}\n"

    def can_be_copied(self) -> bool:
        return True

    def command(self) -> list[bytes]:
        return self._run.command if self._run else super().command()

    def activated(self, env: Environment, folder: Path) -> Environment:
        env = with_additions(in_venv(env, folder), {b"UV_PROJECT_ENVIRONMENT": bytes(folder)})
        # A `uv run` that syncs would build the project again, since the files are new to it.
        return env if self._needs_a_sync else self.read_only(env)

    def read_only(self, env: Environment) -> Environment:
        return env if b"UV_NO_SYNC" in env else with_additions(env, {b"UV_NO_SYNC": b"1"})

    def _setup_script(self, of_pip: dict[str, str]) -> str:
        """Return the commands that set uv up. Its own variables go before those made from pip's."""
        own = self.request.variables
        variables = {name: own.get(name, value) for name, value in of_pip.items()}
        variables |= installer.version_variables(self.request, self._found.projects)
        return installer.setup_script(self.request, variables)

    def _sync_options(self) -> list[str]:
        options = [f"--no-install-package={name}" for name in sorted(self._by_name)]
        if self._project.lock:
            is_frozen = self.request.variables.get("UV_FROZEN", "").lower() in ("1", "true")
            is_frozen = is_frozen or bool(self._run and self._run.is_frozen)
            options.append("--frozen" if is_frozen else "--locked")
        return options + (self._run.options if self._run else [])

    def _settings_files(self) -> list[str]:
        env = self.request.variables
        own_folder = env.get("XDG_CONFIG_HOME") or f"{env.get('HOME', '')}/.config"
        return [f"{folder}/uv/uv.toml" for folder in (own_folder, "/etc/xdg", "/etc")]

    def _has_index_settings(self) -> bool:
        """Return whether uv has been told where to look, other than by [[tool.uv.index]]."""
        names = (*UV_INDEX_VARIABLES, "UV_FIND_LINKS", "UV_CONFIG_FILE")
        files = filter(None, [self._project.settings_file(), *self._settings_files()])
        return (
            any(self.request.variables.get(name) for name in names)
            or any(self._project.root.has("tool", "uv", key) for key in _INDEX_KEYS)
            or any(map(_names_an_index, files))
        )

    def _stand_in(self) -> Path:
        """Return a folder of links that stands in for the project's, for uv to write a lock in.

        The folders above it are made in the same way, so that paths such as ../lib still hold.
        """
        project = self._project
        paths = [*self._found.files, *(each.folder for each in self._found.projects)]
        paths += filter(os.path.isdir, self._found.link_folders)
        top = Path(os.path.commonpath([project.root.folder, *map(os.path.normpath, paths)]))
        own = Path(project.own.folder)
        stand_in = self.request.scratch / "project"
        (stand_in / own.relative_to(top)).mkdir(parents=True)
        for folder in (each for each in (own, *own.parents) if each.is_relative_to(top)):
            if folder.is_relative_to(project.root.folder):
                wanted = list(folder.iterdir())
            else:  # The job may not be allowed to list this one.
                inside = (Path(os.path.normpath(path)) for path in paths)
                parts = (x.relative_to(folder).parts for x in inside if x.is_relative_to(folder))
                wanted = [folder / each[0] for each in parts if each]
            for entry in wanted:
                if not os.path.lexists(link := stand_in / entry.relative_to(top)):
                    link.symlink_to(entry)
        return stand_in / own.relative_to(top)


def _hosts_python_folder() -> str:
    """Return where uv should look first for a Python. It passes over a virtual environment's."""
    python = host_python()
    return os.path.dirname(os.path.realpath(python)) if os.path.isabs(python) else "/usr/bin"


def _names_an_index(settings_file: str) -> bool:
    try:
        text = Path(settings_file).read_bytes()
    except OSError:
        return False
    return b"index" in text or b"find-links" in text
