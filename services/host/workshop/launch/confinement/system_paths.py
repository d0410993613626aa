"""The parts of any Linux machine that a confined job may use."""

import glob
import os
import shutil
import subprocess
from contextlib import suppress

READABLE = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc", "/opt", "/sys"),
    *("/nix", "/gnu", "/snap", "/cvmfs", "/var/lib/snapd/snap", "/var/lib/dpkg"),
    *("/var/lib/ca-certificates", "/var/lib/sss/mc", "/var/cache/fontconfig", "/var/lib/texmf"),
    *("/run/systemd/resolve", "/run/resolvconf", "/run/NetworkManager", "/mnt/wsl/resolv.conf"),
    *("/run/nvidia", "/run/nvidia-topologyd", "/run/opengl-driver", "/run/current-system"),
)
# CUDA names its threads by writing in /proc. Landlock still keeps a job from the environment,
# memory and open files of any process outside it.
USABLE = (
    "/proc",
    *("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"),
    *("/dev/tty", "/dev/ptmx", "/dev/pts"),
    *("/dev/dri", "/dev/kfd", "/dev/dxg", "/dev/infiniband", "/dev/gdrdrv"),
    *("/dev/knem", "/dev/xpmem"),  # MPI and UCX copy between processes with these.
    *("/dev/nvmap", "/dev/nvgpu"),  # A Jetson's GPU.
)
LISTABLE = ("/dev",)  # Programs count the GPUs by their device files.
# Every account may write in these, so nobody can count on them to be private.
COMMON_FOLDERS = ("/tmp", "/dev/shm")
# The services that look up names or keep the log, and NVIDIA's. None runs a client's command.
SOCKETS = (
    *("/run/nscd", "/var/lib/sss/pipes/nss", "/run/nslcd", "/run/samba/winbindd"),
    *("/run/systemd/resolve", "/run/systemd/userdb", "/run/avahi-daemon", "/dev/log"),
    *("/run/nvidia-persistenced", "/run/nvidia-fabricmanager", "/tmp/nvidia-mps"),
)
# Where installers put programs in an account's home.
TOOLS_IN_A_HOME = (
    *("miniconda3", "miniforge3", "anaconda3", "mambaforge", "micromamba", ".conda/envs"),
    *(".pyenv", ".local/bin", ".local/lib", ".local/share/uv/python", ".local/share/uv/tools"),
    *(".local/share/pipx/venvs", ".local/pipx/venvs", ".cargo/bin", ".pixi/bin"),
)
# What runs as the account when it logs in. Any of these may be a link to a folder elsewhere.
START_UP_FILES = (
    *(".profile", ".bash_profile", ".bash_login", ".bashrc", ".bash_aliases", ".bash_logout"),
    *(".zshenv", ".zprofile", ".zshrc", ".zlogin", ".cshrc", ".tcshrc", ".login", ".config/fish"),
    *(".xprofile", ".config/autostart", ".config/environment.d", "bin", ".local/bin"),
    *(".config/systemd", ".local/share/systemd"),
)
MODPROBE_PATIENCE_S = 20.0


def nvidia_devices() -> list[str]:
    """Return NVIDIA's device files. This may block.

    CUDA makes a missing /dev/nvidia-uvm with a setuid program, which a confined job cannot run.
    """
    lacks_uvm = os.path.exists("/dev/nvidiactl") and not os.path.exists("/dev/nvidia-uvm")
    if lacks_uvm and (modprobe := shutil.which("nvidia-modprobe", path="/usr/bin:/usr/sbin")):
        with suppress(OSError, subprocess.TimeoutExpired):
            command = [modprobe, "--unified-memory", "--create-nvidia-device-file=0"]
            subprocess.run(command, capture_output=True, timeout=MODPROBE_PATIENCE_S, check=False)
    return glob.glob("/dev/nvidia*") + glob.glob("/dev/nvhost*")
