"""The kinds of value that a job option can have, such as a size or a duration.

A value takes one path, wherever it comes from. A word of the command line is first turned into the
value that a Python caller would have given. A value from Python or from `.gpubus.toml` may be of
any type. The kind's `check` then refuses it, or returns it in the form that a JobSpec holds.
Plain text and numbers are tested with `model/checks.py`, as the keys of a settings file are.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, cast

from gpubus.api.submit.env import encoded, given_variables, list_env_files
from gpubus.messages.limits import HIGHEST_PORT, MAX_PRIORITY
from gpubus.messages.members import is_name
from gpubus.messages.specs import ANY_PORT, Inputs, PortMapping, Ranges
from gpubus.model.checks import Check, is_whole, number_between, whole_from
from gpubus.model.errors import InputError
from gpubus.model.ranges import merged
from gpubus.model.units import parse_duration, parse_size
from gpubus.services.client.ids import ids_in

SMALLEST_SIZE_BYTES = 2**20  # Anything less is a number whose unit was left out.
WHOLE_GPU = "whole"  # As a `gpu_memory`, this word overrides a project's default share.
GIT_ROOT = "git"  # As a `root`, this word means the top of the repository.


class Kind(NamedTuple):
    """How one kind of value is typed, checked and shown."""

    description: str  # The reference page gives this.
    check: Callable[[Any, str], Any]  # It takes the value, and the option's name for its errors.
    from_word: Callable[[str], object] = str
    to_json: Callable[[Any], object] = lambda value: value
    # On the command line a switch is --X or --no-X, and a flag is only --X.
    form: Literal["value", "repeatable", "switch", "flag"] = "value"
    is_path: bool = False  # In `.gpubus.toml`, a path is relative to that file.
    takes_none: bool = True  # None then means that the option is not given.

    def read(self, value: object, option: str) -> Any:
        """Return the value as a JobSpec holds it, or None if it is not given."""
        if value is None and self.takes_none:
            return None
        return self.check(value, option)


def flag_of(option: str) -> str:
    """Return an option's name as the command line spells it."""
    return "--" + option.replace("_", "-")


def as_name(text: str) -> str:
    """Return the text as a valid name. Names are UTF-8, so any other byte is spelled out."""
    return encoded(text).decode(errors="backslashreplace")


# Words of the command line.


def parse_count(word: str) -> int:
    if not re.fullmatch(r"[0-9]{1,15}", word):
        raise InputError(f"{word!r} is not a whole number of up to 15 digits.")
    return int(word)


def _parse_signed(word: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,15}", word):
        raise InputError(f"{word!r} is not a whole number, such as 5 or -5.")
    return int(word)


def _parse_number(word: str) -> float:
    if not re.fullmatch(r"[0-9]{1,15}(\.[0-9]*)?|\.[0-9]+", word):
        raise InputError(f"{word!r} is not a number, such as 4 or 0.5.")
    return float(word)


# Checks of a value.

_text: Callable[[object, str], str] = Check("text", lambda value: isinstance(value, str)).require
_whole_number = Check("a whole number", is_whole).require
_count = whole_from(1, below=2**31).require
_count_from_0 = whole_from(0, below=2**31).require


def _priority(value: Any, _: str) -> int:
    if not is_whole(value) or abs(value) > MAX_PRIORITY:
        raise InputError(
            f"a priority is a whole number from -{MAX_PRIORITY:,} to {MAX_PRIORITY:,}, "
            f"not {value!r}."
        )
    return int(value)


def _cpus(value: object, option: str) -> float:
    check = number_between(0.001, 1_000_000)
    return float(check.require(value, option, next_step="Leave it out to reserve none."))


def _ranks(value: object, option: str) -> tuple[int, int | None]:
    """Return the least and the most ranks of a gang. Only an elastic gang has a most."""
    if not isinstance(value, str):
        return _count(value, option), None
    match = re.fullmatch(r"\s*([0-9]{1,9})(?::([0-9]{1,9}))?\s*", value)
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise InputError(
            f"{value!r} is not a number of ranks.\n"
            "Write N from 1 up, or MIN:MAX for an elastic gang, as in 2:8."
        )
    return int(match[1]), int(match[2]) if match[2] else None


def _size_bytes(value: object, option: str) -> int:
    size_bytes = parse_size(value)
    if size_bytes < SMALLEST_SIZE_BYTES:
        raise InputError(
            f"{flag_of(option)} must be 1M or more, and {value} is {size_bytes:,} bytes.\n"
            "Write it with its unit, as 512M or 10G, or leave it out."
        )
    return size_bytes


def _gpu_share_bytes(value: object, option: str) -> int | None:
    return None if value == WHOLE_GPU else _size_bytes(value, option)


def _gpu_model(value: object, option: str) -> str:
    model = as_name(_text(value, option)).strip()
    if not model:
        raise InputError("--gpu-model is empty.\nGive a part of a name that `gpubus hosts` lists.")
    return model


