"""Tells a notebook's job how to run gpubus's uv, in case its environment lacks JupyterLab.

api/job_scripts/notebook.py reads the variable, and does the installing.
"""

import json
import os
from pathlib import Path

from gpubus.home.paths import make_private
from gpubus.services.host.keeper.protocol import LaunchSpec
from gpubus.services.host.workshop.launch.confinement.jobs_rights import read_with
from gpubus.services.host.workshop.launch.packages.pip_settings import PipSettings
from gpubus.services.host.workshop.launch.packages.uv_program import uv_for

_VARIABLE = b"GPUBUS_UV"


async def with_installer(launch: LaunchSpec, environments: Path) -> LaunchSpec:
    """Return the launch with uv's path, and with pip's index settings as uv takes them."""
    make_private(environments)

    def describe() -> bytes:
        env = {os.fsdecode(name): os.fsdecode(value) for name, value in launch.env.items()}
        settings = PipSettings(env, os.fsdecode(launch.cwd))
        installer = {
            "path": uv_for(environments),
            "arguments": ["--no-index"] if settings.is_on("no-index") else [],
            "variables": settings.network_variables() | settings.index_variables(),
        }
        return json.dumps(installer).encode()

    return launch._replace(env=launch.env | {_VARIABLE: await read_with(launch.rules, describe)})
