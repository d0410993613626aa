"""`show`: tells all about one job."""

import argparse
import os
import shlex
import time

from gpubus.api.results import JobResult, Placement, result_of
from gpubus.cli.arguments import add_json, count
from gpubus.cli.connection import connect
from gpubus.cli.main import Action
from gpubus.cli.tables import print_fields, print_json
from gpubus.messages.hosts import HostView
from gpubus.messages.jobs import Job, Move
from gpubus.messages.specs import JobSpec
from gpubus.model.gpu_sizes import as_option
from gpubus.model.units import counted, format_duration, format_size
from gpubus.services.client import operations
from gpubus.services.client.ids import format_ids
from gpubus.views.progress import as_assignments, format_number, progress_of
from gpubus.views.rows import indexes, starts_in, wait_and_run


def define_show(parser: argparse.ArgumentParser) -> Action:
    parser.add_argument("id", type=count, metavar="ID", help="the job's id")
    add_json(parser)
    return _show


def _show(arguments: argparse.Namespace) -> int:
    with connect() as session:
        record = session.run(operations.show(session.core, arguments.id, foresee=True))
        needs_hosts = _is_told_with_hosts(record) and not arguments.json
        hosts = session.run(operations.list_hosts(session.core)) if needs_hosts else ()
    if arguments.json:
        print_json(vars(result_of(record)))
    else:
        print_fields(fields_in_words(record, hosts))
    return 0


def _is_told_with_hosts(job: Job) -> bool:
    has_peak = job.usage and job.usage.peak_gpu_memory_bytes
    return bool(has_peak or (job.gpu_models and not job.why_these_gpus))


def fields_in_words(record: Job, hosts: tuple[HostView, ...]) -> dict[str, object]:
    """Return what `show` prints, by label. A field that is None is left out."""
    job = result_of(record)
    wait, run = wait_and_run(record)
    places = [_place(place) for place in job.placement]
    return {
        "job": job.id,
        "name": job.name,
        "user": job.user,
        "state": job.state,
        "reason": job.reason,
        "warning": job.warning,
        "progress": progress_of(record, with_steps=True),
        "expected start": _expected(job),
        "paused until": job.paused_until and f"{_instant(job.paused_until)} at the latest",
        "exit code": job.exit_code,
        "signal": job.signal,
        "command": shlex.join(job.argv),
        "parameters": as_assignments(job.parameters) or None,
        "metrics": _metrics(record),
        "commit": _commit(job),
        "files": _files(job),
        "starts in": job.subfolder,
        "inputs": _inputs(record.spec),
        "data sets": _data_sets(job),
        "outputs": shlex.join(job.output_patterns) or None,
        "checkpoint": _checkpoint_option(job),
        "last checkpoint": _last_checkpoint(job),
        "requirements": job.requirements,
        "image": job.image,
        "setup": job.setup,
        "asks for": _request(record.spec),
        "priority": job.priority or None,
        "time limit": job.time_s and format_duration(job.time_s),
        "idle limit": job.idle_limit_s and format_duration(job.idle_limit_s),
        "parent": job.parent and f"job {job.parent}",
        "sweep": _sweep(job),
        "rerun of": job.rerun_of and f"job {job.rerun_of}",
        "after": format_ids(record.spec.after) or None,
        "after any": format_ids(record.spec.after_any) or None,
        "attempts": _attempts(job),
        "pauses": job.pauses or None,
        "moves": _moves(record),
        "last restart": _last_restart(record),
        "last setback": _last_setback(record),
        "resumed from": _resumed_from(record),
        "placed on": "; ".join(places) or None,
        "GPU model": _models(job),
        "why there": _why_there(record, hosts),
        "ports": _ports(job),
        "ranks lost": _losses(record),
        "account": f"{job.account}, confined" if job.confined else job.account,
        "start": f"{job.start}, as {job.start_reason}" if job.start_reason else job.start,
        "submitted": _instant(job.submitted_at),
        "started": _instant(job.started_at),
        "finished": _instant(job.finished_at),
        "wait": wait,
        "run": run,
        "JCT": None if job.jct_s is None else format_duration(job.jct_s),
        "peak memory": _peak_memory(job),
        "peak GPU memory": _peak(job, hosts),
        "GPU utilization": _utilization(job),
        "output": f"gpubus logs {job.id} [--stderr]" if job.started_at else None,
        "wrote": _outputs(job),
    }


def _place(place: Placement) -> str:
    host = f"{place['host']} (VLAN {place['vlan']})"
    return f"{host}, GPU {indexes(place['gpus'])}" if place["gpus"] else host


def _ports(job: JobResult) -> str | None:
    if not job.ports:
        return None
    ports = ", ".join(str(port or "a free one") for port in job.ports)
    return ports if job.finished_at else f"{ports}: gpubus forward {job.id}"