def _host_name(value: object, option: str) -> str | None:
    host = _text(value, option)
    if host and not is_name(host):
        raise InputError(f"{host!r} is not a host's name.\n`gpubus hosts` lists them.")
    return host or None


def list_hosts(value: object, option: str) -> tuple[str, ...]:
    """Return the sorted names in a text or a list of texts, each of which may have commas."""
    is_many = isinstance(value, list | tuple | set | frozenset)
    items: Iterable[object] = cast(Iterable[object], value) if is_many else [value]
    words = {word.strip() for item in items for word in _text(item, option).split(",")}
    return tuple(word for word in sorted(words) if _host_name(word, option))


def list_paths(value: object, option: str) -> list[str]:
    """Return the paths or patterns of an option that takes none, one or a list."""
    if value is None:
        return []
    items: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str | os.PathLike) and os.fspath(item) for item in items):
        raise InputError(f"{option} must be a path or a list of paths, not {value!r}.")
    return [os.fspath(item) for item in items]


def _absolute_paths(value: object, option: str) -> tuple[bytes, ...]:
    paths = (encoded(os.path.expanduser(path)) for path in list_paths(value, option))
    return tuple(dict.fromkeys(map(os.path.abspath, paths)))


def _requirements_file(value: object, option: str) -> bytes | None:
    """Return the file's path from the working directory, once the file is known to be usable."""
    if not value:
        return None
    from gpubus.home.requirements.kinds import files_behind

    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{option} must be the name of one file, not {value!r}.")
    files = files_behind(os.path.expanduser(value), os.getcwd())
    return os.path.relpath(encoded(files[0]), os.getcwdb())


def _image(value: object, option: str) -> str | None:
    """Return the reference, with the whole path of its file if it names one."""
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{option} must be an image's name or path, not {value!r}.")
    from gpubus.api.submit.images import from_folder

    return from_folder(os.fsdecode(value), os.getcwd()) if value else None


def _root(value: object, option: str) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in str(value):
        raise InputError(f'{option} must be a folder\'s path or "{GIT_ROOT}", not {value!r}.')
    return os.fsdecode(value)


def _job_patterns(value: object, option: str) -> tuple[str, ...]:
    patterns = (as_name(pattern) for pattern in list_paths(value, option))
    return tuple(dict.fromkeys("*" if os.path.normpath(p) == "." else p for p in patterns))


def _inputs(value: object, option: str) -> list[Inputs]:
    """Return the jobs of each `IDS[:DIR]`, with the folder as typed. A mapping is DIR to jobs."""
    if isinstance(value, Mapping):
        return [
            Inputs(jobs=ids_in(jobs, option), folder=encoded(list_paths([folder], option)[0]))
            for folder, jobs in value.items()
        ]
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    inputs = []
    for item in items:
        folder = None
        if isinstance(item, str) and ":" in item:
            item, _, folder = item.partition(":")
            if not folder:
                raise InputError(f"--inputs {item}: has no folder.\nWrite such as {item}:runs.")
        inputs.append(
            Inputs(jobs=ids_in([item], option), folder=encoded(folder) if folder else None)
        )
    return inputs


def _data_sets(value: object, option: str) -> list[tuple[str, str]]:
    """Return the name and the path of each `NAME[:PATH]`. A name may be `OWNER/NAME`."""
    if isinstance(value, Mapping):
        raise InputError(
            f'{option} takes "NAME" or "NAME:PATH", or a list of those, not {value!r}.'
        )
    named = []
    for text in list_paths(value, option):
        # The colon of a placeholder's format, as in fold{index:02d}, starts no path.
        match = re.fullmatch(
            r"(?s)((?:[^/:.~][^/:]*/)?((?:\{[^{}/]*\}|[^/:])++))/?(?::(.+))?", text
        )
        if not match or match[2].startswith("."):
            raise InputError(
                f"--data {text[:80]!r} is not a data set's name.\n"
                "Write NAME or NAME:PATH. To make a data set of a folder: "
                "gpubus data push DIR --name NAME"
            )
        named.append((match[1], match[3] or match[2]))
    return named


def list_ports(value: object, option: str) -> tuple[PortMapping, ...]:
    """Return the mapping of each `[LOCAL:]PORT`. A port alone may be a number."""
    items = value if isinstance(value, list | tuple) else [value]
    mappings = tuple(dict.fromkeys(_port_mapping(item, option) for item in items))
    local_ports = [each.port if each.local is None else each.local for each in mappings]
    for port in local_ports:
        if port != ANY_PORT and local_ports.count(port) > 1:
            raise InputError(
                f"the local port {port} is given twice.\nEach port of the job needs its own."
            )
    return mappings


