"""Gets a `--warm` job into its environment, with no shell before its command.

A cold job's own shell gives the job its project, and runs the environment's activation scripts. A
warm job is a fork, and its template must already have the variables that those scripts would set.
So the workshop runs the scripts itself, and gives the launch the variables that they leave.

That is never done for a confined job, since the workshop is outside the job's confinement.
"""

import asyncio
import contextlib
import os
import signal
import subprocess
import tempfile
import time
from typing import NamedTuple

from gpubus.home.machine import shell_words
from gpubus.messages.frames import LeaseGrant
from gpubus.messages.specs import unpack_env
from gpubus.model.errors import GpubusError
from gpubus.services.host.child_processes import ChildProcesses
from gpubus.services.host.keeper.protocol import LaunchSpec
from gpubus.services.host.workshop.launch.environments import with_script_first
from gpubus.services.host.workshop.launch.packages.plan import Plan

PATIENCE_S = 60.0
POLL_S = 0.002
_PRINT_VARIABLES = "exec /usr/bin/env -0 >&3\n"
_SHELLS_OWN_VARIABLES = (b"_", b"SHLVL", b"OLDPWD")


class _Result(NamedTuple):
    env: dict[bytes, bytes]  # Empty if the script did not get to its end, or left a process.
    last_line: str  # Of what the script printed.


def why_cold(grant: LeaseGrant, launch: LaunchSpec, plan: Plan | None, build: str) -> str | None:
    """Return why what comes before the job's command rules out a warm start, if it does."""
    if grant.spec.setup:
        return "it has a setup line"
    if plan is None:
        return None
    if launch.rules:
        return "it is confined, and so its template may not load the packages of its requirements"
    if build:
        return "its requirements had to be installed first"
    if plan.may_install:
        return "it might install packages, which could change those that a template has imported"
    return None


async def enter(launch: LaunchSpec, plan: Plan, children: ChildProcesses) -> LaunchSpec:
    """Return the launch inside its environment. It is cold if its own shell must activate that."""
    if plan.finish and not (result := await _run(plan.finish, launch, children)).env:
        raise GpubusError(f"its project could not be installed: {result.last_line}")
    if plan.enter:
        env = (await _run(plan.enter, launch, children)).env
        if not env:
            why = "its environment's activation scripts failed, were slow, or left a process"
            return with_script_first(launch, plan.enter)._replace(why_cold=why)
        launch = launch._replace(env=env)
    if plan.own is None:
        return launch
    return launch._replace(own_environment=str(plan.own), shared_environment=str(plan.prefix))


async def _run(script: str, launch: LaunchSpec, children: ChildProcesses) -> _Result:
    """Run the script as the job's shell would, and end whatever it leaves running."""
    with tempfile.TemporaryFile() as variables, tempfile.TemporaryFile() as output:
        shell = subprocess.Popen(
            [*shell_words(), os.fsencode(f"exec 3>&1 >&2\n{script}{_PRINT_VARIABLES}"), b"gpubus"],
            stdin=subprocess.DEVNULL,
            stdout=variables,
            stderr=output,
            env=launch.env,
            cwd=launch.cwd,
            umask=launch.umask,
            start_new_session=True,
        )
        children.add(shell)
        is_over = True
        try:
            deadline_s = time.monotonic() + PATIENCE_S
            while shell.poll() is None and time.monotonic() < deadline_s:
                await asyncio.sleep(POLL_S)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
                is_over = False
        variables.seek(0)
        env = unpack_env(variables.read()) if is_over else {}
        output.seek(max(os.fstat(output.fileno()).st_size - 500, 0))
        lines = output.read().decode(errors="replace").splitlines()
    return _Result(
        env={name: value for name, value in env.items() if name not in _SHELLS_OWN_VARIABLES},
        last_line=lines[-1] if lines else "it gave no reason",
    )
