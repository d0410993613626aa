"""Which kinds of frame each role may send. A bus refuses any other."""

from gpubus.messages import (
    asking,
    audit,
    calls,
    copies,
    data,
    files,
    frames,
    job_keys,
    joining,
    recovery,
    runs,
    speeds,
    standby,
    streams,
)
from gpubus.messages.members import Role, Roster

_ANYONE = (frames.Hello, frames.BusQuery)
_SERVER = (*_ANYONE, frames.Ack, frames.Refused)
_USER = (
    *_ANYONE,
    # To the scheduler.
    frames.JobRequest,
    asking.WatchJobs,
    asking.ListJobs,
    asking.ListEnded,
    asking.CancelJobs,
    asking.UpdateJobs,
    asking.ListHosts,
    audit.ListAudit,
    joining.ListMembers,
    runs.OpenRun,
    speeds.ListSpeeds,
    standby.AskStandby,
    # To the Store.
    files.AskRoom,
    files.FindMissing,
    files.PutChunks,
    files.Seal,
    data.FindDataSet,
    data.NameDataSet,
    data.ListDataSets,
    data.RemoveDataSet,
    # To a host.
    frames.OfferRunner,
    files.ListOutputs,
    files.ReadOutput,
    calls.Relay,
    calls.ReadResult,
    streams.OpenTunnel,
    streams.Packet,
    streams.TunnelClosed,
    # To more than one of them.
    frames.ReadLog,
    files.Fetched,
    files.Prune,
)
# A host sends these for its jobs. The scheduler lets each touch only that job's descendants.
_JOB = (
    # To the scheduler.
    frames.JobRequest,
    asking.WatchJobs,
    asking.ListJobs,
    asking.CancelJobs,
    asking.UpdateJobs,
    asking.ListHosts,
    # To the Store.
    files.AskRoom,
    files.FindMissing,
    files.PutChunks,
    files.Seal,
    # To a host.
    files.ListOutputs,
    files.ReadOutput,
    calls.Relay,
    calls.ReadResult,
    # To more than one of them.
    frames.ReadLog,
    files.Fetched,
)
_HOST = (
    *_SERVER,
    # To the scheduler.
    frames.Beacon,
    frames.JobStart,
    frames.JobDone,
    frames.PathsSeen,
    copies.FolderCopied,
    copies.Staged,
    copies.CommitCheckpoint,
    copies.DropOlderCheckpoint,
    recovery.History,
    job_keys.CheckRequest,
    # To the Store.
    files.GetChunks,
    files.PutLog,
    files.AskRoom,
    files.FindMissing,
    files.PutChunks,
    files.Seal,
    # To a client.
    frames.LogChunk,
    frames.RunnerLine,
    files.OutputList,
    files.OutputChunk,
    files.Pruned,
    calls.Relayed,
    streams.TunnelOpened,
    streams.Packet,
    streams.TunnelClosed,
    # From a standby, to the scheduler or the Store.
    joining.RosterHeld,
    standby.StandbyReport,
    standby.CopyDeleted,
    standby.AskCopy,
    standby.AskDigests,
    standby.AskSegment,
    standby.ReadPack,
)
_SCHEDULER = (
    *_SERVER,
    frames.RollCall,  # To everyone.
    Roster,  # To buses and routers.
    job_keys.RequestChecked,  # To a host or the Store.
    # To a host.
    frames.LeaseGrant,
    frames.StopLease,
    frames.DoneAck,
    frames.Renewal,
    frames.CheckPaths,
    copies.CopyFolder,
    copies.Stage,
    copies.KeepFolders,
    recovery.KeepMark,
    recovery.AskHistory,
    # To the Store.
    files.Pin,
    files.Discard,
    files.Released,
    # To a client or an invitee.
    asking.Accepted,
    asking.SnapshotNeeded,
    asking.JobEnded,
    asking.JobList,
    asking.Cancelled,
    asking.Updated,
    asking.UnderWay,
    asking.HostList,
    asking.HostJobs,
    audit.AuditPage,
    speeds.SpeedPage,
    joining.Welcome,
    joining.MemberList,
    files.Pruned,
    # About the standby.
    standby.StandbyStatus,
    standby.DeleteCopy,
)
_STORE = (
    *_SERVER,
    # To the scheduler.
    files.Release,
    job_keys.CheckRequest,
    # To a host.
    files.Chunks,
    files.LogKept,
    # To a client.
    files.Room,
    files.Missing,
    data.DataSetFound,
    data.Checking,
    data.DataSetList,
    frames.LogChunk,
    files.Pruned,
    # To the standby.
    standby.CopyOffer,
    standby.SegmentDigests,
    standby.ChangedPages,
    standby.PackPart,
)

MAY_SEND: dict[Role, tuple[type, ...]] = {
    "user": _USER,
    "admin": (
        *_USER,
        asking.DrainHost,
        asking.ForgetHost,
        joining.Invite,
        joining.Revoke,
        speeds.ModelsMeasured,
        standby.AppointStandby,
        standby.DismissStandby,
    ),
    "invitee": (frames.Hello, joining.Join),
    "run": (frames.Hello, frames.Ack, runs.Piece),
    "job": _JOB,
    "host": _HOST,
    "scheduler": _SCHEDULER,
    "store": _STORE,
    # These are a router's own frames. It also carries other members' frames, as they were.
    "router": (*_ANYONE, frames.Refused, joining.RosterHeld, joining.AddVlan),
    # These may cross a router. A bus's other answers go only to its own ports, unchecked.
    "bus": (joining.RosterHeld, frames.BusReport),
}
