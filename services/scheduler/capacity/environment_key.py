"""Names a group of jobs that have the same environment, and could have it on the same hosts.

The key is part of the jobs' shape, and every shape costs each decision some time. So a job has a
key from the start only if it came with siblings. Any other gets one when a host first hands it back
for want of its environment.
"""

import hashlib

from gpubus.messages.jobs import Job
from gpubus.messages.records import pack
from gpubus.messages.specs import JobSpec
from gpubus.services.scheduler.capacity.shape import Shape


def of_siblings(user: str, spec: JobSpec, env: bytes) -> bytes:
    """Return the key of jobs that differ only in their commands."""
    return _digest(user, spec._replace(argv=(), name="", array_index=None, parameters=()), env)


def of_one_job(job: Job, environment: str) -> bytes:
    """Return the key of a job whose environment a host has named."""
    return _digest(job.user, environment, repr(Shape.asked_by(job.spec)))


def _digest(*facts: object) -> bytes:
    return hashlib.blake2b(pack(facts), digest_size=16).digest()
