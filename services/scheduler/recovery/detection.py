"""The signs of a rollback in a host's lease numbers. They need nothing new of the host."""

from collections.abc import Iterable

from gpubus.messages.frames import Beacon
from gpubus.services.scheduler.journal.changes import KnownHost
from gpubus.services.scheduler.lifecycle.beacons import is_another_host, is_successor
from gpubus.services.scheduler.state.cluster import ClusterState

MISSING_BEACONS = 30  # A host that had an end to report would have been heard long before.


class LeaseSigns:
    """Compares each beacon's lease numbers with the journal's."""

    def __init__(self, state: ClusterState, hosts: Iterable[KnownHost]) -> None:
        self._state = state
        self._loaded = {host.name: host for host in hosts}
        # Release 0.3 did not journal the count of a host that joined with a used ledger.
        self._is_from_0_3 = not state.commits
        # By host: the journal's open leases that no beacon has listed yet, each with how many have
        # not. A witness does not end the watch, since the last run may have stopped during its own.
        self._missing = {name: dict.fromkeys(h.leases, 0) for name, h in state.hosts.items()}

    def on_job_done(self, name: str, number: int) -> None:
        """Stop watching a lease whose end has come, however long that waits to be handled."""
        if missing := self._missing.get(name):
            missing.pop(number, None)

    def known(self, name: str) -> KnownHost | None:
        """Return the host as the journal has it, even if it has been forgotten."""
        if host := self._state.hosts.get(name):
            return KnownHost(name, host.inventory, host.last_lease)
        last_lease = self._state.retired.get(name)
        if last_lease is None or name not in self._loaded:
            return None
        return self._loaded[name]._replace(last_lease=last_lease)

    def show_a_rollback(self, name: str, beacon: Beacon) -> bool:
        known = self.known(name)
        if known is None:
            return False
        heard = beacon.inventory
        if is_another_host(known.inventory, heard) and not is_successor(known.inventory, heard):
            return False
        if beacon.highest_lease > known.last_lease:
            return bool(known.last_lease) or not self._is_from_0_3
        return self._has_settled_an_open_lease(name, beacon)

    def _has_settled_an_open_lease(self, name: str, beacon: Beacon) -> bool:
        """Whether the host has long neither held nor reported a lease that it is known to have had.

        The lost history must have acknowledged that lease's end.
        """
        if not (missing := self._missing.get(name)) or not (host := self._state.hosts.get(name)):
            return False
        held = {lease.number for lease in beacon.leases}
        missing = self._missing[name] = {
            number: beacons + 1 if number <= beacon.highest_lease else 0
            for number, beacons in missing.items()
            if number in host.leases and number not in held
        }
        return any(beacons >= MISSING_BEACONS for beacons in missing.values())
