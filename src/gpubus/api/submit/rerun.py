"""Works out what is different about a rerun: new options, the old job's files, or today's code.

A rerun starts as a copy of the old job's spec. Its environment never comes back to a client, so the
scheduler copies that, and puts the variables that are given now on top. Every job is revised and
checked here before any is sent. services/client/reruns.py then sends them, in a workable order.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from gpubus.api.observer import Observer
from gpubus.api.submit import images, inputs, placeholders, specs, values
from gpubus.api.submit.batch import ask_git, notice_variables, refuse_unknown_keywords
from gpubus.api.submit.data_sets import with_newest_versions
from gpubus.api.submit.env import as_environment, list_env_files, read_variables, variable_warnings
from gpubus.api.submit.file_options import with_files
from gpubus.api.submit.options import ONLY_RUN_HAS_STDIN, OPTIONS, JobOptions
from gpubus.api.submit.send import require_features, unless_stopped
from gpubus.api.submit.templates import Point
from gpubus.api.submit.varying import VaryingOptions
from gpubus.bus.calls import Operation
from gpubus.home.machine import machine_id
from gpubus.home.paths import Home
from gpubus.home.sharing import shared_path_of
from gpubus.messages import levels
from gpubus.messages.jobs import FINAL_STATES, Job
from gpubus.messages.limits import fault_in
from gpubus.messages.specs import Git, Inputs, JobSpec, Ranges, pack_env
from gpubus.model.errors import GpubusError, InputError
from gpubus.model.ranges import merged
from gpubus.services.client import operations, reruns
from gpubus.services.client.core import ClientCore, Watch

_PLAIN_SPEC = JobSpec(argv=())


class Changes(NamedTuple):
    """How the reruns are to differ from the jobs that they repeat."""

    options: JobOptions
    resume: bool = False  # Start with all that the old job wrote.
    current: bool = False  # Take the code, and the data sets, as they are now.


def rerun(
    core: ClientCore,
    home: Home,
    user: str,
    jobs: Sequence[Job],
    changes: Changes,
    observer: Observer,
    unless: Callable[[], bool] = lambda: False,
) -> Operation[list[Watch]]:
    """Submit the ended jobs again, and return a watch for each new job."""
    revision = Revision(changes)
    for job in jobs:
        _check_may_be_rerun(job, user)
    if not jobs:
        return []
    revised = yield from unless_stopped(unless, revision.revise(core, home, user, jobs, observer))
    return (
        yield from reruns.rerun(
            core,
            revised,
            observer.accepted,
            unless,
            env=pack_env(revision.env),
            max_parallel=changes.options.get("max_parallel"),
            pinned=revision.named_inputs,
        )
    )


def _check_may_be_rerun(job: Job, user: str) -> None:
    if job.state not in FINAL_STATES:
        raise GpubusError(
            f"job {job.id} is still {job.state}, so nothing was submitted.\n"
            "Wait for it or cancel it first."
        )
    if job.user != user:
        raise GpubusError(f"job {job.id} is not yours, and only its owner may run it again.")
    if job.spec.stdin:
        raise GpubusError(
            f"job {job.id} read its input from `gpubus run --stdin`, and that input was not kept.\n"
            "Give the same command again, with its input."
        )


class Revision:
    """Applies one set of changes to old jobs. Making it checks all that needs no job to check."""

    def __init__(self, changes: Changes) -> None:
        refuse_unknown_keywords(changes.options)
        given = cast(Mapping[str, Any], changes.options)
        self._changes = changes
        self._options = {name: value for name, value in given.items() if value is not None}
        for name in self._options:
            refuse_in_rerun(name)
        self._variables = read_variables(given.get("env_file"), given.get("env"))
        self.env = as_environment(self._variables) | notice_variables(changes.options)
        self.named_inputs: set[int] = set()  # Given now, and so meant exactly.
        self._fields = specs.gang_fields(given)
        if self._fields:
            self._fields.setdefault("max_nodes", 0)
        for name, value in self._options.items():
            if field := OPTIONS[name].field:
                checked = OPTIONS[name].kind.read(value, name)
                self._fields[field] = getattr(_PLAIN_SPEC, field) if checked is None else checked
        if self._fields.get("host"):  # The old job's exclusions could only contradict it.
            self._fields.setdefault("exclude", ())
        if self._fields.get("gpus") == 0:
            for field in (
                each.field for each in OPTIONS.values() if each.needs_a_gpu and each.field
            ):
                self._fields.setdefault(field, getattr(_PLAIN_SPEC, field))
        self._varying: dict[tuple[str, ...], VaryingOptions] = {}  # By the placeholders' names.
        self._git_states: dict[bytes, Git | None] = {}  # By folder.

    def revise(
        self, core: ClientCore, home: Home, user: str, jobs: Sequence[Job], observer: Observer
    ) -> Operation[list[Job]]:
        """Return the jobs, each with the spec that its rerun gets."""
        self._check_placeholders(jobs[0].spec, observer)
        revised = [self._with_options(job) for job in jobs]
        if self.env:
            yield from operations.require(core, levels.RERUN_VARIABLES)
        for spec in {levels.newest_feature_of(spec): spec for spec in revised}.values():
            yield from require_features(core, spec)
        if self._options.get("inputs"):
            revised = yield from self._with_checked_inputs(core, user, revised, observer)
        if self._changes.current or self._options.get("data"):
            revised = yield from with_newest_versions(core, revised)
        if self._changes.current:
            from gpubus.api.submit.current_code import CurrentCode

            code = CurrentCode(
                include=values.list_paths(self._options.get("include"), "include"),
                env_files=list_env_files(self._options.get("env_file")),
            )
            revised = yield from code.snapshots_for(core, home, revised, observer)
        elif any(spec.snapshot for spec in revised):
            observer.notice(
                "a rerun runs the code as it was submitted. For today's code, add --current."
            )
        return [
            job._replace(spec=self._with_git_state(spec, observer))
            for job, spec in zip(jobs, revised, strict=True)
        ]

    def _check_placeholders(self, spec: JobSpec, observer: Observer) -> None:
        keys = [key for key, _ in spec.parameters]
        placeholders.refuse_placeholders(self._options, keys)
        given = {name: variable.value for name, variable in self._variables.items()}
        has_index = spec.array_index is not None
        warnings = placeholders.option_warnings(self._options, given, keys, has_index=has_index)
        for warning in variable_warnings(self._variables) + warnings:
            observer.warn(warning)

    def _with_options(self, job: Job) -> JobSpec:
        """Return the old job's spec with the given options in place of its own."""
        old = job.spec
        self._check_files(job)
        spec = with_files(old._replace(**self._fields), self._options)
        # The old inputs are in the old `after`. Each of the two options replaces only its own part.
        after = spec.after
        if "after" not in self._options and spec.inputs != old.inputs:
            after = _without(after, old.inputs)
        if spec.inputs:
            after = merged(after + tuple(each for entry in spec.inputs for each in entry.jobs))
        spec = spec._replace(after=after, resumes=self._job_to_resume(job))
        if "requirements" in self._options:
            file = spec.requirements and os.path.relpath(spec.requirements, spec.starting_folder())
            spec = specs.with_requirements(spec, file)
        if "image" in self._options and spec.image:
            spec = images.with_image_placed(spec)
            if spec.snapshot and images.include_patterns(spec):
                self._require_a_new_snapshot(job, "--image")
                spec = spec._replace(include=(*spec.include, *images.include_patterns(spec)))
        if spec.snapshot or spec.image:
            spec = spec._replace(env_names=tuple(dict.fromkeys([*spec.env_names, *self.env])))
        names = tuple(key for key, _ in spec.parameters)
        if spec.array_index is not None:
            names += ("index",)
        if names not in self._varying:
            self._varying[names] = VaryingOptions(self._options, names)
        if self._varying[names].varies:
            point = Point(array_index=spec.array_index, values=dict(spec.parameters))
            spec = self._varying[names].fill(spec, point)
        if self._options and (fault := fault_in(spec, b"")):
            raise InputError(f"job {job.id}: {fault}")
        return spec

    def _check_files(self, job: Job) -> None:
        """Raise InputError for an option that this job's kind of files cannot have."""
        if "max_parallel" in self._options and job.sweep is None:
            raise InputError(f"--max-parallel limits a sweep, and job {job.id} is not in one.")
        for name in self._options:
            flag = OPTIONS[name].flag
            if job.spec.snapshot is None:
                if OPTIONS[name].implies_snapshot:
                    raise InputError(
                        f"job {job.id} ran in place, as its rerun does, and {flag} needs a "
                        "snapshot.\nSubmit its command afresh."
                    )
            elif name in ("include", "requirements"):
                self._require_a_new_snapshot(job, flag)

    def _require_a_new_snapshot(self, job: Job, flag: str) -> None:
        if not self._changes.current:
            raise InputError(
                f"{flag} changes what is in the snapshot, and a rerun has job {job.id}'s.\n"
                "To take a new snapshot, add --current."
            )

    def _with_checked_inputs(
        self, core: ClientCore, user: str, revised: list[JobSpec], observer: Observer
    ) -> Operation[list[JobSpec]]:
        """Check the inputs that the reruns are given, once for each folder that they run in."""
        found_by_place: dict[object, inputs.FoundInputs] = {}
        checked = []
        for spec in revised:
            place = (spec.cwd, spec.subfolder, spec.snapshot is None)
            if place not in found_by_place:
                found = yield from inputs.find_inputs(core, spec.inputs, user, observer)
                if spec.snapshot:
                    yield from inputs.check_for_snapshot(core, found, spec, observer)
                else:
                    inputs.check_for_in_place(found, spec)
                self.named_inputs.update(job.id for job in found.jobs if job.state == "succeeded")
                found_by_place[place] = found
            found = found_by_place[place]
            after = merged(_without(spec.after, spec.inputs) + found.ids())
            checked.append(spec._replace(inputs=found.inputs if spec.snapshot else (), after=after))
        return checked

    def _job_to_resume(self, job: Job) -> int | None:
        if not self._changes.resume or job.spec.snapshot is None:
            return None
        # A job that never started has no files, but may have been meant to go on from another's.
        return job.id if job.attempts else job.spec.resumes

    def _with_git_state(self, spec: JobSpec, observer: Observer) -> JobSpec:
        """Return the spec with its repository's present state, if it runs the present code."""
        if spec.snapshot and not self._changes.current:
            return spec
        if not spec.snapshot and not _is_in_sight(spec):
            return spec._replace(git=None)
        folder = spec.starting_folder()
        if folder not in self._git_states:
            query = ask_git(os.fsdecode(folder))
            self._git_states[folder] = query.state(observer) if query else None
        return spec._replace(git=self._git_states[folder])


