"""Whose fault it is when a job cannot start, and the outcome that says so.

A job that fails by its host's fault is handed back, and uses up no retry. Everything here is for a
job whose command surely never ran, so that running it elsewhere cannot run it twice.

An error is the job's fault unless it is a `HostFault`, or an OSError about the host's own folders
and resources.
"""

import errno
import os

from gpubus.messages import levels
from gpubus.messages.frames import LeaseGrant
from gpubus.messages.outcomes import Outcome
from gpubus.model.errors import GpubusError

LONGEST_DETAIL_CHARS = 1000
_OF_THE_MACHINE = (
    errno.EROFS,
    errno.EIO,
    errno.ESTALE,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOMEM,
    errno.EAGAIN,
)
_OF_A_FOLDER = (errno.EACCES, errno.EPERM, errno.ENOENT, errno.ENOTDIR, errno.EEXIST)


class HostFault(GpubusError):
    """Something is wrong with this host, and another host could do what was asked."""


class NoRoom(HostFault):
    """The host's disk has no room for some files."""


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def kind_of(error: GpubusError | OSError) -> type[GpubusError]:
    """Return the class that keeps the blame where it is, for putting the error in other words."""
    if isinstance(error, GpubusError):
        return type(error) if isinstance(error, HostFault) else GpubusError
    if is_disk_full(error):
        return NoRoom
    # A path inside a job's folder is named from there. The job decides what is at such a path.
    is_hosts_path = isinstance(error.filename, str | bytes | os.PathLike) and os.path.isabs(
        error.filename
    )
    if error.errno in _OF_THE_MACHINE or (error.errno in _OF_A_FOLDER and is_hosts_path):
        return HostFault
    return GpubusError


def outcome_of(error: GpubusError | OSError, grant: LeaseGrant) -> Outcome:
    """Return the outcome of a lease whose job this error kept from starting."""
    why = str(error).replace("\n", " ").removesuffix(".")
    if isinstance(error, OSError) and error.strerror:
        why = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    why = why.encode(errors="backslashreplace").decode()[:LONGEST_DETAIL_CHARS]
    kind = kind_of(error)
    # A host that is too small for one job, which may run nowhere else, is not set aside for that.
    is_too_large = kind is NoRoom and bool(grant.spec.host)
    # An older scheduler would grant the job to this host again at once, and for ever.
    may_hand_back = levels.HOST_FAULTS.is_known_at(grant.full_level)
    if issubclass(kind, HostFault) and may_hand_back and not is_too_large:
        return Outcome(cause="returned", detail=why, is_hosts_fault=True)
    return Outcome(cause="fault", detail=f"it could not start: {why}")
