"""Names a group of jobs that have the same environment, and could have it on the same hosts.

The key is part of the jobs' shape, and every shape costs each decision some time. So a job has a
key from the start only if it came with siblings. Any other gets one when a host first hands it back
for want of its environment.
"""

import hashlib
from collections.abc import Sequence
from itertools import pairwise

from gpubus.messages.frames import Sibling
from gpubus.messages.jobs import Job
from gpubus.messages.records import pack
from gpubus.services.scheduler.capacity.shape import Shape


def of_siblings(job: Job, siblings: Sequence[Sibling], env: bytes) -> bytes:
    """Return the key of a job and its siblings. It is empty if their environments may differ."""
    words = _choosing_words(job.spec.argv)
    if any(_choosing_words(sibling.argv) != words for sibling in siblings):
        return b""
    common = job.spec._replace(argv=words, name="", array_index=None, parameters=())
    return _digest(job.user, common, env)


def _choosing_words(argv: tuple[bytes, ...]) -> tuple[bytes, ...]:
    """Return the start of a command such as `uv run --extra gpu`, whose options choose packages."""
    if not argv or argv[0].rpartition(b"/")[2] not in (b"uv", b"pixi"):
        return ()
    for position, pair in enumerate(pairwise(argv[1:]), 2):
        if not any(word.startswith(b"-") for word in pair):  # No option, nor an option's value.
            return argv[: position + 1]
    return argv


def of_one_job(job: Job, environment: str) -> bytes:
    """Return the key of a job whose environment a host has named."""
    return _digest(job.user, environment, repr(Shape.asked_by(job.spec)))


def _digest(*facts: object) -> bytes:
    return hashlib.blake2b(pack(facts), digest_size=16).digest()
