"""The command with which each runtime starts a job's container. The program to run follows it."""

import os
from collections.abc import Sequence

from gpubus.messages.hosts import Gpu
from gpubus.services.host import podman_gpus
from gpubus.services.host.container_runtimes import has_subordinate_ids, oci_runtime_for
from gpubus.services.host.workshop.launch.containers import folders
from gpubus.services.host.workshop.launch.containers.images import CachedImage
from gpubus.services.host.workshop.launch.containers.mounts import Bind

_SHARED_DEVICES = ("/dev/shm", "/dev/infiniband")  # Apptainer has the host's whole /dev.


def apptainer_command(
    image: CachedImage, folder: str, binds: Sequence[Bind], real_gpus: Sequence[Gpu]
) -> list[str]:
    """`folder` is the container's own, as in `folders.py`."""
    overlay = f"{folder}/scratch/overlay"
    for part in ("upper", "work"):
        os.makedirs(f"{overlay}/{part}")
    options = ["--cleanenv", "--no-mount=home,cwd,tmp", "--pwd=/", f"--overlay={overlay}"]
    if os.getuid() == 0:  # Apptainer would ask for every capability, and root may lack some.
        options += ["--no-privs", "--add-caps=CHOWN,DAC_OVERRIDE,FOWNER,SETGID,SETUID"]
    else:
        options.append("--userns")  # A setuid installation allows only root such an overlay.
    if real_gpus:
        options.append("--nv")
    options += [bind.as_option() for bind in binds]
    return [image.program, "--silent", "exec", *options, image.root]


def podman_command(
    image: CachedImage, folder: str, binds: Sequence[Bind], real_gpus: Sequence[Gpu]
) -> list[str]:
    """`folder` is the container's own, as in `folders.py`."""
    names = podman_gpus.specified_names() if real_gpus else set()
    options = [f"--device={device}" for device in podman_gpus.devices_for(real_gpus, names)]
    options += ["--interactive", "--log-driver=none", "--ulimit=host", "--tz=local"]
    options += ["--pid=host", "--network=host", "--uts=host", "--cgroups=no-conmon"]
    # The job needs no more fencing in than it has outside a container, and NCCL and CUDA need less.
    options += [f"--security-opt={each}" for each in ("label=disable", "seccomp=unconfined")]
    devices = [Bind(path, path) for path in _SHARED_DEVICES if os.path.exists(path)]
    options += [bind.as_option() for bind in (*devices, *binds)]
    podman = folders.private_podman(image.program, folder)
    is_crun = os.path.basename(oci_runtime_for(image.program) or "") == "crun"
    if is_crun:  # The job stays in its keeper's cgroup.
        podman.append("--runtime-flag=cgroup-manager=disabled")
    if os.getuid() == 0:
        # runc insists on a cgroup for root. It makes that by the keeper's, and `--rm` removes it.
        options += ["--rm", "--cgroup-parent=."]
    else:
        # With no subordinate ids, Podman can only show the account as root.
        options.append("--userns=keep-id" if has_subordinate_ids() else "--cap-drop=all")
        if is_crun:
            options.append("--group-add=keep-groups")
    return [*podman, "run", *options, "--rootfs", f"{image.root}:O"]
