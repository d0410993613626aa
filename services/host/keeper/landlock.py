"""Confines a job with Landlock, the part of Linux by which a process gives up its own rights.

A **ruleset** names the rights that it takes away everywhere, and the paths beneath which it gives
some back. It cannot make an exception inside such a path. Once a process has entered a ruleset, it
and all its descendants are in a **domain** for good, and cannot trace a process outside it, nor
read that process's environment or memory.

Each version of Landlock can take away more rights, and refuses a ruleset that names a later one.

The keeper builds the ruleset, and only the job's own process enters it, between fork and exec.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import stat
import struct
from typing import NamedTuple

# The versions from which Landlock can do each thing.
RENAMES_VERSION = 2  # Before it, no file can be renamed or linked into another folder.
TRUNCATION_VERSION = 3
SIGNALS_VERSION = 6
SOCKETS_VERSION = 9

_EXECUTE = 1 << 0
_WRITE_FILE = 1 << 1
_READ_FILE = 1 << 2
_READ_FOLDER = 1 << 3
_MAKE_DEVICES = 1 << 6 | 1 << 11
_REFER = 1 << 13
_TRUNCATE = 1 << 14
_CONNECT = 1 << 16
_FIRST_RIGHTS = (1 << 13) - 1
_RIGHTS_OF_A_FILE = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _CONNECT
_SCOPE_SIGNALS = 1 << 1

_RIGHTS_OF_ACCESS = {
    "list": _READ_FOLDER,
    "read": _EXECUTE | _READ_FILE | _READ_FOLDER,
    "use": _READ_FILE | _READ_FOLDER | _WRITE_FILE | _TRUNCATE,  # No file is made or removed.
    "write": (_FIRST_RIGHTS & ~_MAKE_DEVICES) | _REFER | _TRUNCATE,
    "connect": _CONNECT,
}

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = 1
_PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITIES_VERSION = 0x20080522
_CAPABILITY_SETS_BYTES = 24
# Linux does not show who is in a domain, so a confined process also carries a mark that it cannot
# shed: a hard limit on file locks, which Linux has not enforced since 2.4.
_RLIMIT_LOCKS = 10
_MARK = 2**31 - 2

_libc = ctypes.CDLL(None, use_errno=True)


class Rules(NamedTuple):
    """All that a confined job may reach."""

    version: int  # The version of Landlock to use.
    # Real paths, by their access: "list", "read", "use", "write" or "connect".
    paths: dict[str, list[str]]


def kernel_version() -> int:
    """Return this kernel's version of Landlock, or 0 if it has none or has it turned off."""
    try:
        return _call(_CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def make_ruleset(rules: Rules) -> int:
    """Return a descriptor of the ruleset, for `enter`. The caller closes it."""
    handled = _handled_rights(rules.version)
    scopes = _SCOPE_SIGNALS if rules.version >= SIGNALS_VERSION else 0
    attributes = struct.pack("=QQQ", handled, 0, scopes)
    ruleset = _call(_CREATE_RULESET, attributes, len(attributes), 0)
    for access, paths in rules.paths.items():
        for path in paths:
            with contextlib.suppress(OSError):  # The path is gone, and so it is not allowed.
                _allow(ruleset, path, _RIGHTS_OF_ACCESS[access] & handled)
    return ruleset


def enter(ruleset: int) -> None:
    """Confine this process, which must have only one thread, and all that it will start."""
    _, hard = resource.getrlimit(_RLIMIT_LOCKS)
    if hard == resource.RLIM_INFINITY or hard > _MARK:
        resource.setrlimit(_RLIMIT_LOCKS, (_MARK, _MARK))
    _restrict_thread(ruleset)


def confine_thread(rules: Rules) -> None:
    """Confine the calling thread until it ends. The other threads of its process stay free."""
    ruleset = make_ruleset(rules)
    try:
        _restrict_thread(ruleset)
    finally:
        os.close(ruleset)


def _restrict_thread(ruleset: int) -> None:
    if _libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "cannot give up new privileges")
    # A host may have been given capabilities, and some of those see through a domain.
    if _libc.capset(struct.pack("=Ii", _CAPABILITIES_VERSION, 0), bytes(_CAPABILITY_SETS_BYTES)):
        raise OSError(ctypes.get_errno(), "cannot give up capabilities")
    _call(_RESTRICT_SELF, ruleset, 0)


def is_confined(pid: int) -> bool:
    """Return whether the process is part of a confined job. Raise OSError if it is gone."""
    with open(f"/proc/{pid}/limits") as limits, open(f"/proc/{pid}/status", "rb") as status:
        locks = [line.split()[4] for line in limits if line.startswith("Max file locks")]
        if not locks:
            raise ProcessLookupError
        is_marked = locks[0].isdigit() and int(locks[0]) <= _MARK
        return is_marked and b"\nNoNewPrivs:\t1" in status.read()


def _handled_rights(version: int) -> int:
    rights = _FIRST_RIGHTS
    if version >= RENAMES_VERSION:
        rights |= _REFER
    if version >= TRUNCATION_VERSION:
        rights |= _TRUNCATE
    if version >= SOCKETS_VERSION:
        rights |= _CONNECT
    return rights


def _allow(ruleset: int, path: str, rights: int) -> None:
    fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        mode = os.fstat(fd).st_mode
        # Another job may have put a link in the way since the path was judged.
        if stat.S_ISLNK(mode) or os.readlink(f"/proc/self/fd/{fd}") != path:
            return
        if not stat.S_ISDIR(mode):
            rights &= _RIGHTS_OF_A_FILE
        if rights:
            _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, fd), 0)
    finally:
        os.close(fd)


def _call(number: int, *arguments: int | bytes | None) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = _libc.syscall(ctypes.c_long(number), *words)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
