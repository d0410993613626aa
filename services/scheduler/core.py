"""The Scheduler's core: takes a batch of events, ends before arrivals, and then decides once."""

from collections.abc import Sequence

from gpubus.messages.frames import Frame, RollCall
from gpubus.messages.members import EVERYONE
from gpubus.model.choices import Policy
from gpubus.model.effects import Effects, LinkUp, Send
from gpubus.services.scheduler.changes import Archive, EnvironmentsExpired, Snapshot
from gpubus.services.scheduler.hosts import Host, enough, with_room
from gpubus.services.scheduler.policies import PLACEMENTS, QUEUE_ORDERS
from gpubus.services.scheduler.reconcile import Reconciler
from gpubus.services.scheduler.requests import Requests
from gpubus.services.scheduler.state import ClusterState

ERASE_EVERY_S = 3600.0


class SchedulerCore:
    def __init__(self, policy: Policy, snapshot: Snapshot, archive: Archive, now_s: float) -> None:
        self.state = ClusterState(QUEUE_ORDERS[policy.queue](), snapshot, archive, now_s)
        self._placement = PLACEMENTS[policy.placement]()
        self._hosts = Reconciler(self.state, policy.silent_after_s, policy.lost_after_s)
        self._clients = Requests(self.state, policy.max_queued)
        self._keep_env_s = policy.keep_env_s
        self._erase_at_s = now_s

    def step(self, events: Sequence[object], now_s: float) -> Effects:
        self.state.begin_batch()
        effects = Effects()
        from_clients, questions = [], []
        for event in events:
            if isinstance(event, LinkUp):
                effects.send.append(Send(EVERYONE, RollCall()))
            elif isinstance(event, Frame) and event.role == "host":
                effects += self._hosts.on_frame(event, now_s)
            elif isinstance(event, Frame):
                from_clients.append(event)
        for frame in from_clients:
            if (done := self._clients.on_command(frame, now_s)) is None:
                questions.append(frame)
            else:
                effects += done
        effects += self._keep_house(now_s)
        effects += self._grant_what_fits(now_s)
        for frame in questions:
            effects += self._clients.on_question(frame, now_s)
        return effects

    def _keep_house(self, now_s: float) -> Effects:
        effects = self._hosts.check_silence(now_s)
        if now_s >= self._erase_at_s:
            self._erase_at_s = now_s + min(ERASE_EVERY_S, max(self._keep_env_s, 1))
            effects.persist.append(EnvironmentsExpired(now_s - self._keep_env_s))
        effects.wake_at_s = min(effects.wake_at_s, self._erase_at_s)
        return effects

    def _grant_what_fits(self, now_s: float) -> Effects:
        effects = Effects()
        if now_s < self._hosts.gathering_until_s:
            effects.wake_at_s = self._hosts.gathering_until_s
        elif self.state.queue:
            hosts = self.state.open_hosts(now_s)
            effects.wake_at_s = self.state.open_hosts_until_s
            while choice := self._next_grant(hosts):
                job_id, chosen = choice
                effects += self.state.grant(self.state.jobs[job_id], chosen, now_s)
        return effects

    def _next_grant(self, hosts: list[Host]) -> tuple[int, list[Host]] | None:
        gpus_promised = False
        for job_id, shape in self.state.queue.heads():
            if shape.gpus and gpus_promised:
                continue
            candidates = with_room(hosts, shape)
            if len(candidates) >= shape.nodes:
                return job_id, self._place(candidates, shape.nodes)
            # It holds up the GPU jobs behind it only if waiting can ever get it a place.
            if shape.gpus and enough(hosts, Host.would_fit_if_idle, shape):
                gpus_promised = True
        return None

    def _place(self, candidates: list[Host], nodes: int) -> list[Host]:
        chosen = [self._placement.choose(candidates)]
        while len(chosen) < nodes:
            candidates.remove(chosen[-1])
            chosen.append(self._placement.choose(candidates))
        return chosen
