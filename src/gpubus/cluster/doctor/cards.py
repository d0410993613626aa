"""The driver, NVML, and whether the user's own torch can use the cards."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from typing import Any

from gpubus.cluster.doctor.findings import Finding, failure
from gpubus.model.errors import GpubusError
from gpubus.model.units import format_size
from gpubus.services.host import nvml

PATIENCE_S = 120
REINSTALL = "Install the build that https://pytorch.org/get-started gives for your CUDA."
# It makes no context, and so takes no memory on a card that a job may be using.
_PROBE = """
import json, torch
usable = torch.cuda.is_available()
cards = map(torch.cuda.get_device_capability, range(torch.cuda.device_count() * usable))
print(json.dumps({
    "version": torch.__version__, "cuda": torch.version.cuda, "usable": usable,
    "built_for": torch.cuda.get_arch_list() if usable else [], "cards": list(cards),
}))
"""


def examine() -> Iterator[Finding]:
    cards, driver = [], nvml.Driver()
    try:
        cards, driver = nvml.discover(os.environ.get("CUDA_VISIBLE_DEVICES")), nvml.driver()
    except nvml.NoGpus as why:
        fix = (
            "To submit or emulate, none is needed. Else check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
        yield Finding("driver", "warn", f"{why}.", fix)
    except GpubusError as error:
        yield failure("driver", error, "Check that nvidia-smi works.")
    else:
        cuda = f", for CUDA up to {driver.cuda[0]}.{driver.cuda[1]}" if driver.cuda else ""
        yield Finding("driver", "ok", f"{driver.version or 'loaded'}{cuda}.")
        yield from _of_nvml(cards)
    with suppress(metadata.PackageNotFoundError):
        if int(metadata.version("pynvml").partition(".")[0]) < 12:
            fix = "pip uninstall pynvml && pip install --force-reinstall nvidia-ml-py"
            yield Finding("NVML", "warn", "an old pynvml package hides nvidia-ml-py.", fix)
    yield _of_torch(bool(cards), driver)


def _of_nvml(cards: list[nvml.Card]) -> Iterator[Finding]:
    kinds = Counter((card.gpu.model, card.gpu.memory_bytes) for card in cards)
    names = (
        f"{count} x {model or 'unnamed'}" + f" ({format_size(size or 0)})" * bool(size)
        for (model, size), count in kinds.items()
    )
    yield Finding("NVML", "ok", f"{', '.join(names)}.")
    if blind := [str(card.gpu.index) for card in cards if not card.gpu.memory_bytes]:
        detail = f"it does not know the memory of GPU {','.join(blind)}, which cannot be shared."
        yield Finding("NVML", "warn", detail, "Ask for whole GPUs there, with no --gpu-memory.")


def _of_torch(has_cards: bool, driver: nvml.Driver) -> Finding:
    """In the Python that `gpubus run -- python` would start."""
    python = shutil.which("python") or shutil.which("python3") or sys.executable
    try:
        probe = subprocess.run(
            [python, "-c", _PROBE], capture_output=True, timeout=PATIENCE_S, cwd="/"
        )
    except (OSError, subprocess.TimeoutExpired):
        detail = f"{python} did not import it within {PATIENCE_S} s."
        return Finding("torch", "fail", detail, "Check nvidia-smi, and the disk that it is on.")
    why = probe.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
    if why == "ModuleNotFoundError: No module named 'torch'":
        fix = "If your jobs need it, activate their environment, or: pip install torch"
        return Finding("torch", "warn", f"{python} has none.", fix)
    try:
        return _judged(json.loads(probe.stdout.splitlines()[-1]), has_cards, driver, why)
    except (IndexError, ValueError):
        return Finding("torch", "fail", f"{python} cannot import it: {why}", REINSTALL)


def _judged(torch: dict[str, Any], has_cards: bool, driver: nvml.Driver, why: str) -> Finding:
    name, cuda = torch["version"], torch["cuda"]
    if not has_cards:
        return Finding("torch", "ok", f"{name}, which computes on the CPU here.")
    if not cuda:
        return Finding("torch", "fail", f"{name} was built without CUDA.", REINSTALL)
    if not torch["usable"] and driver.cuda and int(cuda.partition(".")[0]) > driver.cuda[0]:
        fix = f"Install a torch for CUDA {driver.cuda[0]}, or have the driver upgraded."
        return Finding("torch", "fail", f"{name} needs CUDA {cuda}, newer than the driver's.", fix)
    if not torch["usable"]:
        fix = "Check that you may open /dev/nvidia*. After a driver upgrade, reboot."
        return Finding("torch", "fail", f"{name} cannot start CUDA. {why}".strip(), fix)
    for major, minor in torch["cards"]:
        if torch["built_for"] and not any(_runs(each, major, minor) for each in torch["built_for"]):
            detail = f"{name} has no kernels for a card of compute capability {major}.{minor}."
            return Finding("torch", "fail", detail, REINSTALL)
    return Finding("torch", "ok", f"{name}, with CUDA {cuda}.")


def _runs(build: str, major: int, minor: int) -> bool:
    """A binary runs on later cards of its major version, and PTX on any later card."""
    kind, _, number = build.partition("_")
    built = divmod(int("".join(filter(str.isdigit, number)) or 0), 10)
    return built <= (major, minor) and (kind == "compute" or built[0] == major)
