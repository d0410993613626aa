"""A router's rules: the requests that it does not let cross."""

import re
from typing import NamedTuple

from gpubus.messages import (
    asking,
    audit,
    calls,
    data,
    files,
    frames,
    joining,
    runs,
    speeds,
    standby,
    streams,
)
from gpubus.model.errors import InputError

# The classes of traffic that a rule can name. Each frame that a user may send is in one of them, or
# in NEVER_DENIED. What a scheduler and its hosts say to each other always crosses, or no job could
# end.
TRAFFIC: dict[str, tuple[type, ...]] = {
    "submit": (
        frames.JobRequest,
        runs.OpenRun,
        files.AskRoom,
        files.FindMissing,
        files.PutChunks,
        files.Seal,
        data.FindDataSet,
        data.NameDataSet,
        data.RemoveDataSet,
    ),
    "cancel": (asking.CancelJobs, asking.UpdateJobs),
    "logs": (frames.ReadLog, files.PutLog, calls.Relay),
    "fetch": (files.ListOutputs, files.ReadOutput, calls.ReadResult),
    "snapshots": (files.GetChunks,),
    "streams": (streams.OpenTunnel, streams.Packet),
    "tensors": (runs.Piece,),
    "admin": (
        asking.DrainHost,
        asking.ForgetHost,
        joining.Invite,
        joining.Revoke,
        files.Prune,
        speeds.ModelsMeasured,
        standby.AppointStandby,
        standby.DismissStandby,
    ),
}
NEVER_DENIED: tuple[type, ...] = (
    asking.ListJobs,
    asking.ListEnded,
    asking.WatchJobs,
    asking.ListHosts,
    audit.ListAudit,
    joining.ListMembers,
    data.ListDataSets,
    speeds.ListSpeeds,
    standby.AskStandby,
    frames.BusQuery,
    frames.Hello,  # It goes no further than the sender's own bus.
    frames.OfferRunner,  # It is for a host on the sender's own machine.
    files.Fetched,  # The outputs may have come by another way, and the scheduler must still hear.
    streams.TunnelClosed,  # It only frees what a tunnel held.
)


class Rule(NamedTuple):
    """One entry of a router's `deny`. `source` and `target` are VLANs, and None means any."""

    traffic: str
    source: int | None = None
    target: int | None = None

    def __str__(self) -> str:
        source = f" from {self.source}" if self.source else ""
        target = f" to {self.target}" if self.target else ""
        return self.traffic + source + target

    def stops(self, frame: frames.Frame, source: int, target: int) -> bool:
        if isinstance(frame.body, streams.Packet) and frame.role == "host":
            return False  # A rule is about requests, and a host's packets only answer a client's.
        applies = self.source in (None, source) and self.target in (None, target)
        return applies and isinstance(frame.body, TRAFFIC[self.traffic])


def parse_rule(text: object) -> Rule:
    words = " ".join(str(text).lower().split())
    match = re.fullmatch(r"([a-z]+)(?: from ([1-9][0-9]{0,3}))?(?: to ([1-9][0-9]{0,3}))?", words)
    if not match or match[1] not in TRAFFIC:
        raise InputError(
            f'{text!r} is not a rule such as "submit from 20" or "fetch from 10 to 20".\n'
            f"A rule starts with one of: {', '.join(TRAFFIC)}."
        )
    traffic, source, target = match.groups()
    return Rule(traffic, int(source) if source else None, int(target) if target else None)
