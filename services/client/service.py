"""A generating JobClient as a process."""

import os
from collections.abc import Iterator
from math import inf

from gpubus.bus.port import Port
from gpubus.home.machine import now_s
from gpubus.home.network import credentials
from gpubus.runtime.process import Process
from gpubus.runtime.shell import Shell
from gpubus.services.client.core import ClientCore
from gpubus.services.client.generator import Arrival, GeneratorCore


async def serve(process: Process, arrivals: Iterator[Arrival]) -> None:
    """Stays alive after its last job, since honcho stops everything when one process exits."""
    core = GeneratorCore(ClientCore(os.urandom(8).hex(), inf), arrivals, now_s())
    shell = Shell(core, [Port(credentials(process.home, process.name))], note=process.note)
    process.presence.reach("ready")
    await process.stopping.wait()
    shell.close()
    for note in core.report().notes:
        process.note(note)