def _models(job: JobResult) -> str | None:
    if len(job.gpu_models) > 1:
        return f"{', '.join(job.gpu_models)}; {job.gpu_models[0]} is the slowest for it"
    return job.gpu_models[0] if job.gpu_models else None


def _why_there(job: Job, hosts: tuple[HostView, ...]) -> str | None:
    """Return the scheduler's reason. It gives none where it had only one model to choose from."""
    if job.why_these_gpus or not job.gpu_models:
        return job.why_these_gpus
    models = {view.gpu.model_name() for host in hosts for view in host.gpus}
    if len(models) == 1 and models == set(job.gpu_models):
        return "every GPU is of this model, so its size and the placement rule decided"
    return None


def _losses(job: Job) -> str | None:
    if not (job.elastic and job.elastic.losses):
        return None
    return f"{job.elastic.losses}; the last was {job.elastic.last_loss}"


def _files(job: JobResult) -> str:
    if job.snapshot:
        return f"snapshot {job.snapshot[:12]} of {job.cwd}"
    if job.shared_path:
        return f"in place, in {job.cwd}, under the shared {job.shared_path}"
    return f"in place, in {job.cwd}"


def _metrics(job: Job) -> str | None:
    values = job.metrics.values if job.metrics else ()
    return as_assignments({name: format_number(value) for name, value in values}) or None


def _commit(job: JobResult) -> str | None:
    if job.git is None:
        return None
    return job.git["commit"] + (", with uncommitted changes" if job.git["dirty"] else "")


def _inputs(spec: JobSpec) -> str | None:
    parts = []
    for each in spec.inputs:
        ids = format_ids(each.jobs)
        folder = os.fsdecode(os.path.join(each.folder or b"", b"ID/"))
        where = "" if each.folder is None else f", in {folder}"
        parts.append(f"{'job' if ids.isdigit() else 'jobs'} {ids}{where}")
    return "; ".join(parts) or None


def _data_sets(job: JobResult) -> str | None:
    parts = []
    for each in job.data:
        name = each["name"] if each["owner"] == job.user else f"{each['owner']}/{each['name']}"
        size = _size(each["files"], each["bytes"])
        parts.append(f"{name} version {each['version']}, {size}, at {each['path']}")
    return "; ".join(parts) or None


def _size(files: int, size_bytes: int) -> str:
    return f"{counted(files, 'file')} ({format_size(size_bytes)})"


def _checkpoint_option(job: JobResult) -> str | None:
    every = f", every {format_duration(job.checkpoint_every_s)}" if job.checkpoint_every_s else ""
    return shlex.join(job.checkpoint) + every if job.checkpoint else None


def _last_checkpoint(job: JobResult) -> str | None:
    last = job.last_checkpoint
    if last is None:
        return "none yet" if job.checkpoint and job.started_at and not job.finished_at else None
    age = format_duration(max(round(time.time() - last["at"]), 1))
    return f"{_size(last['files'], last['bytes'])}, copied {age} ago, in attempt {last['attempt']}"


def _resumed_from(job: Job) -> str | None:
    """Say where the latest attempt got the files of earlier work, if it got any."""
    before = job.attempts - 1
    if before < 1:
        return f"the files of job {job.spec.resumes}" if job.spec.resumes else None
    while before > 1 and before in job.unbegun:
        before -= 1
    hosts = ", ".join(dict.fromkeys(lease.host for lease in job.leases_of(before)))
    if job.spec.snapshot and job.attempts in job.resumed:
        return f"the folder of attempt {before}, on {hosts}"
    if job.attempts in job.moved:
        return f"a copy of the folder of attempt {before}, from {hosts}"
    if earlier := [each for each in job.checkpoints if each.attempt < job.attempts]:
        return f"the checkpoint of attempt {earlier[0].attempt}, copied {_instant(earlier[0].at)}"
    if before in job.fenced and job.spec.checkpoint:  # The record no longer has that generation.
        return f"the last checkpoint before attempt {job.attempts}, if one had been copied"
    if before in job.fenced and job.spec.snapshot:
        return "nothing: its host was lost, and it has no --checkpoint"
    return None


def _request(spec: JobSpec) -> str:
    """Return all that a job asks for, such as "2 GPUs, 4 CPUs, host box1, preemptible"."""
    extras = {
        f"a card of {format_size(spec.min_gpu_memory_bytes)} or more": spec.min_gpu_memory_bytes,
        f'a card named "{spec.gpu_model}"': spec.gpu_model,
        f"host {spec.host}": spec.host,
        f"not on {' or '.join(spec.exclude)}": spec.exclude,
        f"VLAN {spec.vlan}": spec.vlan,
        **dict.fromkeys(map(os.fsdecode, spec.needs), True),
        "failover": spec.failover,
        "preemptible": spec.preemptible,
        "a notice of its end": spec.notify,
        f"{spec.retries:,} {'retry' if spec.retries == 1 else 'retries'}": spec.retries,
    }
    asked = [words for words, is_asked in extras.items() if is_asked]
    return ", ".join([_resources(spec) + _gang(spec), *asked])


