"""Reads conda's files: an `environment.yml`, or a list of packages as `conda list` writes one.

gpubus reads these files itself and gives the tool a plain list of channels and packages. So the
`name:` and the `prefix:` of a file decide nothing, and conda, mamba and micromamba all get the
same request, although each reads an `environment.yml` in its own way.
"""

import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import yaml

from gpubus.home.requirements.pip_files import NumberedLine, read_pip_lines
from gpubus.home.requirements.record import Requirements
from gpubus.home.texts import BadLine, errors_in, read_text
from gpubus.model.errors import InputError

EXPLICIT = "@EXPLICIT"  # The line after which a list has the addresses of packages.
YAML_SUFFIXES = (".yml", ".yaml")

# A base loader keeps every value as text, so that 3.10 stays 3.10. The one in C is much faster.
_LOADER = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader
_MOST_DEPTH = 20
_SECTIONS = ("channels", "dependencies", "variables")
_VARIABLE = re.compile(r"\$\{(\w+)\}|\$(\w+)")
_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SELECTOR = re.compile(r"sel\((\w+)\)")  # mamba's way to name a package for one system.
_OTHER_SYSTEM = re.compile(r"/((?:osx|win)-\w+)/[^/]+$")
_FROM_PYPI = re.compile(r"([^=]+)=([^=]+)=pypi_0")  # How `conda list --export` shows pip's.
_PIP_COMMENT = re.compile(r"# pip (\S+ @ \S+)")  # How conda-lock's lists show pip's.
_SOLVE_AFRESH = "`conda env export --from-history` writes a file that suits any system."


class CondaFile(NamedTuple):
    path: str
    packages: list[str]  # conda's specifications, or addresses if the file `is_explicit`.
    is_explicit: bool
    channels: list[str]
    variables: dict[str, str]  # Those that the job gets.
    pip_lines: list[str]  # As they are written.
    pip: Requirements  # What those lines lead to.

    def requirements(self) -> Requirements:
        return self.pip._replace(files=[self.path, *self.pip.files])


class _Contents(NamedTuple):
    packages: list[str]
    pip_lines: list[NumberedLine]
    channels: list[str]
    variables: dict[str, str]
    is_explicit: bool = False


def read_conda_file(path: str, cwd: str, env: Mapping[str, str]) -> CondaFile:
    """Read and check the file for a job that starts in `cwd` with the variables `env`."""
    path = os.path.normpath(os.path.join(cwd, path))
    name = os.path.relpath(path, cwd)
    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")  # As pasted from a web page.
    with errors_in(name):
        contents = _read_yaml(text) if path.lower().endswith(YAML_SUFFIXES) else _read_list(text)
        if not contents.packages and not contents.pip_lines:
            raise InputError("it names no package.\nList at least one, such as python=3.12.")
    beside = os.path.dirname(path)  # conda runs pip in the file's folder.
    pip = read_pip_lines(contents.pip_lines, name=name, beside=beside, cwd=beside, env=env)
    packages = contents.packages
    if contents.is_explicit:
        packages = [_expanded(address, env) for address in packages]
    return CondaFile(
        path=path,
        packages=packages,
        is_explicit=contents.is_explicit,
        channels=[_expanded(channel, env) for channel in contents.channels],
        variables=contents.variables,
        pip_lines=[line for _, line in contents.pip_lines],
        pip=pip,
    )


def _expanded(address: str, env: Mapping[str, str]) -> str:
    """Fill in the variables by which a file keeps a private channel's token out of git."""
    return _VARIABLE.sub(lambda match: env.get(match[1] or match[2], match[0]), address)


def _read_list(text: str) -> _Contents:
    """Read the output of `conda list --explicit` or of `conda list --export`."""
    packages = []
    pip_lines = []
    is_explicit = False
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line == EXPLICIT:
            is_explicit = True
        elif comment := _PIP_COMMENT.fullmatch(line):
            pip_lines.append((number, comment[1]))
        elif not line or line.startswith("#"):
            continue
        elif from_pypi := _FROM_PYPI.fullmatch(line):
            pip_lines.append((number, f"{from_pypi[1]}=={from_pypi[2]}"))
        elif other := _OTHER_SYSTEM.search(line):
            raise BadLine(
                number, f"this package is for {other[1]}, and hosts run Linux.\n{_SOLVE_AFRESH}"
            )
        elif is_explicit and not re.search(r"\.(conda|tar\.bz2)(#\S+)?$", line):
            raise BadLine(
                number,
                f"{line!r} is not the address of a conda package.\n"
                "Write the file again with `conda list --explicit`.",
            )
        else:
            packages.append(_checked_package(line, number))
    return _Contents(packages, pip_lines, channels=[], variables={}, is_explicit=is_explicit)


