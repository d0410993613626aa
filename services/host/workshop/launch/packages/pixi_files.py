"""Builds one environment of a pixi workspace, with pixi.

pixi keeps environments inside their workspace, and each job has a workspace of its own. So the
build runs in a **stand-in** for the workspace, in the shared folder: a copy of the manifest and the
lock, and for as long as pixi runs, links to everything else. pixi skips the local projects, since
each job gets its own. `pixi_run.py` lets a job's `pixi run` find the result.
"""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomli_w

from gpubus.home.requirements.pixi_files import (
    CONFIG,
    DEFAULT,
    ENVIRONMENT_VARIABLE,
    LOCK,
    Workspace,
)
from gpubus.home.requirements.record import LocalProject, Requirements
from gpubus.home.tables import parse_toml
from gpubus.home.texts import read_text
from gpubus.model.job_variables import Environment, with_additions
from gpubus.model.software import PIXI
from gpubus.services.host.workshop.launch.packages import pixi_run
from gpubus.services.host.workshop.launch.packages.builder import Request, digests_of
from gpubus.services.host.workshop.launch.packages.conda_prefix import PLATFORM, PrefixBuilder
from gpubus.services.host.workshop.launch.packages.installer import dependency_facts, shell_line
from gpubus.services.host.workshop.launch.packages.uv_pip import PipInstall

_STEERS_SOLVE = re.compile(r"CONDA_OVERRIDE_\w+")
_STEPS_UP = re.compile(r"(?:\.\./)*\.\.(?![.\w])")
_LOCKED_PATH = re.compile(r"^- (?:pypi|conda): (\.\.\S*)", re.MULTILINE)
# With hard links, write protection would reach the cache, and so would a job's writes.
_INSTALL = """\
unset PIXI_FROZEN PIXI_LOCKED PIXI_NO_INSTALL PIXI_IN_SHELL PIXI_PROJECT_MANIFEST PIXI_PROJECT_ROOT
export PIXI_CACHE_DIR={cache} PIXI_NO_HARD_LINKS=true
cp -a {draft} {shared}
cd {root}
{install} </dev/null || {{ {hint}; exit 1; }}
find {shared} -name .pixi -prune -o -type l -exec rm {{}} +
"""
_LOCK_HINT = "gpubus: if pixi.lock is not up to date, run `pixi lock` and submit again."


