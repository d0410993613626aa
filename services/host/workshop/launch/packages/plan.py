"""Works out what must run before a job with `--requirements`, and the variables that it gets."""

import errno
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from gpubus.home.paths import make_private
from gpubus.home.requirements.kinds import kind_of
from gpubus.messages.specs import JobSpec, RequirementsKind
from gpubus.model.job_variables import Environment, with_additions
from gpubus.services.host.keeper.protocol import LaunchSpec
from gpubus.services.host.workshop.files.layout import PACKAGES_FILE
from gpubus.services.host.workshop.job_scripts import ADD_PROJECTS, COPY_ENVIRONMENT
from gpubus.services.host.workshop.launch.confinement.jobs_rights import read_with
from gpubus.services.host.workshop.launch.environments import fill_script
from gpubus.services.host.workshop.launch.packages.builder import Builder, Request, name_for
from gpubus.services.host.workshop.launch.packages.conda_files import CondaBuilder
from gpubus.services.host.workshop.launch.packages.own_copy import may_install, own_environment_in
from gpubus.services.host.workshop.launch.packages.pip_files import PipFileBuilder
from gpubus.services.host.workshop.launch.packages.pixi_files import PixiBuilder
from gpubus.services.host.workshop.launch.packages.project_installs import ProjectInstall
from gpubus.services.host.workshop.launch.packages.uv_projects import UvProjectBuilder

_BUILDERS: dict[RequirementsKind | None, Callable[[Request], Builder]] = {
    None: PipFileBuilder,
    "uv": UvProjectBuilder,
    "conda": CondaBuilder,
    "pixi": PixiBuilder,
}

# `set -e` has no effect left of `||`, so the status is tested by a command of its own.
_BEFORE_BUILD = """\
mkdir -p {cache}/projects && touch {cache}
(
  set -e
  flock 9
  [ ! -e {folder}/ready ] || exit 0
  echo "gpubus: installing the job's "{what}" on $GPUBUS_HOST, for later jobs too"
  unset PYTHONPATH PYTHONHOME
  [ ! -e {folder} ] || chmod -R u+w {folder}
  rm -rf {folder}
(
"""
_AFTER_BUILD = """\
)
  rm -f {prefix}/.lock
  for packages in {prefix}/lib/python*/site-packages; do
    [ ! -d "$packages" ] || {{ mkdir -p "$packages/__pycache__"; chmod a-w "$packages"; }}
  done
  [ ! -d {prefix}/bin ] || chmod a-w {prefix}/bin
  find {folder} -type f -exec chmod a-w {{}} +
  sync -f {folder}
  : >{folder}/ready
) 9>{folder}.lock >&2
[ $? = 0 ] || {{ echo "its "{what}" could not be installed" >{failure}; exit 1; }}
"""
_COPY = """\
{shared}/bin/python -I -S -c {program} {shared} {own} ||
  {{ echo "its environment could not be copied" >{failure}; exit 1; }}
"""
_ADD_PROJECTS = """\
{prefix}/bin/python -I -S -c {program} {how} {prefix} {own} {install} {top} ||
  {{ echo "its project could not be installed" >{failure}; exit 1; }}
"""


class Plan(NamedTuple):
    """How a job gets into its environment.

    The scripts run in this order, in the job's folder. Each is empty if it has nothing to do. One
    that fails writes why to the lease's failure file, and exits.
    """

    name: str  # Jobs whose plans have one name need the same build.
    shared: Path  # The environment that jobs share.
    prefix: Path  # The folder in there that has bin/ and lib/.
    own: Path | None  # The job's own environment, if it has projects or might install something.
    may_install: bool
    # These two need no GPU, leave their results on the disk, and may run in any process that has
    # the job's rights. `build` may take long. `finish` makes `own`.
    build: str
    finish: str
    enter: str  # The job's own shell must run this one.
    env: Environment  # The job's variables, for its command and all three scripts.


