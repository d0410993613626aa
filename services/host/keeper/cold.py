"""The ordinary keeper, which starts each job as a new program."""

from __future__ import annotations

import contextlib
import errno
import os
import resource
import subprocess
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from . import landlock, ulimits
from .protocol import LaunchSpec
from .serve import Keeper
from .stdin import StdinFeeder


class _Stdio(NamedTuple):
    stdin: int
    stdout: int
    stderr: int


class Spawner:
    warm = False

    def fault(self) -> str | None:
        return None

    def objection(self, spec: LaunchSpec) -> str | None:
        return None

    def launch(
        self,
        spec: LaunchSpec,
        feeder: StdinFeeder | None,
        stdout: int,
        stderr: int,
        when_confined: Callable[[], None],
    ) -> int:
        stdio = _Stdio(feeder.jobs_end if feeder else subprocess.DEVNULL, stdout, stderr)
        if spec.rules is None:
            return _launch(spec, stdio, confine=None)
        ruleset = landlock.make_ruleset(spec.rules)
        try:
            return _launch(spec, stdio, partial(_confine, ruleset, when_confined))
        except subprocess.SubprocessError:
            raise OSError(errno.EPERM, "Landlock would not confine it") from None
        finally:
            os.close(ruleset)


def _launch(spec: LaunchSpec, stdio: _Stdio, confine: Callable[[], None] | None) -> int:
    if program := _on_its_path(spec):
        with contextlib.suppress(OSError):  # Then Popen searches, and says what is wrong.
            return _spawn(spec, program, stdio, confine)
    return _spawn(spec, None, stdio, confine)


def _on_its_path(spec: LaunchSpec) -> bytes | None:
    """Return the program that Popen's own search would find, at a fraction of that cost."""
    name = spec.argv[0]
    for folder in spec.env.get(b"PATH", b"").split(b":"):
        if b"/" in name or not folder.startswith(b"/"):
            return None
        if os.access(program := b"%b/%b" % (folder, name), os.X_OK):
            return program
    return None


def _spawn(
    spec: LaunchSpec, program: bytes | None, stdio: _Stdio, confine: Callable[[], None] | None
) -> int:
    limits = ulimits.changes_for(spec.ulimits)
    # Setting limits in the child makes a start four times slower, and the limit on open files
    # differs for most jobs. So the keeper takes that one on itself for a moment.
    own_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits.pop(resource.RLIMIT_NOFILE, own_files))
    needs_a_fork = bool(limits) or confine is not None
    try:
        job = subprocess.Popen(
            spec.argv,
            executable=program,
            env=spec.env,
            cwd=spec.cwd,
            umask=spec.umask,
            stdin=stdio.stdin,
            stdout=stdio.stdout,
            stderr=stdio.stderr,
            process_group=0,  # Still in our session, by which it is found if we are killed.
            preexec_fn=partial(_restrict, limits, confine) if needs_a_fork else None,
        )
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, own_files)
    job.returncode = 0  # The keeper reaps it; Popen must not try to.
    return job.pid


def _restrict(limits: dict[int, tuple[int, int]], confine: Callable[[], None] | None) -> None:
    """This runs in the job's process, before its program does."""
    ulimits.apply(limits)
    if confine:
        confine()


def _confine(ruleset: int, when_confined: Callable[[], None]) -> None:
    landlock.enter(ruleset)
    when_confined()


def main(host_folder: str) -> None:
    Keeper(0, host_folder, Spawner()).serve()
