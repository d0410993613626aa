"""A user who submits jobs through the real client, and gives each its request's key as its name."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf

from gpubus.bus.calls import Operation
from gpubus.messages.frames import JobRequest
from gpubus.messages.members import Member
from gpubus.messages.specs import JobSpec
from gpubus.model.effects import Effects
from gpubus.model.errors import GpubusError
from gpubus.services.client import operations
from gpubus.services.client.core import ClientCore
from gpubus.sim.driver import Driver
from gpubus.sim.network import Node, World


class User:
    """Resends each request until it is answered, by whichever head."""

    def __init__(self, world: World, member: Member) -> None:
        self.name = member.name
        self.job_ids: list[int] = []
        # The keys of single jobs. A sweep's later requests time out if its first ones were lost.
        self.unanswered: set[str] = set()
        self.on_sent: Callable[[str], None] = lambda name: None
        self.on_accepted: Callable[[str, int], None] = lambda name, job_id: None
        self.node = Node(world, member, lambda now_s: self)
        self._core = ClientCore(member.name, inf, quiet=True)
        self._errands = Driver(world.clock, self._core, self.node.send)

    def step(self, events: Sequence[object], now_s: float) -> Effects:
        self._errands.step(events)
        return Effects()

    def submit(self, specs: Sequence[JobSpec]) -> None:
        """Submit one job, or a sweep."""
        keys = [self._core.new_key() for _ in specs]
        sweep = keys[0] if len(keys) > 1 else None
        requests = [
            JobRequest(key=key, spec=spec._replace(name=key), sweep=sweep)
            for key, spec in zip(keys, specs, strict=True)
        ]
        for key in keys:
            self.on_sent(key)
        if sweep is None:
            self.unanswered.update(keys)
        self._errands.begin(self._submit(requests))

    def give_up(self) -> None:
        self._errands.abandon_all()
        self.unanswered.clear()

    def _submit(self, requests: list[JobRequest]) -> Operation[None]:
        with suppress(GpubusError):  # A job that it waits for may have been lost.
            watches = yield from operations.submit(self._core, requests)
            for request, watch in zip(requests, watches, strict=True):
                self.job_ids.append(watch.job_id)
                self.on_accepted(request.key, watch.job_id)
        self.unanswered.discard(requests[0].key)
