"""Stops the jobs that a host has no lease for. It offers no GPU until they are gone."""

import signal
from collections.abc import Sequence

from gpubus.services.host.keeper import processes
from gpubus.services.host.keeper.protocol import CANCEL_SIGNAL
from gpubus.services.host.ledger_loss.busy_keepers import BusyKeeper

LONGEST_GRACE_S = 30.0


class StrayJobs:
    """Cancels each job through its keeper, and kills whatever is left after the longest grace.

    A host without root cannot signal a runner's keeper. The runner does so itself, when it reads
    `keepers` in the host's facts. A runner of release 0.3 does not, so its job runs to its end.
    """

    def __init__(self, keepers: Sequence[BusyKeeper], now_s: float) -> None:
        self.keepers = tuple((keeper.pid, keeper.born) for keeper in keepers)
        self._kill_at_s = now_s + LONGEST_GRACE_S
        self._are_gone = not keepers
        self._seen: set[tuple[int, int]] = set()  # The jobs' processes, in case a keeper dies.

    def stop(self, now_s: float) -> tuple[int, ...]:
        """Take the next step in stopping the jobs, and return the pids that are still alive."""
        if self._are_gone:
            return ()
        table = processes.table()
        keepers = [each.pid for each in table if (each.pid, each.born) in self.keepers]
        found = [each for each in table if (each.pid, each.born) in self._seen]
        found += processes.descendants([*keepers, *(each.pid for each in found)], table)
        self._seen = {(each.pid, each.born) for each in found if each.alive}
        alive = tuple(sorted(pid for pid, _ in self._seen))
        self._are_gone = not alive
        processes.send(keepers, CANCEL_SIGNAL)
        if now_s >= self._kill_at_s:
            processes.send(alive, signal.SIGKILL)
        return alive
