"""The Scheduler as a process: its core, its journal and its port."""

from gpubus.bus.port import Port
from gpubus.home.machine import now_s
from gpubus.home.network import credentials
from gpubus.home.settings import SchedulerSettings
from gpubus.runtime.process import Process
from gpubus.runtime.shell import Shell
from gpubus.services.scheduler.core import SchedulerCore
from gpubus.services.scheduler.journal import Journal


async def serve(process: Process, settings: SchedulerSettings) -> None:
    journal = Journal(process.home.journal)
    mine = credentials(process.home, process.name)
    members = {member.name for member in mine.network.members}
    core = SchedulerCore(settings.policy(), journal.snapshot(), journal, now_s())
    core.state.keep_hosts(members)
    port = Port(mine)

    def announce() -> None:
        if port.linked:
            process.presence.reach("ready")

    shell = Shell(core, [port], note=process.note, persist=journal.commit, after_step=announce)
    await process.stopping.wait()
    shell.close()
    journal.close()
