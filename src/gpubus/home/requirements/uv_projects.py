"""Reads a project as uv does: its pyproject.toml, its workspace, its lock and its local sources."""

import contextlib
import fnmatch
import glob
import os
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from packaging.markers import Marker
from packaging.requirements import Requirement

from gpubus.home.requirements.pyprojects import Pyproject
from gpubus.home.requirements.record import ARCHIVES, LocalProject, Requirements, normal_name
from gpubus.home.requirements.uv_locks import check_lock
from gpubus.home.texts import read_utf8
from gpubus.model.errors import InputError

_AS_PIP_FILE = "write a requirements.txt with the line `-e .`, and give that."
_LOCAL_URL = re.compile(r"(?:(?:file:/*)?(?:\$\{PROJECT_ROOT\}|\{root:uri\})/|file:(?://)?)(.+)")


class Selection(NamedTuple):
    """Which parts of a project are installed, as the options of `uv sync` choose them."""

    extras: Collection[str] = ()
    groups: Collection[str] = ()
    without_extras: Collection[str] = ()
    without_groups: Collection[str] = ()
    packages: Collection[str] = ()  # The members of the workspace to install in place of this one.
    all_extras: bool = False
    all_groups: bool = False
    all_packages: bool = False
    default_groups: bool = True


EVERYTHING = Selection(all_extras=True, all_groups=True, all_packages=True)


class _Source(NamedTuple):
    """A dependency on a folder or an archive of this machine."""

    path: str
    is_editable: bool
    is_installed: bool | None  # If not, only what it depends on is. None leaves it to the source.
    where: str
    is_named_by_full_path: bool = False


