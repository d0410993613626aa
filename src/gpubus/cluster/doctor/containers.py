"""Checks the container runtimes that this machine has, unless it is known to run no jobs."""

import os
from collections.abc import Iterator
from contextlib import suppress

from gpubus.cluster.doctor.findings import Finding
from gpubus.home.paths import Home
from gpubus.home.settings import read_settings
from gpubus.model.errors import GpubusError
from gpubus.model.software import APPTAINER, PODMAN
from gpubus.services.host import podman_gpus
from gpubus.services.host.container_runtimes import problem_with
from gpubus.services.host.tools import installed_tools

CHECK = "containers"


def examine(home: Home) -> Iterator[Finding]:
    tool_folders = None
    with suppress(GpubusError, OSError):  # The checks of the home say what is wrong with it.
        if home.settings.exists():
            hosts = read_settings(home.settings).host
            if not hosts:
                return
            tool_folders = hosts[0].tool_folders
    tools = installed_tools(tool_folders)
    usable = []
    for runtime in (APPTAINER, PODMAN):
        if runtime not in tools:
            continue
        if problem := problem_with(runtime, tools[runtime]):
            detail = f"no --image job can use {runtime.title()} here: {problem.detail}"
            yield Finding(CHECK, "warn", detail, problem.fix)
        else:
            usable.append(runtime)
    if (
        usable == [PODMAN]
        and os.path.exists("/dev/nvidiactl")
        and not podman_gpus.specified_names()
    ):
        detail = "Podman has no CDI devices, so no --image job can have a GPU here."
        yield Finding(CHECK, "warn", detail, podman_gpus.HOW_TO_SPECIFY)
    elif usable:
        yield Finding(CHECK, "ok", f"--image jobs run under {usable[0].title()}.")
