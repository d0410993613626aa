"""Picks the next job that may start, and its hosts. A gang gets all its leases in one move."""

from collections.abc import Collection

from gpubus.model.effects import Effects
from gpubus.services.scheduler.hosts import Host, with_room
from gpubus.services.scheduler.policies import PlacementRule
from gpubus.services.scheduler.shapes import Shape
from gpubus.services.scheduler.state import ClusterState


def grant_what_fits(state: ClusterState, rule: PlacementRule, now_s: float) -> Effects:
    effects = Effects()
    while choice := _next_grant(state, rule):
        job_id, hosts = choice
        effects += state.grant(state.jobs[job_id], hosts, now_s)
    return effects


def _next_grant(state: ClusterState, rule: PlacementRule) -> tuple[int, list[Host]] | None:
    hosts = unpromised = state.open_hosts()
    for job_id, shape in state.queue.heads():
        among = unpromised if shape.gpus else hosts
        if not among:
            continue
        if candidates := with_room(among, shape):
            for island in state.islands.split(candidates, shape):
                if chosen := _place(island, shape, rule):
                    return job_id, chosen
        # It keeps its hosts from the GPU jobs behind it only if waiting can ever get it a place.
        if shape.gpus and state.islands.enough(hosts, Host.would_fit_if_idle, shape):
            unpromised = [host for host in among if not host.suits(shape)] if shape.limits else []
    return None


def _place(island: Collection[Host], shape: Shape, rule: PlacementRule) -> list[Host]:
    """A host for each rank, or none at all. Every host of the island has room for one."""
    candidates, packed = list(island), shape.gang == "ranks"
    if (sum(host.has_room(shape) for host in island) if packed else len(island)) < shape.nodes:
        return []
    chosen: list[Host] = []
    while (left := shape.nodes - len(chosen)) > 0:
        if packed:  # On as few hosts as can be, since links between them are slow.
            enough = min(left, max(host.has_room(shape) for host in candidates))
            host = rule.choose([host for host in candidates if host.has_room(shape) >= enough])
        else:
            host, enough = rule.choose(candidates), 1
        chosen += [host] * enough
        candidates.remove(host)
    return chosen
