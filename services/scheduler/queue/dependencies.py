"""Which jobs wait for which. Jobs that wait for the same ones, as a sweep's do, share a gate."""

from collections import deque
from collections.abc import Collection, Iterable

from gpubus.messages.jobs import Job
from gpubus.messages.specs import JobSpec, Ranges

KEPT_GATES = 100  # Gates that wait for nothing more are kept for sweeps that are still coming in.
_LOOKUPS_PER_TEST = 10  # Testing an id against a range takes as long as looking up so many.
_ENDINGS = {
    "failed": "failed",
    "cancelled": "was cancelled",
    "lost": "was lost",
    "unknown": "has been pruned, so how it ended is not known",
}


class Gate:
    """What the jobs with one `--after` and `--after-any` wait behind."""

    def __init__(self, spec: JobSpec, pending: set[int]) -> None:
        self.after = spec.after
        self.after_any = spec.after_any
        self.pending = pending  # The ids of the jobs that have yet to end.
        self.waiting: dict[int, Job] = {}
        self.doom: str | None = None  # Why the gate will never open.

    def hear_of(self, ended: Job) -> None:
        self.pending.discard(ended.id)
        must_succeed = any(low <= ended.id <= high for low, high in self.after)
        # A lost job may be running still, so it releases nobody.
        if not self.doom and ended.state in (_ENDINGS if must_succeed else ("lost",)):
            self.doom = (
                f"never started: job {ended.id}, which it waited for, {_ENDINGS[ended.state]}"
            )


class Dependencies:
    """All the gates, and which of them each unfinished job holds shut."""

    def __init__(self, unfinished: Collection[int]) -> None:
        self._unfinished = unfinished
        self._gates: dict[tuple[Ranges, Ranges], Gate] = {}
        self._gates_on: dict[int, list[Gate]] = {}
        self._decided: deque[Gate] = deque()

    def gate_of(self, spec: JobSpec, finished: Iterable[Job] = ()) -> Gate:
        """Return the spec's gate.

        `finished` are the awaited jobs that have ended already. They are read only for a new gate.
        """
        if gate := self._gates.get((spec.after, spec.after_any)):
            return gate
        gate = Gate(spec, ids_among(spec.after + spec.after_any, self._unfinished))
        self._gates[spec.after, spec.after_any] = gate
        for job in finished:
            gate.hear_of(job)
        for job_id in gate.pending:
            self._gates_on.setdefault(job_id, []).append(gate)
        if not gate.pending:
            self._retire(gate)
        return gate

    def on_end(self, job: Job) -> list[Gate]:
        """Return the gates that the job's end has opened or doomed."""
        decided = []
        for gate in self._gates_on.pop(job.id, ()):
            was_doomed = gate.doom
            gate.hear_of(job)
            if not was_doomed and (gate.doom or not gate.pending):
                decided.append(gate)
            if not gate.pending:
                self._retire(gate)
        return decided

    def _retire(self, gate: Gate) -> None:
        self._decided.append(gate)
        if len(self._decided) > KEPT_GATES:
            oldest = self._decided.popleft()
            del self._gates[oldest.after, oldest.after_any]


def ids_among(ranges: Ranges, ids: Collection[int]) -> set[int]:
    """Return those of `ids` that are in the ranges, by going through whichever is quicker."""
    lookups = sum(max(high - low + 1, 0) for low, high in ranges)
    if lookups < len(ids) * len(ranges) * _LOOKUPS_PER_TEST:
        return {n for low, high in ranges for n in range(low, high + 1) if n in ids}
    return {n for n in ids if any(low <= n <= high for low, high in ranges)}
