"""Reads one pyproject.toml, for what it says about dependencies."""

import os
import re
import tomllib
from typing import Any, TypeVar

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from gpubus.home.requirements.record import normal_name
from gpubus.home.texts import read_utf8
from gpubus.model.errors import InputError

T = TypeVar("T", str, bool, list[Any], dict[str, Any])
_TYPE_NAMES = {str: "text in quotes", bool: "true or false", list: "a list", dict: "a table"}


def parse_toml(text: str, name: str, advice: str = "Correct that line.") -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid TOML: {error}.\n{advice}") from None


class Pyproject:
    """The pyproject.toml in a folder. Any method raises InputError for a part that is wrong."""

    def __init__(self, folder: str, cwd: str) -> None:
        self.folder = folder
        self.path = os.path.join(folder, "pyproject.toml")
        self.shown = os.path.relpath(self.path, cwd)
        self._text = read_utf8(self.path, self.shown)
        self._document = parse_toml(self._text, self.shown)
        self.name = normal_name(self.get(str, "project", "name"))

    def has(self, *keys: str) -> bool:
        return keys[-1] in (self.get(dict, *keys[:-1]) if keys[:-1] else self._document)

    def get(self, kind: type[T], *keys: str) -> T:
        """Return the value under these keys, or an empty one if there is none."""
        table = self.get(dict, *keys[:-1]) if keys[:-1] else self._document
        value = table.get(keys[-1], kind())
        if not isinstance(value, kind):
            raise InputError(
                f"{self.where(keys[-1])}: {'.'.join(keys)} must be {_TYPE_NAMES[kind]}."
            )
        return value

    def where(self, word: str) -> str:
        """Return the file's name, with the first line that has the word as a key or in quotes."""
        pattern = rf"^[ \t]*{re.escape(word)}\s*=|[\"'\[]{re.escape(word)}[\"'\]]"
        if found := re.search(pattern, self._text, re.MULTILINE):
            number = self._text.count("\n", 0, found.start()) + 1
            return f"{self.shown}, line {number}"
        return self.shown

    def is_dynamic(self, *fields: str) -> bool:
        """Return whether only the project's build backend knows one of these fields."""
        dynamic = self.get(list, "project", "dynamic")
        return not self.has("project") or any(field in dynamic for field in fields)

    def requires_python(self) -> SpecifierSet:
        text = self.get(str, "project", "requires-python")
        try:
            return SpecifierSet(text)
        except InvalidSpecifier:
            raise InputError(
                f"{self.where('requires-python')}: {text!r} is not a range of versions.\n"
                'Write it as in ">=3.10".'
            ) from None

    def dependencies(self) -> list[Requirement]:
        return self._requirements(self.get(list, "project", "dependencies"))

    def extras(self) -> dict[str, list[Requirement]]:
        keys = ("project", "optional-dependencies")
        return {
            normal_name(extra): self._requirements(self.get(list, *keys, extra))
            for extra in self.get(dict, *keys)
        }

    def groups(self) -> dict[str, list[Requirement]]:
        """Return each dependency group, with the groups that it includes spelled out."""
        listed = {
            normal_name(group): self.get(list, "dependency-groups", group)
            for group in self.get(dict, "dependency-groups")
        }
        if self.has("tool", "uv", "dev-dependencies"):
            listed["dev"] = listed.get("dev", []) + self.get(list, "tool", "uv", "dev-dependencies")

        def spelled_out(group: str, outer: tuple[str, ...]) -> list[Requirement]:
            if group in outer or group not in listed:
                fault = "includes itself" if group in outer else "is included, and is not defined"
                raise InputError(f"{self.where(group)}: the dependency group {group} {fault}.")
            found = []
            for entry in listed[group]:
                if isinstance(entry, dict) and "include-group" in entry:
                    found += spelled_out(normal_name(str(entry["include-group"])), (*outer, group))
                else:
                    found += self._requirements([entry])
            return found

        return {group: spelled_out(group, ()) for group in listed}

    def _requirements(self, entries: list[Any]) -> list[Requirement]:
        found = []
        for entry in map(str, entries):
            try:
                found.append(Requirement(entry))
            except InvalidRequirement:
                raise InputError(
                    f"{self.where(entry)}: {entry[:80]!r} is not a requirement.\n"
                    'Write it as in "numpy" or "numpy>=2.1".'
                ) from None
        return found
