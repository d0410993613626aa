"""Turns a command and its options into what the scheduler is sent."""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

from gpubus.home.files import read_text
from gpubus.home.machine import machine_id
from gpubus.messages.jobs import JobSpec, pack_env
from gpubus.messages.limits import MAX_NAME_CHARS, fault_in
from gpubus.model.errors import InputError
from gpubus.model.units import parse_duration

Text = str | bytes | os.PathLike[str]
File = str | os.PathLike[str]
Command = str | Sequence[Text]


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


def describe_jobs(commands: Iterable[Command], options: JobOptions) -> tuple[list[JobSpec], bytes]:
    """The jobs and the environment that they share. All are checked before any is sent."""
    if unknown := sorted(options.keys() - JobOptions.__annotations__.keys()):
        from gpubus.home.tables import suggestion

        hint = suggestion(unknown[0], JobOptions.__annotations__)
        raise InputError(f"{unknown[0]!r} is not a job option.\n{hint}")
    common, env = _common_spec(options), _environment(options)
    specs = []
    for command in commands:
        words = _words(command, options.get("shell", False))
        argv = (_shell(), b"-c", *words) if options.get("shell") else words
        spec = common._replace(argv=argv, name=common.name or _default_name(words))
        if fault := fault_in(spec, env):
            raise InputError(fault)
        specs.append(spec)
    return specs, env


def as_name(text: str) -> str:
    """Names are UTF-8, so a byte that is not gets spelled out."""
    return _encoded(text).decode(errors="backslashreplace")


def _common_spec(options: JobOptions) -> JobSpec:
    gpus, name = options.get("gpus", 1), options.get("name") or ""
    if type(gpus) is not int:
        raise InputError(f"gpus must be a whole number, not {gpus!r}.")
    if not isinstance(name, str):
        raise InputError(f"name must be text, not {name!r}.")
    try:
        cwd = os.getcwdb()
    except FileNotFoundError:
        raise InputError("the working directory was deleted.\nChange to one that exists.") from None
    time, grace, estimate = options.get("time"), options.get("grace"), options.get("estimate")
    spec = JobSpec(
        argv=(),
        cwd=cwd,
        name=as_name(name),
        gpus=gpus,
        machine=machine_id(),
        umask=_umask(),
        time_s=None if time is None else parse_duration(time),
        estimate_s=None if estimate is None else parse_duration(estimate),
        warm=bool(options.get("warm")),
        wait_for_host=bool(options.get("wait_for_host")),
    )
    return spec if grace is None else spec._replace(grace_s=parse_duration(grace))


def _words(command: Command, shell: bool) -> tuple[bytes, ...]:
    if isinstance(command, str | bytes):
        if not shell:
            raise InputError(
                'a command is a list, such as ["python", "train.py"].\n'
                "To run one line with the shell, add shell=True."
            )
        command = [command]
    try:
        words = tuple(map(_encoded, command))
    except TypeError as error:
        raise InputError(f"each argument must be text, bytes or a path: {error}.") from None
    if shell and len(words) != 1:
        raise InputError(
            f"--shell takes the whole line as one argument, and got {len(words)}.\n"
            "Put it in quotes: gpubus run --shell -- 'make data && python train.py'"
        )
    return words


def _encoded(text: Text) -> bytes:
    try:
        return os.fsencode(text)
    except UnicodeEncodeError:  # The locale cannot spell it, and UTF-8 is the best guess.
        return str(text).encode(errors="backslashreplace")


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


def _environment(options: JobOptions) -> bytes:
    env = dict(os.environb)
    files, given = options.get("env_file") or [], options.get("env") or {}
    if not isinstance(given, Mapping):
        raise InputError('env must be a mapping, such as {"SEED": "1"}.')
    files = [files] if isinstance(files, str | os.PathLike) else files
    for key, value in [*(item for f in files for item in read_env_file(f).items()), *given.items()]:
        if not isinstance(key, str) or not key or "=" in key or "\0" in key:
            raise InputError(f"{key!r} cannot be the name of a variable.")
        if not isinstance(value, str | bytes | os.PathLike) or b"\0" in _encoded(value):
            raise InputError(f"the value of {key} must be text with no NUL byte.")
        if key in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
            raise InputError(
                f"{key} cannot be given: gpubus sets it to the job's own GPUs.\n"
                "Leave it out, and say how many the job needs with --gpus."
            )
        env[_encoded(key)] = _encoded(value)
    return pack_env(env)


def read_env_file(path: File) -> dict[str, str]:
    """Errors name the line and never quote it: it may hold a secret."""
    from dotenv.parser import parse_stream

    variables = {}
    for entry in parse_stream(io.StringIO(read_text(path))):
        text, line = entry.original
        line += text[: len(text) - len(text.lstrip())].count("\n")  # It starts at blank lines.
        where = f"{os.fspath(path)}, line {line}"
        if entry.error:
            raise InputError(f"{where}: this is not NAME=VALUE, or its quote is left open.")
        if entry.key is None:
            continue
        if entry.value is None and entry.key not in os.environ:
            raise InputError(
                f"{where}: it has no =, and names no variable that is set here.\n"
                "Write NAME=VALUE, or start the line with # to skip it."
            )
        variables[entry.key] = os.environ[entry.key] if entry.value is None else entry.value
    return variables
