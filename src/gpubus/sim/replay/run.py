"""Replays a trace through the scheduler's own core.

There is no bus, and `hosts.py` stands in for the hosts. All that happens at one instant is one
batch. The scheduler is told what the jobs ask for, and never their true speeds.
"""

from collections import Counter
from math import ceil, inf
from typing import NamedTuple

from gpubus.messages import frames
from gpubus.messages.frames import Frame
from gpubus.messages.limits import MAX_DURATION_S, MAX_NAME_CHARS
from gpubus.messages.members import SCHEDULER
from gpubus.messages.specs import JobSpec
from gpubus.model.choices import SchedulerConfig
from gpubus.model.effects import Send
from gpubus.model.errors import InputError
from gpubus.model.events import Event, Sink, event_of, run_ended, run_started
from gpubus.services.scheduler.core import SchedulerCore
from gpubus.services.scheduler.queue.quotas import Quotas
from gpubus.sim.disks import MemoryJournal
from gpubus.sim.replay.cluster import UNLIMITED, Cluster
from gpubus.sim.replay.hosts import VLAN, Behaviour, ReplayedHosts
from gpubus.sim.traces.trace import LeftOut, Trace, TraceJob

# If a trace has no estimates, these orders are told its jobs' true durations. The others are not.
NEED_ESTIMATES = ("sjf", "backfill")
_AS_TRACED = Behaviour()


class _Layout(NamedTuple):
    """How a job's GPUs are spread over hosts."""

    hosts: int
    gpus_on_each: int


class _Arrival(NamedTuple):
    job: TraceJob
    layout: _Layout


def replay(trace: Trace, cluster: Cluster, sink: Sink, behaviour: Behaviour = _AS_TRACED) -> None:
    """Replay the jobs that the cluster can run, and give `sink` the events."""
    arrivals, left_out = _arrivals(trace, cluster)
    queue, placement = cluster.policy.queue, cluster.policy.placement
    sink(run_started("simulated", trace.name, queue=queue, placement=placement))
    by_estimate = trace.has_estimates or queue not in NEED_ESTIMATES
    end_s = _Replay(cluster, behaviour, sink).run(arrivals, by_estimate=by_estimate)
    sink(run_ended(end_s, left_out=left_out.as_fields()))


def runnable(trace: Trace, cluster: Cluster) -> Trace:
    """Return the trace less the jobs that the cluster can never run, which it counts as left out.

    In a replay, the jobs that remain get the ids from 1 on.
    """
    arrivals, left_out = _arrivals(trace, cluster)
    return trace._replace(jobs=[arrival.job for arrival in arrivals], left_out=left_out)


def _arrivals(trace: Trace, cluster: Cluster) -> tuple[list[_Arrival], LeftOut]:
    left_out = trace.left_out.copy()
    layouts = {gpus: _layout(gpus, cluster) for gpus in {job.gpus for job in trace.jobs}}
    quotas = Quotas(cluster.policy)
    arrivals = []
    for job in trace.jobs:
        if (layout := layouts[job.gpus]) is None:
            left_out.add("asks for more GPUs than this cluster can ever give one job", job.line)
        elif not quotas.may_have(job.user, layout.hosts * layout.gpus_on_each):
            left_out.add("asks for more GPUs than its user may hold", job.line)
        else:
            arrivals.append(_Arrival(job, layout))
    return arrivals, left_out


def _layout(gpus: int, cluster: Cluster) -> _Layout | None:
    """Return a layout for so many GPUs, if any. A job too large for one host takes whole ones."""
    sizes = Counter(map(len, cluster.hosts.values()))
    if gpus <= max(sizes):
        return _Layout(1, gpus)
    for size in sorted(sizes, reverse=True):
        if ceil(gpus / size) <= sum(count for other, count in sizes.items() if other >= size):
            return _Layout(ceil(gpus / size), size)
    return None


def _config_of(cluster: Cluster, behaviour: Behaviour) -> SchedulerConfig:
    """Return the cluster's settings, less those that only a real cluster has a use for."""
    policy = cluster.policy
    may_pause = policy.pause_long_jobs or behaviour.is_preemptible
    return policy._replace(
        max_queued=UNLIMITED,
        silent_after_s=inf,
        lost_after_s=inf,
        keep_env_s=inf,
        keep_jobs_s=inf,
        pause_long_jobs=may_pause and policy.queue == "auto",
    )