def _port_mapping(item: object, option: str) -> PortMapping:
    text = str(item) if is_whole(item) or isinstance(item, str) else ""
    match = re.fullmatch(r"\s*(?:([0-9]{1,5}):)?([0-9]{1,5})\s*", text)
    if not match or max(int(match[1] or 0), int(match[2])) > HIGHEST_PORT:
        raise InputError(
            f"{item!r} is not a {option}.\nWrite PORT or LOCAL:PORT, with numbers up to "
            f"{HIGHEST_PORT}, as in 6006 or 16006:6006. 0 is any free port."
        )
    return PortMapping(port=int(match[2]), local=int(match[1]) if match[1] else None)


def notify_target(value: object, option: str) -> str:
    """Return the command or the webhook's address that a notice goes to."""
    target = _text(value, option).strip()
    if re.fullmatch(r"[\w.+-]+@[\w.-]+", target):
        raise InputError(
            "--notify takes a command or a webhook, and sends no mail itself.\n"
            f"Try: --notify 'mail -s \"$GPUBUS_MESSAGE\" {target}'"
        )
    host = r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|\[[0-9a-fA-F:]+\]"
    is_webhook = re.fullmatch(rf"(?i:https?)://({host})(:[0-9]{{1,5}})?([/?][!-~]*)?", target, re.A)
    if "\0" in target or (re.match(r"\w+://", target) and not is_webhook):
        raise InputError(
            "that is no address that --notify can post to.\n"
            "Write it as https://HOST/PATH; for anything else, give a curl command."
        )
    return target


# A JobSpec's field as JSON.


def _null_if_empty(value: object) -> object:
    return value or None


def _decoded(data: bytes | None) -> str | None:
    return None if data is None else os.fsdecode(data)


def _id_pairs(ranges: Ranges) -> list[list[int]] | None:
    return [list(pair) for pair in merged(ranges)] if ranges else None


SWITCH = Kind("true or false", lambda value, _: bool(value), form="switch")
FLAG = SWITCH._replace(form="flag")

TEXT = Kind("text", lambda value, option: as_name(_text(value, option)))
SHELL_LINE = Kind(
    "text", lambda value, option: encoded(_text(value, option)) or None, to_json=_decoded
)
HOST_NAME = Kind("text", _host_name)
HOST_NAMES = Kind("text or a list", list_hosts, to_json=list, form="repeatable")
GPU_MODEL = Kind("text", _gpu_model, to_json=_null_if_empty)
# A target may be a secret. So it travels in the job's environment, and the spec only has a flag.
NOTIFY_TARGET = Kind("text", lambda value, option: bool(notify_target(value, option)))

COUNT = Kind("a whole number from 1", _count, from_word=parse_count, to_json=_null_if_empty)
COUNT_FROM_0 = Kind("a whole number from 0", _count_from_0, from_word=parse_count)
GPU_COUNT = Kind("a whole number from 0", _whole_number, from_word=parse_count, takes_none=False)
PRIORITY = Kind("a whole number", _priority, from_word=_parse_signed)
CPUS = Kind("a number", _cpus, from_word=_parse_number, to_json=_null_if_empty)
RANKS = Kind('a whole number, or `"MIN:MAX"`', _ranks)

DURATION = Kind("a duration", lambda value, _: parse_duration(value), from_word=parse_duration)
SIZE = Kind("a size", _size_bytes, to_json=_null_if_empty)
GPU_SHARE = Kind(f'a size, or `"{WHOLE_GPU}"`', _gpu_share_bytes, to_json=_null_if_empty)

JOBS = Kind("jobs", ids_in, to_json=_id_pairs, form="repeatable")
PATTERNS = Kind("a pattern or a list", list_paths, form="repeatable")
JOB_PATTERNS = Kind("a pattern or a list", _job_patterns, form="repeatable")
INPUTS = Kind("jobs, or a mapping of folders to jobs", _inputs, form="repeatable")
DATA_SETS = Kind("text or a list", _data_sets, form="repeatable")
ROOT = Kind(f'a path, or `"{GIT_ROOT}"`', _root, is_path=True)
PORTS = Kind(
    'a whole number, `"LOCAL:PORT"` or a list',
    list_ports,
    form="repeatable",
)
GRID = TEXT._replace(description="a key and its values", form="repeatable")
PATHS = Kind(
    "a path or a list",
    _absolute_paths,
    to_json=lambda paths: [os.fsdecode(path) for path in paths],
    form="repeatable",
    is_path=True,
)
REQUIREMENTS_FILE = Kind("a path", _requirements_file, to_json=_decoded, is_path=True)
IMAGE = Kind("a name or a path", _image, to_json=_null_if_empty)
VARIABLES = Kind("a mapping", lambda value, _: given_variables(None, value), form="repeatable")
ENV_FILES = Kind(
    "a path or a list", lambda value, _: list_env_files(value), form="repeatable", is_path=True
)
