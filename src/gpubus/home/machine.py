"""Facts about the machine that this process runs on."""

import os
import time
from functools import cache
from pathlib import Path

_NETWORK_FILE_SYSTEMS = (
    "nfs",
    "cifs",
    "smb",
    "lustre",
    "gpfs",
    "beegfs",
    "ceph",
    "afs",
    "panfs",
    "wekafs",
    "fuse.sshfs",
    "fuse.glusterfs",
    "fuse.ceph",
)
# CLOCK_BOOTTIME goes on through a suspend; macOS has no such name.
_STEADY = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
# A pause between the two readings makes the offset too small, so the largest is the best.
_UNIX_OFFSET_S = max(time.time() - time.clock_gettime(_STEADY) for _ in range(3))


def now_s() -> float:
    """Return a Unix time that never steps: the wall clock is read once, when the process starts."""
    return _UNIX_OFFSET_S + time.clock_gettime(_STEADY)


def clock_steps_s() -> float:
    """Return how far the wall clock has been set forward since this process started."""
    steps_s = time.time() - now_s()
    # A pause between the two readings looks like a step back, and seldom comes twice running.
    return steps_s if steps_s > -1 else max(steps_s, time.time() - now_s())


def seconds_since_boot() -> float | None:
    """Return the kernel's own count, or None on a system that does not show it."""
    line = _first_line("/proc/uptime")
    return float(line.split()[0]) if line else None


def as_uptime(instant_s: float) -> float:
    """Convert an instant of `now_s` to the clock that all processes of this boot share."""
    return instant_s - _UNIX_OFFSET_S


def machine_id() -> str:
    """Return this machine's id. Clones and containers, which share one, set GPUBUS_MACHINE_ID."""
    return os.environ.get("GPUBUS_MACHINE_ID") or _own_id()


@cache
def _own_id() -> str:
    return _first_line("/etc/machine-id") or os.uname().nodename


def boot_id() -> str:
    return _first_line("/proc/sys/kernel/random/boot_id")


def network_id() -> str | None:
    """Return an id that processes share if they have the same loopback. Only Linux gives one."""
    try:
        return f"{boot_id()}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return None


def network_file_system(path: Path, mounts: Path = Path("/proc/mounts")) -> str | None:
    """Return the type of the network file system that holds `path`, or None for a local disk."""
    try:
        table = os.fsdecode(mounts.read_bytes()).splitlines()
    except OSError:
        return None
    real = os.path.realpath(path) + "/"
    longest = kind = ""
    for line in table:
        _, point, mounted_kind, *_ = line.split(" ")
        point = point.replace("\\040", " ").rstrip("/") + "/"
        if real.startswith(point) and len(point) >= len(longest):
            longest, kind = point, mounted_kind
    return kind if kind.startswith(_NETWORK_FILE_SYSTEMS) else None


def _first_line(path: str) -> str:
    try:
        with open(path) as file:
            return file.readline().strip()
    except OSError:
        return ""


def shell_words() -> tuple[bytes, bytes]:
    """Return the arguments that go before a command line to have a shell run it."""
    return b"/bin/bash" if os.path.exists("/bin/bash") else b"/bin/sh", b"-c"


def usable_cores() -> int:
    """Return how many cores this process may run on. macOS does not confine a process to some."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
