"""Refuses a uv.lock that is broken, or that was made from another pyproject.toml than today's.

A lock records what each of the project's own packages asked for, so no network is needed to tell.
Only sure differences are refused here. uv has the last word, on the host.
"""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from gpubus.home.requirements.pyprojects import Pyproject, parse_toml
from gpubus.home.requirements.record import MAX_LOCK_BYTES, normal_name
from gpubus.home.texts import read_utf8
from gpubus.model.errors import InputError

_LOCAL_SOURCES = ("editable", "virtual", "directory")
_SOURCES_WITHOUT_A_RANGE = (*_LOCAL_SOURCES, "path", "git", "url")
_IS_LOCAL = re.compile(rf"\nsource *= *\{{ *({'|'.join(_LOCAL_SOURCES)})\b")
_RELOCK = "Run `uv lock`, and submit again."

# A package's name, its extras, and its range of versions if it comes from an index.
_Wish = tuple[str, frozenset[str], SpecifierSet | None]


def check_lock(path: str, cwd: str, projects: Iterable[Pyproject]) -> None:
    """Raise InputError unless the lock may be the one for these, the project's own packages."""
    name = os.path.relpath(path, cwd)
    packages = _local_packages(read_utf8(path, name, MAX_LOCK_BYTES), name)
    for project in projects:
        try:
            change = _change_in(project, packages.get(project.name))
        except (ValueError, TypeError, KeyError, AttributeError):
            raise InputError(f"{name} is not a lock that uv wrote.\n{_RELOCK}") from None
        if change:
            raise InputError(f"{name} is out of date: {project.shown} {change}.\n{_RELOCK}")


def _local_packages(text: str, name: str) -> dict[str, dict[str, Any]]:
    """Return the lock's entries for local folders. To parse the rest would take half a second."""
    advice = "Delete it, and run `uv lock`."
    if conflict := re.search(r"\n(<<<<<<<|>>>>>>>) ", text):
        number = text.count("\n", 0, conflict.end()) + 1
        raise InputError(f"{name}, line {number}: a merge left a conflict here.\n{advice}")
    head, *entries = text.split("\n[[package]]")
    wanted = "\n[[package]]".join([head, *filter(_IS_LOCAL.search, entries)])
    try:
        lock = parse_toml(wanted, name)
    except InputError:
        lock = parse_toml(text, name, advice)  # This error has the right line's number.
    if "version" not in lock or not isinstance(packages := lock.get("package", []), list):
        raise InputError(f"{name} is not a lock that uv wrote.\n{advice}")
    return {str(each.get("name")): each for each in packages if isinstance(each, dict)}


def _change_in(project: Pyproject, locked: Mapping[str, Any] | None) -> str | None:
    """Return, as the end of a sentence, how the project differs from its entry in the lock."""
    if locked is None:
        return f"is the package {project.name}, which the lock lacks"
    version = project.get(str, "project", "version")
    if version and "version" in locked and Version(version) != Version(locked["version"]):
        return f"has version {version}, and the lock has {locked['version']}"
    metadata = locked.get("metadata", {})
    lists = []
    if not project.is_dynamic("dependencies", "optional-dependencies"):
        extras = [each for extra in project.extras().values() for each in extra]
        lists.append((project.dependencies() + extras, metadata.get("requires-dist", [])))
    for group, entries in metadata.get("requires-dev", {}).items():
        lists.append((project.groups().get(group, []), entries))
    changes = (_change_in_list(project.name, *pair) for pair in lists)
    return next(filter(None, changes), None) or _new_group_in(project, locked)


def _new_group_in(project: Pyproject, locked: Mapping[str, Any]) -> str | None:
    known = locked.get("metadata", {}).get("requires-dev", {})
    for group, requirements in project.groups().items():
        if requirements and group not in known and "directory" not in locked["source"]:
            return f"has the dependency group {group}, which the lock lacks"
    return None


def _change_in_list(
    own_name: str, requirements: list[Requirement], entries: list[dict[str, Any]]
) -> str | None:
    locked = set(map(_wish_in, entries))
    for each in requirements:
        name = normal_name(each.name)
        extras = frozenset(map(normal_name, each.extras))
        is_locked = (name, extras, each.specifier) in locked or (name, extras, None) in locked
        # uv may spell out an extra that names the project's others, and drop what never applies.
        is_surely_kept = name != own_name and (not each.marker or name in {n for n, *_ in locked})
        if not is_locked and is_surely_kept:
            return f"asks for {each}, and the lock was made without that"
    names = {normal_name(each.name) for each in requirements}
    for name, _, _ in sorted(locked, key=lambda wish: wish[0]):
        if name not in names:
            return f"no longer asks for {name}"
    return None


def _wish_in(entry: Mapping[str, Any]) -> _Wish:
    is_from_an_index = not any(source in entry for source in _SOURCES_WITHOUT_A_RANGE)
    versions = SpecifierSet(entry.get("specifier", "")) if is_from_an_index else None
    return entry["name"], frozenset(entry.get("extras", ())), versions
