"""Tells `auto` whether the cluster is overloaded, which is when work comes faster than it is done.

One user's sweep is no overload, however long: the queue behind it is short for everyone else.
"""

from collections import Counter

from gpubus.services.scheduler.queue.lanes import LaneKey

FEWEST_JOBS = 32
FEWEST_USERS = 3
TIMES_THE_CLUSTER = 4


class QueueLoad:
    """Counts the GPU jobs in the queue, and what they ask for."""

    def __init__(self) -> None:
        self._jobs = 0
        self._gpus = 0
        self._jobs_of_user: Counter[str] = Counter()  # Only the users who have any.
        self._jobs_of_size: Counter[int] = Counter()

    def count(self, key: LaneKey, change: int) -> None:
        """Count one job more, or with -1 one job less."""
        gpus = key.shape.total_gpus()
        self._jobs += change
        self._gpus += change * gpus
        self._jobs_of_size[gpus] += change
        self._jobs_of_user[key.user] += change
        if not self._jobs_of_user[key.user]:
            del self._jobs_of_user[key.user]

    def jobs_of_size(self, gpus: int) -> int:
        return self._jobs_of_size[gpus]

    def overloads(self, cluster_gpus: int) -> bool:
        """Whether several users have many jobs waiting, for far more GPUs than the cluster has."""
        return (
            self._jobs >= FEWEST_JOBS
            and len(self._jobs_of_user) >= FEWEST_USERS
            and self._gpus > TIMES_THE_CLUSTER * cluster_gpus
        )
