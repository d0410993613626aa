"""Reads a requirements file in pip's format, and those that it includes.

The check of a package's line is lenient: it refuses only what no release of pip takes.
"""

import getopt
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import unquote

from gpubus.home.requirements.record import ARCHIVES, LocalProject, Requirements, is_a_project
from gpubus.home.texts import read_text
from gpubus.model.errors import InputError

NumberedLine = tuple[int, str]
MAX_FILES = 200

_SHORT_OPTIONS = {
    "-r": "requirement",
    "-c": "constraint",
    "-e": "editable",
    "-i": "index-url",
    "-f": "find-links",
    "-C": "config-settings",
}
_FLAGS = ("no-index", "prefer-binary", "require-hashes", "pre")
_OPTIONS_WITH_A_VALUE = (
    *_SHORT_OPTIONS.values(),
    *("pypi-url", "extra-index-url", "trusted-host", "no-binary", "only-binary", "use-feature"),
    *("all-releases", "only-final", "hash", "global-option"),
)
_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")  # The only form that pip expands.
_NAME = r"[A-Za-z0-9][\w.-]*\s*(?:\[[\w.,\s-]*\])?\s*"
_VERSION = r"(?:[=!<>~]=|===|[<>])\s*[\w.*+!-]+\s*"
_PACKAGE = re.compile(rf"{_NAME}(?:@\s*\S.*|\(?\s*(?:{_VERSION}(?:,\s*)?)*\)?\s*(?:;.+)?)")
_URL = re.compile(r"(?!file:)[a-zA-Z][\w+.-]*:.+|git\+.+")
_LOCATION = re.compile(
    r"(?:[\w.-]+\s*(?:\[(?P<extras>[^]]*)\])?\s*@\s*(?=file:|[./]))?"
    r"(?P<path>.+?)(?:#.*?)?(?:\[(?P<later_extras>[^]]*)\])?\s*(?:;\s*(?P<marker>.*))?"
)


def read_pip_file(path: str, cwd: str, env: Mapping[str, str]) -> Requirements:
    """Read a requirements file, and those that it includes, as pip would in `cwd` with `env`."""
    reader = _Reader(cwd, env)
    reader.read_file(os.path.normpath(os.path.join(cwd, path)), are_constraints=False)
    return reader.result()


def read_pip_lines(
    lines: Iterable[NumberedLine], *, name: str, beside: str, cwd: str, env: Mapping[str, str]
) -> Requirements:
    """Read lines in pip's format that stand in the file `name`, in the folder `beside`."""
    reader = _Reader(cwd, env)
    reader.read_lines(lines, name, beside, are_constraints=False)
    return reader.result()


