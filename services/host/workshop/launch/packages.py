"""The virtual environments in which jobs with `--requirements` run.

An environment is built once, by the first job that needs it, and is named for everything that
decides what pip installs. Later jobs share it, so no job may change it: it is write-protected,
and a job that might install something runs in a copy of its own, which goes when the job ends.

The build and the copy are the first commands of the job's own shell. So their output is in the
job's log, and a cancel, a time limit or a restart of the daemon treats them as part of the job.
"""

import contextlib
import errno
import hashlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from gpubus.home.paths import make_private
from gpubus.home.requirements import ARCHIVES, read_requirements
from gpubus.messages.specs import JobSpec
from gpubus.model.job_scripts import SHELL
from gpubus.model.job_variables import Environment, with_additions
from gpubus.services.host.keeper.protocol import LaunchSpec
from gpubus.services.host.workshop.files.layout import PACKAGES_FILE, jobs_part_of
from gpubus.services.host.workshop.job_scripts import COPY_ENVIRONMENT
from gpubus.services.host.workshop.launch.environments import fill_script, host_python
from gpubus.services.host.workshop.launch.script_texts import script_text

OWN_COPY = "venv"  # In a lease's folder: the job's own copy of its environment.

# pip's own settings, and the variables that commonly steer the build of a source package.
_STEERS_INSTALL = re.compile(
    rb"PIP_.*|CC|CXX|C(XX|PP)?FLAGS|LDFLAGS|CMAKE_ARGS|CUDA_HOME|CUDA_PATH|FORCE_CUDA"
    rb"|TORCH_CUDA_ARCH_LIST|DS_BUILD_.*|HOROVOD_.*|FLASH_ATTENTION_.*"
)
_RUNS_ANYTHING = re.compile(rb"(ba|da|z|k|c|tc|fi)?sh|make|just|jupyter.*|ipython.*|.*\.(ba)?sh")
_NAMES_AN_INSTALLER = re.compile(rb"\b(pip[0-9.]*|uv|poetry|pdm|setup\.py|spacy)\b")

_INSTALL = """\
(
  flock 9 || exit
  [ -e {venv}/ready ] && exit
  echo "gpubus: installing the job's requirements on $GPUBUS_HOST, for later jobs too"
  unset PYTHONPATH PYTHONHOME
  export VIRTUAL_ENV={venv} PATH={venv}/bin:{path}
  [ ! -e {venv} ] || chmod -R u+w {venv}
  rm -rf {venv} && PATH={path} {python} -m venv {venv} &&
    {venv}/bin/python -m pip install --no-input --disable-pip-version-check -r {file} &&
    (cd {venv}/lib/python*/site-packages && mkdir -p __pycache__) &&
    find {venv} -type f -exec chmod a-w {{}} + &&
    chmod a-w {venv}/bin {venv}/lib/python*/site-packages &&
    sync -f {venv} && : >{venv}/ready
) 9>{venv}.lock >&2 || {{ echo "its requirements could not be installed" >{failure}; exit 1; }}
"""
_COPY = """\
{venv}/bin/python -I -S -c {program} {venv} {copy} ||
  {{ echo "its environment could not be copied" >{failure}; exit 1; }}
"""


def environment_name(requirements: bytes, launch: LaunchSpec) -> str:
    """Return a digest of all that decides what pip installs. It reads files, so it may block."""
    digest = hashlib.sha256()
    for fact in _deciding_facts(requirements, launch):
        digest.update(hashlib.sha256(fact).digest())
    return digest.hexdigest()[:20]


def _deciding_facts(requirements: bytes, launch: LaunchSpec) -> Iterator[bytes]:
    yield os.fsencode(f"{host_python()} {sys.version}")
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in launch.env.items()}
    cwd = os.fsdecode(launch.cwd)
    found = read_requirements(os.fsdecode(requirements), cwd, variables)
    named_by_pip = variables.get("PIP_CONSTRAINT", "") + " " + variables.get("PIP_REQUIREMENT", "")
    other_files = [*named_by_pip.split(), *_pip_config_files(variables)]
    for path in (*found.files, *(os.path.join(cwd, name) for name in other_files)):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            yield hashlib.file_digest(file, "sha256").digest()
    for folder in (*found.link_folders, *variables.get("PIP_FIND_LINKS", "").split()):
        yield from _archives_in(os.path.join(cwd, folder.removeprefix("file://")))
    for name, value in sorted(launch.env.items()):
        if os.fsdecode(name) in found.variables or _STEERS_INSTALL.fullmatch(name):
            yield name + b"=" + value


def _pip_config_files(variables: dict[str, str]) -> list[str]:
    home = variables.get("HOME", "/")
    config_home = variables.get("XDG_CONFIG_HOME") or f"{home}/.config"
    return [
        "/etc/xdg/pip/pip.conf",
        "/etc/pip.conf",
        f"{home}/.pip/pip.conf",
        f"{config_home}/pip/pip.conf",
        *filter(None, [variables.get("PIP_CONFIG_FILE")]),
    ]


def _archives_in(folder: str) -> Iterator[bytes]:
    """Describe the packages in a `--find-links` folder, which may be too large to read."""
    with contextlib.suppress(OSError):
        for name in sorted(name for name in os.listdir(folder) if name.endswith(ARCHIVES)):
            status = os.stat(os.path.join(folder, name))
            yield os.fsencode(f"{name} {status.st_size} {status.st_mtime_ns}")


def may_install(spec: JobSpec, launch: LaunchSpec) -> bool:
    """Return whether the job might change its environment. It reads files, so it may block."""
    if spec.setup or SHELL.encode() in launch.env:
        return True
    if any(_RUNS_ANYTHING.fullmatch(os.path.basename(word)) for word in launch.argv[:4]):
        return True
    scripts = [launch.argv[0], *(word for word in launch.argv[1:] if word.endswith(b".py"))]
    texts = [script_text(os.path.join(launch.cwd, script)) for script in scripts]
    return any(_NAMES_AN_INSTALLER.search(text) for text in (*launch.argv, *texts))


def with_packages(
    launch: LaunchSpec, requirements: bytes, shared: Path, *, own_copy: bool
) -> tuple[LaunchSpec, str]:
    """Return the launch inside its environment, and the script that must run before the job."""
    make_private(shared.parent)
    Path(launch.folder, PACKAGES_FILE).write_bytes(bytes(shared))
    script = ""
    if not _take_if_ready(shared):
        if not os.access(shared.parent, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(shared.parent))
        path = launch.env.get(b"PATH", os.fsencode(os.defpath))
        script += fill_script(
            _INSTALL, launch, venv=shared, path=path, python=host_python(), file=requirements
        )
    venv = Path(own_copy_in(launch.folder)) if own_copy else shared
    if own_copy:
        script += fill_script(_COPY, launch, venv=shared, program=COPY_ENVIRONMENT, copy=venv)
    return launch._replace(env=_activated(launch.env, venv)), script


def own_copy_in(lease_folder: str) -> str:
    """Return where the lease's job has its own copy of its environment, if it has one."""
    return f"{jobs_part_of(lease_folder)}/{OWN_COPY}"


def _take_if_ready(shared: Path) -> bool:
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
    if has_changed or not (shared / "bin/python").exists():
        ready.unlink()
        return False
    os.utime(ready, follow_symlinks=False)
    return True


def _activated(env: Environment, venv: Path) -> Environment:
    env = {b"PATH": os.fsencode(os.defpath)} | env
    env.pop(b"PYTHONHOME", None)
    return with_additions(env, {b"VIRTUAL_ENV": bytes(venv), b"PATH": bytes(venv / "bin")})
