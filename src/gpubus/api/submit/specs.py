"""Builds the parts of a job's spec: those that its options set, and those that its command does."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from gpubus.api.submit.env import Text, encoded
from gpubus.api.submit.options import OPTIONS
from gpubus.home.machine import machine_id
from gpubus.home.sharing import shared_path_of
from gpubus.messages.limits import MAX_NAME_CHARS, fault_in
from gpubus.messages.specs import JobSpec
from gpubus.model.errors import InputError

Command = str | Sequence[Text]


def common_spec(options: Mapping[str, Any]) -> JobSpec:
    """Return the spec that the options describe. It has no command yet, and runs in place."""
    cwd = working_folder()
    fields = gang_fields(options)
    for name, value in options.items():
        option = OPTIONS[name]
        if option.field and (checked := option.kind.read(value, name)) is not None:
            fields[option.field] = checked
    spec = JobSpec(
        argv=(),
        cwd=cwd,
        machine=machine_id(),
        origin=machine_id(),
        shared=shared_path_of(cwd),
        umask=_umask(),
        **fields,
    )
    if fault := fault_in(spec._replace(argv=(b"true",)), b""):
        raise InputError(fault)
    return with_requirements(spec, spec.requirements)


def with_requirements(spec: JobSpec, file: bytes | None) -> JobSpec:
    """Return the spec with this requirements file, and with the tool that the file needs."""
    if not file:
        return spec._replace(requirements=None, requirements_kind=None, reads_build_logs=False)
    from gpubus.home.requirements.kinds import kind_of, read_requirements

    start = os.fsdecode(spec.starting_folder())
    path = os.path.join(start, os.fsdecode(file))
    kind = kind_of(path)
    if kind is None and read_requirements(path, start, os.environ).projects:
        kind = "uv"  # This keeps it from a host of release 0.3, whose pip would refuse it.
    return spec._replace(requirements=file, requirements_kind=kind, reads_build_logs=True)


def gang_fields(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the spec's fields for `nodes` or `ranks`, which are two ways to ask for a gang."""
    nodes = OPTIONS["nodes"].kind.read(options.get("nodes"), "nodes")
    ranks = OPTIONS["ranks"].kind.read(options.get("ranks"), "ranks")
    if nodes and ranks:
        raise InputError("--nodes and --ranks are two ways to ask for a gang.\nGive one.")
    if nodes:
        return {"gang": "nodes", "nodes": nodes}
    if ranks:
        least, most = ranks
        return {"gang": "ranks", "nodes": least, "max_nodes": most or 0}
    return {}


def in_place(spec: JobSpec) -> JobSpec:
    """Return the spec without what only a snapshot job has, which a project's defaults may give."""
    return spec._replace(
        cwd=spec.starting_folder(),
        subfolder=b"",
        inputs=(),
        outputs=(),
        checkpoint=(),
        checkpoint_every_s=None,
    )


def working_folder() -> bytes:
    try:
        return os.getcwdb()
    except FileNotFoundError:
        raise InputError("the working directory was deleted.\nChange to one that exists.") from None


def words_of(command: Command, shell: bool) -> tuple[bytes, ...]:
    """Return a command's arguments as bytes. With `shell`, a command is exactly one line."""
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


def default_name(words: tuple[bytes, ...]) -> str:
    """Return the name of a command's module or script if it has one, and else its program's."""
    parts = b" ".join(words[:8])[:1000].split() or [b""]
    scripts = [part[:-3] for part in parts if part.endswith((b".py", b".sh"))]
    name = scripts[0] if scripts else parts[0]
    if len(parts) > 2 and parts[1] == b"-m":
        name = parts[2]
    return os.path.basename(name).decode(errors="backslashreplace")[:MAX_NAME_CHARS]


def _umask() -> int:
    """Return this process's umask. `os.umask` reads it only by setting it, which races threads."""
    try:
        with open("/proc/self/status", "rb") as status:
            return next(int(line.split()[1], 8) for line in status if line.startswith(b"Umask:"))
    except (OSError, StopIteration):
        return 0o022