def _read_yaml(text: str) -> _Contents:
    sections = _sections_of(_parse(text))
    packages = []
    pip_lines = []
    for entry in _entries(sections["dependencies"], "dependencies"):
        if not isinstance(entry, yaml.MappingNode):
            packages.append(_checked_package(_text_of(entry), _line_of(entry)))
            continue
        for key, value in entry.value:
            if _text_of(key) == "pip":
                pip_lines += [(_line_of(each), _text_of(each)) for each in _entries(value, "pip")]
            elif not (selector := _SELECTOR.fullmatch(key.value)):
                raise BadLine(
                    _line_of(key),
                    f"`{key.value}:` is not a package, and only `pip:` may start a section here.\n"
                    "Write a package as in `- numpy=1.26`.",
                )
            elif selector[1] in ("linux", "unix"):
                packages.append(_checked_package(_text_of(value), _line_of(value)))
    channels = [_text_of(each) for each in _entries(sections.get("channels"), "channels")]
    return _Contents(packages, pip_lines, channels, dict(_variables(sections.get("variables"))))


def _parse(text: str) -> yaml.Node | None:
    """Return the document as a tree of nodes, which know their lines."""
    try:
        depth = 0
        for event in yaml.parse(text, _LOADER):  # The C loader crashes on a very deep document.
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            if depth > _MOST_DEPTH:
                raise InputError("its lists are nested too deeply.\nIs it the right file?")
        document: yaml.Node | None = yaml.compose(text, _LOADER)
    except yaml.MarkedYAMLError as error:
        assert error.problem_mark
        raise BadLine(
            error.problem_mark.line + 1,
            f"this is not valid YAML: {error.problem}.\n"
            "Check the indentation, which must be made of spaces, and the quotes.",
        ) from None
    except yaml.YAMLError:
        raise InputError("it has control characters.\nIs it the right file?") from None
    return document


def _sections_of(document: yaml.Node | None) -> dict[str, yaml.Node]:
    """Return the top level's values. A key that conda would ignore is refused if it is a slip."""
    sections: dict[str, yaml.Node] = {}
    for key, value in document.value if isinstance(document, yaml.MappingNode) else ():
        name = _text_of(key)
        if name in sections and name in _SECTIONS:
            raise BadLine(_line_of(key), f"this is a second `{name}:`.\nMerge it with the first.")
        if name == "pip":
            raise BadLine(
                _line_of(key), "`pip:` is not a section.\nPut `- pip:` under `dependencies:`."
            )
        similar = [each for each in _SECTIONS if name.lower().startswith(each[:6])]
        if similar and name not in _SECTIONS:
            raise BadLine(_line_of(key), f"`{name}:` is unknown.\nDid you mean `{similar[0]}:`?")
        sections[name] = value
    if sections.keys() >= {"metadata", "package"}:
        raise InputError(
            "it is a lock of conda-lock, which conda cannot read.\n"
            "Name the list that `conda-lock render --kind explicit` writes."
        )
    if "dependencies" not in sections:
        raise InputError(
            "it has no `dependencies:`, so it is not a conda environment.\n"
            "`conda env export --from-history` writes such a file."
        )
    return sections


def _entries(node: yaml.Node | None, title: str) -> list[yaml.Node]:
    """Return a list's entries. People comment out entries, and may leave the title or the dash."""
    if node is None or node.value == "":
        return []
    if not isinstance(node, yaml.SequenceNode):
        raise BadLine(
            _line_of(node),
            f"`{title}:` must be a list.\nPut each entry on a line of its own, after `- `.",
        )
    return [entry for entry in node.value if entry.value != ""]


def _variables(node: yaml.Node | None) -> Iterator[tuple[str, str]]:
    if node is None or node.value == "":
        return
    if not isinstance(node, yaml.MappingNode):
        raise BadLine(_line_of(node), "`variables:` must have lines as in `NAME: value`.")
    for key, value in node.value:
        if not _VARIABLE_NAME.fullmatch(_text_of(key)):
            raise BadLine(
                _line_of(key),
                f"{key.value!r} is not the name of a variable.\nUse letters, digits and _.",
            )
        yield key.value, _text_of(value)


def _checked_package(package: str, line: int) -> str:
    if package.startswith(("-", ".", "git+")):
        raise BadLine(
            line,
            f"{package!r} is for pip, and stands among conda's packages.\n"
            "In an environment.yml, indent it under `- pip:`.",
        )
    if " - " in package:  # YAML has joined the more deeply indented lines to this one.
        raise BadLine(
            line,
            f"the lines after `- {package.split()[0]}` are indented too far.\n"
            "Line them up with it, or write `- pip:`, with the colon, to start pip's packages.",
        )
    return package


def _text_of(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode) or "\0" in node.value:
        raise BadLine(_line_of(node), "this must be plain text.\nPut it in quotes.")
    return str(node.value)


def _line_of(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
