"""Tells a notebook's job how and where to install JupyterLab, in case its environment lacks it.

api/job_scripts/notebook.py reads the two variables, and does the installing.
"""

import json
import os
from pathlib import Path

from gpubus.home.paths import make_private
from gpubus.services.host.keeper.protocol import LaunchSpec
from gpubus.services.host.workshop.files.layout import PACKAGES_FILE
from gpubus.services.host.workshop.launch.confinement.jobs_rights import read_with
from gpubus.services.host.workshop.launch.packages.pip_settings import PipSettings
from gpubus.services.host.workshop.launch.packages.uv_program import uv_for

CACHE_VARIABLE = b"GPUBUS_JUPYTER_CACHE"
_UV_VARIABLE = b"GPUBUS_UV"


def with_cache(launch: LaunchSpec, environments: Path) -> LaunchSpec:
    """Return the launch with the folder for its installs, and keep that folder from being pruned.

    Call it once the job's environment or image has been noted as in use.
    """
    cache = make_private(make_private(environments) / "jupyter")
    cache.touch()  # `prune --older-than` goes by this time.
    with open(Path(launch.folder, PACKAGES_FILE), "ab") as in_use:
        in_use.write(b"\0" + bytes(cache))
    return launch._replace(env=launch.env | {CACHE_VARIABLE: bytes(cache)})


async def with_installer(launch: LaunchSpec, environments: Path) -> LaunchSpec:
    """Return the launch with uv's path, and with pip's index settings as uv takes them."""

    def describe() -> bytes:
        env = {os.fsdecode(name): os.fsdecode(value) for name, value in launch.env.items()}
        settings = PipSettings(env, os.fsdecode(launch.cwd))
        installer = {
            "path": uv_for(environments),
            "arguments": ["--no-index"] if settings.is_on("no-index") else [],
            "variables": settings.network_variables() | settings.index_variables(),
        }
        return json.dumps(installer).encode()

    return launch._replace(env=launch.env | {_UV_VARIABLE: await read_with(launch.rules, describe)})
