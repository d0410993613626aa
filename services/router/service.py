"""The Router as a process: a port on each of its VLANs."""

from gpubus.bus.port import Port
from gpubus.home.machine import now_s
from gpubus.home.network import credentials
from gpubus.runtime.process import Process
from gpubus.runtime.shell import Shell
from gpubus.services.router.core import RouterCore


async def serve(process: Process) -> None:
    mine = credentials(process.home, process.name)
    ports = {vlan: Port(mine, vlan) for vlan in mine.member.vlans}
    core = RouterCore(mine.member.vlans, mine.network.members, process.origin_s)

    def announce() -> None:
        if all(port.linked for port in ports.values()):
            process.presence.reach("ready")

    shell = Shell(
        core,
        list(ports.values()),
        note=process.note,
        act=lambda frame: ports[frame.path[-1]].carry(frame),
        after_step=announce,
    )
    await process.stopping.wait()
    shell.close()
    for note in core.meter.flush(now_s()):
        process.note(note)
