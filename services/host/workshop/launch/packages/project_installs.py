"""Installs a job's local projects, such as `-e .`, apart from the environment that jobs share.

Even an editable install takes a second or more, since it runs the project's build backend. So the
result is kept as a **project install**: a folder with what was installed, and with the files that
were written among the sources, such as compiled extensions. Each job gets a copy, with its own
folder's path in place of the builder's. A project install is named for all that may change it.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from gpubus.home.requirements.pyprojects import Pyproject
from gpubus.home.requirements.record import BUILD_FILES, LocalProject
from gpubus.model.errors import InputError
from gpubus.services.host.workshop.job_scripts import BUILT_FILES
from gpubus.services.host.workshop.launch.packages.builder import Builder, digests_of, name_for
from gpubus.services.host.workshop.launch.packages.installer import (
    PRETENDED_VERSION,
    UNKNOWN_VERSION,
    shell_line,
)

UNUSED_INSTALL_DAYS = 7
LARGEST_READ_BYTES = 2**18  # A larger file is known by its size and its time.
DATA_FOLDER_ENTRIES = 200  # A folder whose first so many entries are all data is not looked into.

# These make an editable install from the project's settings and its packages' names alone, unless
# the settings have one of the words below.
_PLAIN_BACKENDS = ("", "setuptools", "hatchling", "flit_core", "poetry", "pdm", "uv_build")
_RUNS_CODE_OR_COPIES = (
    *("hooks", "ext-modules", "cmdclass", "backend-path", "setuptools_scm", "'build'", "'script'"),
    *("force-include", "shared-", "script-files", "data-files", "external-data", "'data'"),
    *("run-setuptools", "dynamic-versioning"),
)
_SOURCES = (
    *(".py", ".pyx", ".pxd", ".pxi", ".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".hxx"),
    *(".inl", ".inc", ".tpp", ".cu", ".cuh", ".hip", ".cl", ".rs", ".go", ".f", ".f90", ".f95"),
    *(".pyf", ".s", ".i", ".proto", ".in", ".cmake", ".build", ".toml", ".cfg", ".lock", ".sh"),
    *("cmakelists.txt", "version.txt", "version", "makefile"),
)
_NOT_SOURCE_FOLDERS = ("__pycache__", "node_modules", "wandb")
_REMOVE_FOLDER_OF_FILE = 'folder=${0%/*}; chmod -R u+w "$folder"; rm -rf "$folder" "$folder.lock"'


class ProjectInstall:
    """The install of one job's projects. Making one reads their files, so it may block."""

    def __init__(self, builder: Builder, shared: Path) -> None:
        self._builder = builder
        self._request = builder.request
        self._python = builder.prefix(shared) / "bin/python"
        self.folder = self._request.cache / "projects" / name_for(self._facts(shared))

    def take_if_ready(self) -> bool:
        """Mark a finished install as used. In place, what its build wrote must still be there."""
        try:
            built = json.loads((self.folder / "built.json").read_bytes())
            if not self._request.snapshot_top and not all(map(_is_as_built, built["files"])):
                (self.folder / "ready").unlink()
            os.utime(self.folder / "ready")
        except (OSError, ValueError, LookupError, TypeError):
            return False
        return True

    def build_script(self) -> str:
        """Return the shell commands that do the install, under the rules of a builder's script."""
        request = self._request
        projects = self._builder.projects
        top = request.snapshot_top or ""
        watched = [each.folder for each in projects if top or not _is_plain(each)]
        watch = shell_line(self._python, "-I", "-S", "-c", BUILT_FILES, self.folder, top)
        stale = ("-maxdepth", "2", "-name", "ready", "-mtime", f"+{UNUSED_INSTALL_DAYS}")
        removal = ("-exec", "sh", "-c", _REMOVE_FOLDER_OF_FILE, "{}", ";")
        script = self._builder.uv_script()
        script += f"{shell_line('find', self.folder.parent, *stale, *removal)} || :\n"
        script += f"{watch} before {shell_line(*watched)}\n"
        if top and PRETENDED_VERSION not in request.variables:  # No dependency is built from here.
            script += f"export {PRETENDED_VERSION}={UNKNOWN_VERSION}\n"
        for number, project in enumerate(projects):
            script += self._install_script(project, request.scratch / f"build{number}")
        return f"{script}{watch} after {shell_line(*watched)}\n"

    def _install_script(self, project: LocalProject, build_folder: Path) -> str:
        """Each project gets its own build folder, or setuptools would pack the others' files."""
        build_folder.mkdir(parents=True)
        place = str(build_folder).replace("%", "%%")
        settings = ["[egg_info]", f"egg_base = {place}", "[build]", f"build_base = {place}/build"]
        file = self._request.write_scratch(f"{build_folder.name}.cfg", settings)
        line = ("-e " if project.is_editable else "") + Path(project.folder).as_uri()
        line += f" ; {project.marker}" if project.marker else ""
        listed = self._request.write_scratch(f"{build_folder.name}.txt", [line])
        install = shell_line(
            *("uv", "pip", "install", "--no-deps", "--reinstall", "--python", self._python),
            *("--prefix", self.folder / "prefix", "-r", listed),
        )
        script = f"export DIST_EXTRA_CONFIG={shell_line(file)}\n{install} $uv_flags"
        if os.path.exists(f"{project.folder}/setup.py"):  # It may import torch, or numpy.
            note = "gpubus: trying again, with the packages that are installed in view of setup.py"
            script += (
                f" || {{ echo {shell_line(note)}; {install} --no-build-isolation $uv_flags; }}"
            )
        return script + "\n"

    def _facts(self, shared: Path) -> Iterator[bytes]:
        yield bytes(shared)
        top = self._request.snapshot_top
        for project in self._builder.projects:
            place = os.path.relpath(project.folder, top) if top else project.folder
            yield os.fsencode(f"{place} {project.is_editable} {project.marker}")
            yield from digests_of(f"{project.folder}/{name}" for name in BUILD_FILES)
            if _is_plain(project):
                yield from map(os.fsencode, _importable_names(project.folder))
            else:
                yield from _contents(project.folder, only_sources=project.is_editable)


