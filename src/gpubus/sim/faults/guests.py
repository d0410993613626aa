"""The members that a fault trial adds to its scenario: the Store, and a user with a laptop."""

import sqlite3
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from random import Random

from gpubus.bus.calls import Operation
from gpubus.bus.uploads import Packed, upload
from gpubus.cluster.scenarios.scenario import Scenario
from gpubus.messages import trees
from gpubus.messages.files import Prune, Tree
from gpubus.messages.frames import JobRequest
from gpubus.messages.jobs import Job, Selection
from gpubus.messages.members import STORE, Member
from gpubus.messages.specs import JobSpec
from gpubus.model.effects import Effects
from gpubus.model.errors import GpubusError
from gpubus.services.client import operations
from gpubus.services.client.core import ClientCore
from gpubus.services.client.prune import sparing
from gpubus.services.store.changes import Change, Quotas
from gpubus.services.store.core import StoreCore
from gpubus.services.store.shelf import MIGRATIONS, SqliteShelf
from gpubus.sim.driver import Driver
from gpubus.sim.faults.trainings import Submission
from gpubus.sim.faults.work import short_specs, some_requirements, some_spec
from gpubus.sim.files.folders import MODEL, OPTIMIZER, Files, entries_of
from gpubus.sim.network import Node
from gpubus.sim.simulation import Simulation

LAPTOP = "laptop"
SUBMITS = 7
SUBMITS_WITHIN_S = 18.0
_PLENTY = 2**40
_Adapt = Callable[[JobSpec], JobSpec]


class Store:
    """The real core and the real shelf, whose database is in memory and outlives a crash."""

    def __init__(self, simulation: Simulation, member: Member, keep_snapshots_s: float) -> None:
        db = sqlite3.connect(":memory:")
        db.executescript(";".join(MIGRATIONS))
        self.shelf = SqliteShelf(db, lambda: _PLENTY)
        self.after_commit: Callable[[list[Change]], None] = lambda changes: None
        quotas = Quotas(
            quota_bytes=_PLENTY,
            snapshot_bytes=_PLENTY,
            keep_snapshots_s=keep_snapshots_s,
            log_bytes=_PLENTY,
            log_quota_bytes=_PLENTY,
            keep_logs_s=_PLENTY,
        )
        simulation.nodes[STORE] = node = Node(
            simulation.world,
            member,
            lambda now_s: StoreCore(quotas, self.shelf, now_s),
            self._commit,
        )
        simulation.clock.at(0, node.start)

    def _commit(self, changes: list[Change]) -> None:
        self.shelf.commit(changes)
        self.after_commit(changes)