class _Replay:
    """Carries the frames between the scheduler, the hosts and the trace's users."""

    def __init__(self, cluster: Cluster, behaviour: Behaviour, sink: Sink) -> None:
        config = _config_of(cluster, behaviour)
        journal = MemoryJournal()  # Never written: a trace repeats no request and nothing crashes.
        # The hosts come a second early, so that the pause after their first beacons is over.
        before_start_s = -1.0
        self._core = SchedulerCore(config, journal.recover(), journal, before_start_s)
        self._hosts = ReplayedHosts(cluster, behaviour)
        self._behaviour = behaviour
        self._sink = sink
        self._jobs: dict[int, TraceJob] = {}  # The unfinished ones, by id.
        for note in self._core.step(self._hosts.first_beacons(), before_start_s).notes:
            sink(event_of(note, SCHEDULER, 0.0))

    def run(self, arrivals: list[_Arrival], *, by_estimate: bool) -> float:
        """Return the time of the last event. The first job arrives at time 0."""
        times_s = [arrival.job.submit_s - arrivals[0].job.submit_s for arrival in arrivals]
        times_s.append(inf)
        now_s = 0.0
        wake_at_s = inf
        arrived = 0
        while arrived < len(arrivals) or self._jobs:
            next_s = min(times_s[arrived], self._hosts.next_report_s(), wake_at_s)
            if next_s == inf:  # The jobs that are left will never start.
                break
            now_s = max(now_s, next_s)
            batch = self._hosts.take_reports(now_s)
            while times_s[arrived] <= now_s:
                arrival = arrivals[arrived]
                arrived += 1  # This is also the id that the scheduler will give the job.
                self._jobs[arrived] = arrival.job
                batch.append(
                    _request(arrival, arrived, by_estimate, self._behaviour.is_preemptible)
                )
            wake_at_s = self._step(batch, now_s)
        return now_s

    def _step(self, batch: list[Frame], now_s: float) -> float:
        """Give the scheduler a batch, and return when it wants to be woken."""
        effects = self._core.step(batch, now_s)
        self._deliver(effects.send, now_s)
        for note in effects.notes:
            event: Event = event_of(note, SCHEDULER, now_s)
            if note.event == "job_queued":
                event["user"] = self._jobs[event["job"]].user  # As the trace spells it.
            elif note.event == "job_ended":
                del self._jobs[event["job"]]
            self._sink(event)
        return effects.wake_at_s

    def _deliver(self, sends: list[Send], now_s: float) -> None:
        grants: dict[int, list[frames.LeaseGrant]] = {}  # By job.
        stops = []
        for send in sends:
            body = send.body
            if type(body) is frames.LeaseGrant and send.dst == body.lease.host:
                grants.setdefault(body.job_id, []).append(body)
            elif type(body) is frames.StopLease:
                stops.append(body)
            elif type(body) is frames.Refused:
                raise InputError(f"the scheduler refused a job of the trace: {body.message}")
        for job_id, its_grants in grants.items():
            self._hosts.start(self._jobs[job_id], its_grants, now_s)
        for stop in stops:
            self._hosts.stop(stop, now_s)


def _request(arrival: _Arrival, number: int, by_estimate: bool, is_preemptible: bool) -> Frame:
    job = arrival.job
    stated_s = job.estimate_s if by_estimate else job.duration_s
    spec = JobSpec(
        argv=(b"job",),
        name=job.name[:MAX_NAME_CHARS],
        gpus=arrival.layout.gpus_on_each,
        nodes=arrival.layout.hosts,
        wait_for_host=True,
        preemptible=is_preemptible,
        # A trace's estimates are mostly limits, which `auto` must not take for predictions.
        time_s=None if stated_s is None else min(max(stated_s, 1e-9), MAX_DURATION_S),
    )
    # In an address, a member's name ends at the first slash. The suffix also keeps the address
    # from being that of a host with the same name as the user.
    address = job.user.replace("/", "|") + "/trace"
    request = frames.JobRequest(key=str(number), spec=spec)
    return Frame(src=address, role="user", dst=SCHEDULER, body=request, path=(VLAN,))
