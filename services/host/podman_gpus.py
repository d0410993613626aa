"""Gives a Podman container its GPUs, as devices of the Container Device Interface (CDI).

NVIDIA's container toolkit writes a CDI specification, which names each GPU and lists the driver's
files. Apptainer needs none of this: it finds the driver itself, and leaves all GPUs visible for
CUDA_VISIBLE_DEVICES to choose from, as for any job.
"""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

from gpubus.messages.hosts import Gpu
from gpubus.model.errors import GpubusError

KIND = "nvidia.com/gpu"
SPECIFICATION_FOLDERS = ("/etc/cdi", "/var/run/cdi")
HOW_TO_SPECIFY = (
    "Install NVIDIA's container toolkit on the host, and run: "
    "sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml"
)
_NAME = re.compile(r"""\bname"?\s*:\s*["']?([\w:-]+)""")  # It is in YAML or in JSON.


def specified_names() -> set[str]:
    """Return the names that this machine's specifications give to NVIDIA's GPUs."""
    names: set[str] = set()
    for folder in SPECIFICATION_FOLDERS:
        for file in (*Path(folder).glob("*.yaml"), *Path(folder).glob("*.json")):
            with contextlib.suppress(OSError):
                text = file.read_text(errors="replace")
                names.update(_NAME.findall(text) if KIND in text else ())
    return names


def are_specified(gpus: Sequence[Gpu]) -> bool:
    """Tell whether Podman could give a container each of a host's GPUs. This blocks."""
    real = [gpu for gpu in gpus if not gpu.emulated]
    names = specified_names() if real else set()
    return all(_name_among(names, gpu) for gpu in real)


def _name_among(names: set[str], gpu: Gpu) -> str | None:
    """An older toolkit names GPUs only by their indexes."""
    return next((name for name in (gpu.uuid, gpu.cuda_name()) if name in names), None)


def devices_for(gpus: Sequence[Gpu], names: set[str]) -> list[str]:
    """Return the CDI device of each GPU."""
    devices = []
    for gpu in gpus:
        name = _name_among(names, gpu)
        if name is None:
            raise GpubusError(
                f"Podman on its host has no CDI device for GPU {gpu.index}. {HOW_TO_SPECIFY}"
            )
        devices.append(f"{KIND}={name}")
    return devices


def visible_inside(gpus: Sequence[Gpu]) -> str:
    """Return CUDA_VISIBLE_DEVICES for a container that has only these GPUs, and so counts anew."""
    indexes = sorted(gpu.index for gpu in gpus)
    names = (
        str(indexes.index(gpu.index)) if gpu.cuda_name().isdigit() else gpu.cuda_name()
        for gpu in gpus
    )
    return ",".join(names)
