"""Sentences that say why a job is refused: no known host could run it, or its user may not."""

from collections.abc import Collection
from typing import NamedTuple

from gpubus.messages import levels
from gpubus.messages.hosts import Gpu
from gpubus.model.gpu_sizes import nominal_bytes
from gpubus.model.software import PODMAN, PODMAN_WITHOUT_GPUS
from gpubus.model.text import path_text, printable, some_of
from gpubus.model.units import counted, format_size
from gpubus.services.scheduler.capacity.free import is_wanted
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.capacity.shape import PLAIN, Constraints, Resources, Shape
from gpubus.services.scheduler.explain.describe import describe_gpus, describe_shape
from gpubus.services.scheduler.state.cluster import ClusterState

_LATER = "queue it for a future host with --wait-for-host."


class _GpuOnHost(NamedTuple):
    gpu: Gpu
    host: Host


def why_never(shape: Shape, state: ClusterState) -> str | None:
    """Return why no known host could ever run a job of this shape, or None if one could.

    A job that excludes an unknown host is refused too, as it would run on the one that was meant.
    """
    hosts = state.hosts.values()
    excluded = shape.constraints.exclude if shape.constraints else ()
    if hosts and (unknown := [name for name in excluded if not _is_a_host(name, state)]):
        return _why_not_excluded(unknown[0], state)
    if state.pool.islands.enough(hosts, Host.ranks_ever, shape):
        return None
    if not hosts:
        return f"this cluster has no host.\nAdd one with `gpubus up --host`, or {_LATER}"
    if excluded:
        return why_never(shape.constrained(exclude=()), state) or (
            f"--exclude leaves too few hosts that could run this job: it rules out "
            f"{some_of(excluded)}.\nExclude fewer, here or in .gpubus.toml, or {_LATER}"
        )
    if shape.constraints and shape.constraints.unconfined:
        if_trusted = shape.constrained(unconfined=None)
        return why_never(if_trusted, state) or _why_confined(
            [host.name for host in hosts if host.ranks_ever(if_trusted) > host.ranks_ever(shape)]
        )
    could_run_a_snapshot = state.pool.islands.enough(hosts, Host.ranks_ever, shape.anywhere())
    if shape.constraints and shape.constraints.software and not could_run_a_snapshot:
        without_software = shape.constrained(software=())
        return why_never(without_software, state) or _why_no_software(
            shape.constraints, [host for host in hosts if host.ranks_ever(without_software)]
        )
    if shape.constraints and shape.constraints.moves_files:
        return why_never(shape.constrained(moves_files=False), state) or _why_too_old(shape, hosts)
    if shape.is_elastic:
        return why_never(shape._replace(is_elastic=False), state) or (
            "too few hosts have a gpubus that knows elastic gangs.\nUpgrade it, or use --ranks N."
        )
    suited = [host for host in hosts if host.suits(shape, perhaps=True)]
    if could_run_a_snapshot:
        return _why_not_in_place(suited)
    if shape.constraints and not suited:
        return _why_none_suits(shape.constraints, hosts)
    if shape.resources != PLAIN and (why := _why_no_resources(shape, suited)):
        return why
    if shape.nodes > 1:
        return _why_no_gang(shape, state)
    if shape.gpus == 0:
        return f"no host takes jobs that need no GPU.\nRaise cpu_jobs in gpubus.toml, or {_LATER}"
    return _why_too_large(shape, suited)


def why_not_allowed(shape: Shape, user: str, state: ClusterState) -> str | None:
    """Return why the job alone is more than its user's GPU limit, or None if it is not."""
    limit = state.quotas.allowance(user).max_gpus
    if shape.total_gpus() <= limit:
        return None
    if shape.resources.gpu_memory_bytes and limit:
        able = (host for host in state.hosts.values() if host.ranks_ever(shape))
        sizes = [size for host in able if (size := host.bare.smallest_gpu_bytes(shape))]
        if not sizes or shape.gpus_charged(min(sizes)) <= limit:
            return None
    return (
        f"{user} may hold {counted(int(limit), 'GPU')} at once, and this job asks for "
        f"{shape.total_gpus()}.\nAsk for fewer, or have the admin raise "
        f"{state.quotas.setting_of(user, 'max_gpus')} in gpubus.toml."
    )


def _is_a_host(name: str, state: ClusterState) -> bool:
    """Whether the name is a host's, even one that was forgotten or has yet to start."""
    if name in state.hosts or state.is_retired(name):
        return True
    return any(member.name == name and member.role == "host" for member in state.roster.members)


