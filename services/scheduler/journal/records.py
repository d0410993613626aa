"""Packs jobs for the journal, and unpacks them.

Each record here is whole, and `models.py` shortens the large ones. But a sweep's jobs are nearly
the same, so most of the work is done only for the first of them.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import msgpack

from gpubus.messages.jobs import Job
from gpubus.messages.records import from_plain, pack, unpack_plain
from gpubus.services.scheduler.journal.siblings import (
    LARGE_BYTES,
    LargeSpecs,
    is_sibling,
    sibling_of,
)


def pack_jobs(jobs: Iterable[Job]) -> Iterator[bytes]:
    first = None
    first_record = b""
    plain: dict[str, Any] = {}  # The first's record as a map, once a sibling has needed it.
    packer = msgpack.Packer(unicode_errors="backslashreplace")
    for job in jobs:
        if first and is_sibling(first, job):
            spec = job.spec
            plain = plain or unpack_plain(first_record)
            plain["id"] = job.id
            plain["spec"].update(
                argv=spec.argv,
                name=spec.name,
                array_index=spec.array_index,
                parameters=spec.parameters,
            )
            yield packer.pack(plain)
        else:
            first = job
            first_record = pack(job)
            plain = {}
            yield first_record


def unpack_jobs(records: Iterable[bytes]) -> Iterator[Job]:
    """Yield the jobs. Siblings share the objects that they have in common, which saves memory."""
    first = None
    common = None  # The first's record, less the fields in which siblings differ.
    large_specs = LargeSpecs()
    for record in records:
        plain = unpack_plain(record)
        spec = plain["spec"]
        job_id, argv = plain.pop("id"), spec.pop("argv")
        name, index = spec.pop("name", ""), spec.pop("array_index", None)
        parameters = tuple(map(tuple, spec.pop("parameters", ())))
        if first is None or plain != common:
            first = from_plain(Job, plain | {"id": job_id, "spec": spec | {"argv": []}})
            common = plain
        job = sibling_of(first, job_id, tuple(argv), name, index, parameters)
        yield large_specs.shared(job) if len(record) >= LARGE_BYTES else job
