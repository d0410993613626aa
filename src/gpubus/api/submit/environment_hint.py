"""Points out a requirements file that a snapshot has, when the job would run without it."""

import os
import re
from collections.abc import Collection

from gpubus.api.observer import Observer
from gpubus.bus.calls import Operation
from gpubus.home.requirements.kinds import read_requirements
from gpubus.messages.specs import JobSpec
from gpubus.model.errors import InputError
from gpubus.model.job_variables import Environment
from gpubus.services.client import operations
from gpubus.services.client.core import ClientCore

# The more exact a kind of file is, the earlier it comes.
_FILES = (
    *("uv.lock", "pixi.lock", "pixi.toml", "environment.yml", "environment.yaml"),
    *("requirements.txt", "pyproject.toml"),
)
_BRINGS_AN_ENVIRONMENT = re.compile(
    rb"(^|[\s/;&|(])(uvx?|pixi|poetry|pdm|hatch|pipenv|pip[\d.]*|conda|(micro)?mamba|tox|nox"
    rb"|apptainer|singularity|podman|docker|nix|activate|module|bin/python[\d.]*)($|\s|;)"
)


def hint_at_requirements(
    core: ClientCore,
    spec: JobSpec,
    given: Environment,
    held: Collection[bytes],
    origin: str | None,
    observer: Observer,
) -> Operation[None]:
    """Name the file to give, unless the job has some other way to its packages.

    `given` are the job's `--env` variables, and `held` the paths in its snapshot. The job keeps its
    submitter's environment on the machine `origin`.
    """
    has_a_way = spec.requirements or spec.setup or spec.image or b"PATH" in given
    if has_a_way or _BRINGS_AN_ENVIRONMENT.search(b" ".join(spec.argv[:8])[:1000]):
        return
    files = _files_in(spec, held)
    if files and origin:
        hosts = yield from operations.list_hosts(core)
        if any(host.machine == origin for host in hosts):
            return
    if file := next((each for each in files if _is_usable(each, spec)), None):
        observer.notice(f"the job will not have the packages of {file}; add --requirements {file}.")


def _files_in(spec: JobSpec, held: Collection[bytes]) -> list[str]:
    """Return the files in the job's starting folder and at the snapshot's top, from the former."""
    folders = dict.fromkeys([spec.subfolder, b""])
    paths = (os.path.join(folder, name.encode()) for folder in folders for name in _FILES)
    return [
        os.fsdecode(os.path.relpath(b"/" + path, b"/" + spec.subfolder))
        for path in paths
        if path in held
    ]


def _is_usable(file: str, spec: JobSpec) -> bool:
    """Many a pyproject.toml only has the settings of a formatter. Any other is worth naming."""
    if os.path.basename(file) != "pyproject.toml":
        return True
    try:
        read_requirements(file, os.fsdecode(spec.starting_folder()), os.environ)
    except InputError:
        return False
    return True
