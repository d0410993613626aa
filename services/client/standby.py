"""A client's requests about the standby, and what their answers mean."""

from gpubus.bus.calls import Operation, call
from gpubus.messages import levels
from gpubus.messages.members import SCHEDULER
from gpubus.messages.standby import (
    STALE_AFTER_S,
    AppointStandby,
    AskStandby,
    DismissStandby,
    StandbyStatus,
)
from gpubus.model.units import format_duration
from gpubus.services.client import operations
from gpubus.services.client.core import ClientCore


def ask_standby(
    core: ClientCore, request: AskStandby | AppointStandby | DismissStandby | None = None
) -> Operation[StandbyStatus]:
    """Return how the standby stands, after the scheduler has carried out any `request`."""
    yield from operations.require(core, levels.STANDBY)
    return (yield from call(core, SCHEDULER, request or AskStandby(), StandbyStatus))


def copy_age_s(status: StandbyStatus) -> float | None:
    """Return the age of the standby's journal and keys, or None if it is not known to have any."""
    if status.report is None or status.report.age_s is None:
        return None
    return status.report.age_s + status.heard_ago_s


def why_stale(status: StandbyStatus) -> str | None:
    """Return what is wrong with the standby's copy, and on a second line what to do, or None."""
    if status.standby is None:
        return None
    host = status.standby.host
    report = status.report
    look_there = f"Run `gpubus status` on {host}, or end its role: gpubus standby --off"
    if report is None:
        return f"the standby {host} has not reported, so its copy's age is not known.\n{look_there}"
    age_s = copy_age_s(status)
    if age_s is None:
        fact = f"the standby {host} has no copy yet"
    elif age_s > STALE_AFTER_S:
        fact = f"the copy on the standby {host} is {format_duration(age_s)} old"
    else:
        return None
    if status.heard_ago_s > STALE_AFTER_S / 2:
        return f"{fact}, and {host} has stopped reporting.\n{look_there}"
    if problem := report.problem or report.address_problem:
        return f"{fact}: {problem}"
    return f"{fact}.\nA newer one is on its way. To follow it, run: gpubus standby {host}"
