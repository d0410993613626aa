"""Sentences that say why no known host could ever run a job."""

from collections.abc import Collection

from gpubus.model.text import path_text
from gpubus.model.units import counted
from gpubus.services.scheduler.hosts import Host, usable_by
from gpubus.services.scheduler.shapes import Limits, Shape
from gpubus.services.scheduler.state import ClusterState

_LATER = "queue it for a future host with --wait-for-host."


def why_never(shape: Shape, state: ClusterState) -> str | None:
    hosts = state.hosts.values()
    if state.islands.enough(hosts, Host.could_ever_fit, shape):
        return None
    if not hosts:
        return f"this cluster has no host.\nAdd one with `gpubus up --host`, or {_LATER}"
    suited = [host for host in hosts if host.suits(shape, perhaps=True)]
    if state.islands.enough(hosts, Host.could_ever_fit, shape.anywhere()):
        return _why_not_in_place(suited)
    if shape.limits and not suited:
        return _why_none_suits(shape.limits, hosts)
    if shape.nodes > 1:
        return _why_no_gang(shape, state)
    if shape.gpus == 0:
        return f"no host takes jobs that need no GPU.\nRaise cpu_jobs in gpubus.toml, or {_LATER}"
    return _why_too_large(shape, suited)


def wish(shape: Shape) -> str:
    if shape.gang == "ranks":
        return counted(shape.nodes, "rank") + " with a GPU each" * shape.gpus
    return f"{counted(shape.nodes, 'host')} with {counted(shape.gpus, 'GPU')} each"


def _why_not_in_place(suited: list[Host]) -> str:
    seen = f"{', '.join(host.name for host in suited[:5])} cannot take it" if suited else ""
    return (
        "this job runs in place, and the hosts that could run it do not see its folder.\n"
        + (seen and f"Of those that do, {seen}.\n")
        + "Send the folder to them with --snapshot."
    )


def _why_none_suits(limits: Limits, hosts: Collection[Host]) -> str:
    named = [host for host in hosts if host.is_named_by(limits)]
    if not named:
        place = f" named {limits.host}" * bool(limits.host)
        place += f" on VLAN {limits.vlan}" * bool(limits.vlan)
        return f"there is no host{place}.\n`gpubus hosts` lists them; or {_LATER}"
    if lacking := [(h.name, paths) for h in named if (paths := h.lacks(limits, if_unknown=False))]:
        name, paths = lacking[0]
        return (
            f"no host has all that this job needs: {name} lacks {path_text(paths[0])}.\n"
            f"Check the path given to --needs, or {_LATER}"
        )
    return f"no host sees this job's folder.\nSend it with --snapshot, or {_LATER}"


def _why_no_gang(shape: Shape, state: ClusterState) -> str:
    hosts = state.hosts.values()
    able = state.islands.most(hosts, Host.could_ever_fit, shape)
    could = f"there is room for {able}" if shape.gang == "ranks" else None
    fact = f"it asks for {wish(shape)}, and {could or counted(able, 'host') + ' could take a part'}"
    if sum(host.could_ever_fit(shape) for host in hosts) < shape.nodes:
        return f"{fact}.\nAsk for fewer, or {_LATER}"
    return (
        f"{fact} among hosts that can reach each other.\n"
        "A gang stays within one VLAN, unless gang_vlans under [scheduler] joins them; "
        "and within one machine, if its hosts reach their bus over loopback."
    )


def _why_too_large(shape: Shape, hosts: list[Host]) -> str:
    def size(host: Host) -> int:
        return len(usable_by(shape, host.inventory.gpus))

    largest = max(hosts, key=size)
    slices = len(largest.inventory.gpus) - size(largest)
    besides = f", and {counted(slices, 'MIG slice')} for one-GPU jobs" if slices else ""
    return (
        f"no host can ever run this job: it asks for {counted(shape.gpus, 'GPU')} on one host.\n"
        f"The largest has {counted(size(largest), 'GPU')} ({largest.name}){besides}.\n"
        f"Ask for fewer with --gpus, or {_LATER}"
    )
