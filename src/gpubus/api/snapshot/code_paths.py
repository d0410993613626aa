"""Points a snapshot job's search paths at the snapshot, and away from the folder that it came from.

A snapshot job that runs on its submitter's machine keeps the submitter's environment. PYTHONPATH,
or a package that was installed with `pip install -e`, would then lead it to the live folder, and it
would run whatever was edited since. Such a path is rewritten here to start with "./", and the host
completes it with the folder in which the job starts.
"""

import ast
import glob
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from gpubus.model.job_variables import CODE_PATHS, Environment
from gpubus.model.text import some_of

# Shells, editors and gpubus itself set these, and none of them says where a job's files are.
_BOOKKEEPING = re.compile(rb"_|HOME|(OLD)?PWD|.*_CWD|(DIRENV|GPUBUS|MISE|PIXI|VSCODE|XDG)_.*")
_SETUPTOOLS_MAPPING = re.compile(r"^MAPPING\b.*?= *(\{.*\})$", re.MULTILINE)


class SnapshotPaths:
    """Tells where a path of this machine is in a snapshot. `held` are the snapshot's paths."""

    def __init__(self, folder: bytes, held: Collection[bytes], subfolder: bytes = b"") -> None:
        self._folder = os.path.realpath(folder)
        self._start = os.path.join(self._folder, subfolder)
        self._held = held

    def find(self, path: bytes) -> bytes | None:
        """Return the path as "./..." from the job's starting folder, if the snapshot holds it."""
        real = os.path.realpath(os.path.join(self._start, path))
        from_the_top = os.path.relpath(real, self._folder)
        if from_the_top != b"." and from_the_top not in self._held:
            return None
        return b"./" + os.path.relpath(real, self._start)


def redirected(env: Environment, snapshot: SnapshotPaths) -> Environment:
    """Return `env` with each entry of a search path that leads into the folder rewritten."""
    result = dict(env)
    for name in env.keys() & CODE_PATHS:
        entries = env[name].split(b":")
        # A plain relative entry already means the job's own folder.
        result[name] = b":".join(
            (snapshot.find(entry) or entry) if entry.startswith((b"/", b"..")) else entry
            for entry in entries
        )
    return result


def with_editable_packages(
    env: Environment, program: bytes, snapshot: SnapshotPaths
) -> tuple[Environment, list[str]]:
    """Add the snapshot's copy of each editable package to PYTHONPATH, and return any warnings.

    The packages are those of the Python environments of `program`, and of `python` on PATH.
    """
    folders: list[bytes] = []
    renamed: list[str] = []
    for site in _site_folders(program, env):
        for folder in _listed_in_pth_files(site):
            folders += filter(None, [snapshot.find(folder)])
        for package, source in _mapped_by_setuptools(site):
            package_path = "/" + package.replace(".", "/")
            if not any(snapshot.find(os.fsencode(each)) for each in (source, f"{source}.py")):
                continue
            parent = source.removesuffix(package_path)
            if parent != source and (folder_there := snapshot.find(os.fsencode(parent))):
                folders.append(folder_there)
            else:
                renamed.append(package)
    if folders:
        given = env[b"PYTHONPATH"].split(b":") if env.get(b"PYTHONPATH") else []
        env = env | {b"PYTHONPATH": b":".join(dict.fromkeys([*given, *folders]))}
    if not renamed:
        return env, []
    return env, [
        f"on this machine the job imports {some_of(renamed)} from your folder, and not from the "
        "snapshot.\nTo install the snapshot's copy: --requirements FILE, with `-e .` in the file"
    ]


def live_path_warnings(env: Environment, snapshot: SnapshotPaths) -> list[str]:
    """Warn of other variables that name a part of the folder. One may be meant for results."""
    copies = {
        os.fsdecode(name): os.fsdecode(os.path.normpath(copy))
        for name, value in env.items()
        if name not in CODE_PATHS
        and not _BOOKKEEPING.fullmatch(name)
        and value.startswith(b"/")
        and (copy := snapshot.find(value))
    }
    if not copies:
        return []
    names = list(copies)
    return [
        f"through {some_of(names)} the job reaches your own folder, and not the snapshot's copy.\n"
        f"For the copy, give a relative path: --env {names[0]}={copies[names[0]]}"
    ]


def _site_folders(program: bytes, env: Environment) -> list[Path]:
    search_path = os.fsdecode(env.get(b"PATH", b""))
    names = (os.fsdecode(program), "python", "python3")
    programs = filter(None, (shutil.which(name, path=search_path) for name in names))
    prefixes = [os.path.dirname(os.path.dirname(os.path.abspath(each))) for each in programs]
    prefixes.append(os.path.expanduser("~/.local"))
    return [
        Path(site)
        for prefix in dict.fromkeys(prefixes)
        for site in sorted(glob.glob(f"{glob.escape(prefix)}/lib/python3*/*-packages"))
    ]


def _listed_in_pth_files(site: Path) -> Iterator[bytes]:
    for file in sorted(site.glob("*.pth")):
        with suppress(OSError):
            yield from (line for line in file.read_bytes().splitlines() if line.startswith(b"/"))


def _mapped_by_setuptools(site: Path) -> Iterator[tuple[str, str]]:
    """Yield each package and its source. setuptools maps a project with no `src` folder so."""
    for file in sorted(site.glob("__editable__*_finder.py")):
        with suppress(OSError, ValueError, SyntaxError):
            if mapping := _SETUPTOOLS_MAPPING.search(file.read_text()):
                yield from ast.literal_eval(mapping[1]).items()