def refuse_in_rerun(name: str) -> None:
    """Raise InputError if a rerun cannot take this job option."""
    if name == "stdin":
        raise InputError(ONLY_RUN_HAS_STDIN)
    if OPTIONS[name].only_for_run:
        raise InputError(
            "only `gpubus run` fetches by itself, so a rerun's outputs stay on its host anyway.\n"
            "Get them with `gpubus fetch`."
        )
    if not OPTIONS[name].in_rerun:
        raise InputError(
            "a rerun keeps its job's command, name and folder, "
            f"so it takes no {OPTIONS[name].flag}.\nFor that, submit the command afresh."
        )


def _is_in_sight(spec: JobSpec) -> bool:
    """Tell whether this machine sees the folder of a job that runs in place."""
    is_shared = spec.shared is not None and shared_path_of(spec.cwd) == spec.shared
    return is_shared or spec.machine == machine_id()


def _without(ranges: Ranges, entries: Sequence[Inputs]) -> Ranges:
    """Return the ranges, less the ids of these inputs."""
    for first, last in (each for entry in entries for each in entry.jobs):
        below = [(low, min(high, first - 1)) for low, high in ranges if low < first]
        above = [(max(low, last + 1), high) for low, high in ranges if high > last]
        ranges = (*below, *above)
    return merged(ranges)