class UvProject:
    """The project of a pyproject.toml or a uv.lock. Making one raises InputError if it is unfit."""

    def __init__(self, path: str, cwd: str) -> None:
        self._cwd = cwd
        self._named = os.path.normpath(os.path.join(cwd, path))
        self._loaded: dict[str, Pyproject] = {}  # By folder.
        self._archives: list[_Source] = []
        folder = os.path.dirname(self._named)
        if os.path.basename(path) == "uv.lock":
            self._check_lock_has_a_project()
        self.own = self._load(folder)
        self.root, self._members = self._workspace()
        _check_is_for_uv(self.own)
        lock = os.path.join(self.root.folder, "uv.lock")
        self.lock = lock if os.path.isfile(lock) else None
        if os.path.basename(path) == "uv.lock" and self._named != lock:
            raise InputError(
                f"{path} is not the lock that uv uses, since {self.root.shown} has this project "
                "in its workspace.\nDelete it, and give the pyproject.toml."
            )
        self._all_projects = self.projects(EVERYTHING)

    def check(self) -> None:
        """Raise InputError if the lock or .python-version does not go with the project."""
        if self.lock:
            check_lock(self.lock, self._cwd, (each for each in self._members if each.name))
        allowed = self.own.requires_python()
        for file in self._version_files()[:1]:
            text = read_utf8(file, os.path.relpath(file, self._cwd))
            pinned = re.search(r"^\s*(3\.\d+)(\.\d+)?\s*$", text, re.MULTILINE)
            if not pinned:
                continue
            patches = [pinned[2]] if pinned[2] else [f".{patch}" for patch in range(40)]
            if not any(pinned[1] + patch in allowed for patch in patches):
                raise InputError(
                    f"{os.path.relpath(file, self._cwd)} asks for Python {pinned[0].strip()}, and "
                    f"{self.own.where('requires-python')} for {allowed}.\nChange one of the two."
                )

    def requirements(self) -> Requirements:
        """Return all that uv may read or install, whichever parts of the project are chosen."""
        files = [self._named, *(each.path for each in self._loaded.values())]
        files += filter(None, [self.lock, self.settings_file()])
        links = self.root.get(list, "tool", "uv", "find-links")
        for index in self.root.get(list, "tool", "uv", "index"):
            if isinstance(index, dict) and index.get("format") == "flat":
                links = [*links, index.get("url")]
        files += [*self._version_files(), *(each.path for each in self._archives)]
        return Requirements(
            files=list(dict.fromkeys(files)),
            archives_on_hosts={each.path for each in self._archives if each.is_named_by_full_path},
            projects=list(self._all_projects.values()),
            link_folders=[os.path.join(self.root.folder, str(link)) for link in links],
        )

    def settings_file(self) -> str | None:
        path = os.path.join(self.root.folder, "uv.toml")
        return path if os.path.isfile(path) else None

    def projects(self, selection: Selection) -> dict[str, LocalProject]:
        """Return, by name, the local folders that `uv sync` would install."""
        found: dict[str, LocalProject] = {}
        seen: set[tuple[str, str]] = set()  # Each folder, with each extra or "".
        to_read: list[tuple[Pyproject, list[Requirement]]] = []

        def add(project: Pyproject, extras: Collection[str]) -> None:
            lists = {"": project.dependencies(), **project.extras()}
            for extra in ("", *map(normal_name, extras)):
                if (project.folder, extra) not in seen:
                    seen.add((project.folder, extra))
                    to_read.append((project, lists.get(extra, [])))

        chosen = self._chosen(selection)
        for project in chosen:
            if _is_a_package(project):
                found[project.name] = LocalProject(project.folder, True, where=project.shown)
            extras = project.extras() if selection.all_extras else selection.extras
            add(project, set(extras) - set(selection.without_extras))
        for project in chosen if selection.packages else dict.fromkeys([self.own, *chosen]):
            to_read.append((project, _from_groups(project, selection)))
        for project, requirements in to_read:  # The list grows as local sources are found.
            for requirement in requirements:
                name = normal_name(requirement.name)
                if name == project.name:
                    add(project, requirement.extras)
                elif source := self._source_of(project, requirement):
                    if other := self._open(source):
                        add(other, requirement.extras)
                    if os.path.isdir(source.path) and _is_installed(source, other):
                        found.setdefault(name, _as_project(source))
        return found

    def _chosen(self, selection: Selection) -> list[Pyproject]:
        if selection.packages:
            return [each for each in self._members if each.name in selection.packages]
        return self._members if selection.all_packages or not self.own.name else [self.own]

    def _source_of(self, project: Pyproject, requirement: Requirement) -> _Source | None:
        """Return where on this machine a dependency of the project comes from, if it does."""
        name = normal_name(requirement.name)
        if not _holds_on_a_host(requirement.marker):
            return None
        if url := _LOCAL_URL.fullmatch(requirement.url or ""):
            return _path_source(project, name, {"path": unquote(url[1])})
        for owner in (project, self.root) if project in self._members else (project,):
            for source in _sources_for(owner, name):
                if "path" in source:
                    return _path_source(owner, name, source)
                if source.get("workspace") is True:
                    return self._member_source(owner, name, source)
                return None
        return None

    def _member_source(self, owner: Pyproject, name: str, source: dict[str, Any]) -> _Source | None:
        for member in self._members:
            if member.name == name:
                is_editable = source.get("editable", True)
                return _Source(member.folder, is_editable, None, owner.where(name))
        if owner not in self._members:  # It belongs to another workspace, which uv reads itself.
            return None
        raise InputError(
            f"{owner.where(name)}: {name} is to come from the workspace, which has no such member."
            "\nAdd its folder to `members` in [tool.uv.workspace]."
        )

    def _open(self, source: _Source) -> Pyproject | None:
        """Note the source's file as one that uv reads, and return it if it is a pyproject.toml."""
        if source.path.endswith(ARCHIVES) and os.path.isfile(source.path):
            self._archives.append(source)
        elif os.path.isfile(f"{source.path}/pyproject.toml"):
            return self._load(source.path)
        elif not os.path.isfile(f"{source.path}/setup.py"):
            raise InputError(
                f"{source.where} installs {os.path.relpath(source.path, self._cwd)}, and there is "
                "no project there.\nCorrect the path."
            )
        return None

    def _load(self, folder: str) -> Pyproject:
        if folder not in self._loaded:
            self._loaded[folder] = Pyproject(folder, self._cwd)
        return self._loaded[folder]

    def _workspace(self) -> tuple[Pyproject, list[Pyproject]]:
        """Return the root and the members of the project's workspace, which may be just itself."""
        root = self.own
        if not root.has("tool", "uv", "workspace"):
            with contextlib.suppress(InputError):  # A broken file further up is not this project's.
                above = self._nearest_above()
                if above and self.own.folder in _member_folders(above):
                    root = self._loaded[above.folder] = above
        return root, [root, *map(self._load, _member_folders(root))]

    def _nearest_above(self) -> Pyproject | None:
        folder = self.own.folder
        while folder != "/":
            folder = os.path.dirname(folder)
            if os.path.isfile(f"{folder}/pyproject.toml"):
                return Pyproject(folder, self._cwd)
        return None

    def _version_files(self) -> list[str]:
        folders = dict.fromkeys([self.own.folder, self.root.folder])
        return list(filter(os.path.isfile, (f"{folder}/.python-version" for folder in folders)))

    def _check_lock_has_a_project(self) -> None:
        shown = os.path.relpath(self._named, self._cwd)
        if not os.path.isfile(self._named):
            raise InputError(
                f"cannot read {shown}: there is no such file.\n"
                "Make it with `uv lock`, or give the pyproject.toml."
            )
        if not os.path.isfile(os.path.join(os.path.dirname(self._named), "pyproject.toml")):
            raise InputError(
                f"{shown} has no pyproject.toml beside it, and uv needs both.\n"
                "Give the lock that is in the project's folder."
            )


