"""Gives each keeper a cgroup of its own, where a tree of cgroup v2 has been delegated to gpubus.

gpubus takes a tree as its own only if it was started in a cgroup named `gpubus-services`, which is
how its systemd units ask for one. It then makes these beside that cgroup:

    keeper-PID-N     one keeper, with the job that it is running
    account-NAME     on a root host, a tree of the same shape for another account's runner

Moving a process between cgroups can take tens of milliseconds. So a keeper moves once, and its jobs
are born in its cgroup.
"""

from __future__ import annotations

import contextlib
import os

SERVICES = "gpubus-services"
_TREE = "/sys/fs/cgroup"


def delegated_tree() -> str | None:
    """Return the folder in which this process may make cgroups that count memory, if it has one."""
    tree, name = os.path.split(_folder_of("self"))
    if name != SERVICES or not os.access(f"{tree}/cgroup.procs", os.W_OK):
        return None
    try:
        if not os.path.exists(f"{tree}/{SERVICES}/memory.stat"):
            _write(f"{tree}/cgroup.subtree_control", "+memory")
    except OSError:
        return None
    return tree


def enter_new(tree: str, serial: int) -> str | None:
    """Move this keeper into a new cgroup, and return its folder, or None if that is refused."""
    folder = f"{tree}/keeper-{os.getpid()}-{serial}"
    try:
        os.makedirs(folder, exist_ok=True)
        _write(f"{folder}/cgroup.procs", "0")
    except OSError:
        return None
    return folder


def of_keeper(pid: int) -> str | None:
    """Return the folder of the keeper's own cgroup, if it has one."""
    folder = _folder_of(str(pid))
    return folder if os.path.basename(folder).startswith(f"keeper-{pid}-") else None


def remove_abandoned(tree: str) -> None:
    """Remove the cgroups of keepers that have exited. The kernel keeps any that has a process."""
    with contextlib.suppress(OSError):
        for name in os.listdir(tree):
            if name.startswith("keeper-") and not os.path.exists(f"/proc/{name.split('-')[1]}"):
                with contextlib.suppress(OSError):
                    os.rmdir(f"{tree}/{name}")


def delegate_to_account(name: str, uid: int) -> None:
    """Move this process, which is still root's, into a tree that the account's keepers can use."""
    if tree := delegated_tree():
        folder = f"{tree}/account-{name}"
        with contextlib.suppress(OSError):  # The account's jobs then run with no cgroups.
            os.makedirs(f"{folder}/{SERVICES}", exist_ok=True)
            _write(f"{folder}/cgroup.subtree_control", "+memory")
            for path in (folder, f"{folder}/{SERVICES}"):
                os.chmod(path, 0o755)  # Whatever the umask is.
            for path in (folder, f"{folder}/cgroup.procs"):
                os.chown(path, uid, -1)
            _write(f"{folder}/{SERVICES}/cgroup.procs", "0")


def set_ceiling(folder: str, size_bytes: int | None) -> None:
    """Have the kernel kill in this cgroup, and nowhere else, when it grows past the size."""
    with contextlib.suppress(OSError):
        _write(f"{folder}/memory.max", "max" if size_bytes is None else str(size_bytes))


def read_counters(path: str) -> dict[str, int]:
    """Return the numbers in a file with lines like `anon 4096`. A missing file has none."""
    try:
        with open(path) as file:
            words = file.read().split()
        return dict(zip(words[::2], map(int, words[1::2])))
    except (OSError, ValueError):
        return {}


def _folder_of(pid: str) -> str:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cgroup", "rb") as file:
        for line in file:
            if line.startswith(b"0::"):
                return _TREE + os.fsdecode(line[3:].rstrip(b"\n"))
    return _TREE


def _write(path: str, text: str) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(fd, text.encode())
    finally:
        os.close(fd)