class Laptop:
    """A user who submits snapshot jobs of every kind, through the real client's operations."""

    def __init__(
        self, simulation: Simulation, member: Member, scenario: Scenario, dice: Random
    ) -> None:
        self.contents: dict[bytes, Files] = {}  # By the snapshot's root.
        self.last_id_before: dict[Prune, int] = {}  # The last job accepted before each prune began.
        self.on_accepted: Callable[[int], None] = lambda job_id: None
        self.ended: list[Job] = []
        self.has_environments = False
        self._ids: list[int] = []
        self._slots = [host.emulated for host in scenario.host]
        self._hosts = list(simulation.machines)
        self._submissions_left = 0
        self._core = ClientCore(LAPTOP, inf)
        self._dice = dice
        self._clock = simulation.clock
        simulation.nodes[LAPTOP] = node = Node(simulation.world, member, lambda now_s: self)
        self._errands = Driver(simulation.clock, self._core, node.send)
        simulation.clock.at(0, node.start)

    def plan(self, is_a_burst: bool) -> None:
        """Plan one burst of short jobs at the start, or else several submissions at random."""
        self._submissions_left = 1 if is_a_burst else SUBMITS
        for _ in range(self._submissions_left):
            at_s = self._dice.uniform(0, 1 if is_a_burst else SUBMITS_WITHIN_S)
            self._clock.at(at_s, self._errands.begin, self._submit_and_wait(is_a_burst))

    def plan_trainings(self, submissions: Sequence[Submission]) -> None:
        self._submissions_left = len(submissions)
        for at_s, adapt in submissions:
            self._clock.at(at_s, self._errands.begin, self._submit_and_wait(False, adapt))

    def step(self, events: Sequence[object], now_s: float) -> Effects:
        self._errands.step(events)
        return Effects()

    def is_done(self) -> bool:
        return not self._submissions_left

    def prune(self) -> None:
        """Prune the Store and the hosts, even of outputs that were never fetched."""

        def operation() -> Operation[None]:
            last_id = max(self._ids, default=0)
            selection = Selection(user=LAPTOP, unfinished=True)
            unfinished = yield from operations.list_jobs(self._core, selection)
            request = sparing(Prune(user=LAPTOP, unfetched=True), unfinished)
            self.last_id_before[request] = min(self.last_id_before.get(request, last_id), last_id)
            for asked in [self._core.ask(node, request) for node in (STORE, *self._hosts)]:
                yield asked.is_answered

        self._errands.begin(operation())

    def _some_snapshot(self) -> Packed:
        """Return one of three versions of a project, so that snapshots share chunks."""
        files = {b"data": b"the same in all", b"train.py": b"version %d" % self._dice.randrange(3)}
        files |= dict.fromkeys((MODEL, OPTIMIZER, b"ckpt.step.0"), b"an old checkpoint")
        chunks = [*files.values(), *trees.as_chunks(Tree(entries=tuple(entries_of(files))))]
        root = trees.digest(chunks[-1])
        self.contents[root] = files
        by_digest = {trees.digest(chunk): chunk for chunk in chunks}
        sizes = {digest: len(chunk) for digest, chunk in by_digest.items()}
        return Packed(root, sizes, by_digest.__getitem__)

    def _some_spec(self) -> JobSpec:
        return some_spec(self._dice, self._slots, self._ids)

    def _with_newest_data(self, requests: list[JobRequest]) -> Operation[list[JobRequest]]:
        """Return the requests with the versions of their data sets. A plain laptop has none."""
        yield from ()
        return requests

    def _follow_up(self, ended: Sequence[Job]) -> JobRequest | None:
        """Return a job to submit now that these have ended. A plain laptop submits none."""
        return None

    def _some_requests(
        self, snapshot: bytes, is_a_burst: bool, adapt: _Adapt | None
    ) -> list[JobRequest]:
        """Return a burst, or one job, or now and then a sweep of two that run one at a time."""
        spec = self._some_spec()._replace(snapshot=snapshot)
        if adapt:
            spec = adapt(spec)
        key = self._core.new_key()
        if is_a_burst:
            return self._sweep(self._core.new_key(), short_specs(self._dice, snapshot))
        if self._dice.random() < 0.15:
            return self._sweep(key, [spec._replace(max_parallel=1)] * 2)
        return [JobRequest(key=key, spec=spec)]

    def _sweep(self, first_key: str, specs: list[JobSpec]) -> list[JobRequest]:
        keys = [first_key, *(self._core.new_key() for _ in specs[1:])]
        return [
            JobRequest(key=key, spec=spec, sweep=first_key)
            for key, spec in zip(keys, specs, strict=True)
        ]

    def _submit_and_wait(self, is_a_burst: bool, adapt: _Adapt | None = None) -> Operation[None]:
        """Submit some jobs, and then any that follow from them, and wait for all to end."""
        packed = self._some_snapshot()
        requests = self._some_requests(packed.root, is_a_burst, adapt)
        if self.has_environments and (file := some_requirements(self._dice)):
            fields = {"requirements": file, "reads_build_logs": True}
            requests = [each._replace(spec=each.spec._replace(**fields)) for each in requests]
        ended = yield from self._see_through(packed, requests)
        while request := self._follow_up(ended):
            ended = yield from self._see_through(packed, [request])
        self._submissions_left -= 1

    def _see_through(self, packed: Packed, requests: list[JobRequest]) -> Operation[list[Job]]:
        """Submit the jobs, trying until they are accepted, and return them once they have ended."""
        # A first try without an upload counts on the Store to have the snapshot, as a rerun does.
        uploads = self._dice.random() < 0.6
        watches = None
        while watches is None:
            with suppress(GpubusError):
                if uploads:
                    yield from upload(self._core, packed, lambda done, total: None)
                uploads = True
                requests = yield from self._with_newest_data(requests)
                watches = yield from operations.submit(self._core, requests)
        for watch in watches:
            self._ids.append(watch.job_id)
            self.on_accepted(watch.job_id)
        ended = yield from operations.wait(self._core, watches)
        self.ended += ended
        return ended
