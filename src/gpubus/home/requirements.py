"""Finds the local files that a requirements file depends on, which together name its packages."""

import os
import re
import shlex

from gpubus.home.texts import read_text
from gpubus.model.errors import InputError

_INCLUDES = re.compile(r"(?:-[rc]\s*|--(?:requirement|constraint)[=\s]+)(.+)")
_LOCAL = re.compile(
    r"(-e\s*|--editable[=\s]+)?(?:[\w.\[\],-]+\s*@\s*(?=file:))?(?:file:(?://)?)?(.+)"
)
ARCHIVES = (".whl", ".tar.gz", ".zip")
MAX_FILES = 200


def files_behind(path: str, cwd: str) -> list[str]:
    """The file itself, those that it includes, and the local packages that they name."""
    lists, packages = [os.path.normpath(os.path.join(cwd, path))], []
    for each in lists:
        for number, line in enumerate(read_text(each).replace("\\\n", " ").split("\n"), 1):
            line = re.sub(r"(^|\s)#.*", "", line).strip()
            where = f"{os.path.relpath(each, cwd)}, line {number}"
            if (include := _INCLUDES.fullmatch(line)) and "://" not in line:
                name = os.path.join(os.path.dirname(each), _unquoted(include[1]))
                if os.path.normpath(name) not in lists:
                    lists.append(os.path.normpath(name))
            elif package := _local_package(line, cwd, where):
                packages.append(package)
        if len(lists) + len(packages) > MAX_FILES:
            raise InputError(f"{path} leads to over {MAX_FILES} other files.")
    return lists + packages


def _local_package(line: str, cwd: str, where: str) -> str | None:
    match = _LOCAL.fullmatch(line)
    if not match or "://" in match[2] or match[2].startswith("-"):
        return None
    name = re.sub(r"\[.*", "", _unquoted(match[2].partition(";")[0]))
    path = os.path.normpath(os.path.join(cwd, name))
    if name.endswith(ARCHIVES) and os.path.isfile(path):
        return path
    if (match[1] or name.startswith(".") or "/" in name) and os.path.isdir(path):
        raise InputError(
            f"{where} installs the folder {name}, and later jobs would reuse that old copy.\n"
            "Drop the line: a job imports from its own folder, or from --env PYTHONPATH=src."
        )
    return None


def _unquoted(text: str) -> str:
    try:
        return (shlex.split(text) or [""])[0]
    except ValueError:
        return text
