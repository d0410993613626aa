"""Reads a pixi workspace: its manifest, which is `pixi.toml` or `pyproject.toml`, and its lock.

A workspace has one or more environments, and each is made of features. A feature has tables of
dependencies, tasks and activation, and may have more of them for some platforms, its targets.
pixi itself solves and installs. gpubus reads only what differs from job to job, and what it can
check at submit.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from gpubus.home.requirements.record import (
    MAX_LOCK_BYTES,
    LocalProject,
    Requirements,
    is_a_project,
    normal_name,
)
from gpubus.home.tables import parse_toml
from gpubus.home.texts import errors_in, read_utf8, with_unix_line_ends
from gpubus.model.errors import InputError

LOCK = "pixi.lock"
CONFIG = ".pixi/config.toml"
DEFAULT = "default"
ENVIRONMENT_VARIABLE = "PIXI_ENVIRONMENT_NAME"
USUAL_PLATFORM = "linux-64"

_RUN_OPTIONS_WITH_A_VALUE = ("-e", "--environment", "-m", "--manifest-path", "--color")
_LOCKED_CONDA_PACKAGE = re.compile(r"^ +- conda: \S*/([^/\s]+)-[^-\s]+-[^-\s]+$", re.MULTILINE)
_UPDATE_LOCK = "Run `pixi lock`, and submit again."


class Activation(msgspec.Struct):
    scripts: list[str] | None = None
    env: dict[str, str] = {}


class _PypiOptions(msgspec.Struct, rename="kebab"):
    index_url: str = ""
    extra_index_urls: list[str] = []
    find_links: list[dict[str, str]] = []


class _Tables(msgspec.Struct, rename="kebab"):
    dependencies: dict[str, str | dict[str, Any]] = {}
    pypi_dependencies: dict[str, str | dict[str, Any]] = {}
    tasks: dict[str, Any] = {}
    activation: Activation = msgspec.field(default_factory=Activation)


class _Feature(_Tables, rename="kebab"):
    platforms: list[str | dict[str, Any]] | None = None
    target: dict[str, _Tables] = {}
    pypi_options: _PypiOptions | None = None

    def tables_for(self, platform: str) -> list[_Tables]:
        """Return the tables that apply on a Linux platform. An earlier one overrides a later."""
        selectors = (platform, "linux", "unix")
        return [*(self.target[name] for name in reversed(self.target) if name in selectors), self]


class _EnvironmentTable(_Feature, rename="kebab"):
    features: list[str] = []
    no_default_feature: bool = False


class _WorkspaceTable(msgspec.Struct, rename="kebab"):
    pypi_options: _PypiOptions | None = None
    name: str = ""
    version: str = ""
    platforms: list[str | dict[str, Any]] = []


class _Manifest(_Feature):
    workspace: _WorkspaceTable | None = None
    project: _WorkspaceTable | None = None  # The older name of `workspace`.
    feature: dict[str, _Feature] = {}
    environments: dict[str, list[str] | _EnvironmentTable] = {}


class PixiEnvironment(NamedTuple):
    """One of a workspace's environments, on one platform."""

    name: str
    tasks: dict[str, Any]
    scripts: list[str]  # The activation scripts, as absolute paths.
    variables: dict[str, str]  # Those of activation. A value may mention other variables.
    projects: dict[str, LocalProject]  # By the name of the package.
    archives: list[str]  # The local wheels and conda packages.
    pip_options: list[tuple[str, str]]  # Where to find what the projects need for their builds.


