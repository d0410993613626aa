"""Which kinds of frame each role may send."""

from gpubus.messages import frames
from gpubus.messages.members import Role

_ANYONE = (frames.Hello, frames.BusQuery)
_USER = (
    *_ANYONE,
    frames.JobRequest,
    frames.WatchJobs,
    frames.ListJobs,
    frames.CancelJobs,
    frames.ListHosts,
    frames.ReadLog,
)

MAY_SEND: dict[Role, tuple[type, ...]] = {
    "user": _USER,
    "admin": (*_USER, frames.PauseHosts),
    "host": (
        *_ANYONE,
        frames.Beacon,
        frames.JobStart,
        frames.JobDone,
        frames.LogChunk,
        frames.Refused,
    ),
    "scheduler": (
        *_ANYONE,
        frames.LeaseGrant,
        frames.StopLease,
        frames.DoneAck,
        frames.RollCall,
        frames.Accepted,
        frames.JobEnded,
        frames.JobList,
        frames.Cancelled,
        frames.HostList,
        frames.Ack,
        frames.Refused,
    ),
    "router": _ANYONE,  # Of its own. It also carries other members' frames, as they were.
    "bus": (),  # A bus answers its own ports, and has no port itself.
}