def _is_plain(project: LocalProject) -> bool:
    """Return whether installing the project reads none of its code, and writes nothing."""
    scripts = ("setup.py", "setup.cfg", "pdm_build.py")
    if not project.is_editable or any(os.path.exists(f"{project.folder}/{x}") for x in scripts):
        return False
    try:
        file = Pyproject(project.folder, project.folder)
        backend = file.get(str, "build-system", "build-backend").partition(".")[0]
        tools = [file.get(dict, "tool", name) for name in ("setuptools", "flit", "poetry", "pdm")]
        tools += [file.get(dict, "tool", "hatch", "metadata"), file.get(dict, "build-system")]
        tools += [file.get(dict, "tool", "uv", "build-backend")]
        settings = str([tools, list(file.get(dict, "tool", "hatch", "build").items())])
        is_dynamic = set(file.get(list, "project", "dynamic")) - {"readme", "classifiers"}
    except (InputError, TypeError):
        return False
    has_hooks = any(word in settings for word in _RUNS_CODE_OR_COPIES)
    return backend in _PLAIN_BACKENDS and not is_dynamic and not has_hooks


def _importable_names(project: str) -> Iterator[str]:
    """Yield the modules and packages among which a build backend looks for the project's own."""
    for parent in ("", "src"):
        for entry in _entries(os.path.join(project, parent)):
            if entry.name.endswith(".py") or (_is_source_folder(entry) and _has_python(entry, 2)):
                yield os.path.join(parent, entry.name)


def _has_python(folder: os.DirEntry[str], depth: int) -> bool:
    entries = _entries(folder.path)
    if any(entry.name.endswith(".py") for entry in entries):
        return True
    subfolders = islice(filter(_is_source_folder, entries), 8 if depth > 1 else 0)
    return any(_has_python(each, depth - 1) for each in subfolders)


def _contents(folder: str, *, only_sources: bool, prefix: str = "") -> Iterator[bytes]:
    for entry in _entries(folder):
        if _is_source_folder(entry):
            inner = f"{prefix}{entry.name}/"
            yield from _contents(entry.path, only_sources=only_sources, prefix=inner)
        elif entry.is_file() and (not only_sources or entry.name.lower().endswith(_SOURCES)):
            with contextlib.suppress(OSError):
                yield os.fsencode(prefix + entry.name) + b"\0" + _fingerprint(entry)


def _fingerprint(file: os.DirEntry[str]) -> bytes:
    status = file.stat()
    if status.st_size > LARGEST_READ_BYTES:
        return f"{status.st_size} {status.st_mtime_ns}".encode()
    with open(file, "rb") as opened:
        return hashlib.sha256(opened.read()).digest()


def _entries(folder: str) -> list[os.DirEntry[str]]:
    """Return a folder's entries by name. A folder of data or an environment has none."""
    try:
        with os.scandir(folder) as listing:
            entries = list(islice(listing, DATA_FOLDER_ENTRIES))
            is_data = len(entries) == DATA_FOLDER_ENTRIES and not any(
                entry.name.lower().endswith(_SOURCES) for entry in entries
            )
            if is_data and not _is_in_a_package(folder):
                return []
            entries += listing
    except OSError:
        return []
    if any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries):
        return []
    return sorted(entries, key=lambda entry: entry.name)


def _is_in_a_package(folder: str) -> bool:
    marks = ("__init__.py", "../__init__.py", "../../__init__.py", *BUILD_FILES)
    return any(os.path.exists(f"{folder}/{mark}") for mark in marks)


def _is_source_folder(entry: os.DirEntry[str]) -> bool:
    name = entry.name
    is_left_over = name in _NOT_SOURCE_FOLDERS or name.endswith(".egg-info")
    return entry.is_dir(follow_symlinks=False) and not name.startswith(".") and not is_left_over


def _is_as_built(record: dict[str, str | int]) -> bool:
    path = str(record["path"])
    if not os.path.exists(path):
        return False
    return not path.endswith(".so") or os.stat(path).st_mtime_ns == record["mtime_ns"]
