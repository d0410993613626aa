"""Sends SIGTERM to a job's processes in an order that lets the job save its work.

Every process of a job that is being stopped gets SIGTERM, because a shell passes no signal on.
Nearly all of them get it at once. The exception is for a Python process that catches the signal,
which is here called a saver: it usually finishes its step and writes a checkpoint. Three kinds of
process would make the saver fail first if they got the signal now, so their signal is put off.

- The saver's multiprocessing workers. torch raises an error in the saver as soon as one of its
  DataLoader workers dies.
- A launcher that passes the signal on to the saver's whole process group, and so to those
  workers. torchrun and `timeout` do that.
- A program that reads the saver's output, such as `tee`. The saver's next `print` would fail.

A signal that was put off is sent when the savers have exited. SIGKILL is never put off.

In a job that has a container, only the processes inside get SIGTERM. The runtime's own processes
carry the job's output and its files until the job has ended, and would pass on a second signal.
"""

from __future__ import annotations

import os
import signal
from typing import NamedTuple

from . import processes
from .processes import Process

CHECK_EVERY_S = 0.02
CONTAINER_MARK = "/.gpubus"  # A folder that every job's container has.
# multiprocessing joins a worker to its parent by two pipes, whatever its start method.
_PIPES_OF_A_WORKER = 2
_TORCH_SHARED_MEMORY_MANAGER = "torch_shm_manag"  # The kernel cuts a name to 15 characters.


class _PutOff(NamedTuple):
    """Says that `process` gets its signal only when `saver` has exited."""

    process: Process
    saver: Process


class Termination:
    """The sending of SIGTERM to all the descendants of this process."""

    def __init__(self, *, has_container: bool = False) -> None:
        self._has_container = has_container
        self._put_off: list[_PutOff] = []

    def begin(self) -> None:
        """Signal every descendant that no saver needs."""
        job = processes.descendants([os.getpid()], processes.table())
        if self._has_container:  # Nothing is inside while the image is being pulled.
            job = list(filter(is_in_a_container, job)) or job
        self._put_off = _to_put_off(job)
        waiting = {each.process.pid for each in self._put_off}
        processes.send([each.pid for each in job if each.pid not in waiting], signal.SIGTERM)
        # A stopped process can neither handle its signal nor serve a saver.
        processes.send([each.pid for each in job], signal.SIGCONT)

    def is_complete(self) -> bool:
        return not self._put_off

    def proceed(self) -> None:
        """Signal the processes whose savers have all exited."""
        were_waiting = {each.process for each in self._put_off}
        live_savers = set(filter(_is_alive, {each.saver for each in self._put_off}))
        self._put_off = [each for each in self._put_off if each.saver in live_savers]
        released = were_waiting - {each.process for each in self._put_off}
        processes.send([each.pid for each in released if _is_alive(each)], signal.SIGTERM)


def is_in_a_container(process: Process) -> bool:
    return os.path.isdir(f"/proc/{process.pid}/root{CONTAINER_MARK}")


def _to_put_off(job: list[Process]) -> list[_PutOff]:
    """Return the processes that savers need. In `job`, a parent comes before its children."""
    readers: dict[str, list[Process]] = {}
    for process in job:
        if pipe := _pipe_at(process, "0"):
            readers.setdefault(pipe, []).append(process)
    put_off = []
    all_workers: set[Process] = set()
    for saver in job:
        # A worker is not told yet, so it has no reason to exit, and nothing may wait for it.
        if saver in all_workers or not (saver.survives_sigterm and _is_python(saver)):
            continue
        needed = _pipeline_after(saver, readers)
        if workers := _workers_of(saver, job):
            all_workers.update(workers)
            needed += [*workers, *_group_signallers_above(saver, job)]
        put_off += [_PutOff(process=process, saver=saver) for process in needed]
    return put_off


def _workers_of(parent: Process, job: list[Process]) -> list[Process]:
    """Return the parent's multiprocessing workers, and whatever those have started."""
    parents_pipes = _private_pipes(parent)

    def is_worker(child: Process) -> bool:
        if child.name == _TORCH_SHARED_MEMORY_MANAGER:
            return True
        shared_pipes = parents_pipes & _private_pipes(child)
        return len(shared_pipes) >= _PIPES_OF_A_WORKER and _is_python(child)

    workers = [each for each in job if each.parent == parent.pid and is_worker(each)]
    return workers + processes.descendants([worker.pid for worker in workers], job)


def _group_signallers_above(saver: Process, job: list[Process]) -> list[Process]:
    """Return the saver's ancestors that would pass a signal on to its whole process group."""
    by_pid = {each.pid: each for each in job}
    signallers = []
    child = saver
    while parent := by_pid.get(child.parent):
        # A launcher gives its child a group of its own in order to signal that group.
        made_the_group = child.group == saver.group and parent.group != saver.group
        is_launcher = made_the_group and parent.survives_sigterm and _is_python(parent)
        if is_launcher or parent.name == "timeout":
            signallers.append(parent)
        child = parent
    return signallers


def _pipeline_after(writer: Process, readers: dict[str, list[Process]]) -> list[Process]:
    """Return the programs that the writer's output flows through, if the signal would end them.

    `readers` gives the processes that have each pipe as their standard input.
    """
    pipeline = [writer]
    for stage in pipeline:
        for descriptor in ("1", "2"):
            if pipe := _pipe_at(stage, descriptor):
                pipeline += [each for each in readers.get(pipe, []) if each not in pipeline]
    return [each for each in pipeline if not each.survives_sigterm]


def _private_pipes(process: Process) -> set[str]:
    """Return the pipes that the process holds besides its three standard streams."""
    try:
        descriptors = set(os.listdir(f"/proc/{process.pid}/fd")) - {"0", "1", "2"}
    except OSError:
        return set()
    return {pipe for descriptor in descriptors if (pipe := _pipe_at(process, descriptor))}


def _pipe_at(process: Process, descriptor: str) -> str | None:
    target = _link_target(f"/proc/{process.pid}/fd/{descriptor}")
    return target if target.startswith("pipe:") else None


def _is_python(process: Process) -> bool:
    program = os.path.basename(_link_target(f"/proc/{process.pid}/exe"))
    return "python" in program or program.startswith("pypy")


def _link_target(path: str) -> str:
    """Return where a link in /proc leads, or an empty string if its process has gone."""
    try:
        return os.readlink(path)
    except OSError:
        return ""


def _is_alive(process: Process) -> bool:
    return processes.is_alive(process.pid, process.born)
