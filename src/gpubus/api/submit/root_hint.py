"""Notices that a snapshot job needs a part of its repository that is above its folder.

Such a job works in place, and then fails on another host, perhaps after hours in the queue. So the
submitter is pointed to `--root git`. A false hint is worse than none, and each sign counts only if
what it names exists in the repository. The scripts are only read, and only the first few.
"""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence

from gpubus.home.requirements.kinds import files_behind
from gpubus.messages.specs import JobSpec

MOST_SCRIPTS = 5
MOST_SCRIPT_BYTES = 2**16  # Imports come first.
MOST_WORDS = 200

_IMPORT = r"(?m)^[ \t]*(?:from[ \t]+(\w+)[\w.]*[ \t]+import\b|import[ \t]+(\w+))"
_CHANGE_OF_SYS_PATH = r"(?m)^[^#\n]*\bsys\.path(?:\.(?:insert|append|extend)\(|\s*\+?=|\[).*"


class RootHint:
    """Looks at one job, whose snapshot is of a folder inside `repository`."""

    def __init__(self, spec: JobSpec, repository: str) -> None:
        self._spec = spec
        self._top = os.fsdecode(spec.cwd)
        self._start = os.fsdecode(spec.starting_folder())
        self._repository = repository

    def warning(self, scripts: Sequence[str], env: Mapping[bytes, bytes]) -> str | None:
        """Return a warning with the first sign that is found. `scripts` are those that it runs."""
        sign = next(self._signs(scripts, env), None)
        return sign and (
            f"{sign}, which is in this repository but above the snapshot's folder.\n"
            "To send the whole repository, add --root git. The job still starts here."
        )

    def is_above(self, path: str) -> bool:
        """Tell whether a path leads to something in the repository, and outside the snapshot."""
        full = os.path.normpath(os.path.join(self._start, path))
        is_between = _is_within(full, self._repository) and not _is_within(full, self._top)
        return is_between and os.path.exists(full)

    def _signs(self, scripts: Sequence[str], env: Mapping[bytes, bytes]) -> Iterator[str]:
        for path in (*filter(self.is_above, scripts), *self._paths_above(self._spec.argv)):
            yield f"the command names {path}"
        for path in self._paths_above([self._spec.setup or b""]):
            yield f"--setup names {path}"
        for entry in os.fsdecode(env.get(b"PYTHONPATH", b"")).split(os.pathsep):
            if self.is_above(entry):
                yield f"PYTHONPATH has {entry}"
        if requirements := self._spec.requirements:
            for file in filter(self.is_above, files_behind(os.fsdecode(requirements), self._start)):
                yield f"the requirements need {os.path.relpath(file, self._start)}"
        for script in [path for path in scripts if path.endswith(".py")][:MOST_SCRIPTS]:
            yield from self._signs_in(script)

    def _paths_above(self, words: Sequence[bytes]) -> Iterator[str]:
        """Yield the relative paths in a command. An absolute one would lead to no snapshot."""
        line = os.fsdecode(b" ".join(words))
        paths = re.findall(r"(?<![^\s=:,'\"])(?:\./)?\.\.(?:/[^\s:,;'\"]*|(?![^\s:;]))", line)
        return filter(self.is_above, paths[:MOST_WORDS])

    def _signs_in(self, script: str) -> Iterator[str]:
        path = os.path.join(self._start, script)
        if not os.path.isfile(path):
            return
        try:
            with open(path, "rb") as file:
                text = file.read(MOST_SCRIPT_BYTES).decode("utf-8-sig", errors="replace")
        except OSError:
            return
        own_folder = os.path.dirname(os.path.normpath(path))
        imported = dict.fromkeys(first or second for first, second in re.findall(_IMPORT, text))
        for name in imported:
            if name in sys.stdlib_module_names or self._is_in_snapshot(name, own_folder):
                continue
            for folder in self._folders_above():
                if _has_module(folder, name):
                    found = os.path.relpath(os.path.join(folder, name), self._start)
                    yield f"{script} imports {name}, from {found}"
        for line in re.findall(_CHANGE_OF_SYS_PATH, text):
            added = _folder_added(line, own_folder)
            if added and self.is_above(added):
                yield f"{script} adds {os.path.relpath(added, self._start)} to sys.path"

    def _is_in_snapshot(self, name: str, own_folder: str) -> bool:
        folders = (own_folder, self._start, self._top, os.path.join(self._top, "src"))
        return any(_has_module(folder, name) for folder in folders)

    def _folders_above(self) -> Iterator[str]:
        """Yield the folders above the snapshot from which a project's modules are imported."""
        folder = self._top
        while folder != self._repository:
            folder = os.path.dirname(folder)
            yield folder
            yield os.path.join(folder, "src")


def _folder_added(line: str, own_folder: str) -> str | None:
    """Return the folder that a line adds to `sys.path`, if it is written in a usual way."""
    literals = re.findall(r"['\"]([^'\"]*)['\"]", line)
    if "__file__" not in line:
        return os.path.join(*literals) if literals and literals[0].startswith("..") else None
    steps = len(re.findall(r"\bdirname\(|\.parent\b", line))
    if parents := re.search(r"\.parents\[([0-9])\]", line):
        steps += int(parents[1]) + 1
    # The first step leads from the file to its own folder.
    upwards = [".."] * (steps - 1 + line.count("pardir"))
    parts = [literal.lstrip("/") for literal in literals]
    return os.path.normpath(os.path.join(own_folder, *upwards, *parts)) if steps else None


def _has_module(folder: str, name: str) -> bool:
    """Tell whether a folder has a module or a package. `wandb/` with logs in it is no package."""
    path = os.path.join(folder, name)
    return os.path.isfile(f"{path}.py") or os.path.isfile(os.path.join(path, "__init__.py"))


def _is_within(path: str, folder: str) -> bool:
    return os.path.commonpath([path, folder]) == folder
