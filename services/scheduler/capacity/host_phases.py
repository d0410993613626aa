"""A host's life: its phases, and the only transitions between them.

`Host` checks each change of its phase against this table. The diagram in
docs/internals/scheduler.md is drawn from it.
"""

from typing import Literal

HostPhase = Literal[
    "awaited",  # It has sent no beacon to this run of the scheduler yet.
    "serving",  # It takes jobs. No other phase does.
    "draining",  # It sends beacons, and the admin has drained it.
    "closing",  # Its beacons say that it is shutting down, or that it can start no job.
    "silent",  # Its beacons have stopped. Its jobs may still be running.
    "forgotten",  # The admin has forgotten or revoked it. It is dropped once it has no lease.
]

LIVE_PHASES: frozenset[HostPhase] = frozenset({"serving", "draining", "closing"})

# For each phase: the phases that may follow it, each with its usual cause.
HOST_TRANSITIONS: dict[HostPhase, dict[HostPhase, str]] = {
    "awaited": {
        "serving": "beacon",
        "draining": "beacon",
        "closing": "beacon",
        "silent": "no beacon",
        "forgotten": "forget",
    },
    "serving": {
        "draining": "drain",
        "closing": "shuts down",
        "silent": "no beacon",
        "forgotten": "revoke",
    },
    "draining": {
        "serving": "resume",
        "closing": "shuts down",
        "silent": "no beacon",
        "forgotten": "revoke",
    },
    "closing": {
        "serving": "restarts",
        "draining": "restarts",
        "silent": "no beacon",
        "forgotten": "forget",
    },
    "silent": {
        "serving": "beacon",
        "draining": "beacon",
        "closing": "beacon",
        "forgotten": "forget",
    },
    "forgotten": {"serving": "beacon", "draining": "beacon", "closing": "beacon"},
}
