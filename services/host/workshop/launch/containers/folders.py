"""Where a lease's container keeps its files, and their removal.

    container/          in the lease's folder; the container sees it as /.gpubus
      start, join       the scripts that run inside: for the job, and for a command that joins it
      variables         the job's variables, which `start` reads
      enter             the script by which a command on the host gets to `join`
      report, pid       the job's variables after its setup line, and its process
      scratch/          the job's overlay under Apptainer, Podman's store, and downloads
      podman            a link to Podman's program, if Podman has been used
      run               a link to Podman's run folder, which is in /var/tmp

Podman gets a whole installation of its own in there. It therefore shares no pause process, lock or
database with another job or with the account's own containers, and can be killed at any moment.
"""

import json
import os
import subprocess
import tempfile

from gpubus.home.folders import remove_tree
from gpubus.services.host.container_runtimes import oci_runtime_for, path_for

REMOVAL_PATIENCE_S = 600.0
_RUN_FOLDERS = "/var/tmp"  # Podman refuses a run folder whose path has more than 50 characters.
_KILL_THE_PAUSE_PROCESS = 'read -r pid <"$XDG_RUNTIME_DIR/libpod/tmp/pause.pid"; kill -9 "$pid"'


def container_folder_in(lease_folder: str) -> str:
    return f"{lease_folder}/container"


def make_container_folder(lease_folder: str) -> str:
    folder = container_folder_in(lease_folder)
    for path in (folder, f"{folder}/scratch"):
        os.makedirs(path, 0o700, exist_ok=True)
    return folder


def private_podman(podman: str, folder: str) -> list[str]:
    """Return the command of a Podman that keeps everything in the container's folder."""
    if not os.path.lexists(f"{folder}/podman"):
        os.symlink(podman, f"{folder}/podman")
        os.symlink(tempfile.mkdtemp(prefix="gpubus-run-", dir=_RUN_FOLDERS), f"{folder}/run")
    return _podman_in(podman, os.readlink(f"{folder}/run"), store=f"{folder}/scratch/store")


def _podman_in(podman: str, run_folder: str, store: str) -> list[str]:
    temporary = f"{run_folder}/libpod/tmp"
    with open(f"{run_folder}/containers.conf", "w") as file:
        file.write('[containers]\npids_limit = 0\n[engine]\nlock_type = "file"\n')
    with open(f"{run_folder}/storage.conf", "w") as file:
        file.write(
            f'[storage]\ndriver = "overlay"\nrunroot = "{run_folder}/containers"\n'
            f"graphroot = {json.dumps(store, ensure_ascii=False)}\n"
        )
    # Without a namespace of its own, root's Podman would leave its mounts behind when it is killed.
    unshare = ["unshare", "--mount"] if os.getuid() == 0 else []
    return [
        *unshare,
        "env",
        f"XDG_RUNTIME_DIR={run_folder}",
        f"CONTAINERS_CONF={run_folder}/containers.conf",
        f"CONTAINERS_STORAGE_CONF={run_folder}/storage.conf",
        "DBUS_SESSION_BUS_ADDRESS=unix:path=/dev/null",  # systemd would move it to another cgroup.
        podman,
        f"--root={store}",
        f"--tmpdir={temporary}",
        f"--runtime={oci_runtime_for(podman)}",
        "--storage-driver=overlay",
        "--storage-opt=overlay.ignore_chown_errors=true",
        "--cgroup-manager=cgroupfs",
        "--events-backend=none",
        "--log-level=error",
    ]


def remove_container_folder(folder: str) -> None:
    """Remove all that a container has left, once its processes are gone. This blocks."""
    try:
        podman = os.readlink(f"{folder}/podman")
        trees = [os.readlink(f"{folder}/run"), folder]
    except OSError:
        remove_tree(folder)
        return
    for tree in trees:
        remove_tree(tree)
    if left := list(filter(os.path.exists, trees)):
        _remove_with_podman(podman, left)


def _remove_with_podman(podman: str, trees: list[str]) -> None:
    """Remove files that belong to the account's subordinate ids, as only Podman can."""
    try:
        with tempfile.TemporaryDirectory(prefix="gpubus-run-", dir=_RUN_FOLDERS) as run_folder:
            command = _podman_in(podman, run_folder, store=f"{run_folder}/store")
            script = f'rm -rf "$@"; {_KILL_THE_PAUSE_PROCESS}'
            subprocess.run(
                [*command, "unshare", "sh", "-c", script, "sh", *trees],
                env={"PATH": path_for(podman), "HOME": run_folder},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=REMOVAL_PATIENCE_S,
                check=False,
            )
    except (OSError, subprocess.TimeoutExpired):
        return  # The job has ended all the same, as it must even on a full disk.
