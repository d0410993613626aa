"""How a submitter and a host tell each other about a job's environment.

`GPUBUS_ULIMITS` goes from the submitter to the host. It travels in the environment so that it
reaches exactly the jobs that keep their submitter's environment.

`GPUBUS_ADDED` goes from the host to the job. It lists what gpubus added to the job's environment
under names that are not its own, so that a job submitted from this job can be spared them.

`GPUBUS_CONFINE`, given with `--env`, asks a host to confine a job that it would otherwise trust.

In a snapshot job's search paths, an entry that starts with "./" is a part of the snapshot, from
the folder in which the job starts.
"""

import json
import os
import re

Environment = dict[bytes, bytes]

ULIMITS_VARIABLE = b"GPUBUS_ULIMITS"
ADDED_VARIABLE = b"GPUBUS_ADDED"
CONFINE_VARIABLE = b"GPUBUS_CONFINE"
PORT_VARIABLE = b"GPUBUS_PORT"
# With `--port 0`, the host puts the job's free port here. In `${port}` the braces are a shell's.
PORT_PLACEHOLDER = re.compile(rb"(?<!\$)\{port\}")
SEARCH_PATHS = (b"PATH", b"PYTHONPATH")
# The variables that tell some program where to find code.
CODE_PATHS = (
    *SEARCH_PATHS,
    b"LD_LIBRARY_PATH",
    b"LD_PRELOAD",
    b"LIBRARY_PATH",
    b"CPATH",
    b"BASH_ENV",
    b"UV_PROJECT",
    b"CLASSPATH",
    b"JULIA_LOAD_PATH",
    b"JULIA_PROJECT",
    b"MATLABPATH",
    b"NODE_PATH",
    b"PERL5LIB",
    b"R_LIBS",
    b"R_LIBS_USER",
)

# These limits say what a program needs in order to work, and so they hold on any machine.
PORTABLE_ULIMITS = ("NOFILE", "STACK", "CORE", "MEMLOCK")
# These protect one machine. A login node's hour of CPU time must not end a training elsewhere.
LOCAL_ULIMITS = ("AS", "CPU", "DATA", "FSIZE", "NPROC")


def with_additions(env: Environment, additions: Environment) -> Environment:
    """Return `env` with these variables set, and with a record that gpubus set them.

    The value of a search path, such as PATH, is one folder, which goes before the others.
    """
    result = env | additions
    for name in SEARCH_PATHS:
        if name in additions and env.get(name):
            result[name] = additions[name] + b":" + env[name]
    pairs = [*_additions_in(env), *additions.items()]
    record = [[os.fsdecode(name), os.fsdecode(value)] for name, value in pairs]
    result[ADDED_VARIABLE] = json.dumps(record).encode()
    return result


def without_additions(env: Environment) -> Environment:
    """Return `env` less what `with_additions` put in. A value that the job changed stays."""
    result = dict(env)
    result.pop(ADDED_VARIABLE, None)
    for name, value in _additions_in(env):
        if result.get(name) == value:
            del result[name]
        elif name in SEARCH_PATHS and value in (folders := result.get(name, b"").split(b":")):
            folders.remove(value)
            result[name] = b":".join(folders)
    return result


def _additions_in(env: Environment) -> list[tuple[bytes, bytes]]:
    if ADDED_VARIABLE not in env:
        return []
    try:
        record = json.loads(env[ADDED_VARIABLE])
        return [(os.fsencode(name), os.fsencode(value)) for name, value in record]
    except (ValueError, TypeError):  # A job can write anything in its own environment.
        return []


def anchored_in(folder: bytes, env: Environment) -> Environment:
    """Return `env` with the "./" entries of its search paths made absolute, so `cd` is safe."""
    if b":" in folder:  # A search path cannot spell it.
        return env

    def anchored(entry: bytes) -> bytes:
        return os.path.normpath(os.path.join(folder, entry)) if entry.startswith(b"./") else entry

    names = env.keys() & CODE_PATHS
    return env | {name: b":".join(map(anchored, env[name].split(b":"))) for name in names}


def pack_ulimits(limits: dict[str, int]) -> bytes:
    return " ".join(f"{name}={soft}" for name, soft in limits.items()).encode()


def unpack_ulimits(packed: bytes, wanted: tuple[str, ...]) -> dict[str, int]:
    """Return the wanted limits, and skip whatever `pack_ulimits` could not have written."""
    pairs = (word.partition("=") for word in packed.decode("ascii", errors="replace").split())
    return {
        name: int(soft)
        for name, _, soft in pairs
        if name in wanted and (soft == "-1" or (soft.isdigit() and len(soft) < 19))
    }
