"""What Apptainer and Podman have to work with on this machine, and whether that is enough.

A host offers no runtime that has a problem, and `gpubus doctor` shows the problem.
"""

import contextlib
import os
import shutil
import subprocess
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from gpubus.model.software import PODMAN
from gpubus.services.host.account_names import account_name

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
PATIENCE_S = 10.0
_APPARMOR_RESTRICTS = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns"


class Problem(NamedTuple):
    detail: str
    fix: str


def path_for(program: str) -> str:
    """Return a PATH on which a runtime finds its helpers, which may be installed beside it."""
    return f"{os.path.dirname(os.path.realpath(program))}:{SYSTEM_PATH}"


def _has_hybrid_cgroups() -> bool:
    """Tell whether cgroup v2 has controllers beside those of v1. crun refuses to run then."""
    try:
        with open("/sys/fs/cgroup/unified/cgroup.controllers") as controllers:
            return bool(controllers.read().strip())
    except OSError:
        return False


def oci_runtime_for(podman: str) -> str | None:
    """Return the program with which Podman can start a container on this machine, if any."""
    names = ("runc",) if _has_hybrid_cgroups() else ("crun", "runc")
    return next(filter(None, (shutil.which(name, path=path_for(podman)) for name in names)), None)


def has_subordinate_ids() -> bool:
    """Tell whether the account has a range of ids that Podman can give to a container's users."""
    try:
        with open("/etc/subuid", errors="replace") as file:
            owners = {line.partition(":")[0] for line in file}
    except OSError:
        return False
    return not owners.isdisjoint((account_name(), str(os.getuid())))


def problem_with(runtime: str, program: str) -> Problem | None:
    """Return why the runtime at that path cannot be used, if it cannot. This blocks."""
    if not _answers(program, "--version"):
        return Problem(f"`{program} --version` fails.", "Mend it, and run: gpubus restart")
    if not _answers("unshare", "--user", "echo", "yes"):
        return Problem(
            "this account may not make a user namespace, which a container with no root needs.",
            "Raise user.max_user_namespaces with sysctl. Inside Docker, allow the `unshare` call. "
            "Then run: gpubus restart",
        )
    if os.getuid() != 0 and _is_kept_from_namespaces(program):
        return Problem(
            f"AppArmor has no profile that lets {program} use a user namespace.",
            "Install your distribution's own package of it, which has one.",
        )
    return _problem_with_podman(program) if runtime == PODMAN else None


def _problem_with_podman(program: str) -> Problem | None:
    if oci_runtime_for(program) is None:
        if _has_hybrid_cgroups():
            detail = "this machine has cgroups v1 and v2 side by side, where only runc works."
            return Problem(detail, "Install runc.")
        return Problem("it has neither crun nor runc to start containers with.", "Install crun.")
    has_mapper = shutil.which("newuidmap", path=path_for(program))
    if os.getuid() != 0 and has_subordinate_ids() and not has_mapper:
        return Problem("it has no newuidmap.", "Install that; Debian's package is uidmap.")
    return None


@lru_cache  # The host looks for its tools every few seconds.
def _answers(*command: str) -> bool:
    """Tell whether the command prints anything. The daemon may reap it, and so hide its status."""
    try:
        result = subprocess.run(
            command,
            env={"PATH": SYSTEM_PATH},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PATIENCE_S,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return result.returncode == 0 and bool(result.stdout)


def _is_kept_from_namespaces(program: str) -> bool:
    """Ubuntu, from 23.10 on, gives a user namespace's rights only to programs with a profile."""
    with contextlib.suppress(OSError):
        if Path(_APPARMOR_RESTRICTS).read_text().strip() == "1":
            return not any(Path("/etc/apparmor.d").glob(f"*{os.path.basename(program)}*"))
    return False