class Workspace:
    """A manifest, and the lock beside it if there is one."""

    def __init__(self, path: str, cwd: str) -> None:
        """Read the workspace of a manifest or of a lock, or raise InputError."""
        path = os.path.normpath(os.path.join(cwd, path))
        self.root = os.path.dirname(path)
        self.lock_path = os.path.join(self.root, LOCK)
        self._lock_name = os.path.relpath(self.lock_path, cwd)
        self.lock = None
        if path == self.lock_path or os.path.exists(self.lock_path):
            self.lock = with_unix_line_ends(
                read_utf8(self.lock_path, self._lock_name, MAX_LOCK_BYTES)
            )
            with errors_in(self._lock_name):
                _check_lock(self.lock)
        self.path = self._manifest_beside_lock() if path == self.lock_path else path
        self._file_name = os.path.relpath(self.path, cwd)
        self.text = with_unix_line_ends(read_utf8(self.path, self._file_name))
        self.document = parse_toml(self.text, Path(self._file_name), keep_case=True)
        self.is_pyproject = os.path.basename(self.path) == "pyproject.toml"
        with errors_in(self._file_name):
            self._manifest, self._table = _checked(self.pixi_tables())
        python_project = self.document.get("project", {}) if self.is_pyproject else {}
        self.name = str(self._table.name or python_project.get("name", "workspace"))
        self.version = str(self._table.version or python_project.get("version", ""))
        self.environment_names = list(dict.fromkeys([DEFAULT, *self._manifest.environments]))

    def pixi_tables(self) -> dict[str, Any]:
        tables: dict[str, Any] = (
            self.document.get("tool", {}).get("pixi", {}) if self.is_pyproject else self.document
        )
        return tables

    def named_by(self, env: Mapping[str, str]) -> str | None:
        """Return the environment that these variables ask for, unless it is the default one."""
        name = env.get(ENVIRONMENT_VARIABLE) or DEFAULT
        # The shell of another workspace sets both variables, and says nothing about this one.
        is_foreign = "PIXI_PROJECT_ROOT" in env and name not in self.environment_names
        return None if name == DEFAULT or is_foreign else name

    def choose(self, env: Mapping[str, str], argv: Sequence[str]) -> str:
        """Return the name of the environment for a job with these variables and this command."""
        asked, task = _pixi_run_arguments(argv)
        asked = asked or self.named_by(env)
        if asked and asked not in self.environment_names:
            raise InputError(
                f"{self._file_name} has no environment {asked!r}.\n"
                f"Choose one of these: {', '.join(self.environment_names)}."
            )
        return asked or self._environment_of_task(task)

    def check(self, name: str, platform: str | None = None) -> None:
        """Refuse an environment that cannot be built for the platform, or by default for Linux."""
        platforms = self._platforms_of(name)
        linux = sorted(each for each in platforms if each.startswith("linux-"))
        platform = platform or (linux[0] if linux else USUAL_PLATFORM)
        if platform not in platforms:
            raise InputError(
                f"the environment {name!r} of {self._file_name} is not for {platform}, but for "
                f"{', '.join(platforms) or 'no platform'}.\n"
                f"Run `pixi workspace platform add {platform}`, and submit again."
            )
        features = self._features_of(name)
        self._check_lock_has(name, [x for each in features for x in each.tables_for(platform)])

    def environment(self, name: str, platform: str) -> PixiEnvironment:
        by_feature = [feature.tables_for(platform) for feature in self._features_of(name)]
        tables = [table for each in by_feature for table in each]
        projects, archives = self._local_packages(tables)
        return PixiEnvironment(
            name=name,
            tasks=_merged([table.tasks for table in tables]),
            scripts=[self._path(script) for each in by_feature for script in _scripts_of(each)],
            variables=_merged([table.activation.env for table in tables]),
            projects=projects,
            archives=archives,
            pip_options=list(self._pip_options(name)),
        )

    def files(self) -> list[str]:
        """Return the manifest, and then every file that any of the environments may need."""
        named = [self.lock_path, self._path(CONFIG)]
        for table in self._all_tables():
            named += map(self._path, table.activation.scripts or ())
            named += (self._path(entry["path"]) for _, entry in _path_entries(table))
        return list(dict.fromkeys([self.path, *filter(os.path.isfile, named)]))

    def archives_on_hosts(self) -> set[str]:
        """Return the packages' files that the manifest names by their full paths."""
        paths = (entry["path"] for each in self._all_tables() for _, entry in _path_entries(each))
        return {self._path(path) for path in paths if os.path.isabs(path) and os.path.isfile(path)}

    def _all_tables(self) -> Iterator[_Tables]:
        for name in self.environment_names:
            for feature in self._features_of(name):
                yield from (feature, *feature.target.values())

    def _manifest_beside_lock(self) -> str:
        for name in ("pixi.toml", "pyproject.toml"):
            if os.path.isfile(path := self._path(name)):
                return path
        raise InputError(
            f"{self._lock_name} has no pixi.toml or pyproject.toml beside it.\n"
            "pixi needs both the manifest and the lock."
        )

    def _path(self, relative: str) -> str:
        return os.path.normpath(os.path.join(self.root, relative))

    def _features_of(self, name: str) -> list[_Feature]:
        """Return an environment's features. An earlier one overrides a later."""
        table = self._manifest.environments.get(name, [])
        if isinstance(table, list):
            table = _EnvironmentTable(features=table)
        # In a pyproject.toml, an extra or a dependency group is a feature that needs no table.
        named = [self._manifest.feature.get(each, _Feature()) for each in table.features]
        return [table, *named] if table.no_default_feature else [table, *named, self._manifest]

    def _pip_options(self, name: str) -> Iterator[tuple[str, str]]:
        """Yield an environment's `pypi-options` by pip's names. A later one overrides."""
        of_features = [feature.pypi_options for feature in reversed(self._features_of(name))]
        for options in filter(None, [self._table.pypi_options, *of_features]):
            if options.index_url:
                yield "index-url", options.index_url
            yield from (("extra-index-url", url) for url in options.extra_index_urls)
            for link in options.find_links:
                yield "find-links", link.get("url") or self._path(link.get("path", "."))

    def _platforms_of(self, name: str) -> list[str]:
        """Return the platforms that all of an environment's features are for."""
        platform_by_name = {}
        for entry in self._table.platforms:  # A table names a platform with its own CUDA or libc.
            platform = entry if isinstance(entry, str) else str(entry.get("platform", ""))
            platform_by_name[platform if isinstance(entry, str) else entry.get("name")] = platform
        lists = [
            [platform_by_name.get(str(each), str(each)) for each in feature.platforms]
            for feature in self._features_of(name)
            if feature.platforms is not None
        ]
        first, *others = lists or [list(platform_by_name.values())]
        return [each for each in first if all(each in other for other in others)]

    def _environment_of_task(self, task: str | None) -> str:
        """Return the environment in which pixi would run a task that is given no environment."""
        having = []
        for name in self.environment_names:
            features = self._features_of(name)
            tables = [table for each in features for table in (*each.target.values(), each)]
            if definition := _merged([table.tasks for table in tables]).get(task or ""):
                own = definition.get("default-environment") if isinstance(definition, dict) else ""
                having.append(own if own in self.environment_names else name)
        if not having or having[0] == DEFAULT or len(set(having)) == 1:
            return having[0] if having else DEFAULT
        raise InputError(
            f"the task {task!r} is in several environments: {', '.join(having)}.\n"
            f"Choose one, as in: pixi run -e {having[0]} {task}"
        )

    def _check_lock_has(self, name: str, tables: list[_Tables]) -> None:
        """Refuse a lock that plainly lacks something. pixi makes the full check when it builds."""
        if self.lock is None:
            return
        stale = f"{self._lock_name} is older than {self._file_name}: it lacks"
        title = re.search(rf"^  ['\"]?{re.escape(name)}['\"]?:", self.lock, re.MULTILINE)
        if not title:
            raise InputError(f"{stale} the environment {name!r}.\n{_UPDATE_LOCK}")
        rest = self.lock[title.end() :]
        section = re.split(r"\n {0,2}\S", rest, maxsplit=1)[0]
        locked = set(_LOCKED_CONDA_PACKAGE.findall(section))
        for table in tables:
            for package, wanted in table.dependencies.items():
                is_virtual = package.startswith("__")
                if isinstance(wanted, str) and not is_virtual and package.lower() not in locked:
                    raise InputError(f"{stale} {package}.\n{_UPDATE_LOCK}")

    def _local_packages(self, tables: list[_Tables]) -> tuple[dict[str, LocalProject], list[str]]:
        """Return the projects and the archives that these tables name, or that those need."""
        projects: dict[str, LocalProject] = {}
        archives = []
        entries = [(self.root, *entry) for table in tables for entry in _path_entries(table)]
        for beside, package, entry in entries:  # The list grows as projects name others.
            path = os.path.normpath(os.path.join(beside, entry["path"]))
            where = f"{self._file_name}, {package}"
            if os.path.isfile(path):
                archives.append(path)
            elif not is_a_project(path):
                raise InputError(
                    f"{where}: {entry['path']} is neither a package's file nor a folder with a "
                    "pyproject.toml or a setup.py.\n"
                    "Correct the path, or build that code with --setup."
                )
            elif package not in projects:
                projects[package] = LocalProject(
                    folder=path,
                    is_editable=bool(entry.get("editable")),
                    where=where,
                    is_named_by_full_path=os.path.isabs(entry["path"]),
                )
                if path != self.root:  # pixi ignores the sources of the workspace's own project.
                    entries += [(path, *source) for source in _path_sources_of(path)]
        return projects, archives


