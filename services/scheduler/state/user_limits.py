"""The limits that keep one user from crowding out the others. `queue/quotas.py` does the counting.

Two of them need no setting, and cost the only user of a cluster nothing:

- A full queue still takes jobs from a user who has few waiting, until it is twice its size.
- Where there are several users, a host's last free **slot** for a job without a GPU is kept for
  a user who has no such job on that host. A child job may take it, if its parent might otherwise
  wait for ever.

A notice is never refused, and neither limit on slots applies to it. A job that goes back in the
queue, as a retry does, was accepted before and is not judged again.
"""

from collections.abc import Sequence
from math import ceil

from gpubus.messages.frames import Frame, Refused
from gpubus.messages.jobs import Job
from gpubus.messages.members import member_of
from gpubus.messages.specs import JobSpec
from gpubus.model.units import counted
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.capacity.placement_rules import Offer
from gpubus.services.scheduler.state import notice_specs
from gpubus.services.scheduler.state.cluster import ClusterState

LIGHT_USER_DIVISOR = 10  # A user has few jobs waiting while they have under a tenth of the queue.
OVERFLOW_FACTOR = 2


def room_in_queue(state: ClusterState, user: str) -> int:
    """Return how many more of the user's jobs may wait."""
    size = state.config.max_queued
    everyones, own = len(state.backlog), state.backlog.count_of(user)
    as_a_light_user = min(ceil(size / LIGHT_USER_DIVISOR) - own, OVERFLOW_FACTOR * size - everyones)
    room = max(size - everyones, as_a_light_user)
    return int(max(min(room, state.quotas.allowance(user).max_queued - own), 0))


def refusal_of_a_job(state: ClusterState, user: str, spec: JobSpec) -> Refused | None:
    """Return a refusal if a new job is beyond its user's limits, other than the one on GPUs."""
    if refusal := _refusal_of_priority(state, user, spec.priority):
        return refusal
    if not spec.gpus and spec.nodes > (most := state.quotas.allowance(user).max_cpu_jobs):
        return Refused(
            message=f"{user} may run {counted(int(most), 'job')} without a GPU at once, and this "
            f"one counts as {spec.nodes}.\n"
            f"Ask for a GPU, or {_have_it_raised(state, user, 'max_cpu_jobs')}",
            blame="input",
        )
    return None if room_in_queue(state, user) else Refused(message=_why_no_room(state, user))


def refusal_of_an_update(state: ClusterState, frame: Frame, priority: int | None) -> Refused | None:
    """Return a refusal if the sender may not give that priority. The admin may give any."""
    if priority is None or frame.role == "admin":
        return None
    return _refusal_of_priority(state, member_of(frame.src), priority)


def is_at_slot_limit(state: ClusterState, job: Job, ranks: int) -> bool:
    """Whether so many more ranks of a job without a GPU would pass its user's `max_cpu_jobs`."""
    most = state.quotas.allowance(job.user).max_cpu_jobs
    is_over = state.quotas.slots_in_use(job.user) + ranks > most
    return is_over and not notice_specs.is_a_notice(job.spec)


def without_kept_slots(state: ClusterState, job: Job, offers: Sequence[Offer]) -> Sequence[Offer]:
    """Return the offers for a job without a GPU, less each last slot that is kept for others."""
    if not state.has_several_users or notice_specs.is_a_notice(job.spec):
        return offers
    left = []
    for offer in offers:
        takes_the_last = offer.ranks == offer.host.free.cpu_jobs
        if not takes_the_last or _may_take_last_slot(state, job, offer.host):
            left.append(offer)
        elif offer.ranks > 1:
            left.append(offer._replace(ranks=offer.ranks - 1))
    return left


def _may_take_last_slot(state: ClusterState, job: Job, host: Host) -> bool:
    """Whether to give the job a host's last free slot, and not keep that for other users."""
    if not state.quotas.has_slot_on(job.user, host.name):
        return True
    if not job.ancestors and not state.preemptible:  # Neither exception below can apply.
        return False
    on_the_host = (state.jobs[entry.job_id] for entry in host.leases.values())
    in_slots = [other for other in on_the_host if not other.spec.gpus]
    if any(o.spec.preemptible and o.spec.priority < job.spec.priority for o in in_slots):
        return True  # It could have a slot by preempting anyway.
    # If the user has only earlier generations there, all of them may be waiting for children.
    own = (other for other in in_slots if other.user == job.user)
    return all(len(other.ancestors) < len(job.ancestors) for other in own)


def _refusal_of_priority(state: ClusterState, user: str, priority: int) -> Refused | None:
    if priority <= (most := state.quotas.allowance(user).max_priority):
        return None
    return Refused(
        message=f"{user} may give a priority of {int(most):,} at most, and not {priority:,}.\n"
        f"Give a lower one, or {_have_it_raised(state, user, 'max_priority')}",
        blame="input",
    )


def _why_no_room(state: ClusterState, user: str) -> str:
    own = state.backlog.count_of(user)
    if own >= (most := state.quotas.allowance(user).max_queued):
        return (
            f"{user} may have {counted(int(most), 'job')} waiting at most, and has {own:,}.\n"
            f"Wait, cancel some, or {_have_it_raised(state, user, 'max_queued')}"
        )
    return (
        f"the queue is full: its limit is {state.config.max_queued:,} waiting jobs, "
        f"and {user} has {own:,}.\n"
        "Wait, cancel some, or have the admin raise max_queued under [scheduler] in gpubus.toml."
    )


def _have_it_raised(state: ClusterState, user: str, limit: str) -> str:
    return f"have the admin raise {state.quotas.setting_of(user, limit)} in gpubus.toml."