def _why_not_excluded(name: str, state: ClusterState) -> str:
    import difflib

    nearest = difflib.get_close_matches(name[:100], state.hosts, n=1)
    hint = f"Did you mean {nearest[0]}?" if nearest else "`gpubus hosts` lists them."
    return (
        f"--exclude: there is no host named {printable(name[:100])}. {hint}\n"
        "To exclude a host that has yet to join, add --wait-for-host."
    )


def _why_no_resources(shape: Shape, hosts: list[Host]) -> str | None:
    """Return the resource that no host has, or None if only the count of GPUs or hosts is short."""
    resources = shape.resources
    never = "no host can ever run this job: it asks for"
    gpus = [_GpuOnHost(gpu, host) for host in hosts for gpu in host.inventory.gpus]
    model_only = Resources(gpu_model=resources.gpu_model)
    named = [each for each in gpus if is_wanted(each.gpu, model_only)]
    if gpus and not named:
        models = ", ".join(list(dict.fromkeys(each.gpu.model or "unknown" for each in gpus))[:8])
        return (
            f"{never} a GPU with {resources.gpu_model!r} in its name.\nThe models are: {models}.\n"
            f"Give --gpu-model a part of one of those, or {_LATER}"
        )
    if named and not any(host.bare.gpus_for(shape._replace(gpus=1, gang=None)) for host in hosts):
        largest = max(named, key=lambda each: each.gpu.memory_bytes or 0)
        return _why_no_gpu(resources, largest.gpu, largest.host)
    able = [host for host in hosts if len(host.bare.gpus_for(shape)) >= shape.gpus]
    if not able or any(host.bare.ranks(shape) for host in able):
        return None
    best = max(
        able,
        key=lambda host: (min(host.inventory.cpus, resources.cpus), host.inventory.memory_bytes),
    )
    if not levels.RESERVATIONS.is_known_at(best.inventory.level):
        return f"{best.name} is too old to count --cpus and --memory.\nUpgrade gpubus there."
    if best.inventory.cpus < resources.cpus:
        most = f"{resources.cpus:g} CPUs.\nThe most is {best.inventory.cpus} ({best.name})"
        return f"{never} {most}.\nAsk for fewer with --cpus, or {_LATER}"
    if best.inventory.memory_bytes < resources.memory_bytes:
        asked = format_size(resources.memory_bytes)
        has = format_size(best.inventory.memory_bytes)
        most = f"{asked} of memory.\nThe most is {has} ({best.name})"
        return f"{never} {most}.\nAsk for less with --memory, or {_LATER}"
    return None


def _why_no_gpu(resources: Resources, largest: Gpu, host: Host) -> str:
    """Return why even the largest GPU of the right model will not do."""
    is_the_share = resources.gpu_memory_bytes > largest.allocatable_bytes()
    if not is_the_share and is_wanted(largest, resources):
        return f"{host.name} is too old to share a GPU.\nUpgrade gpubus there."
    option = "--gpu-memory" if is_the_share else "--min-gpu-memory"
    asked = format_size(
        resources.gpu_memory_bytes if is_the_share else resources.min_gpu_memory_bytes
    )
    fact = f"no host can ever run this job: it asks for {asked} on one GPU."
    if not largest.memory_bytes:
        remedy = "Give emulated GPUs one, as in `gpubus up --emulate-gpus 2x24G`"
        remedy = remedy if largest.emulated else f"Leave out {option}"
        return f"{fact}\nNo GPU has a known size.\n{remedy}, or {_LATER}"
    if is_the_share and largest.driver_bytes:
        return (
            f"{fact}\nThe largest ({host.name}, {largest.model}) has "
            f"{largest.allocatable_bytes() // 2**20:,} MiB to share, since its driver keeps "
            f"{format_size(largest.driver_bytes)}.\n"
            f"Ask for less with {option}, leave it out to have a whole GPU, or {_LATER}"
        )
    sold_as_bytes = nominal_bytes(largest.memory_bytes, largest.model)
    largest_bytes = largest.memory_bytes if is_the_share else sold_as_bytes
    return (
        f"{fact}\nThe largest is {format_size(largest_bytes)} ({host.name}, "
        f"{largest.model}).\nAsk for less with {option}, or {_LATER}"
    )