class _Reader:
    def __init__(self, cwd: str, env: Mapping[str, str]) -> None:
        self._cwd = cwd
        self._env = env
        self._read: dict[tuple[str, bool], None] = {}  # Each file, and if it was for constraints.
        self._archives: list[str] = []
        self._projects: list[LocalProject] = []
        self._variables: set[str] = set()
        self._lines: list[str] = []
        self._constraints: list[str] = []
        self._options: list[tuple[str, str]] = []

    def result(self) -> Requirements:
        return Requirements(
            files=list(dict.fromkeys([*(path for path, _ in self._read), *self._archives])),
            projects=self._projects,
            link_folders=[value for name, value in self._options if name == "find-links"],
            variables=self._variables,
            lines=self._lines,
            constraints=self._constraints,
            options=self._options,
        )

    def read_file(self, path: str, *, are_constraints: bool) -> None:
        if (path, are_constraints) in self._read:
            return
        self._read[path, are_constraints] = None
        if len(self._read) + len(self._archives) > MAX_FILES:
            raise InputError(f"the requirements lead to over {MAX_FILES} other files.")
        name = os.path.relpath(path, self._cwd)
        lines = _joined(read_text(path))
        self.read_lines(lines, name, os.path.dirname(path), are_constraints=are_constraints)

    def read_lines(
        self, lines: Iterable[NumberedLine], name: str, beside: str, *, are_constraints: bool
    ) -> None:
        for number, line in lines:
            line = re.sub(r"(^|\s)#.*", "", line).strip()
            self._variables.update(_VARIABLE.findall(line))
            line = _VARIABLE.sub(lambda match: self._env.get(match[1]) or match[0], line)
            where = f"{name}, line {number}"
            package, rest = _split_at_options(line)
            options = _parse_options(rest, where)
            if not package:
                self._take_options(options, where, beside, are_constraints)
            elif are_constraints:
                self._constraints.append(line)
            else:
                self._take_package(package, rest, where, beside, is_editable=False)

    def _take_options(
        self, options: list[tuple[str, str]], where: str, beside: str, are_constraints: bool
    ) -> None:
        for name, value in options:
            if name in ("requirement", "constraint"):
                self._include(name, value, where, beside)
            elif name == "editable" and not are_constraints:
                # A marker comes as loose words after the path.
                marker = " ".join(word for name, word in options if not name)
                self._take_package(f"{value} {marker}".strip(), "", where, beside, is_editable=True)
            elif name == "find-links" and os.path.exists(os.path.join(beside, value)):
                self._options.append((name, os.path.normpath(os.path.join(beside, value))))
            elif name and name not in ("editable", "hash"):
                self._options.append(("index-url" if name == "pypi-url" else name, value))

    def _include(self, option: str, name: str, where: str, beside: str) -> None:
        if _URL.fullmatch(name):
            self._lines.append(f"--{option} {name}")
            return
        path = os.path.normpath(os.path.join(beside, _path_in(name)))
        if not os.path.exists(path):
            raise InputError(
                f"{where} includes {name}, and there is no such file.\n"
                "Write its path from the folder of the file that includes it."
            )
        self.read_file(path, are_constraints=option == "constraint")

    def _take_package(
        self, package: str, options: str, where: str, beside: str, *, is_editable: bool
    ) -> None:
        location = _LOCATION.fullmatch(package)
        is_remote = _URL.fullmatch(package) or re.match(rf"{_NAME}@\s*(?!file:)[^\s./]", package)
        written = _path_in(location["path"]) if location and not is_remote else ""
        looks_like_a_path = written.startswith(".") or "/" in written or "file:" in package
        if written.endswith(ARCHIVES):
            # One that is missing here may well be on the host.
            if os.path.isfile(path := os.path.normpath(os.path.join(self._cwd, written))):
                self._archives.append(path)
        elif location and written and (is_editable or looks_like_a_path):
            extras = location["extras"] or location["later_extras"] or ""
            project = LocalProject(
                folder=self._project_folder(written, where, beside),
                is_editable=is_editable,
                where=where,
                extras=tuple(re.findall(r"[\w.-]+", extras)),
                marker=location["marker"] or "",
                is_named_by_full_path=os.path.isabs(written),
            )
            self._projects.append(project)
            return
        elif not (is_remote or _PACKAGE.fullmatch(package) or _VARIABLE.search(package)):
            raise InputError(f"{where}: {package[:80]!r} is not a requirement.\n{_advice(package)}")
        self._lines.append(f"{'-e ' if is_editable else ''}{package} {options}".strip())

    def _project_folder(self, written: str, where: str, beside: str) -> str:
        """Return the project that a path names. pip looks from `cwd`, and people mean `beside`."""
        folders = [os.path.normpath(os.path.join(start, written)) for start in (self._cwd, beside)]
        for folder in folders:
            if is_a_project(folder):
                return folder
        if any(map(os.path.isdir, folders)):
            raise InputError(
                f"{where} installs the folder {written}, which has neither a pyproject.toml nor a "
                "setup.py.\nAdd one, or drop the line: a job imports from its own folder, or from "
                "--env PYTHONPATH=src."
            )
        raise InputError(
            f"{where} installs the folder {written}, and there is no such folder.\n"
            "Correct the path. If `pip freeze` wrote it, give the package's name and version."
        )


def _joined(text: str) -> Iterator[NumberedLine]:
    """Yield each line with those that a backslash joins to it, and the number of the first."""
    parts: list[str] = []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        is_comment = line.lstrip().startswith("#")
        if line.rstrip().endswith("\\") and not is_comment:
            parts.append(line.rstrip().removesuffix("\\"))
        else:
            yield number - len(parts), "".join(parts) + (" " if is_comment else "") + line
            parts = []


def _split_at_options(line: str) -> tuple[str, str]:
    """Return the package that a line names, if any, and the options after it."""
    if first_option := re.search(r"(^|\s)-", line):
        return line[: first_option.start()].strip(), line[first_option.start() :].strip()
    return line, ""


def _parse_options(text: str, where: str) -> list[tuple[str, str]]:
    """Return each option's long name and value. Loose words have an empty name."""
    if not text:
        return []
    if editable := re.fullmatch(r"(-e|--editable)[=\s]*([^\"';]+)(;.*)", text):
        return [("editable", editable[2].strip()), ("", editable[3])]  # A marker keeps its quotes.
    try:
        found, words = getopt.gnu_getopt(
            shlex.split(text),
            "".join(f"{short[1]}:" for short in _SHORT_OPTIONS),
            [*_FLAGS, *(f"{name}=" for name in _OPTIONS_WITH_A_VALUE)],
        )
    except (ValueError, getopt.GetoptError) as error:
        raise InputError(
            f"{where}: {str(error).lower()}.\nA requirements file takes only some of pip's "
            "options. Give the others as variables, as in --env PIP_NO_DEPS=1."
        ) from None
    options = [(_SHORT_OPTIONS.get(name, name[2:]), value) for name, value in found]
    return options + [("", word) for word in words]


def _path_in(location: str) -> str:
    """Return the path that a plain path or a `file:` URL names."""
    if url := re.fullmatch(r"file:(?://(?:localhost)?)?(.*)", location):
        return unquote(url[1]) or "."
    return location


def _advice(line: str) -> str:
    if re.match(r"(python[\d.]* -m |!|%)?pip[\d.]* install|conda ", line):
        return "List only the packages, one on each line."
    if re.fullmatch(r"[\w.-]+=[^=]+=[^=]+", line):
        return "conda wrote this line. Give the environment.yml that `conda env export` writes."
    return "Write one package on each line, as in numpy or numpy==2.1.0."
