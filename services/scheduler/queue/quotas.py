"""How many GPUs, and slots for jobs without a GPU, each user holds and may hold."""

from collections import Counter
from collections.abc import Sequence

from gpubus.messages.jobs import Job
from gpubus.model.choices import Allowance, SchedulerConfig

_ROUNDING_GPUS = 1e-6  # Shares are fractions, whose sums are not exact.


class Quotas:
    """Counts each user's GPUs against their limit. A share counts as its fraction of a GPU."""

    def __init__(self, config: SchedulerConfig) -> None:
        self._allowances = dict(config.allowances)
        self._default = config.allowance
        self._in_use: dict[str, float] = {}
        self._slots_of_job: dict[int, Sequence[str]] = {}  # The name of each slot's host.
        self._slots: Counter[str] = Counter()  # By user.
        self._slots_on: Counter[tuple[str, str]] = Counter()  # By user and host.

    def allowance(self, user: str) -> Allowance:
        return self._allowances.get(user, self._default)

    def setting_of(self, user: str, limit: str) -> str:
        """Return the setting from which one of the user's limits comes, for a message."""
        is_own = limit in self.allowance(user).own_limits
        return f"{user}'s {limit}" if is_own else f"{limit}_per_user"

    def in_use(self, user: str) -> float:
        return self._in_use.get(user, 0.0)

    def charge(self, user: str, gpus: float) -> None:
        """Add to the user's GPUs in use. A negative number gives some back."""
        if (total := self._in_use.pop(user, 0.0) + gpus) > _ROUNDING_GPUS:
            self._in_use[user] = total

    def may_have(self, user: str, more_gpus: float) -> bool:
        return self.in_use(user) + more_gpus <= self.allowance(user).max_gpus + _ROUNDING_GPUS

    def slots_in_use(self, user: str) -> int:
        return self._slots[user]

    def has_slot_on(self, user: str, host_name: str) -> bool:
        return self._slots_on[user, host_name] > 0

    def set_slots(self, job: Job, host_names: Sequence[str]) -> None:
        """Record that a job without a GPU has a slot on each of these hosts, and no others."""
        before = self._slots_of_job.pop(job.id, ())
        self._slots[job.user] += len(host_names) - len(before)
        self._slots_on.subtract((job.user, name) for name in before)
        self._slots_on.update((job.user, name) for name in host_names)
        if host_names:
            self._slots_of_job[job.id] = host_names
