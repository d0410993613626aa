"""What happened in a run, gathered from its events. Every statistic is drawn from this."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from gpubus.model.events import Event
from gpubus.model.overruns import OVERRUN, OVERRUN_SEEN

Places = tuple[tuple[str, tuple[int, ...]], ...]  # Each host, with the GPUs there.


class Attempt(NamedTuple):
    """Where and when a job ran, before it went back in the queue."""

    places: Places
    share: float
    started_s: float
    ended_s: float


@dataclass(slots=True)
class JobStory:
    """One job's course through a run.

    Times are seconds into the run. Where a client measured a job, its figures replace the
    scheduler's.
    """

    id: int
    client: str
    name: str
    gpus: int
    queued_s: float
    submitted_s: float
    unit: int | None = None  # Its number among its client's jobs, which two runs agree on.
    earlier: tuple[Attempt, ...] = ()  # The fields below are of the last attempt.
    places: Places = ()
    share: float = 1.0  # Of each of those GPUs.
    granted_s: float | None = None
    started_s: float | None = None
    ended_s: float | None = None  # When its GPUs were free.
    state: str | None = None
    jct_s: float | None = None  # Job completion time: from its submission to its end.
    budget_s: float | None = None
    compute_s: float | None = None
    startup_s: float | None = None

    @property
    def completed(self) -> bool:
        return self.state == "succeeded" and self.jct_s is not None

    @property
    def wait_s(self) -> float | None:
        """Return all the time that the job waited, before its attempts and between them."""
        if self.started_s is None:
            return None
        ran_s = sum(attempt.ended_s - attempt.started_s for attempt in self.earlier)
        return max(self.started_s - self.submitted_s - ran_s, 0)

    @property
    def finished_s(self) -> float | None:
        return None if self.jct_s is None else self.submitted_s + self.jct_s


class Steps:
    """A level that changes at instants. A change undone within one instant never happened."""

    def __init__(self) -> None:
        self.points: list[tuple[float, float]] = [(0.0, 0)]

    def set(self, t: float, level: float) -> None:
        """Set the level from time `t` on, or replace the last point if `t` is not after it."""
        if t <= self.points[-1][0]:
            t = self.points.pop()[0]
        if not self.points or level != self.points[-1][1]:
            self.points.append((t, level))

    def peak(self) -> float:
        return max(level for _, level in self.points)

    def means(self, end_s: float, bins: int) -> list[float]:
        """Return the level's time average in each of `bins` equal parts of the run."""
        width_s = end_s / bins
        means = [0.0] * bins
        ends = [*(t for t, _ in self.points[1:]), end_s]
        for (start_s, level), until_s in zip(self.points, ends, strict=True):
            if level and width_s and start_s < end_s:
                for index in range(int(start_s / width_s), min(int(until_s / width_s) + 1, bins)):
                    overlap_s = min(until_s, (index + 1) * width_s) - max(start_s, index * width_s)
                    means[index] += level * max(overlap_s, 0) / width_s
        return means