def read_uv_project(path: str, cwd: str) -> Requirements:
    project = UvProject(path, cwd)
    project.check()
    return project.requirements()


def _check_is_for_uv(project: Pyproject) -> None:
    """Refuse a file from which uv would build an environment without the project's packages."""
    is_standard = project.has("project", "dependencies") or (
        project.has("project") and project.is_dynamic("dependencies")
    )
    if project.has("tool", "poetry", "dependencies") and not is_standard:
        raise InputError(
            f"{project.shown} lists its packages under [tool.poetry], which uv does not read.\n"
            f"For the newest versions that it allows, {_AS_PIP_FILE} For the locked ones, give the "
            "file that `poetry export -o requirements.txt` writes (with poetry-plugin-export)."
        )
    if project.has("project"):
        if not project.name:
            raise InputError(f'{project.shown}: [project] has no name.\nAdd name = "my-project".')
        if not project.has("project", "version") and not project.is_dynamic("version"):
            raise InputError(f'{project.shown}: [project] has no version.\nAdd version = "0.1".')
    elif any(os.path.isfile(f"{project.folder}/{name}") for name in ("setup.py", "setup.cfg")):
        if not project.has("tool", "uv", "workspace"):
            raise InputError(
                f"{project.shown} has no [project] table, so it names no packages.\n"
                f"For those of setup.py or setup.cfg, {_AS_PIP_FILE}"
            )
    elif not (project.has("tool", "uv", "workspace") or _from_groups(project, Selection())):
        raise InputError(
            f"{project.shown} has no [project] table, so it names no packages.\n"
            "Add one with `dependencies`, or give a requirements.txt."
        )


def _member_folders(root: Pyproject) -> list[str]:
    def patterns(key: str) -> list[str]:
        entries = root.get(list, "tool", "uv", "workspace", key)
        return [os.path.normpath(f"{glob.escape(root.folder)}/{entry}") for entry in entries]

    found = {path for each in patterns("members") for path in glob.glob(each, recursive=True)}
    return [
        folder
        for folder in sorted(map(os.path.normpath, found))
        if folder != root.folder
        and os.path.isfile(f"{folder}/pyproject.toml")
        and not any(fnmatch.fnmatch(folder, each) for each in patterns("exclude"))
    ]


def _is_a_package(project: Pyproject) -> bool:
    if project.has("tool", "uv", "package"):
        return project.get(bool, "tool", "uv", "package")
    return project.has("project") and project.has("build-system")


def _is_installed(source: _Source, project: Pyproject | None) -> bool:
    if source.is_installed is not None:
        return source.is_installed
    return project is None or project.get(dict, "tool", "uv").get("package") is not False


def _from_groups(project: Pyproject, selection: Selection) -> list[Requirement]:
    groups = project.groups()
    defaults = project.get(dict, "tool", "uv").get("default-groups", ["dev"])
    chosen = set(selection.groups)
    if selection.all_groups or (selection.default_groups and defaults == "all"):
        chosen.update(groups)
    elif selection.default_groups and isinstance(defaults, list):
        chosen.update(normal_name(str(group)) for group in defaults)
    chosen -= set(selection.without_groups)
    return [each for group in sorted(chosen) for each in groups.get(group, [])]


def _sources_for(project: Pyproject, name: str) -> Iterator[dict[str, Any]]:
    for key, sources in project.get(dict, "tool", "uv", "sources").items():
        if normal_name(key) == name:
            for source in sources if isinstance(sources, list) else [sources]:
                if isinstance(source, dict) and _holds_on_a_host(source.get("marker")):
                    yield source


def _holds_on_a_host(marker: object) -> bool:
    """Return False if the marker is about the operating system alone, and rules out Linux."""
    if not marker or re.search(r"python|machine|extra|implementation", str(marker)):
        return True
    linux = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
    try:
        return Marker(str(marker)).evaluate(linux)
    except ValueError:  # uv will say what is wrong with it.
        return True


def _path_source(owner: Pyproject, name: str, source: dict[str, Any]) -> _Source:
    written = str(source["path"])
    return _Source(
        path=os.path.normpath(os.path.join(owner.folder, written)),
        is_editable=bool(source.get("editable")),
        is_installed=source.get("package"),
        where=owner.where(name),
        is_named_by_full_path=os.path.isabs(written),
    )


def _as_project(source: _Source) -> LocalProject:
    return LocalProject(
        folder=source.path,
        is_editable=source.is_editable,
        where=source.where,
        is_named_by_full_path=source.is_named_by_full_path,
    )
