"""The variables that torchrun and Lightning need in order to work as they are usually run."""

import os
import re
import socket
import zlib
from functools import partial
from pathlib import Path

from gpubus.home.paths import make_private
from gpubus.messages.specs import JobSpec
from gpubus.model.job_variables import Environment
from gpubus.services.host.keeper.protocol import LaunchSpec
from gpubus.services.host.workshop.job_scripts import LIGHTNING_HOOK
from gpubus.services.host.workshop.launch.confinement.jobs_rights import read_with
from gpubus.services.host.workshop.launch.script_texts import script_text

# These are below the ports of buses and gangs, and those that Linux gives to outgoing connections.
TORCHRUN_PORTS = range(12000, 15000)
PORTS_TO_TRY = 100
PORT_VARIABLE = b"PET_MASTER_PORT"
MOST_SCRIPTS_READ = 4
HOOKS_FOLDER = "hooks"  # In a workshop's folder.

_TORCHRUN = re.compile(rb"(?:^|[\s/;&|(])(?:torchrun|torch\.distributed\.(?:run|launch))(?:\s|$)")
_SCRIPT = re.compile(
    rb"""(?<![^\s'"])(?:[^\s'"]+\.(?:sh|bash|slurm|sbatch)|\./[^\s'"]+)(?![^\s'"])"""
)
_RUNS_OTHER_PROGRAMS = re.compile(rb"(?:^|[\s/])(?:make|just|(?:ba|z)?sh(?! -c))(?:\s|$)")
_JOINS_OTHER_NODES = re.compile(rb"--nnodes[=\s](?!1(?:\s|$))")
_IN_THE_BACKGROUND = re.compile(rb"(?<![&>|])&(?![&>])")


def runs_torchrun(spec: JobSpec) -> bool:
    return bool(_TORCHRUN.search(b" ".join(spec.argv)))


async def torchrun_port(spec: JobSpec, launch: LaunchSpec, ledger: str) -> Environment:
    """Return the variable that gives a `torchrun` in this job a port of its own, if it needs one.

    Without it, torch 2.11 and earlier have every torchrun on a machine listen on port 29500. A
    gang has its port already, a command that joins other nodes by hand must keep the port that
    they expect, and several torchruns at once cannot share a port. The ledger's name sets apart
    the jobs of two clusters on one machine.
    """
    if spec.gang or PORT_VARIABLE in launch.env:
        return {}
    text = b" ".join(spec.argv)
    scripts = _SCRIPT.findall(text)[:MOST_SCRIPTS_READ]
    if not (scripts or _TORCHRUN.search(text) or _RUNS_OTHER_PROGRAMS.search(text)):
        return {}
    for script in scripts:
        read = partial(script_text, os.path.join(launch.cwd, script))
        text += b"\n" + await read_with(launch.rules, read)
    runs_several_at_once = _TORCHRUN.search(text) and _IN_THE_BACKGROUND.search(text)
    if runs_several_at_once or _JOINS_OTHER_NODES.search(text):
        return {}
    first = zlib.crc32(ledger.encode()) + launch.job_id
    for position in range(first, first + PORTS_TO_TRY):
        port = TORCHRUN_PORTS[position % len(TORCHRUN_PORTS)]
        if _is_free(port):
            return {PORT_VARIABLE: b"%d" % port}
    return {}


def _is_free(port: int) -> bool:
    try:
        with socket.socket() as probe:
            probe.bind(("", port))
    except OSError:
        return False
    return True


def lightning_hook(spec: JobSpec, workshop_folder: Path) -> Environment:
    """Return the PYTHONPATH entry for a job in which Lightning might have to start processes."""
    if spec.gang != "nodes" or spec.gpus == 1 or runs_torchrun(spec):
        return {}
    # The folder is named for its content, so that an upgrade changes nothing under a running job.
    name = f"lightning-{zlib.crc32(LIGHTNING_HOOK.encode()):08x}"
    folder = make_private(workshop_folder / HOOKS_FOLDER / name)
    if not (folder / "sitecustomize.py").exists():
        (folder / "draft").write_text(LIGHTNING_HOOK)
        (folder / "draft").rename(folder / "sitecustomize.py")
    return {b"PYTHONPATH": os.fsencode(folder)}