def read_pixi_file(path: str, cwd: str) -> Requirements:
    """Return the files of a workspace, and the projects of its default environment."""
    workspace = Workspace(path, cwd)
    projects = workspace.environment(DEFAULT, USUAL_PLATFORM).projects
    return Requirements(
        files=workspace.files(),
        projects=list(projects.values()),
        archives_on_hosts=workspace.archives_on_hosts(),
    )


def _checked(tables: object) -> tuple[_Manifest, _WorkspaceTable]:
    try:
        manifest = msgspec.convert(tables, _Manifest)
    except msgspec.ValidationError as error:
        problem = str(error).replace("`$.", "`").replace("`object", "`table")
        raise InputError(f"{problem}.\n`pixi lock` shows the line.") from None
    if table := manifest.workspace or manifest.project:
        return manifest, table
    raise InputError("it has no pixi workspace.\n`pixi init` adds one.")


def _check_lock(text: str) -> None:
    """A lock may have megabytes, so it is searched and not parsed. Its layout is fixed."""
    if re.search(r"^(<{7}|>{7}) ", text, re.MULTILINE):
        raise InputError(f"it has a conflict from a merge.\nDelete it. {_UPDATE_LOCK}")
    if not re.search(r"^version: *\d", text, re.MULTILINE):
        raise InputError(f"pixi did not write it.\nDelete it. {_UPDATE_LOCK}")


