"""Compiles the bytecode of new environments, while their first jobs are already running.

To compile it during the build would take several times as long as the build itself. A job can
compile what it imports, but one that has a copy of the environment, or PYTHONDONTWRITEBYTECODE,
keeps none of that for the next job.
"""

import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from gpubus.services.host.child_processes import ChildProcesses
from gpubus.services.host.keeper import landlock
from gpubus.services.host.workshop.job_scripts import COMPILE_BYTECODE
from gpubus.services.host.workshop.launch.spare_commands import can_run_hosts_python

_OUR_PACKAGES = f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"


class BytecodeCompiler:
    """Runs at most one compiler for each environment."""

    def __init__(self, children: ChildProcesses) -> None:
        self._children = children
        self._running: dict[Path, subprocess.Popen[bytes]] = {}
        self._of_lease: dict[int, tuple[Path, landlock.Rules | None]] = {}

    def expect(self, number: int, shared: Path, rules: landlock.Rules | None) -> None:
        """Compile a lease's environment now, or once the lease has built it and ended."""
        self._of_lease[number] = (shared, rules)
        self._start(shared, rules)

    def on_lease_ended(self, number: int) -> None:
        if number in self._of_lease:
            self._start(*self._of_lease.pop(number))

    def _start(self, shared: Path, rules: landlock.Rules | None) -> None:
        """Compile the virtual environment if it is ready and needs that, with its job's rights."""
        self._running = {each: x for each, x in self._running.items() if x.returncode is None}
        with suppress(OSError, subprocess.SubprocessError), ExitStack() as stack:
            is_due = (shared / "ready").exists() and not (shared / "compiled").exists()
            if not is_due or shared in self._running or not (python := _python_for(shared, rules)):
                return
            confine = None
            if rules:
                ruleset = landlock.make_ruleset(rules)
                stack.callback(os.close, ruleset)
                confine = partial(landlock.enter, ruleset)
            self._running[shared] = compiler = subprocess.Popen(
                [python, "-I", "-S", "-c", COMPILE_BYTECODE, shared],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={},
                cwd="/",
                preexec_fn=confine,
            )
            self._children.add(compiler)

    def close(self) -> None:
        for compiler in self._running.values():
            compiler.kill()


def _python_for(shared: Path, rules: landlock.Rules | None) -> str | None:
    """Return a Python of the environment's version. No confined job's own may run outside a job."""
    if not (shared / "pyvenv.cfg").exists():  # conda compiles what it installs.
        return None
    if (shared / _OUR_PACKAGES).exists():
        if can_run_hosts_python():
            return sys.executable
        if rules:
            return f"/usr/bin/{Path(_OUR_PACKAGES).parent.name}"
    return None if rules else str(shared / "bin/python")
