"""What changes when the submitter is itself a job. docs/guides/child-jobs.md has the rules.

A snapshot job's folder is on one host, and is trimmed when the job ends. So a child never runs in
place there: it gets a snapshot of that whole folder, as it is at the submit. It also gets what the
parent needs in order to run the code in that folder: its data sets, packages and variables.
"""

import os
from typing import Any, NamedTuple

from gpubus.api.submit.env import Variable
from gpubus.api.submit.options import JobOptions
from gpubus.bus.calls import Operation
from gpubus.home.job_key import JobKey, key_of_this_job, read_job_key
from gpubus.home.paths import Home
from gpubus.messages.specs import JobSpec, Mount
from gpubus.model.errors import InputError
from gpubus.model.job_variables import Environment
from gpubus.services.client import operations
from gpubus.services.client.core import ClientCore


class Parent(NamedTuple):
    """The job that is submitting."""

    id: int
    spec: JobSpec
    uses_own_key: bool  # Otherwise it uses its owner's.
    is_in_workspace: bool  # It submits from its own copy of its snapshot.
    keeps_environment: bool

    def variables(self, environment: Environment) -> Environment:
        """Return those of this process's variables that were given to the job with `--env`."""
        names = (name for name in self.spec.env_names if not name.startswith(b"GPUBUS_"))
        return {name: environment[name] for name in names if name in environment}

    def with_its_needs(self, spec: JobSpec) -> JobSpec:
        """Return a child's spec with the parent's packages and data sets, where it has none."""
        own = self.spec
        if own.image and not (spec.image or spec.requirements):
            from gpubus.api.submit import images

            start = os.fsdecode(os.path.join(spec.cwd, own.subfolder))
            named = spec._replace(image=images.from_folder(own.image, start), data=own.data)
            spec = spec._replace(image=images.with_image_placed(named).image)
        if own.requirements and not (spec.image or spec.requirements):
            file = os.path.normpath(os.path.join(spec.cwd, own.subfolder, own.requirements))
            spec = spec._replace(
                requirements=file, requirements_kind=own.requirements_kind, reads_build_logs=True
            )
        taken = {mount.path for mount in spec.data}
        inherited = tuple(mount for mount in own.data if mount.path not in taken)
        return spec._replace(setup=spec.setup or own.setup, data=inherited + spec.data)

    def with_its_version(self, mount: Mount) -> Mount:
        """Return the mount with the parent's version of its data set, if the parent has one."""
        if mount.data.root:
            return mount
        for own in self.spec.data:
            if own.data.name == mount.data.name and mount.data.owner in ("", own.data.owner):
                return mount._replace(data=own.data)
        if self.uses_own_key:
            raise InputError(
                f"job {self.id} does not have the data set {mount.data.name}, so its children "
                f"cannot.\nSubmit the parent with --data {mount.data.name}."
            )
        return mount


def workspace_around(folder: str) -> str | None:
    """Return the top of this snapshot job's own folder, if `folder` is in there."""
    key = key_of_this_job()
    if key and key.workspace and key.is_in_workspace(os.fsencode(folder)):
        return os.fsdecode(os.path.realpath(key.workspace))
    return None


def without_inherited(
    defaults: dict[str, Any], variables: dict[str, Variable]
) -> tuple[dict[str, Any], dict[str, Variable]]:
    """Return a project's defaults and variables, less what a child gets from its parent.

    The parent either took those from the same file, or was given others in their place.
    """
    inherited = ("data", "setup", "requirements", "image")
    return (
        {name: value for name, value in defaults.items() if name not in inherited},
        {name: value for name, value in variables.items() if name not in os.environ},
    )


def as_snapshot_of(workspace: str, given: JobOptions, options: JobOptions) -> JobOptions:
    """Return the options of a job that is submitted in a workspace. `given` lack the defaults."""
    if given.get("in_place"):
        raise InputError(
            "this folder is a snapshot job's, and goes when that job ends, so no other job can "
            "run in place here.\nLeave out --in-place."
        )
    return {**options, "in_place": False, "snapshot": True, "root": workspace}


def find_parent(core: ClientCore, home: Home, folder: bytes) -> Operation[Parent | None]:
    """Return the job that submits from `folder`, or None if the home is not of its cluster."""
    uses_own_key = home.is_a_jobs()
    key: JobKey | None = read_job_key(home.job_key) if uses_own_key else key_of_this_job()
    if key is None or not (uses_own_key or key.is_owners(home)):
        return None
    listed = yield from operations.list_jobs(core, operations.only(key.job_id))
    if not listed:  # A process has outlived the job, which has been pruned.
        return None
    return Parent(
        id=key.job_id,
        spec=listed[0].spec,
        uses_own_key=uses_own_key,
        is_in_workspace=key.is_in_workspace(folder),
        keeps_environment=key.keeps_environment,
    )
