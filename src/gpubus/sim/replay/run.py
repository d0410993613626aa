"""Replays a trace through the scheduler's own core.

There is no bus. `requests.py` stands in for the users, and `hosts.py` for the hosts. All that
happens at one instant is one batch. The scheduler starts with no knowledge of the jobs, and is
never told their true speeds.
"""

from math import inf, ulp

from gpubus.messages import frames
from gpubus.messages.frames import Frame
from gpubus.messages.members import SCHEDULER
from gpubus.model.choices import SchedulerConfig
from gpubus.model.effects import Send
from gpubus.model.errors import InputError
from gpubus.model.events import Event, Sink, event_of, run_ended, run_started
from gpubus.services.scheduler.core import SchedulerCore
from gpubus.sim.disks import MemoryJournal
from gpubus.sim.replay.cluster import UNLIMITED, Cluster
from gpubus.sim.replay.hosts import Behaviour, ReplayedHosts
from gpubus.sim.replay.requests import ReplayedUsers
from gpubus.sim.traces.trace import Trace, TraceJob

_AS_TRACED = Behaviour()
# The scheduler takes an instant of 0 for none, as no real clock shows it. This is 0 in every sum.
_START_S = ulp(0.0)


def replay(trace: Trace, cluster: Cluster, sink: Sink, behaviour: Behaviour = _AS_TRACED) -> None:
    """Replay the jobs that the cluster can run, and give `sink` the events."""
    users = ReplayedUsers(trace, cluster, are_preemptible=behaviour.is_preemptible)
    policy = cluster.policy
    sink(run_started("simulated", trace.name, queue=policy.queue, placement=policy.placement))
    end_s = _Replay(users, cluster, behaviour, sink).run()
    sink(run_ended(end_s, left_out=users.trace.left_out.as_fields()))


def runnable(trace: Trace, cluster: Cluster) -> Trace:
    """Return the trace less the jobs that the cluster can never run, which it counts as left out.

    In a replay, the jobs that remain get the ids from 1 on.
    """
    return ReplayedUsers(trace, cluster).trace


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
        allowance=policy.allowance._replace(max_queued=inf),
        allowances=tuple((user, own._replace(max_queued=inf)) for user, own in policy.allowances),
        pause_long_jobs=may_pause and policy.queue == "auto",
    )


class _Replay:
    """Carries the frames between the scheduler, the hosts and the trace's users."""

    def __init__(
        self, users: ReplayedUsers, cluster: Cluster, behaviour: Behaviour, sink: Sink
    ) -> None:
        self._users = users
        self._trace = users.trace
        self._hosts = ReplayedHosts(users.trace, cluster, behaviour)
        self._sink = sink
        self._unfinished = 0
        self._journal = journal = MemoryJournal()
        # The hosts come a second early, so that the pause after their first beacons is over.
        before_start_s = -1.0
        config = _config_of(cluster, behaviour)
        self._core = SchedulerCore(config, journal.recover(), journal, before_start_s)
        for note in self._core.step(self._hosts.first_beacons(), before_start_s).notes:
            sink(event_of(note, SCHEDULER, 0.0))

    def run(self) -> float:
        """Return the time of the last event. The first job arrives at time 0."""
        jobs = self._trace.jobs
        times_s = [*(job.submit_s - jobs[0].submit_s for job in jobs), inf]
        now_s = _START_S
        wake_at_s = inf
        arrived = 0
        while arrived < len(jobs) or self._unfinished:
            next_s = min(times_s[arrived], self._hosts.next_report_s(), wake_at_s)
            if next_s == inf:  # The jobs that are left will never start.
                break
            now_s = max(now_s, next_s)
            batch = self._hosts.take_reports(now_s)
            while times_s[arrived] <= now_s:
                arrived += 1
                batch.append(self._users.request(job_id=arrived))
            wake_at_s = self._step(batch, now_s)
        return now_s

    def _step(self, batch: list[Frame], now_s: float) -> float:
        """Give the scheduler a batch, and return when it wants to be woken."""
        effects = self._core.step(batch, now_s)
        if self._trace.is_live:  # Only such jobs refer to others, which may have ended.
            self._journal.commit(effects.persist)
        self._deliver(effects.send, now_s)
        for note in effects.notes:
            event: Event = event_of(note, SCHEDULER, now_s)
            if note.event == "job_queued":
                self._unfinished += 1
                event["user"] = self._job(event["job"]).user  # As the trace spells it.
            elif note.event == "job_ended":
                self._unfinished -= 1
            self._sink(event)
        return effects.wake_at_s

    def _job(self, job_id: int) -> TraceJob:
        return self._trace.jobs[job_id - 1]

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
            if not self._hosts.is_running(job_id):  # A gang's grants come again with its port.
                self._hosts.start(self._job(job_id), its_grants, now_s)
        for stop in stops:
            self._hosts.stop(stop, now_s)
