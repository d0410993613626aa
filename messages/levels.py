"""Which release knows which feature, so that nothing is asked of a node that would ignore it.

A node skips the fields that it does not know. So schedulers, hosts and runners each report a
**level**, and a feature is used only with a node whose level is at least the feature's own.

A router of release 0.3 drops the fields that it does not know, but passes on `level`. So that field
stays at `LEVEL_OF_0_3`, and the true level travels in `full_level`, which such a router drops too.

To add a feature that an older node must not ignore, raise `LEVEL` by one, define the feature with
that level, and ask `is_known_at` before using it. The features that are here keep their levels.
"""

from typing import NamedTuple

from gpubus.messages.specs import JobSpec

LEVEL = 2  # The level that this release reports.
LEVEL_OF_0_3 = 1


class Feature(NamedTuple):
    """Something that only nodes from a certain level on can do."""

    level: int
    release: str  # The first release that has the feature.

    def is_known_at(self, level: int) -> bool:
        return level >= self.level


RESERVATIONS = Feature(level=1, release="0.3")  # Shared GPUs, cores, memory and kinds of GPU.
PREEMPTION = Feature(level=1, release="0.3")  # With priorities, and resuming in the same folder.
WORKFLOWS = Feature(level=1, release="0.3")  # Sweeps, dependencies, retries and notices.
ELASTIC_GANGS = Feature(level=1, release="0.3")
JOB_UPDATES = Feature(level=1, release="0.3")
RELAYS = Feature(level=1, release="0.3")  # A shell's terminal, and an Executor's calls.
TRAINING_RUNS = Feature(level=1, release="0.3")
HISTORY_LISTINGS = Feature(level=1, release="0.3")  # ListEnded, and folded sweeps.
MOVING_FILES = Feature(level=2, release="0.4")  # Inputs, checkpoints, data sets, and subfolders.
EXPERIMENTS = Feature(level=2, release="0.4")  # A grid's parameters, and metrics.
RERUN_VARIABLES = Feature(level=2, release="0.4")  # A JobRequest's `env` beside its `env_of`.
JOB_KEYS = Feature(level=2, release="0.4")  # Frames with the role "job".
RECOVERY = Feature(level=2, release="0.4")  # Marks and histories; see recovery.py.
STANDBY = Feature(level=2, release="0.4")  # Being one, and following a head that has moved.
AUDIT = Feature(level=2, release="0.4")
EXCLUDED_HOSTS = Feature(level=2, release="0.4")
HOST_FAULTS = Feature(level=2, release="0.4")  # An Outcome's `is_hosts_fault`.
SPEEDS = Feature(level=2, release="0.4")  # ListSpeeds and ModelsMeasured.
ENVIRONMENTS = Feature(level=2, release="0.4")  # Projects, conda, pixi and container images.
STREAMS = Feature(level=2, release="0.4")  # Ports, standard input, and commands in a running job.
IDLE_LIMITS = Feature(level=2, release="0.4")

# A job uses a feature if one of these fields of its spec differs from the field's default.
_FEATURE_OF_FIELD = {
    "gpu_memory_bytes": RESERVATIONS,
    "cpus": RESERVATIONS,
    "memory_bytes": RESERVATIONS,
    "min_gpu_memory_bytes": RESERVATIONS,
    "gpu_model": RESERVATIONS,
    "priority": PREEMPTION,
    "preemptible": PREEMPTION,
    "retries": WORKFLOWS,
    "after": WORKFLOWS,
    "after_any": WORKFLOWS,
    "array_index": WORKFLOWS,
    "max_parallel": WORKFLOWS,
    "notify": WORKFLOWS,
    "max_nodes": ELASTIC_GANGS,
    "subfolder": MOVING_FILES,
    "inputs": MOVING_FILES,
    "resumes": MOVING_FILES,
    "data": MOVING_FILES,
    "outputs": MOVING_FILES,
    "checkpoint": MOVING_FILES,
    "parameters": EXPERIMENTS,
    "exclude": EXCLUDED_HOSTS,
    "requirements_kind": ENVIRONMENTS,
    "image": ENVIRONMENTS,
    "ports": STREAMS,
    "stdin": STREAMS,
    "interactive": STREAMS,
    "idle_limit_s": IDLE_LIMITS,
}
_PLAIN_SPEC = JobSpec(argv=())


def newest_feature_of(spec: JobSpec) -> Feature | None:
    """Return the newest feature that the job uses, or None if every release could run it."""
    used = [
        feature
        for field, feature in _FEATURE_OF_FIELD.items()
        if getattr(spec, field) != getattr(_PLAIN_SPEC, field)
    ]
    return max(used, key=lambda feature: feature.level, default=None)
