"""`jobs`, `show` and `hosts`: the commands that report."""

import argparse
import shlex
import time
from typing import Any

from gpubus.api.results import JobResult, fields_of, result_of
from gpubus.cli.arguments import add_json, count
from gpubus.cli.main import Action
from gpubus.cli.tables import print_fields, print_json, print_table
from gpubus.cli.terminal import connect, say
from gpubus.messages.hosts import GpuView, HostView
from gpubus.messages.jobs import Selection
from gpubus.model.units import counted, format_duration, format_size
from gpubus.services.client import operations


def define_jobs(parser: argparse.ArgumentParser) -> Action:
    parser.add_argument("--all", action="store_true", help="those that have ended too")
    add_json(parser)
    return _jobs


def define_show(parser: argparse.ArgumentParser) -> Action:
    parser.add_argument("id", type=count, metavar="ID", help="the job's id")
    add_json(parser)
    return _show


def define_hosts(parser: argparse.ArgumentParser) -> Action:
    add_json(parser)
    return _hosts


def _jobs(arguments: argparse.Namespace) -> int:
    with connect() as session:
        jobs = session.run(
            operations.list_jobs(
                session.core, Selection(unfinished=not arguments.all), foresee=True
            )
        )
    if arguments.json:
        print_json([fields_of(job) for job in jobs])
    elif jobs:
        header = ("ID", "NAME", "USER", "STATE", "GPUS", "WAIT", "RUN", "REASON")
        print_table(header, [_job_row(result_of(job)) for job in jobs])
    elif arguments.all:
        say("no job was submitted yet. Try: gpubus run -- python train.py")
    else:
        say("no job is queued or running. `gpubus jobs --all` lists those that have ended.")
    return 0


def _job_row(job: JobResult) -> tuple[object, ...]:
    gpus: dict[str, list[int]] = {}
    for place in job.placement:
        gpus.setdefault(place["host"], []).extend(place["gpus"])
    places = [f"{host}:{_indexes(indexes)}".removesuffix(":") for host, indexes in gpus.items()]
    where = " ".join(places) or job.gpus * (job.nodes or job.ranks or 1)
    return job.id, job.name, job.user, job.state, where, *_wait_and_run(job), job.reason or ""


def _wait_and_run(job: JobResult) -> tuple[str, str | None]:
    """So far, for a job that has not ended."""
    end_s = job.finished_at or time.time()
    wait_s = max((job.started_at or end_s) - job.submitted_at, 0)
    run_s = job.run_s or (job.started_at and max(end_s - job.started_at, 0))
    return format_duration(wait_s), None if run_s is None else format_duration(run_s)


def _show(arguments: argparse.Namespace) -> int:
    with connect() as session:
        job = result_of(session.run(operations.show(session.core, arguments.id, foresee=True)))
    if arguments.json:
        print_json(vars(job))
        return 0
    wait, run = _wait_and_run(job)
    places = [
        f"{p['host']} (VLAN {p['vlan']})" + f", GPU {_indexes(p['gpus'])}" * bool(p["gpus"])
        for p in job.placement
    ]
    print_fields(
        {
            "job": job.id,
            "name": job.name,
            "user": job.user,
            "state": job.state,
            "reason": job.reason,
            "exit code": job.exit_code,
            "signal": job.signal,
            "command": shlex.join(job.argv),
            "files": _files(job),
            "requirements": job.requirements,
            "setup": job.setup,
            "asks for": _wish(job),
            "attempts": job.attempts if job.failover else None,
            "placed on": "; ".join(places) or None,
            "account": job.account,
            "start": f"{job.start}, as {job.start_reason}" if job.start_reason else job.start,
            "submitted": _instant(job.submitted_at),
            "started": _instant(job.started_at),
            "finished": _instant(job.finished_at),
            "wait": wait,
            "run": run,
            "JCT": None if job.jct_s is None else format_duration(job.jct_s),
            "output": f"gpubus logs {job.id} [--stderr]" if job.started_at else None,
            "wrote": _outputs(job),
        }
    )
    return 0


def _files(job: JobResult) -> str:
    if job.snapshot:
        return f"snapshot {job.snapshot[:12]} of {job.cwd}"
    return f"in place, in {job.cwd}" + f", under the shared {job.shared_path}" * bool(
        job.shared_path
    )


def _wish(job: JobResult) -> str:
    each = f" on each of {counted(job.nodes, 'host')}" if job.nodes else ""
    each += f" for each of {counted(job.ranks, 'rank')}" if job.ranks else ""
    return ", ".join([counted(job.gpus, "GPU") + each, *job.needs, *["failover"] * job.failover])


def _outputs(job: JobResult) -> str | None:
    if not job.outputs:
        return None
    size = f"{counted(job.outputs['files'], 'file')} ({format_size(job.outputs['bytes'])})"
    return f"{size}, fetched" if job.outputs["fetched"] else f"{size}: gpubus fetch {job.id}"


def _instant(unix_s: float | None) -> str | None:
    return None if unix_s is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_s))


def _indexes(numbers: list[int] | tuple[int, ...]) -> str:
    return ",".join(map(str, numbers))


def _hosts(arguments: argparse.Namespace) -> int:
    with connect() as session:
        hosts = session.run(operations.list_hosts(session.core))
    if arguments.json:
        print_json([_host_fields(host) for host in hosts])
    elif hosts:
        header = ("HOST", "VLAN", "STATE", "GPU", "MODEL", "MEMORY", "UTIL", "USE")
        print_table(header, [row for host in hosts for row in _rows(host)])
    else:
        say("this cluster has no host. Add one with: gpubus up --host")
    return 0


def _host_fields(host: HostView) -> dict[str, Any]:
    return {
        "name": host.name,
        "vlan": host.vlan,
        "state": host.state,
        "slots": len(host.gpus),
        "free_slots": host.free_slots,
        "cpus": host.cpus or None,
        "reserved_cpus": host.reserved_cpus,
        "memory_bytes": host.memory_bytes or None,
        "reserved_memory_bytes": host.reserved_memory_bytes,
        "gpus": [
            {
                "index": gpu.index,
                "uuid": gpu.uuid,
                "model": gpu.model,
                "memory_bytes": gpu.memory_bytes,
                "emulated": gpu.emulated,
                "jobs": list(jobs),
                "used_bytes": use.used_bytes,
                "utilization": use.utilization,
                "blocked": use.blocked and f"GPU {gpu.index} {use.blocked}",
                "reserved_bytes": reserved_bytes,
                "intruders": list(use.intruders),
            }
            for gpu, use, jobs, reserved_bytes in host.gpus
        ],
    }


def _rows(host: HostView) -> list[tuple[object, ...]]:
    without_a_gpu = (host.name, host.vlan, host.state, *[None] * 4, "no GPU")
    return [_gpu_row(host, gpu) for gpu in host.gpus] or [without_a_gpu]


def _gpu_row(host: HostView, view: GpuView) -> tuple[object, ...]:
    gpu, use, jobs, _ = view
    sizes = [format_size(size) for size in (use.used_bytes, gpu.memory_bytes) if size is not None]
    memory = " / ".join(sizes) if gpu.memory_bytes else None
    utilization = None if use.utilization is None else f"{use.utilization:.0%}"
    uses = [f"job {job_id}" for job_id in jobs]
    if use.blocked:
        uses.append(use.blocked.removeprefix("is "))
    idle = "free" if host.state == "up" else None
    cells = (gpu.index, gpu.model, memory, utilization, "; ".join(uses) or idle)
    return host.name, host.vlan, host.state, *cells
