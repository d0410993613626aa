"""Checks what the scheduler says of its hosts and their speeds, its standby, and a recovery."""

from collections.abc import Iterator

from gpubus.api.connection.blocking import Session
from gpubus.cluster.doctor.disks import LOW_BYTES
from gpubus.cluster.doctor.findings import Finding
from gpubus.messages.asking import HostList
from gpubus.messages.hosts import HostView
from gpubus.model.errors import GpubusError
from gpubus.model.recovery_text import needs_attention, recovery_lines
from gpubus.model.text import some_of
from gpubus.model.units import counted, format_duration, format_size
from gpubus.services.client.speeds import unmatched_settings, unmatched_warning
from gpubus.services.client.standby import ask_standby, copy_age_s, why_stale


def check_hosts(listing: HostList, *, on_the_head: bool) -> Iterator[Finding]:
    """Away from the head, a host has a finding of its own only if something is wrong with it."""
    yield _check_for_silence(listing)
    for host in listing.hosts:
        if host.state != "silent":
            finding = _check_host(host)
            if on_the_head or finding.verdict != "ok":
                yield finding
            yield from _check_for_faulty_gpus(host)
    yield from _check_memory_watch(listing)


def check_recovery(listing: HostList) -> Iterator[Finding]:
    if listing.recovery and needs_attention(listing.recovery):
        detail, *rest = recovery_lines(listing.recovery)
        yield Finding("recovery", "warn", detail, "\n".join(rest) or "It ends by itself.")


def check_standby(session: Session) -> Iterator[Finding]:
    try:
        status = session.run(ask_standby(session.core))
    except GpubusError:  # A head of release 0.3 has no standby.
        return
    if status.waiting:
        detail, _, fix = status.waiting.partition("\n")
        yield Finding("standby", "warn", detail, fix or "Run `gpubus status` on the standby.")
    if problem := why_stale(status):
        detail, _, fix = problem.partition("\n")
        yield Finding("standby", "warn", detail, fix or "Run `gpubus status` on the standby.")
    elif status.standby and (age_s := copy_age_s(status)) is not None:
        detail = f"{status.standby.host} has a copy that is {format_duration(age_s)} old."
        yield Finding("standby", "ok", detail)


def check_set_speeds(session: Session) -> Iterator[Finding]:
    try:
        unmatched = session.run(unmatched_settings(session.core))
    except GpubusError:  # A head of release 0.3 knows no speeds.
        return
    for typed in unmatched:
        detail, _, fix = unmatched_warning(typed).partition("\n")
        yield Finding("speed", "warn", detail, fix)


def _check_for_silence(listing: HostList) -> Finding:
    if not listing.hosts:
        return Finding("hosts", "warn", "the cluster has none.", "Add this one: gpubus up --host")
    if silent := [host.name for host in listing.hosts if host.state == "silent"]:
        fix = f"Run `gpubus doctor` there. If it is gone for good: gpubus forget {silent[0]}"
        return Finding("hosts", "warn", f"silent: {some_of(silent)}.", fix)
    return Finding("hosts", "ok", f"{counted(len(listing.hosts), 'host')}, and none is silent.")


def _check_host(host: HostView) -> Finding:
    free = [
        f"{format_size(size_bytes)} of {thing}"
        for size_bytes, thing in (
            (host.disk_free_bytes, "disk"),
            (host.memory_free_bytes, "memory"),
        )
        if size_bytes is not None
    ]
    room = f"has {' and '.join(free)} free" if free else "does not report its disk or memory"
    why = f": {host.reason.rstrip('.')}" if host.reason else ""
    detail = f"{host.name} {room}, and is {host.condition()}{why}."
    if host.is_set_aside:
        return Finding("hosts", "warn", detail, f"Mend it, then: gpubus resume {host.name}")
    if host.disk_free_bytes is not None and host.disk_free_bytes < LOW_BYTES:
        return Finding("hosts", "warn", detail, "Free some of its disk, as with: gpubus prune")
    if host.reason and host.state == "up":
        return Finding("hosts", "warn", detail, f"Run `gpubus doctor` on {host.name}.")
    return Finding("hosts", "ok", detail)


def _check_memory_watch(listing: HostList) -> Iterator[Finding]:
    """Say how the hosts measure their jobs' memory. A host of release 0.3 does not measure it."""
    ways = {True: "by cgroup v2", False: "from /proc, with no delegated cgroup,"}
    parts = []
    for has_cgroups, way in ways.items():
        if names := [host.name for host in listing.hosts if host.has_cgroups is has_cgroups]:
            parts.append(f"{way} on {some_of(names)}")
    if parts:
        yield Finding("memory", "ok", f"jobs' memory is measured {'; and '.join(parts)}.")


def _check_for_faulty_gpus(host: HostView) -> Iterator[Finding]:
    faults = [f"GPU {each.gpu.index} {each.use.blocked}" for each in host.gpus if each.use.faulty]
    if faults:
        fix = f"Jobs get only its other GPUs. `gpubus doctor` on {host.name} says what to do."
        yield Finding("hosts", "warn", f"on {host.name}, {'; '.join(faults)}.", fix)
