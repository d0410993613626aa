"""Matches busy keepers with open leases, and mends the claims that an older home lacks.

A workshop adopts a job by the `claim` file in its lease's folder, and takes a missing claim as
proof that the job never started. That proof fails once the folder has been deleted, or replaced by
an older copy. So before any workshop looks, a running job gets its claim back, and any other lease
that may have lost its claim gets one that says so.

This concerns only the daemon's own workshop. A runner's folders are outside the host's home.
"""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from gpubus.services.host.keeper import registry
from gpubus.services.host.keeper.folder import LeaseFolder
from gpubus.services.host.ledger_loss.busy_keepers import BusyKeeper
from gpubus.services.host.records import OWN_PLACE, LeaseRecord
from gpubus.services.host.workshop.files.layout import Layout
from gpubus.services.host.workshop.launch.tokens import lease_token
from gpubus.services.host.workshop.processes.supervise import LOST_CLAIM


def unaccounted_for(
    keepers: Iterable[BusyKeeper], leases: Collection[LeaseRecord], folder: Path, first_ledger: str
) -> list[BusyKeeper]:
    """Return the keepers that are running none of the leases, and mend the others' claims."""
    own = [lease for lease in leases if lease.place == OWN_PLACE]
    runners_keepers = {lease.keeper for lease in leases if lease.place != OWN_PLACE}
    has_unheard_start = 0 in runners_keepers  # Then any keeper of a runner may have that job.
    layout = Layout(folder)
    strays = []
    for keeper in keepers:
        if keeper.folder != folder:
            if keeper.pid not in runners_keepers and not has_unheard_start:
                strays.append(keeper)
            continue
        theirs = (each for each in own if _runs(keeper, each, layout.folder(each), first_ledger))
        lease = next(theirs, None)
        if lease is None or not _restore(keeper, lease, layout):
            strays.append(keeper)
    return strays


def mark_lost_claims(leases: Iterable[LeaseRecord], folder: Path) -> None:
    """Keep each lease that has no claim from being taken for one that never started."""
    layout = Layout(folder)
    for lease in leases:
        if lease.place == OWN_PLACE:
            layout.make_folder(lease)
            with suppress(OSError):  # Then the workshop can make no claim either, and says so.
                layout.folder(lease).claim(LOST_CLAIM)


def _runs(keeper: BusyKeeper, lease: LeaseRecord, folder: LeaseFolder, first_ledger: str) -> bool:
    claim = None
    with suppress(OSError):
        claim = folder.read_claim()
    if claim is None:
        return lease_token(first_ledger, lease.number) in keeper.tokens
    return (claim.get("pid"), claim.get("born")) == (keeper.pid, keeper.born)


def _restore(keeper: BusyKeeper, lease: LeaseRecord, layout: Layout) -> bool:
    """Put back the keeper's claim and its registration. Return whether the claim is there."""
    with suppress(OSError):
        registry.restore(str(layout.top), keeper.pid, keeper.born, lease.job_id)
    folder = layout.folder(lease)
    try:
        if folder.read_claim() is None:
            layout.make_folder(lease)
            started_s = keeper.job_born / os.sysconf("SC_CLK_TCK")
            claim = {"pid": keeper.pid, "born": keeper.born, "start": {}, "at_s": started_s}
            return folder.claim(claim)
    except OSError:
        return False
    return True