class PixiBuilder(PrefixBuilder):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._workspace = workspace = Workspace(request.file, request.cwd)
        name = workspace.choose(request.variables, list(map(os.fsdecode, request.launch.argv)))
        workspace.check(name, PLATFORM)
        self._environment = workspace.environment(name, PLATFORM)
        self.projects = list(self._environment.projects.values())
        self._deciding_tables = repr(_deciding_tables(workspace))
        # A path such as ../lib needs a stand-in for that many of the folders above.
        paths = " ".join([self._deciding_tables, *_LOCKED_PATH.findall(workspace.lock or "")])
        depth = max((steps.count("..") for steps in _STEPS_UP.findall(paths)), default=0)
        self._last_folders = Path(workspace.root).parts[1:][-depth:] if depth else ()

    def facts(self) -> Iterator[bytes]:
        workspace = self._workspace
        yield repr((PIXI, self._environment.name, self._last_folders)).encode()
        yield self._deciding_tables.encode()
        yield (workspace.lock or "").encode()
        yield from self.settings_facts(_STEERS_SOLVE)
        yield from digests_of([f"{workspace.root}/{CONFIG}", *self._environment.archives])
        yield from dependency_facts([x for x in self.projects if not self._is_the_manifests(x)])

    def prefix(self, shared: Path) -> Path:
        return self._stand_in(shared) / ".pixi/envs" / self._environment.name

    def build_script(self, shared: Path) -> str:
        workspace = self._workspace
        draft = self.request.scratch / "stand-in"
        self._write_stand_in(draft)
        manifest = os.path.basename(workspace.path)
        install = [self.required_program(PIXI), "install", "--manifest-path", manifest]
        install += ["--environment", self._environment.name]
        install += [f"--skip={name}" for name in self._environment.projects]
        if workspace.lock:
            install.append("--locked")
        commands = _INSTALL.format(
            cache=shell_line(self.request.cache / "pixi"),
            draft=shell_line(draft),
            shared=shell_line(shared),
            root=shell_line(self._stand_in(shared)),
            install=shell_line(*install),
            hint=shell_line("echo", _LOCK_HINT) if workspace.lock else ":",
        )
        # pixi may build a project's metadata, which needs the same care as in any other build.
        return self.tool_script(shared, self.uv_script() + commands) + self.protection_script(
            shared
        )

    def uv_script(self) -> str:
        options = self._environment.pip_options
        wanted = Requirements(files=[], projects=self.projects, options=options)
        return PipInstall(self.request, wanted).uv_script()

    def job_script(self, shared: Path) -> str:
        environment = self._environment
        hooks = self.packages_hooks(shared)
        for script in filter(os.path.isfile, environment.scripts):  # pixi passes over the rest too.
            if script.endswith((".sh", ".bash")):
                hooks += f"{shell_line('.', script)}\n"
        lines = [_export_line(name, value) for name, value in environment.variables.items()]
        if lines:
            hooks += f"{shell_line('.', self.request.write_scratch('activation.sh', lines))}\n"
        return self.as_activation(hooks)

    def activated(self, env: Environment, folder: Path) -> Environment:
        workspace = self._workspace
        name = self._environment.name
        variables = {
            "PIXI_PROJECT_ROOT": workspace.root,
            "PIXI_PROJECT_MANIFEST": workspace.path,
            "PIXI_PROJECT_NAME": workspace.name,
            "PIXI_PROJECT_VERSION": workspace.version,
            "CONDA_DEFAULT_ENV": workspace.name if name == DEFAULT else f"{workspace.name}:{name}",
        }
        env = self.in_prefix(env, folder, variables)
        additions = {ENVIRONMENT_VARIABLE.encode(): os.fsencode(name)}
        if pixi := self.program(PIXI):
            command = pixi_run.write_command(
                self.request.scratch / "pixi",
                pixi=pixi,
                workspace=workspace,
                environment=self._environment,
                variables=variables | {"CONDA_PREFIX": str(self.prefix(folder))},
            )
            additions |= {b"PATH": bytes(command.parent), b"PIXI_EXE": bytes(command)}
        return with_additions(env, additions)

    def _is_the_manifests(self, project: LocalProject) -> bool:
        """Return whether the manifest alone says what the project depends on."""
        workspace = self._workspace
        dynamic = str(workspace.document.get("project", {}).get("dynamic", ""))
        is_own = workspace.is_pyproject and project.folder == workspace.root
        return is_own and "dependencies" not in dynamic

    def _stand_in(self, top: Path) -> Path:
        return top.joinpath("workspace", *self._last_folders)

    def _write_stand_in(self, top: Path) -> None:
        """The copies are clean text, since pixi rejects a lock that has a byte-order mark."""
        workspace = self._workspace
        root = self._stand_in(top)
        (root / ".pixi").mkdir(parents=True)
        (root / os.path.basename(workspace.path)).write_text(workspace.text, "utf-8")
        if workspace.lock:
            (root / LOCK).write_text(workspace.lock, "utf-8")
        config = Path(workspace.root, CONFIG)
        settings = parse_toml(read_text(config), config, keep_case=True) if config.exists() else {}
        (root / CONFIG).write_text(tomli_w.dumps(settings | pixi_run.OWN_SETTINGS), "utf-8")
        self._link_the_rest(top / "workspace")

    def _link_the_rest(self, top: Path) -> None:
        """Link to what the stand-in lacks. pixi takes a link to a local package for another one."""
        root = Path(self._workspace.root)
        real_top = (root, *root.parents)[len(self._last_folders)]
        archives = [Path(each) for each in self._environment.archives]
        wanted = [root, *(Path(each.folder) for each in self.projects)]
        wanted += [archive.parent for archive in archives]
        with_parents = {each for folder in wanted for each in (folder, *folder.parents)}
        stand_ins = {
            real: top / real.relative_to(real_top)
            for real in with_parents
            if real.is_relative_to(real_top)
        }
        for folder in stand_ins.values():
            folder.mkdir(parents=True, exist_ok=True)
        for archive in archives:
            if archive.parent in stand_ins:
                shutil.copyfile(archive, stand_ins[archive.parent] / archive.name)
        for real, folder in stand_ins.items():
            for name in set(os.listdir(real)) - set(os.listdir(folder)):
                (folder / name).symlink_to(real / name)


def _deciding_tables(workspace: Workspace) -> list[object]:
    """Return the parts of a manifest that bear on what is installed."""
    tables: list[object] = [_without_commands(workspace.pixi_tables())]
    if workspace.is_pyproject:
        project = workspace.document.get("project", {})
        keys = ("name", "requires-python", "dependencies", "optional-dependencies")
        tables += [*map(project.get, keys), workspace.document.get("dependency-groups")]
    return tables


def _without_commands(table: dict[str, Any]) -> dict[str, Any]:
    """Return a manifest, a feature or a target without its tasks and its activation."""
    kept = {key: value for key, value in table.items() if key not in ("tasks", "activation")}
    for group in {"feature", "target"} & kept.keys():
        kept[group] = {name: _without_commands(each) for name, each in kept[group].items()}
    return kept


def _export_line(name: str, value: str) -> str:
    """Return the command that sets a variable. As in pixi, the shell expands a value with a $."""
    if "$" not in value:
        return shell_line("export", f"{name}={value}")
    quoted = re.sub(r'(["\\])', r"\\\1", value)
    return f'export {shell_line(name)}="{quoted}"'