def _why_too_old(shape: Shape, hosts: Collection[Host]) -> str:
    """Return the refusal for a job that only hosts of an older release have the room for."""
    plain = shape.constrained(moves_files=False)
    names = [host.name for host in hosts if host.ranks_ever(plain) and not host.moves_files()]
    return (
        "a job's child, --inputs, --outputs, --checkpoint, --data, --root and --resume need gpubus "
        f"{levels.MOVING_FILES.release} on the job's host.\n"
        f"The hosts that could otherwise run this job have an older one: {', '.join(names[:5])}.\n"
        f"Upgrade gpubus there, or {_LATER}"
    )


def _why_confined(host_names: list[str]) -> str:
    return (
        f"a container cannot start in a confined job, and these hosts confine yours: "
        f"{some_of(host_names)}.\n--image needs your own runner there (`gpubus join` on that "
        "machine), or a root host and an account (`gpubus invite --account`), or your name in the "
        "host's trusted_users."
    )


def _why_no_software(constraints: Constraints, able: list[Host]) -> str:
    """Return the refusal for a job that the `able` hosts could run, but for their software."""
    need = next(need for host in able for need in host.unmet_needs(constraints))
    lacking = [host for host in able if need in host.unmet_needs(constraints)]
    old = [h.name for h in lacking if not need.feature.is_known_at(h.inventory.known_level())]
    if len(old) == len(lacking):
        return (
            f"this job's {need.option} needs gpubus {need.feature.release} on its host.\n"
            f"The hosts that could otherwise run it have an older one: {some_of(old)}.\n"
            f"Upgrade gpubus there, or {_LATER}"
        )
    without_gpus = [host.name for host in lacking if PODMAN_WITHOUT_GPUS in host.inventory.tools]
    if without_gpus and PODMAN in need.tools:
        return (
            f"this job needs a GPU in its container, and Podman has no CDI devices on "
            f"{some_of(without_gpus)}.\n`gpubus doctor` there says how to add them. Do that, or "
            f"{_LATER}"
        )
    return (
        f"this job's {need.option} needs {need.in_words()} on its host.\n"
        f"These hosts could otherwise run it, and have none that gpubus can use: "
        f"{some_of([host.name for host in lacking])}.\n"
        f"Install it there (`gpubus hosts` lists each host's tools), or {_LATER}"
    )


def _why_not_in_place(suited: list[Host]) -> str:
    why = "this job runs in place, and the hosts that could run it do not see its folder.\n"
    if suited:
        why += f"Of those that do, {', '.join(host.name for host in suited[:5])} cannot take it.\n"
    return why + "Send the folder to them with --snapshot."


def _why_none_suits(constraints: Constraints, hosts: Collection[Host]) -> str:
    named = [host for host in hosts if host.is_named_by(constraints)]
    if not named:
        place = f" named {constraints.host}" if constraints.host else ""
        if constraints.vlan:
            place += f" on VLAN {constraints.vlan}"
        return f"there is no host{place}.\n`gpubus hosts` lists them; or {_LATER}"
    for host in named:
        if paths := host.lacks(constraints, if_unknown=False):
            return (
                f"no host has all that this job needs: {host.name} lacks {path_text(paths[0])}.\n"
                f"Check the path given to --needs or --image, or {_LATER}"
            )
    return f"no host sees this job's folder.\nSend it with --snapshot, or {_LATER}"


def _why_no_gang(shape: Shape, state: ClusterState) -> str:
    hosts = state.hosts.values()
    able = state.pool.islands.most(hosts, Host.ranks_ever, shape)
    if shape.gang == "ranks":
        supply = f"there is room for {able}"
    else:
        supply = f"{counted(able, 'host')} could take a part"
    fact = f"it asks for {describe_shape(shape)}, and {supply}"
    if sum(host.ranks_ever(shape) for host in hosts) < shape.nodes:
        return f"{fact}.\nAsk for fewer, or {_LATER}"
    return (
        f"{fact} among hosts that can reach each other.\n"
        "A gang stays within one VLAN, unless gang_vlans under [scheduler] joins them; "
        "and within one machine, if its hosts reach their bus over loopback."
    )


def _why_too_large(shape: Shape, hosts: list[Host]) -> str:
    def size(host: Host) -> int:
        return len(host.bare.gpus_for(shape))

    largest = max(hosts, key=size)
    noun = "GPU" if shape.resources == PLAIN else "such GPU"
    slices = sum(gpu.mig for gpu in largest.inventory.gpus)
    besides = f", and {counted(slices, 'MIG slice')} for one-GPU jobs" if slices else ""
    return (
        f"no host can ever run this job: it asks for {describe_gpus(shape)} on one host.\n"
        f"The largest has {counted(size(largest), noun)} ({largest.name}){besides}.\n"
        f"Ask for fewer with --gpus, or {_LATER}"
    )
