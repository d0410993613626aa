"""What the builders for conda and for pixi share: both make a conda **prefix**.

A prefix is a folder with its own bin/, lib/ and etc/. Its path is written into its files, so it
cannot be copied, and it need not have a Python. gpubus activates a prefix itself, since the tools
would take from 30 ms to a second of every job for that.
"""

import os
import platform
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from gpubus.model.errors import GpubusError
from gpubus.model.job_variables import CODE_PATHS, Environment, with_additions
from gpubus.services.host.tools import installed_tools
from gpubus.services.host.workshop.launch.environments import fill_script, host_python
from gpubus.services.host.workshop.launch.packages.builder import Builder
from gpubus.services.host.workshop.launch.packages.installer import shell_line

PLATFORM = "linux-64" if platform.machine() == "x86_64" else f"linux-{platform.machine()}"

# No environment may change which GPUs a job has, or where its own Python packages are.
_GRANTED = re.compile(r"CUDA_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|GPUBUS_\w+|PYTHONUSERBASE")
_PRINT_EXPORTS = """\
import json, shlex, sys
for path in sys.argv[1:]:
    for name, value in json.load(open(path)).items():
        print("export", shlex.quote(f"{name}={value}"))"""

# The job's variables are those of the finished prefix, which would mislead the tool. The solver
# must also see the driver when the build has no GPU, or it would take packages for the CPU.
_BEFORE_TOOL = """\
unset CONDA_PREFIX CONDA_DEFAULT_ENV CONDA_SHLVL CUDA_VISIBLE_DEVICES PIP_USER PYTHONUSERBASE
export PYTHONNOUSERSITE=1
"""
_SAVE_VARIABLES = """\
set -- {prefix}/etc/conda/env_vars.d/*.json
[ ! -e "$1" ] || {python} -I -S -c {program} "$@" >{exports}
"""
_PACKAGES_HOOKS = """\
for gpubus_hook in {exports} {prefix}/etc/conda/activate.d/*.sh; do
  [ ! -f "$gpubus_hook" ] || . "$gpubus_hook"
done
"""
# The hooks run in a function, so that they do not see the job's arguments.
_BEFORE_HOOKS = """\
gpubus_folder=$PWD
gpubus_ended() {{ echo "a script that activates its environment failed" >{failure}; exit 1; }}
trap gpubus_ended EXIT
gpubus_activate() {{
"""
_AFTER_HOOKS = """\
}
gpubus_activate >&2
trap - EXIT
set +eu
cd "$gpubus_folder"
"""
_SETTLE_USER_SITE = """\
if [ -n "$PYTHONUSERBASE" ]; then unset PYTHONNOUSERSITE; else unset PYTHONUSERBASE; fi
"""
# Python writes its bytecode under site-packages, whose top the caller protects.
_PROTECT = "find {prefix} -name site-packages -prune -o -type d -exec chmod a-w {{}} +\n"


class PrefixBuilder(Builder):
    def is_intact(self, shared: Path) -> bool:
        """Only a job that runs as root, or lifts the write protection, can add a package."""
        try:
            changed_ns = (self.prefix(shared) / "conda-meta").stat().st_mtime_ns
            return changed_ns <= (shared / "ready").stat().st_mtime_ns
        except OSError:
            return False

    def program(self, tool: str) -> str | None:
        """Return the path of a tool that this job can run: the host's, or else the job's own."""
        hosts = self.request.tools.get(tool)
        if hosts and os.access(hosts, os.R_OK | os.X_OK):
            return hosts
        on_path = installed_tools(self.request.variables.get("PATH", "").split(os.pathsep))
        return on_path.get(tool) or installed_tools(None).get(tool)

    def required_program(self, tool: str) -> str:
        if program := self.program(tool):
            return program
        raise GpubusError(
            f"its account cannot run this host's {self.request.tools.get(tool, tool)}. "
            f"Install {tool} for that account, or where every account can run it."
        )

    def settings_facts(self, pattern: re.Pattern[str]) -> Iterator[bytes]:
        """Yield the platform, and the job's variables that steer the tool."""
        yield PLATFORM.encode()
        for name, value in sorted(self.request.variables.items()):
            if pattern.fullmatch(name):
                yield os.fsencode(f"{name}={value}")

    def tool_script(self, shared: Path, commands: str) -> str:
        """Return a script that runs the tool's commands, and notes the variables of packages."""
        words = {
            "prefix": shell_line(self.prefix(shared)),
            "python": shell_line(host_python()),
            "program": shell_line(_PRINT_EXPORTS),
            "exports": shell_line(shared / "variables.sh"),
        }
        return f"(\n{_BEFORE_TOOL}{commands}{_SAVE_VARIABLES.format(**words)})\n"

    def protection_script(self, shared: Path) -> str:
        return _PROTECT.format(prefix=shell_line(self.prefix(shared)))

    def packages_hooks(self, shared: Path) -> str:
        """Return the commands that activate the prefix's packages, if it may have hooks."""
        prefix = self.prefix(shared)
        exports = shared / "variables.sh"
        has_hooks = exports.exists() or any(prefix.glob("etc/conda/activate.d/*.sh"))
        if (shared / "ready").exists() and not has_hooks:
            return ""
        return _PACKAGES_HOOKS.format(exports=shell_line(exports), prefix=shell_line(prefix))

    def as_activation(self, hooks: str) -> str:
        """Return a script that runs the hooks, and then puts back what they must not change."""
        if not hooks:
            return ""
        fixed = {*filter(self.is_fixed, self.request.variables), "PYTHONUSERBASE"}
        names = sorted(name for name in fixed if name.isascii() and name.isidentifier())
        return (
            "".join(f'gpubus_kept_{name}="${name}"\n' for name in names)
            + fill_script(_BEFORE_HOOKS, self.request.launch)
            + hooks
            + _AFTER_HOOKS
            + "".join(f'export {name}="$gpubus_kept_{name}"\n' for name in names)
            + _SETTLE_USER_SITE
        )

    def is_fixed(self, name: str) -> bool:
        """Return whether activation must leave the variable alone. It may add to a search path."""
        encoded = os.fsencode(name)
        is_asked_for = encoded in self.request.env_names and encoded not in CODE_PATHS
        return is_asked_for or bool(_GRANTED.fullmatch(name))

    def in_prefix(
        self, env: Environment, shared: Path, variables: Mapping[str, str]
    ) -> Environment:
        """Return the job's variables in the prefix, and with the environment's own `variables`."""
        prefix = self.prefix(shared)
        own = {os.fsencode(k): os.fsencode(v) for k, v in variables.items() if not self.is_fixed(k)}
        of_prefix = {
            b"PATH": bytes(prefix / "bin"),
            b"CONDA_PREFIX": bytes(prefix),
            b"CONDA_DEFAULT_ENV": own.get(b"CONDA_DEFAULT_ENV", bytes(prefix)),
            b"CONDA_SHLVL": b"1",
            b"PYTHONNOUSERSITE": b"1",  # What the account has in ~/.local would come first.
        }
        others = (b"PYTHONHOME", b"PYTHONUSERBASE", b"VIRTUAL_ENV")
        env = {name: value for name, value in env.items() if name not in others}
        return with_additions(with_additions(env, own), of_prefix)
