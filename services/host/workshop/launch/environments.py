"""The login environment of a job that runs away from its submitter's machine, and setup lines.

The setup line is run by the job's own first process. So its output is in the job's log, and a
cancel, a time limit or a restart of the daemon treats it as part of the job.
"""

import asyncio
import contextlib
import os
import pwd
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpubus.home.folders import reader_of
from gpubus.home.machine import shell_words
from gpubus.messages.specs import unpack_env
from gpubus.services.host.account_names import account_name
from gpubus.services.host.child_processes import ChildProcesses
from gpubus.services.host.keeper.exec.surroundings import REPORT_FILE, REPORT_SCRIPT
from gpubus.services.host.keeper.protocol import LaunchSpec
from gpubus.services.host.workshop.files.layout import jobs_part_of
from gpubus.services.host.workshop.launch.spare_commands import (
    can_run_hosts_python,
    with_spare_commands,
)

LOGIN_FRESH_S = 60.0
LOGIN_PATIENCE_S = 20.0
FAILURE_FILE = "failure"  # In a lease's folder. It says which step before the job's command failed.
_MARK = b"gpubus-environment"  # This sets the variables apart from whatever a profile prints.
_SHELLS_OWN_VARIABLES = (b"_", b"SHLVL", b"PWD", b"OLDPWD")

# `conda activate` is a shell function, which only an interactive shell has by itself.
_CONDA = """\
for conda in "$CONDA_EXE" "$(command -v conda)" ~/miniconda3/bin/conda ~/miniforge3/bin/conda \\
    ~/anaconda3/bin/conda /opt/conda/bin/conda; do
  if [ -f "$conda" ]; then eval "$("$conda" shell.posix hook)"; break; fi
done
"""
# The line runs in a function, so that a script that it sources does not see the job's arguments.
_SETUP = """\
gpubus_setup() {{ eval {line}; }}
echo "its setup line failed" >{failure}
gpubus_setup || exit
: >{failure}
"""


class LoginEnvironment:
    """The variables that a login shell of this account has. They are cached for a short while."""

    def __init__(self, children: ChildProcesses, folder: Path) -> None:
        self._children = children
        self._folder = folder
        self._lock = asyncio.Lock()
        self._env: dict[bytes, bytes] = {}
        self._fresh_until_s = 0.0

    async def get(self) -> dict[bytes, bytes]:
        async with self._lock:
            if time.monotonic() >= self._fresh_until_s:
                env = await self._log_in(_bare_environment())
                path = with_spare_commands(os.fsdecode(env[b"PATH"]), self._folder / "spare")
                env[b"PATH"] = os.fsencode(path)
                self._env = {
                    key: value for key, value in env.items() if key not in _SHELLS_OWN_VARIABLES
                }
                self._fresh_until_s = time.monotonic() + LOGIN_FRESH_S
        return dict(self._env)

    async def _log_in(self, bare: dict[bytes, bytes]) -> dict[bytes, bytes]:
        """Run a login shell, and return its variables, or just `bare` if that fails.

        The shell writes to a file, since a profile may start an agent that would hold a pipe open.
        """
        with tempfile.TemporaryFile() as output, contextlib.suppress(OSError):
            shell = subprocess.Popen(
                [b"-" + os.path.basename(bare[b"SHELL"]), b"-c", b"echo %s; env -0" % _MARK],
                executable=bare[b"SHELL"],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.DEVNULL,
                env=bare,
                cwd="/",
                start_new_session=True,
            )
            self._children.add(shell)
            deadline_s = time.monotonic() + LOGIN_PATIENCE_S
            while shell.poll() is None and time.monotonic() < deadline_s:
                await asyncio.sleep(0.005)
            if shell.returncode is None:
                os.killpg(shell.pid, signal.SIGKILL)
            output.seek(0)
            return bare | unpack_env(output.read().partition(_MARK + b"\n")[2])
        return bare


def _bare_environment() -> dict[bytes, bytes]:
    """Return the few variables that `login` would give to the account's shell."""
    shell = "/bin/sh"
    with contextlib.suppress(KeyError):
        own_shell = pwd.getpwuid(os.getuid()).pw_shell
        if own_shell and not own_shell.endswith(("nologin", "false")):
            shell = own_shell
    env = {
        "HOME": os.path.expanduser("~"),
        "USER": account_name(),
        "LOGNAME": account_name(),
        "SHELL": shell,
        "PATH": "/usr/local/bin:/usr/bin:/bin",
        "LANG": os.environ.get("LANG", "C.UTF-8"),
    }
    return {os.fsencode(key): os.fsencode(value) for key, value in env.items()}


def setup_script(launch: LaunchSpec, line: bytes) -> str:
    """Return the shell script that runs a job's `--setup` line."""
    script = fill_script(_SETUP, launch, line=line)
    return _CONDA + script if b"conda" in line else script


def with_script_first(launch: LaunchSpec, script: str) -> LaunchSpec:
    """Return a launch in which a shell runs the script, and then becomes the job's command."""
    report = os.path.join(jobs_part_of(launch.folder), REPORT_FILE)
    script += fill_script(REPORT_SCRIPT, launch, report=report) + 'exec "$@"'
    return launch._replace(
        argv=[*shell_words(), os.fsencode(script), b"gpubus", *launch.argv], report_path=report
    )


def failure_in(lease_folder: str) -> str | None:
    """Return why a script that ran before the job's command failed, if one did."""
    path = os.fsencode(f"{jobs_part_of(lease_folder)}/{FAILURE_FILE}")
    with contextlib.suppress(OSError), reader_of(path) as file:
        return (file.read(800) or b"").decode(errors="replace")[:200].strip() or None
    return None


def fill_script(template: str, launch: LaunchSpec, **words: str | bytes | Path) -> str:
    """Return the shell script with its words quoted. It writes why it failed to `{failure}`."""
    words["failure"] = os.path.join(jobs_part_of(launch.folder), FAILURE_FILE)
    return template.format(**{key: shlex.quote(os.fsdecode(word)) for key, word in words.items()})


def host_python() -> str:
    """Return the Python that runs gpubus, unless this account may not run it."""
    return sys.executable if can_run_hosts_python() else "python3"
