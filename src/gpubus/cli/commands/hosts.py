"""`hosts`: lists the hosts, what their GPUs are doing, and what is amiss with any of them."""

import argparse
from collections.abc import Sequence
from typing import Any

from gpubus.cli.arguments import add_json
from gpubus.cli.connection import connect
from gpubus.cli.main import Action
from gpubus.cli.tables import print_fields, print_json, print_table
from gpubus.cli.terminal import say
from gpubus.messages.hosts import GpuView, HostView
from gpubus.model.units import format_size
from gpubus.services.client import operations
from gpubus.views.rows import HOST_HEADER, gpu_memory, gpu_use, host_row, percent


def define_hosts(parser: argparse.ArgumentParser) -> Action:
    add_json(parser)
    return _hosts


def _hosts(arguments: argparse.Namespace) -> int:
    with connect() as session:
        hosts = session.run(operations.list_hosts(session.core))
    if arguments.json:
        print_json([_host_fields(host) for host in hosts])
    elif hosts:
        header = ("HOST", "VLAN", "STATE", "GPU", "MODEL", "MEMORY", "UTIL", "USE")
        print_table(header, [row for host in hosts for row in _rows(host)])
        print()
        _print_machines(hosts)
    else:
        say("this cluster has no host. Add one with: gpubus up --host")
    return 0


def _print_machines(hosts: Sequence[HostView]) -> None:
    """Print a row for each host, and then the reasons, which a table would cut short."""
    *header, _reason = HOST_HEADER
    rows = [host_row(host)[: len(header)] for host in hosts]
    if any(host.tools for host in hosts):
        header.append("tools")
        rows = [
            (*row, ", ".join(host.tools) or None) for row, host in zip(rows, hosts, strict=True)
        ]
    print_table([title.upper() for title in header], rows)
    if reasons := {f"{host.name}:": host.reason for host in hosts if host.reason}:
        print()
        print_fields(dict(reasons))


def _host_fields(host: HostView) -> dict[str, Any]:
    return {
        "name": host.name,
        "vlan": host.vlan,
        "state": host.state,
        "set_aside": host.is_set_aside,
        "reason": host.reason,
        "address": host.address or None,
        "slots": len(host.gpus),
        "free_slots": host.free_slots,
        "cpus": host.cpus or None,
        "reserved_cpus": host.reserved_cpus,
        "memory_bytes": host.memory_bytes or None,
        "reserved_memory_bytes": host.reserved_memory_bytes,
        "memory_free_bytes": host.memory_free_bytes,
        "disk_free_bytes": host.disk_free_bytes,
        "tools": list(host.tools),
        "gpus": [_gpu_fields(view) for view in host.gpus],
    }


def _gpu_fields(view: GpuView) -> dict[str, Any]:
    gpu, use = view.gpu, view.use
    return {
        "index": gpu.index,
        "uuid": gpu.uuid,
        "model": gpu.model,
        "memory_bytes": gpu.memory_bytes,
        "emulated": gpu.emulated,
        "jobs": list(view.jobs),
        "used_bytes": use.used_bytes,
        "utilization": use.utilization,
        "blocked": use.blocked and f"GPU {gpu.index} {use.blocked}",
        "reason": view.reason,
        "reserved_bytes": view.reserved_bytes,
        "intruders": list(use.intruders),
        "driver_bytes": gpu.driver_bytes,
        "exclusive": gpu.exclusive,
    }


def _rows(host: HostView) -> list[tuple[object, ...]]:
    """Return a row for each of the host's GPUs, and one for its reserved cores and memory."""
    rows = [_gpu_row(host, view) for view in host.gpus] or [_remark_row(host, "no GPU")]
    if reserved := _reserved(host):
        rows.append(_remark_row(host, f"{reserved} reserved"))
    return rows


def _reserved(host: HostView) -> str:
    parts = []
    if host.reserved_cpus:
        parts.append(f"{round(host.reserved_cpus, 3):g} of {host.cpus} CPUs")
    if host.reserved_memory_bytes:
        reserved = format_size(host.reserved_memory_bytes)
        parts.append(f"{reserved} of {format_size(host.memory_bytes)} of memory")
    return " and ".join(parts)


def _remark_row(host: HostView, remark: str) -> tuple[object, ...]:
    return host.name, host.vlan, host.condition(), None, None, None, None, remark


def _gpu_row(host: HostView, view: GpuView) -> tuple[object, ...]:
    return (
        host.name,
        host.vlan,
        host.condition(),
        view.gpu.index,
        view.gpu.model_in_words(),
        gpu_memory(view),
        percent(view.use.utilization),
        gpu_use(host, view),
    )
