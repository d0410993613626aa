"""Finds what a requirements file depends on: other files, folders of wheels, and variables."""

import os
import re
import shlex
from collections.abc import Mapping

from gpubus.home.requirements.record import ARCHIVES, Requirements
from gpubus.home.texts import read_text
from gpubus.model.errors import InputError

_INCLUDES = re.compile(r"(?:-[rc]\s*|--(?:requirement|constraint)[=\s]+)(.+)")
_FIND_LINKS = re.compile(r"(?:^|\s)(?:-f\s*|--find-links[=\s]+)(\"[^\"]*\"|'[^']*'|\S+)")
_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")  # The only form that pip expands.
_LOCAL = re.compile(
    r"(-e\s*|--editable[=\s]+)?(?:[\w.\[\],-]+\s*@\s*(?=file:))?(?:file:(?://)?)?(.+)"
)
MAX_FILES = 200


def read_pip_file(path: str, cwd: str, env: Mapping[str, str]) -> Requirements:
    """Read a requirements file, and those that it includes, as pip would with `env`."""
    lists = [os.path.normpath(os.path.join(cwd, path))]
    packages: list[str] = []
    link_folders: list[str] = []
    variables: set[str] = set()
    for each in lists:  # The list grows as includes are found.
        beside = os.path.dirname(each)
        for number, line in enumerate(read_text(each).replace("\\\n", " ").split("\n"), 1):
            line = re.sub(r"(^|\s)#.*", "", line).strip()
            variables.update(_VARIABLE.findall(line))
            line = _VARIABLE.sub(lambda match: env.get(match[1]) or match[0], line)
            where = f"{os.path.relpath(each, cwd)}, line {number}"
            if (include := _INCLUDES.fullmatch(line)) and "://" not in line:
                name = os.path.normpath(os.path.join(beside, _unquoted(include[1])))
                if name not in lists:
                    lists.append(name)
            elif package := _local_package(line, cwd, where):
                packages.append(package)
            for link in map(_unquoted, _FIND_LINKS.findall(line)):
                is_beside = os.path.exists(os.path.join(beside, link))
                link_folders.append(os.path.join(beside, link) if is_beside else link)
        if len(lists) + len(packages) > MAX_FILES:
            raise InputError(f"{path} leads to over {MAX_FILES} other files.")
    return Requirements(files=lists + packages, link_folders=link_folders, variables=variables)


def _local_package(line: str, cwd: str, where: str) -> str | None:
    """Return the local archive that a line installs, if any. A local folder is refused."""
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
    """Return the first word of the text, as a shell would read it."""
    try:
        return (shlex.split(text) or [""])[0]
    except ValueError:
        return text