def _resources(spec: JobSpec) -> str:
    gpus = counted(spec.gpus, "GPU")
    if spec.gpu_memory_bytes:
        of = "of each of" if spec.gpus > 1 else "of"
        gpus = f"{format_size(spec.gpu_memory_bytes)} {of} {gpus}"
    parts = [gpus]
    if spec.cpus:
        parts.append("1 CPU" if spec.cpus == 1 else f"{spec.cpus:g} CPUs")
    if spec.memory_bytes:
        parts.append(f"{format_size(spec.memory_bytes)} of memory")
    return ", ".join(parts)


def _gang(spec: JobSpec) -> str:
    if spec.gang == "nodes":
        return f" on each of {counted(spec.nodes, 'host')}"
    if spec.gang == "ranks" and spec.max_nodes:
        return f" for each of {spec.nodes} to {counted(spec.max_nodes, 'rank')}"
    if spec.gang == "ranks":
        return f" for each of {counted(spec.nodes, 'rank')}"
    return ""


def _expected(job: JobResult) -> str | None:
    at_s = job.expected_start_at
    return None if at_s is None else f"{_instant(at_s)} ({starts_in(at_s)})"


def _sweep(job: JobResult) -> str | None:
    if job.sweep is None:
        return None
    index = "" if job.array_index is None else f", index {job.array_index}"
    limit = f", {job.max_parallel} at once at most" if job.max_parallel else ""
    return f"{job.sweep}{index}{limit}"


def _attempts(job: JobResult) -> str | None:
    if not (job.failover or job.retries or job.preemptible):
        return None
    if job.preemptions:
        for_moves = f", {len(job.moves)} for a move" if job.moves else ""
        return f"{job.attempts} ({counted(job.preemptions, 'preemption')}{for_moves})"
    return str(job.attempts)


def _moves(job: Job) -> str | None:
    moves = [f"after attempt {move.attempt}, {_move(move)}" for move in job.moves]
    if job.move:
        moves.append(f"now, {_move(job.move)}")
    return "; ".join(moves) or None


def _move(move: Move) -> str:
    if move.failure:
        return f"{move.in_words()}, but {move.failure}"
    saved, cost = (format_duration(round(each)) for each in (move.saved_s, move.cost_s))
    return f"{move.in_words()}, to save about {saved} at a cost of {cost}"


def _last_setback(job: Job) -> str | None:
    """Return how the attempt before this one ended, unless that was for a move that went well."""
    has_moved = any(move.attempt == len(job.earlier) and not move.failure for move in job.moves)
    return None if has_moved else job.setback


def _last_restart(job: Job) -> str | None:
    """Return what the job's last preemption cost it, as far as that was measured."""
    if (restart := job.restart) is None:
        return None
    parts_s = {
        "to stop": restart.stop_s,
        "to copy its folder": restart.copy_s,
        "to reach a step": restart.start_s,
        "of steps done again": restart.lost_s if restart.lost_s >= 1 else None,
    }
    parts = [f"{format_duration(s)} {words}" for words, s in parts_s.items() if s is not None]
    remark = "; it does not seem to resume, so it is not moved or paused any more"
    return ", ".join(parts) + (remark if restart.starts_over else "")


def _peak_memory(job: JobResult) -> str | None:
    if not job.peak_memory_bytes:
        return None
    whose = ", in its largest rank" if len(job.placement) > 1 else ""
    return format_size(job.peak_memory_bytes) + whose


def _peak(job: JobResult, hosts: tuple[HostView, ...]) -> str | None:
    """Return the job's peak GPU memory, with the --gpu-memory that would be enough for it."""
    share_bytes = job.suggested_gpu_memory_bytes
    if not job.peak_gpu_memory_bytes or not share_bytes:
        return None
    peak = format_size(job.peak_gpu_memory_bytes)
    used = {(place["host"], index) for place in job.placement for index in place["gpus"]}
    gpus = [view.gpu for host in hosts for view in host.gpus if (host.name, view.gpu.index) in used]
    if any(gpu.memory_bytes and gpu.allocatable_bytes() < share_bytes for gpu in gpus):
        return f"{peak}; it needs the whole of such a card"
    return f"{peak}; that fits in {as_option(share_bytes)}"


def _utilization(job: JobResult) -> str | None:
    return None if job.mean_utilization is None else f"{job.mean_utilization:.0%} on average"


def _outputs(job: JobResult) -> str | None:
    if not job.outputs:
        return None
    size = _size(job.outputs["files"], job.outputs["bytes"])
    return f"{size}, fetched" if job.outputs["fetched"] else f"{size}: gpubus fetch {job.id}"


def _instant(unix_s: float | None) -> str | None:
    return None if unix_s is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_s))