async def plan_for(
    spec: JobSpec, launch: LaunchSpec, environments: Path, tools: Mapping[str, str]
) -> Plan:
    """Return the plan for a job that has `--requirements`, and keep its environment from pruning.

    `environments` is the folder of the user's environments, and `tools` has the host's.
    """
    assert spec.requirements
    request = Request(
        file=os.fsdecode(os.path.normpath(os.path.join(launch.cwd, spec.requirements))),
        launch=launch,
        environments=make_private(environments),
        snapshot_top=_snapshot_top(spec, launch),
        env_names=spec.env_names,
        tools=tools,
        is_interactive=bool(spec.interactive),
    )

    def identify() -> tuple[Builder, Path]:
        kind = spec.requirements_kind
        if kind in (None, "uv"):  # A file of pip's may have either, and an old client gives none.
            kind = "uv" if kind_of(request.file) == "uv" else None
        builder = _BUILDERS[kind](request)
        return builder, environments / name_for(builder.facts())

    builder, shared = await read_with(launch.rules, identify)
    in_use = [shared, request.cache]
    Path(launch.folder, PACKAGES_FILE).write_bytes(b"\0".join(map(bytes, in_use)))
    is_ready = _take_if_ready(builder, shared)
    if not is_ready and not os.access(environments, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(environments))
    return await read_with(launch.rules, lambda: _plan(spec, builder, shared, is_ready=is_ready))


def _plan(spec: JobSpec, builder: Builder, shared: Path, *, is_ready: bool) -> Plan:
    launch = builder.request.launch
    prefix = builder.prefix(shared)
    name = shared.name
    build = ""
    if not is_ready:
        build = _build(builder, "requirements", shared, prefix, builder.build_script(shared))
    own = Path(own_environment_in(launch.folder))
    installs = may_install(spec, launch._replace(argv=builder.command()))
    has_copy = installs and builder.can_be_copied()
    finish = ""
    if has_copy:
        finish = fill_script(_COPY, launch, shared=shared, program=COPY_ENVIRONMENT, own=own)
    if builder.projects:
        install = ProjectInstall(builder, shared)
        name += f".{install.folder.name}"
        if not install.take_if_ready():
            script = install.build_script()
            build += _build(builder, "project", install.folder, install.folder / "prefix", script)
        venv_kind = "copy" if has_copy else "thin"
        finish += fill_script(
            _ADD_PROJECTS,
            launch,
            program=ADD_PROJECTS,
            how=venv_kind if builder.can_be_copied() else "user",
            prefix=prefix,
            own=own,
            install=install.folder,
            top=builder.request.snapshot_top or "",
        )
    has_own = installs or bool(builder.projects)
    env = _variables(builder, shared, own if has_own else None)
    return Plan(
        name=name,
        shared=shared,
        prefix=prefix,
        own=own if has_own else None,
        may_install=installs,
        build=build,
        finish=finish,
        enter=builder.job_script(shared),
        env=env if has_copy else builder.read_only(env),
    )


def _build(builder: Builder, what: str, folder: Path, prefix: Path, commands: str) -> str:
    """Return a script in which one job at a time runs the commands, unless the folder is ready."""
    request = builder.request
    words = {"folder": folder, "prefix": prefix, "cache": request.cache}
    before, after = (
        fill_script(template, request.launch, what=what, **words)
        for template in (_BEFORE_BUILD, _AFTER_BUILD)
    )
    return before + commands + after


def _variables(builder: Builder, shared: Path, own: Path | None) -> Environment:
    env = {b"PATH": os.fsencode(os.defpath)} | builder.request.launch.env
    if own is None or builder.can_be_copied():
        return builder.activated(env, own or shared)
    of_own = {b"PYTHONUSERBASE": bytes(own), b"PATH": bytes(own / "bin"), b"PIP_USER": b"1"}
    env = builder.activated(env, shared)
    env.pop(b"PYTHONNOUSERSITE", None)
    return with_additions(env, of_own)


def _snapshot_top(spec: JobSpec, launch: LaunchSpec) -> str | None:
    if not spec.snapshot:
        return None
    return os.fsdecode(launch.cwd.removesuffix(b"/" + spec.subfolder))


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
    folders = builder.prefix(shared).glob("lib/python*/site-packages")
    has_changed = any(folder.stat().st_mtime_ns > last_used_ns for folder in folders)
    if has_changed or not builder.is_intact(shared):
        ready.unlink()
        return False
    os.utime(ready, follow_symlinks=False)
    return True
