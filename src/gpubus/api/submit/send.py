"""Submits a batch of jobs, with a snapshot of their folder if they need one.

Unless a snapshot was asked for, the jobs are first offered to run in place. If the submitter left
the choice open and no host can see the folder, the scheduler queues nothing and says so. A snapshot
is then taken, and the same jobs are sent again.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import TYPE_CHECKING, TypeVar

from gpubus.api.connection.locate import require_current_services
from gpubus.api.observer import Observer
from gpubus.api.submit.batch import Batch
from gpubus.api.submit.specs import in_place
from gpubus.bus.calls import Operation
from gpubus.home import rootproof
from gpubus.home.paths import Home
from gpubus.messages import levels
from gpubus.messages.frames import JobRequest
from gpubus.messages.specs import JobSpec, pack_env
from gpubus.model.errors import InputError
from gpubus.model.job_scripts import FOLDER_VARIABLE
from gpubus.model.ranges import merged
from gpubus.model.text import some_of
from gpubus.services.client import operations
from gpubus.services.client.core import ClientCore, Watch

if TYPE_CHECKING:
    from gpubus.api.submit.children import Parent

T = TypeVar("T")
_HOME_VARIABLE = b"GPUBUS_HOME"


def send(
    core: ClientCore,
    home: Home,
    user: str,
    batch: Batch,
    observer: Observer,
    unless: Callable[[], bool] = lambda: False,
) -> Operation[list[Watch]]:
    """Submit the batch, and return a watch for each job.

    Once `unless` is true no more jobs are sent. If none was sent yet, that is a KeyboardInterrupt.
    """
    if not batch.specs:
        return []
    for warning in batch.warnings:
        observer.warn(warning)
    parent = None
    if FOLDER_VARIABLE in os.environ:
        from gpubus.api.submit.children import find_parent

        parent = yield from unless_stopped(unless, find_parent(core, home, batch.specs[0].cwd))
        if parent:
            batch = _as_children(batch, parent)
    parent_id = parent.id if parent else None
    first = batch.specs[0]
    if batch.files == "snapshot" or _is_beyond_release_0_1(first):
        require_current_services(home)
    if batch.is_sweep:
        yield from unless_stopped(unless, operations.require(core, levels.WORKFLOWS))
    if first.inputs:
        batch = yield from unless_stopped(unless, _with_inputs(core, user, batch, observer))
    # Both tries use the same keys, so that a late copy of the first cannot make second jobs.
    keys = [core.new_key() for _ in batch.specs]
    env = batch.environment()
    origin = first.origin
    if proof := rootproof.root_proof(user):
        env[rootproof.VARIABLE] = proof
    if parent and not parent.keeps_environment:  # Its variables are its host's, and stay there.
        env = batch.given
        origin = None
    if batch.files != "snapshot":
        specs = _in_place_specs(batch, observer)
        yield from unless_stopped(unless, require_features(core, specs[0]))
        requests = _requests(keys, specs, env, parent_id, is_sweep=batch.is_sweep)
        requests[0] = requests[0]._replace(or_snapshot=batch.files == "either")
        try:
            watches = yield from operations.submit(core, requests, observer.accepted, unless)
        except operations.NoHostSeesTheFolder:
            # No host is on this machine. One that starts here later gets no special treatment.
            env = batch.given
            origin = None
        else:
            for warning in batch.in_place_warnings:
                observer.warn(warning)
            _tell_of_hosts_left_out(watches[0].left_out, observer)
            return watches
    from gpubus.api.submit.snapshot_jobs import as_snapshot_jobs

    yield from unless_stopped(unless, require_features(core, batch.specs[0]))
    taking = as_snapshot_jobs(core, home, user, batch, env, origin, observer)
    specs, env = yield from unless_stopped(unless, taking)
    if parent and parent.is_in_workspace:  # A snapshot has no repository to ask.
        specs = [spec._replace(git=parent.spec.git) for spec in specs]
    requests = _requests(keys, specs, env, parent_id, is_sweep=batch.is_sweep)
    return (yield from operations.submit(core, requests, observer.accepted, unless))


def require_features(core: ClientCore, spec: JobSpec) -> Operation[None]:
    """Refuse to go on if the scheduler would ignore a part of the spec."""
    if feature := levels.newest_feature_of(spec):
        yield from operations.require(core, feature)


def _as_children(batch: Batch, parent: "Parent") -> Batch:
    """Return the batch with what its jobs take over from the job that submits them."""
    specs = batch.specs
    if parent.is_in_workspace:
        specs = list(map(parent.with_its_needs, specs))
        batch = batch._replace(include=[*batch.include, *parent.spec.include])
    if specs[0].data:
        specs = [
            each._replace(data=tuple(map(parent.with_its_version, each.data))) for each in specs
        ]
    if parent.spec.snapshot:
        batch = batch._replace(given=parent.variables(batch.environment()) | batch.given)
    if parent.spec.snapshot and (parent.uses_own_key or not parent.keeps_environment):
        if batch.files == "in_place":
            raise InputError(
                f"job {parent.id} has a snapshot, so its children cannot run in place.\n"
                "Leave out --in-place."
            )
        batch = batch._replace(files="snapshot")
    return batch._replace(specs=specs)


def _with_inputs(core: ClientCore, user: str, batch: Batch, observer: Observer) -> Operation[Batch]:
    """Return the batch with its inputs checked and awaited. They decide how its jobs run."""
    from gpubus.api.submit import inputs

    first = batch.specs[0]
    found = yield from inputs.find_inputs(core, first.inputs, user, observer)
    if batch.files == "in_place" or (batch.files == "either" and found.are_all_in_place()):
        inputs.check_for_in_place(found, first)
        batch = batch._replace(files="in_place")
    else:
        yield from inputs.check_for_snapshot(core, found, first, observer)
        batch = batch._replace(files="snapshot")
    after = merged(first.after + found.ids())
    specs = [spec._replace(inputs=found.inputs, after=after) for spec in batch.specs]
    return batch._replace(specs=specs)


def _in_place_specs(batch: Batch, observer: Observer) -> list[JobSpec]:
    specs = batch.specs
    if in_place(specs[0]) != specs[0]:
        specs = list(map(in_place, specs))
    if _HOME_VARIABLE in batch.given:  # This tells the job that the home was named for its sake.
        specs = [spec._replace(env_names=(_HOME_VARIABLE,)) for spec in specs]
    if specs[0].image:  # In a container, the given variables outrank the image's, and no others do.
        specs = [spec._replace(env_names=tuple(batch.given)) for spec in specs]
    if git := batch.git_state(observer):
        specs = [spec._replace(git=git) for spec in specs]
    return specs


def _requests(
    keys: list[str],
    specs: Iterable[JobSpec],
    env: dict[bytes, bytes],
    parent: int | None,
    *,
    is_sweep: bool,
) -> list[JobRequest]:
    packed_env = pack_env(env)
    sweep = keys[0] if is_sweep else None  # A sweep is named by its first job's key.
    return [
        JobRequest(key=key, spec=spec, env=packed_env, sweep=sweep, parent=parent)
        for key, spec in zip(keys, specs, strict=True)
    ]


def unless_stopped(stop: Callable[[], bool], operation: Operation[T]) -> Operation[T]:
    """Run the operation, but raise KeyboardInterrupt as soon as `stop` is true."""
    with closing(operation):
        try:
            while not stop():
                condition = next(operation)
                yield lambda: condition() or stop()  # noqa: B023  # It is spent within this turn.
        except StopIteration as end:
            value: T = end.value
            return value
    raise KeyboardInterrupt


def _is_beyond_release_0_1(spec: JobSpec) -> bool:
    """Tell whether the job has an option that release 0.1's scheduler would silently ignore."""
    return any(
        (spec.requirements, spec.setup, spec.needs, spec.host, spec.vlan, spec.gang, spec.failover)
    )


def _tell_of_hosts_left_out(hosts: tuple[str, ...], observer: Observer) -> None:
    if hosts:
        names = some_of(hosts)
        observer.notice(f"it runs in place, which leaves out {names}. --snapshot opens them to it.")
