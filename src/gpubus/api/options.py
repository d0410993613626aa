"""Turns commands and their options into what the scheduler is sent."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict, cast

from gpubus.api.environment import File, Text, encoded, given_variables
from gpubus.api.project import find_project, read_project
from gpubus.home.machine import machine_id
from gpubus.home.sharing import shared_path_of
from gpubus.messages.jobs import JobSpec, pack_env
from gpubus.messages.limits import MAX_NAME_CHARS, fault_in
from gpubus.messages.members import is_name
from gpubus.model.errors import InputError
from gpubus.model.units import parse_duration

Command = str | Sequence[Text]
_RIVALS = (("in_place", "snapshot"), ("nodes", "ranks"))  # One given overrides a project's other.


class JobOptions(TypedDict, total=False):
    gpus: int
    name: str | None
    env: Mapping[str, str] | None
    env_file: File | Sequence[File] | None
    time: float | str | None
    grace: float | str | None
    estimate: float | str | None
    shell: bool
    warm: bool
    wait_for_host: bool
    host: str | None
    vlan: int | None
    needs: File | Sequence[File] | None
    nodes: int | None
    ranks: int | None
    failover: bool
    in_place: bool
    snapshot: bool
    include: str | Sequence[str] | None
    requirements: File | None
    setup: str | None


class Batch(NamedTuple):
    """Jobs that share their options, described as running in place until that is decided."""

    specs: list[JobSpec]
    given: dict[bytes, bytes]  # The variables that go with them to any machine.
    files: Literal["in_place", "snapshot", "either"]
    include: Sequence[str]
    must_match: Sequence[str]  # Those given, and not a project's: it has other folders too.

    def environment(self) -> dict[bytes, bytes]:
        return {**os.environb, **self.given}


def describe_jobs(commands: Iterable[Command], options: JobOptions) -> Batch:
    """All are checked before any is sent."""
    if unknown := sorted(options.keys() - JobOptions.__annotations__.keys()):
        from gpubus.home.tables import suggestion

        hint = suggestion(unknown[0], JobOptions.__annotations__)
        raise InputError(f"{unknown[0]!r} is not a job option.\n{hint}")
    if must_match := _texts(options.get("include"), "include"):
        options = cast(JobOptions, {**options, "snapshot": True})
    given = given_variables(options.get("env_file"), options.get("env"))
    if project := find_project(os.fsdecode(_cwd())):
        defaults = read_project(project, JobOptions.__annotations__, _check_default)
        given = given_variables(defaults.get("env_file"), defaults.get("env")) | given
        options = _with_defaults(options, defaults)
    batch = Batch([], given, _files(options), _texts(options.get("include"), "include"), must_match)
    common, env = _common_spec(options), pack_env(batch.environment())
    for command in commands:
        words = _words(command, options.get("shell", False))
        argv = (_shell(), b"-c", *words) if options.get("shell") else words
        spec = common._replace(argv=argv, name=common.name or _default_name(words))
        if fault := fault_in(spec, env):
            raise InputError(fault)
        batch.specs.append(spec)
    return batch


def as_name(text: str) -> str:
    """Names are UTF-8, so a byte that is not gets spelled out."""
    return encoded(text).decode(errors="backslashreplace")


def _check_default(option: Any) -> None:
    ((key, value),) = option.items()
    if JobOptions.__annotations__[key] is bool and type(value) is not bool:
        raise InputError(f"{key} must be true or false, without quotes.")
    given_variables(option.get("env_file"), option.get("env"))
    _texts(option.get("include"), "include")
    if fault := fault_in(_common_spec(option)._replace(argv=(b"true",)), b""):
        raise InputError(fault)


def _with_defaults(options: JobOptions, defaults: dict[str, Any]) -> JobOptions:
    chosen = {key: value for key, value in options.items() if value is not None}
    for rivals in _RIVALS:
        if any(chosen.get(key) for key in rivals):
            defaults = {key: value for key, value in defaults.items() if key not in rivals}
    for key in ("include", "needs"):
        chosen[key] = [*_texts(defaults.get(key), key), *_texts(chosen.get(key), key)]
    return cast(JobOptions, defaults | chosen)


def _files(options: JobOptions) -> Literal["in_place", "snapshot", "either"]:
    if options.get("in_place") and options.get("snapshot"):
        raise InputError(
            "--in-place takes no snapshot, so it goes with neither --snapshot nor --include."
        )
    return (
        "in_place"
        if options.get("in_place")
        else "snapshot"
        if options.get("snapshot")
        else "either"
    )


def _common_spec(options: JobOptions) -> JobSpec:
    cwd, gpus, name = _cwd(), options.get("gpus", 1), _text(options.get("name"), "name")
    if type(gpus) is not int:
        raise InputError(f"gpus must be a whole number, not {gpus!r}.")
    nodes, ranks = _count(options.get("nodes"), "nodes"), _count(options.get("ranks"), "ranks")
    if nodes and ranks:
        raise InputError("--nodes and --ranks are two ways to ask for a gang.\nGive one.")
    if (host := _text(options.get("host"), "host")) and not is_name(host):
        raise InputError(f"{host!r} is not a host's name.\n`gpubus hosts` lists them.")
    time, grace, estimate = options.get("time"), options.get("grace"), options.get("estimate")
    needs = [os.path.expanduser(path) for path in _texts(options.get("needs"), "needs")]
    spec = JobSpec(
        argv=(),
        cwd=cwd,
        name=as_name(name),
        gpus=gpus,
        machine=machine_id(),
        origin=machine_id(),
        shared=shared_path_of(cwd),
        umask=_umask(),
        time_s=None if time is None else parse_duration(time),
        estimate_s=None if estimate is None else parse_duration(estimate),
        warm=bool(options.get("warm")),
        wait_for_host=bool(options.get("wait_for_host")),
        nodes=nodes or ranks or 1,
        gang="nodes" if nodes else "ranks" if ranks else None,
        failover=bool(options.get("failover")),
        host=host or None,
        vlan=_count(options.get("vlan"), "vlan"),
        needs=tuple(dict.fromkeys(os.path.abspath(encoded(path)) for path in needs)),
        requirements=_requirements(options.get("requirements"), cwd),
        setup=encoded(_text(options.get("setup"), "setup")) or None,
    )
    return spec if grace is None else spec._replace(grace_s=parse_duration(grace))


def _cwd() -> bytes:
    try:
        return os.getcwdb()
    except FileNotFoundError:
        raise InputError("the working directory was deleted.\nChange to one that exists.") from None


def _text(value: object, option: str) -> str:
    if value is not None and not isinstance(value, str):
        raise InputError(f"{option} must be text, not {value!r}.")
    return value or ""


def _texts(value: object, option: str) -> list[str]:
    items: Sequence[Any] = (
        value if isinstance(value, list | tuple) else [] if value is None else [value]
    )
    if not all(isinstance(item, str | os.PathLike) and os.fspath(item) for item in items):
        raise InputError(f"{option} must be a path or a list of paths, not {value!r}.")
    return [os.fspath(item) for item in items]


def _count(value: object, option: str) -> int | None:
    if value is not None and (type(value) is not int or not 0 < value < 2**31):
        raise InputError(f"{option} must be a whole number from 1 up, not {value!r}.")
    return value


def _requirements(path: object, cwd: bytes) -> bytes | None:
    if not path:
        return None
    from gpubus.home.requirements import files_behind

    if not isinstance(path, str | os.PathLike):
        raise InputError(f"requirements must be the name of one file, not {path!r}.")
    first, *_ = files_behind(os.path.expanduser(path), os.fsdecode(cwd))
    return os.path.relpath(encoded(first), cwd)


def _words(command: Command, shell: bool) -> tuple[bytes, ...]:
    if isinstance(command, str | bytes):
        if not shell:
            raise InputError(
                'a command is a list, such as ["python", "train.py"].\n'
                "To run one line with the shell, add shell=True."
            )
        command = [command]
    try:
        words = tuple(map(encoded, command))
    except TypeError as error:
        raise InputError(f"each argument must be text, bytes or a path: {error}.") from None
    if shell and len(words) != 1:
        raise InputError(
            f"--shell takes the whole line as one argument, and got {len(words)}.\n"
            "Put it in quotes: gpubus run --shell -- 'make data && python train.py'"
        )
    return words


def _shell() -> bytes:
    return b"/bin/bash" if os.path.exists("/bin/bash") else b"/bin/sh"


def _default_name(words: tuple[bytes, ...]) -> str:
    """The script or module if there is one, else the program."""
    parts = b" ".join(words[:8])[:1000].split() or [b""]
    scripts = [part[:-3] for part in parts if part.endswith((b".py", b".sh"))]
    modules = parts[2:3] if parts[1:2] == [b"-m"] else []
    name = os.path.basename((modules or scripts or parts)[0])
    return name.decode(errors="backslashreplace")[:MAX_NAME_CHARS]


def _umask() -> int:
    try:  # Setting it just to read it would race with other threads.
        with open("/proc/self/status", "rb") as status:
            return next(int(line.split()[1], 8) for line in status if line.startswith(b"Umask:"))
    except (OSError, StopIteration):
        return 0o022
