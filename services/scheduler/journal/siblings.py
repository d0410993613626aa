"""Siblings are jobs that differ only in their ids and commands, as a sweep's do.

The scheduler checks and packs the first of them, and copies that work for the rest.
"""

from operator import attrgetter
from typing import Any

from gpubus.messages.jobs import Job
from gpubus.messages.specs import JobSpec, Parameters

LARGE_BYTES = 2048  # Above this size, it pays to look for what a sweep's jobs have in common.
_SWEEPS_REMEMBERED = 16
_OWN_SPEC_FIELDS = ("argv", "name", "array_index", "parameters")
_common_spec_fields = attrgetter(
    *(name for name in JobSpec.__struct_fields__ if name not in _OWN_SPEC_FIELDS)
)
_common_job_fields = attrgetter(
    *(name for name in Job.__struct_fields__ if name not in ("id", "spec"))
)


def sibling_of(
    first: Job,
    job_id: int,
    argv: tuple[bytes, ...],
    name: str,
    index: int | None,
    parameters: Parameters,
) -> Job:
    spec = first.spec._replace(argv=argv, name=name, array_index=index, parameters=parameters)
    return first._replace(id=job_id, spec=spec)


def is_sibling(one: Job, other: Job) -> bool:
    is_alike: bool = _common_job_fields(one) == _common_job_fields(other)
    return is_alike and asks_the_same(one.spec, other.spec)


def asks_the_same(one: JobSpec, other: JobSpec) -> bool:
    """Whether the specs differ at most in their commands, names, indexes and parameters."""
    is_alike: bool = _common_spec_fields(one) == _common_spec_fields(other)
    return is_alike


class LargeSpecs:
    """Remembers the first large spec of each recent sweep, for the rest to share its values."""

    def __init__(self) -> None:
        self._first: dict[int, JobSpec] = {}

    def shared(self, job: Job) -> Job:
        """Return an equal job, which takes no memory for what the sweep's first has too."""
        if job.sweep is None:
            return job
        first = self._first.setdefault(job.sweep, job.spec)
        if len(self._first) > _SWEEPS_REMEMBERED:
            del self._first[next(iter(self._first))]
        values = {
            name: _shared(getattr(first, name), getattr(job.spec, name))
            for name in JobSpec.__struct_fields__
        }
        return job._replace(spec=JobSpec(**values))


def _shared(known: Any, value: Any) -> Any:
    """Return `value`, made of the very objects of `known` wherever the two are equal."""
    if known == value:
        return known
    if isinstance(known, tuple) and isinstance(value, tuple):
        return (*map(_shared, known, value), *value[len(known) :])
    return value
