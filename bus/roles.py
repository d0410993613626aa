"""Which kinds of frame each role may send."""

from gpubus.messages import asking, calls, files, frames, joining, runs
from gpubus.messages.members import Role, Roster

_ANYONE = (frames.Hello, frames.BusQuery)
_SERVER = (*_ANYONE, frames.Ack, frames.Refused)
_USER = (
    *_ANYONE,
    *(frames.JobRequest, asking.WatchJobs, asking.ListJobs, asking.CancelJobs, asking.UpdateJobs),
    *(asking.ListHosts, joining.ListMembers, frames.ReadLog, frames.OfferRunner),
    *(files.AskRoom, files.FindMissing, files.PutChunks, files.Seal),
    *(files.ListOutputs, files.ReadOutput, files.Fetched, files.Prune, runs.OpenRun),
    *(asking.ListEnded, calls.Relay, calls.ReadResult),
)

MAY_SEND: dict[Role, tuple[type, ...]] = {
    "user": _USER,
    "admin": (*_USER, asking.DrainHost, asking.ForgetHost, joining.Invite, joining.Revoke),
    "invitee": (frames.Hello, joining.Join),
    "run": (frames.Hello, frames.Ack, runs.Piece),
    "host": (
        *_SERVER,
        *(frames.Beacon, frames.JobStart, frames.JobDone, frames.PathsSeen),
        *(frames.LogChunk, frames.RunnerLine, files.OutputList, files.OutputChunk, files.Pruned),
        *(files.GetChunks, files.PutLog, calls.Relayed),
    ),
    "scheduler": (
        *_SERVER,
        *(frames.LeaseGrant, frames.StopLease, frames.DoneAck, frames.Renewal),
        *(frames.RollCall, frames.CheckPaths, asking.Accepted, asking.SnapshotNeeded),
        *(asking.JobEnded, asking.JobList, asking.Cancelled, asking.HostList, asking.HostJobs),
        asking.Updated,
        *(Roster, joining.Welcome, joining.MemberList, files.Pin, files.Released, files.Pruned),
    ),
    "store": (
        *_SERVER,
        *(files.Room, files.Missing, files.Chunks, files.Release),
        *(files.LogKept, frames.LogChunk, files.Pruned),
    ),
    # Of its own. It also carries other members' frames, as they were.
    "router": (*_ANYONE, frames.Refused, joining.RosterHeld, joining.AddVlan),
    "bus": (joining.RosterHeld, frames.BusReport),  # All else is to its own ports.
}