class History:
    """A run, built up event by event. The method `_on_NAME` handles the events called NAME."""

    def __init__(self) -> None:
        self.about: Event = {}  # The fields of run_started and run_ended.
        self.end_s = 0.0
        self.jobs: dict[int, JobStory] = {}
        self.unanswered: dict[tuple[str, int], float] = {}  # Sent, and not known to be queued.
        # "received" counts the results that clients got. "wrong" counts those of them whose send
        # was not logged, or was logged with a later time.
        self.stamps: Counter[str] = Counter()
        self.clients: set[str] = set()
        self.hosts: dict[str, list[int]] = {}  # Each with its GPUs.
        self.models: dict[tuple[str, int], str] = {}  # By host and GPU, where the model is known.
        self.leases = 0
        self.queue = Steps()
        self.live_hosts = Steps()
        self.traffic: dict[int, list[Event]] = defaultdict(list)
        self.routed: dict[str, list[Event]] = defaultdict(list)
        self.overruns: Counter[str] = Counter()
        self._waiting: set[int] = set()
        self._live: set[str] = set()
        self._handlers: dict[str, Callable[[Event], None]] = {
            name.removeprefix("_on_"): getattr(self, name)
            for name in dir(self)
            if name.startswith("_on_")
        }

    def add(self, event: Event) -> None:
        """Take the next event in order of time. One that no statistic needs is skipped."""
        name = event["event"]
        self.end_s = max(self.end_s, event["t"])
        if handler := self._handlers.get(name):
            handler(event)
        elif name in (OVERRUN, OVERRUN_SEEN):
            self.overruns[name] += 1

    def model_of(self, host: str, gpu: int) -> str:
        """Return a GPU's model, or the empty string if the run does not name it."""
        return self.models.get((host, gpu), "")

    def is_mixed(self) -> bool:
        """Return whether the hosts have more than one model of GPU between them."""
        models = {self.model_of(host, gpu) for host, gpus in self.hosts.items() for gpu in gpus}
        return len(models) > 1

    def _on_run_started(self, event: Event) -> None:
        self.about |= event
        self.hosts |= {name: list(range(n)) for name, n in event.get("slots", {}).items()}
        for host, models in event.get("models", {}).items():
            self.models |= {(host, gpu): str(model) for gpu, model in enumerate(models)}
        self.clients.update(event.get("clients", ()))

    def _on_run_ended(self, event: Event) -> None:
        self.about |= event

    def _on_host_up(self, event: Event) -> None:
        self.hosts[event["host"]] = list(event["gpus"])
        for gpu, model in zip(event["gpus"], event.get("models", ()), strict=False):
            self.models[event["host"], gpu] = str(model)
        self._live.add(event["host"])
        self.live_hosts.set(event["t"], len(self._live))

    def _on_host_silent(self, event: Event) -> None:
        self._live.discard(event["host"])
        self.live_hosts.set(event["t"], len(self._live))

    def _on_stopped(self, event: Event) -> None:
        if event["node"] == "scheduler":
            self._live.clear()
            self.live_hosts.set(event["t"], 0)

    def _on_job_queued(self, event: Event) -> None:
        self.jobs[event["job"]] = JobStory(
            id=event["job"],
            client=event["user"],
            name=event["name"],
            gpus=event["gpus"],
            queued_s=event["t"],
            submitted_s=event["t"],
        )
        self.clients.add(event["user"])
        self._set_waiting(event, True)

    def _on_lease_granted(self, event: Event) -> None:
        job = self.jobs[event["job"]]
        job.places += ((event["host"], tuple(event["gpus"])),)
        job.granted_s = job.started_s = event["t"]
        job.share = event.get("share", 1.0)
        self.leases += 1
        self._set_waiting(event, False)

    def _on_job_requeued(self, event: Event) -> None:
        job = self.jobs[event["job"]]
        if ran_s := event.get("ran_s"):
            job.earlier += (Attempt(job.places, job.share, event["t"] - ran_s, event["t"]),)
        job.places = ()
        job.granted_s = job.started_s = job.ended_s = None
        self._set_waiting(event, True)

    def _on_job_ended(self, event: Event) -> None:
        job = self.jobs[event["job"]]
        wait_s = event["wait_s"]
        job.state = event["state"]
        job.ended_s = job.queued_s + event["jct_s"]
        job.started_s = None if wait_s is None else job.queued_s + wait_s
        if job.unit is None:  # No client is measuring this job.
            job.jct_s = event["jct_s"]
        self._set_waiting(event, False)

    def _set_waiting(self, event: Event, waiting: bool) -> None:
        if waiting:
            self._waiting.add(event["job"])
        else:
            self._waiting.discard(event["job"])
        self.queue.set(event["t"], len(self._waiting))

    def _on_job_done(self, event: Event) -> None:
        """Take the host's word for an end that the scheduler may not hear before the run stops."""
        if (job := self.jobs.get(event["job"])) and job.state is None:
            job.ended_s = event["t"]

    def _on_task_sent(self, event: Event) -> None:
        self.unanswered[event["node"], event["unit"]] = event["t"]

    def _on_job_submitted(self, event: Event) -> None:
        sent_s = self.unanswered.pop((event["node"], event["unit"]), None)
        if sent_s is not None and (job := self.jobs.get(event["job"])):
            job.unit = event["unit"]
            job.submitted_s = sent_s
            job.jct_s = None  # The client gives its own, when it receives the result.

    def _on_task_recv(self, event: Event) -> None:
        job = self.jobs[event["job"]]
        self.stamps["received"] += 1
        is_wrong = job.unit is None or job.submitted_s > event["t"]
        self.stamps["wrong"] += 1 if is_wrong else 0
        job.unit = event["unit"]
        job.jct_s = event["jct_s"]
        job.budget_s = event.get("training_budget_s")
        job.compute_s = event.get("compute_s")
        job.startup_s = event.get("startup_s")

    def _on_traffic(self, event: Event) -> None:
        self.traffic[event["vlan"]].append(event)

    def _on_routed(self, event: Event) -> None:
        self.routed[event["node"]].append(event)
