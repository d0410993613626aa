"""Works out what must run before a job with `--requirements`, and the variables that it gets."""

import errno
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gpubus.home.paths import make_private
from gpubus.messages.specs import JobSpec, RequirementsKind
from gpubus.model.job_variables import Environment
from gpubus.services.host.keeper.protocol import LaunchSpec
from gpubus.services.host.workshop.files.layout import PACKAGES_FILE
from gpubus.services.host.workshop.job_scripts import COPY_ENVIRONMENT
from gpubus.services.host.workshop.launch.confinement.jobs_rights import read_with
from gpubus.services.host.workshop.launch.environments import fill_script
from gpubus.services.host.workshop.launch.packages.builder import Builder, Request, name_for
from gpubus.services.host.workshop.launch.packages.own_copy import may_install, own_environment_in
from gpubus.services.host.workshop.launch.packages.pip_files import PipFileBuilder

_BUILDERS: dict[RequirementsKind | None, Callable[[Request], Builder]] = {
    None: PipFileBuilder,
}

# `set -e` has no effect left of `||`, so the status is tested by a command of its own.
_BEFORE_BUILD = """\
(
  set -e
  flock 9
  [ ! -e {shared}/ready ] || exit 0
  echo "gpubus: installing the job's requirements on $GPUBUS_HOST, for later jobs too"
  unset PYTHONPATH PYTHONHOME
  [ ! -e {shared} ] || chmod -R u+w {shared}
  rm -rf {shared}
  mkdir -p {cache}
  touch {cache}
(
"""
_AFTER_BUILD = """\
)
  find {shared} -type f -exec chmod a-w {{}} +
  for folder in {shared}/bin {shared}/lib/python*/site-packages; do
    [ ! -d "$folder" ] || chmod a-w "$folder"
  done
  sync -f {shared}
  : >{shared}/ready
) 9>{shared}.lock >&2
[ $? = 0 ] || {{ echo "its requirements could not be installed" >{failure}; exit 1; }}
"""
_COPY = """\
{shared}/bin/python -I -S -c {program} {shared} {copy} ||
  {{ echo "its environment could not be copied" >{failure}; exit 1; }}
"""


class Plan(NamedTuple):
    """How a job gets into its environment.

    The scripts run in this order, in the job's folder. Each is empty if it has nothing to do. One
    that fails writes why to the lease's failure file, and exits.
    """

    shared: Path  # The environment that jobs share.
    # These two need no GPU, leave their results on the disk, and may run in any process that has
    # the job's rights. `build` may take long. `finish` makes the job's own environment, if any.
    build: str
    finish: str
    enter: str  # The job's own shell must run this one.
    env: Environment  # The job's variables, for its command and all three scripts.


async def plan_for(spec: JobSpec, launch: LaunchSpec, environments: Path) -> Plan:
    """Return the plan for a job that has `--requirements`, and keep its environment from pruning.

    `environments` is the folder of the user's environments.
    """
    assert spec.requirements
    file = os.fsdecode(os.path.normpath(os.path.join(launch.cwd, spec.requirements)))
    request = Request(file=file, launch=launch, environments=make_private(environments))

    def read() -> tuple[Builder, Path, str, bool]:
        builder = _BUILDERS[spec.requirements_kind](request)
        shared = environments / name_for(builder.facts())
        needs_copy = builder.can_be_copied() and may_install(spec, launch)
        return builder, shared, builder.build_script(shared), needs_copy

    builder, shared, commands, needs_copy = await read_with(launch.rules, read)
    in_use = [shared, request.cache]
    Path(launch.folder, PACKAGES_FILE).write_bytes(b"\0".join(map(bytes, in_use)))
    build = ""
    if not _take_if_ready(builder, shared):
        if not os.access(environments, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(environments))
        before = fill_script(_BEFORE_BUILD, launch, shared=shared, cache=request.cache)
        build = before + commands + fill_script(_AFTER_BUILD, launch, shared=shared)
    folder = shared
    finish = ""
    if needs_copy:
        folder = Path(own_environment_in(launch.folder))
        finish = fill_script(_COPY, launch, shared=shared, program=COPY_ENVIRONMENT, copy=folder)
    return Plan(
        shared=shared,
        build=build,
        finish=finish,
        enter=builder.job_script(shared),
        env=builder.activated({b"PATH": os.fsencode(os.defpath)} | launch.env, folder),
    )


def _take_if_ready(builder: Builder, shared: Path) -> bool:
    """Mark a finished environment as used, or have it rebuilt if packages have come or gone.

    Only a job that runs as root, or that lifts the write protection, can cause that. An environment
    whose Python has been removed is rebuilt too.
    """
    if shared.is_symlink():  # A job has put it there, and it may lead to another user's.
        shared.unlink()
    ready = shared / "ready"
    try:
        last_used_ns = ready.lstat().st_mtime_ns
    except FileNotFoundError:
        return False
    folders = shared.glob("lib/python*/site-packages")
    has_changed = any(folder.stat().st_mtime_ns > last_used_ns for folder in folders)
    if has_changed or not builder.is_intact(shared):
        ready.unlink()
        return False
    os.utime(ready, follow_symlinks=False)
    return True