def _pixi_run_arguments(argv: Sequence[str]) -> tuple[str | None, str | None]:
    """Return the environment and the task that a command `pixi run` names."""
    if list(argv[:2]) not in (["pixi", "run"], ["pixi", "r"]):
        return None, None
    environment = None
    words = iter(argv[2:])
    for word in words:
        if not word.startswith("-"):
            return environment, word
        option, equals, value = word.partition("=")
        if option in _RUN_OPTIONS_WITH_A_VALUE and not equals:
            value = next(words, "")
        if option in ("-e", "--environment"):
            environment = value
    return environment, None


def _merged(tables: list[dict[str, Any]]) -> dict[str, Any]:
    """Merge the tables so that an earlier one overrides a later, and comes first."""
    merged: dict[str, Any] = {}
    for table in tables:
        merged |= {key: value for key, value in table.items() if key not in merged}
    return merged


def _scripts_of(tables: list[_Tables]) -> list[str]:
    """Return one feature's activation scripts. A target's replace the feature's own."""
    lists = (table.activation.scripts for table in tables)
    return next((scripts for scripts in lists if scripts is not None), [])


def _path_entries(table: _Tables) -> Iterator[tuple[str, dict[str, Any]]]:
    for package, entry in (*table.pypi_dependencies.items(), *table.dependencies.items()):
        if isinstance(entry, dict) and isinstance(entry.get("path"), str):
            yield package, entry


def _path_sources_of(folder: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the local packages that a project depends on, by its `[tool.uv.sources]`."""
    file = Path(folder, "pyproject.toml")
    if not file.is_file():
        return
    match parse_toml(read_utf8(str(file), str(file)), file):
        case {"project": {"dependencies": list(lines)}, "tool": {"uv": {"sources": dict(sources)}}}:
            needed = {_plain_name(str(line)) for line in lines}
            for package, entry in _path_entries(_Tables(pypi_dependencies=sources)):
                if _plain_name(package) in needed:
                    yield package, entry


def _plain_name(requirement: str) -> str:
    """Return the name with which a requirement starts, in the spelling that Python compares."""
    return normal_name(re.split(r"[^\w.-]", requirement.strip())[0])
