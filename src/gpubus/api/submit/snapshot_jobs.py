"""Takes the snapshot for a batch of jobs, and completes their specs and environment for it."""

import os

from gpubus.api.observer import Observer
from gpubus.api.snapshot import code_paths, take
from gpubus.api.submit.batch import Batch, with_any_python
from gpubus.api.submit.environment_hint import hint_at_requirements
from gpubus.api.submit.project import find_repository
from gpubus.api.submit.script_warnings import snapshot_warnings
from gpubus.bus.calls import Operation
from gpubus.home.paths import Home
from gpubus.messages.specs import JobSpec
from gpubus.model.job_variables import Environment
from gpubus.services.client.core import ClientCore


def as_snapshot_jobs(
    core: ClientCore,
    home: Home,
    user: str,
    batch: Batch,
    env: Environment,
    origin: str | None,
    observer: Observer,
) -> Operation[tuple[list[JobSpec], Environment]]:
    """Return the specs and the environment to send. The jobs keep `env` on the machine `origin`."""
    specs = batch.specs
    first = specs[0]
    # A wrong name is refused before anything is uploaded. A child has its parent's versions.
    if not all(mount.data.root for spec in specs for mount in spec.data):
        from gpubus.api.submit.data_sets import with_newest_versions

        specs = yield from with_newest_versions(core, specs, keep_chosen=True)
    source = take.Source(
        folder=first.cwd,
        requirements=first.requirements,
        include=batch.include,
        must_match=batch.must_match,
        env_files=batch.env_files,
        subfolder=first.subfolder,
        mounts={mount.path for spec in specs for mount in spec.data},
    )
    snapshot = yield from take.take(core, home, source, observer)
    paths = code_paths.SnapshotPaths(first.cwd, snapshot.paths, first.subfolder)
    warnings = _code_warnings(batch, snapshot, env)
    warnings += code_paths.live_path_warnings(env, paths)
    if origin and not (first.requirements or first.image):  # It may use the submitter's Python.
        env, of_packages = code_paths.with_editable_packages(env, first.argv[0], paths)
        warnings += of_packages
    for warning in warnings:
        observer.warn(warning)
    yield from hint_at_requirements(core, first, batch.given, snapshot.paths, origin, observer)
    if first.after and not first.inputs:
        from gpubus.api.submit.inputs import hint_at_inputs

        yield from hint_at_inputs(core, first.after, user, observer)
    common = {
        "machine": None,
        "origin": origin,
        "shared": None,
        "snapshot": snapshot.root,
        "requirements": snapshot.requirements,
        "env_names": tuple(batch.given),
        "git": batch.git_state(observer),
        **remembered_choices(source),
    }
    if batch.runs_our_python:
        specs = list(map(with_any_python, specs))
    return [spec._replace(**common) for spec in specs], code_paths.redirected(env, paths)


def remembered_choices(source: take.Source) -> dict[str, object]:
    """Return the fields of a spec by which `rerun --current` chooses the same files again."""
    env_files = dict.fromkeys(os.path.realpath(os.fsencode(file)) for file in source.env_files)
    inside = os.path.join(source.folder, b"")
    patterns = (os.fsencode(each).decode(errors="replace") for each in source.include)
    return {
        "include": tuple(dict.fromkeys(patterns)),
        "env_files": tuple(file for file in env_files if file.startswith(inside)),
    }


def _code_warnings(batch: Batch, snapshot: take.Snapshot, env: Environment) -> list[str]:
    """Return the warnings about code that the jobs need, and that their snapshot lacks."""
    first = batch.specs[0]
    scripts = batch.snapshot_needs
    warnings = []
    top = os.fsdecode(first.cwd)
    if (repository := find_repository(top)) and repository != top:
        from gpubus.api.submit.root_hint import RootHint

        hint = RootHint(first, repository)
        if warning := hint.warning(scripts, env):
            warnings.append(warning)
            scripts = [path for path in scripts if not hint.is_above(path)]
    return warnings + snapshot_warnings(scripts, first, snapshot.paths)
