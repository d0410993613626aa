"""Keeps each job's peak memory, warns a job that passes its `--memory`, and picks whom to stop.

A job that passes its `--memory` runs on while there is plenty. When memory runs short, the host
stops the job that is furthest past its `--memory`. It never stops any other job for memory.

A job can take all that is left between two samples, and then the kernel chooses. It kills the
process with the most points, which are the process's size plus its **OOM score** in thousandths of
all the memory. So each job gets the score at which its largest process has these points:

    a margin  +  the largest allowance of any job here  +  (what the job uses - its allowance)

The kernel then also takes the job that is furthest past its allowance, and takes a job before a
service, which has no score. The middle term keeps scores from being negative, which would need
privilege. It is as small as it can be, so that a large process outside gpubus still goes first.

A job's **allowance** is its `--memory`. A job that gave none is allowed most of what it last used.
It therefore goes before any job that keeps its word, and after one that is well past its word.
"""

from math import inf

from gpubus.messages.outcomes import Outcome, Usage
from gpubus.model.effects import Effects, warning
from gpubus.model.gpu_sizes import as_option, suggested_bytes
from gpubus.model.units import format_size
from gpubus.services.host.lease_table import LeaseTable
from gpubus.services.host.records import (
    AmendJob,
    JobMemory,
    LeaseRecord,
    MemoryRoom,
    MemorySampled,
    SetOomScore,
    StartJob,
    StopJob,
)

MARGIN_SCORE = 100
HIGHEST_SCORE = 1000
LEAST_SCORE_CHANGE = 5
UNRESERVED_ALLOWANCE = 0.9  # The part of its last size that a job with no --memory is allowed.
UNRESERVED_BLAME = 0.1  # With this part of all memory, such a job is to blame if it is killed.
# The kernel's record of a job's peak is never less than the size of the keeper that started it.
LEAST_OVERUSE_BYTES = 32 * 2**20
PEAK_GROWTH_TO_SAVE = 1.25  # A peak is written to the ledger when it has grown by this factor.
SAVE_AFTER_S = 5.0  # A younger job's peak is not worth a commit.
DYING_S = 10.0  # How long after its grace a stopped job is still expected to free its memory.
_STOPPED = "stopped because its host ran short of memory"
_KILLED = "killed by the kernel because its host ran out of memory"


class MemoryMonitor:
    """Follows the running jobs' memory.

    The host offers its jobs `offered_bytes` in all. A stopped job gets at most `longest_grace_s`.
    """

    def __init__(self, leases: LeaseTable, offered_bytes: int, longest_grace_s: float) -> None:
        self._leases = leases
        self._offered_bytes = offered_bytes
        self._longest_grace_s = longest_grace_s
        self._total_bytes = 0  # Until this is known, no job gets a score.
        self._room: MemoryRoom | None = None  # None once a job's end has outdated it.
        self._sizes: dict[int, JobMemory] = {}  # By lease number, as are the next two.
        self._peaks = {number: lease.peak_memory_bytes for number, lease in leases.running.items()}
        self._scores: dict[int, int] = {}
        self._largest_allowance_bytes = 0
        self._victim: int | None = None
        self._victim_until_s = -inf

    def usage_with_memory(self, lease: LeaseRecord, usage: Usage | None) -> Usage | None:
        """Return the usage of a running job's GPUs, with the job's peak memory added."""
        return _with_peak(usage, lease, self._peaks.get(lease.number, 0))

    def on_room(self, room: MemoryRoom) -> None:
        self._room = room
        self._total_bytes = room.total_bytes

    def on_sample(self, sample: MemorySampled, now_s: float, may_save: bool) -> Effects:
        """Take in one workshop's sample. `may_save` is False while the disk is full."""
        effects = Effects()
        for size in sample.jobs:
            if lease := self._leases.running.get(size.number):
                self._sizes[size.number] = size
                effects += self._track_peak(lease, size.used_bytes, now_s, may_save)
        allowances = map(self._allowance_bytes, self._leases.running.values())
        self._largest_allowance_bytes = max(allowances, default=0)
        effects.act += self._changed_scores()
        if self._is_short() and now_s >= self._victim_until_s:
            effects += self._stop_the_furthest_over(now_s, may_save)
        return effects

    def with_scores(self, actions: list[object]) -> list[object]:
        """Return the actions with a score in each `StartJob`, and any scores that those change."""
        if not self._total_bytes:
            return actions
        scored: list[object] = []
        for action in actions:
            if isinstance(action, StartJob):
                lease = action.lease
                if lease.memory_bytes > self._largest_allowance_bytes:
                    self._largest_allowance_bytes = lease.memory_bytes
                    scored += self._changed_scores(only_known=True)
                self._scores[lease.number] = self._score(lease)
                scored.append(action._replace(oom_score=self._scores[lease.number]))
            else:
                scored.append(action)
        return scored

    def on_exit(self, lease: LeaseRecord, outcome: Outcome, gpu_usage: Usage | None) -> Outcome:
        """Forget the job. Return its outcome with its usage, and the reason if memory ended it."""
        if self._sizes.pop(lease.number, None):
            self._room = None
        if lease.number == self._victim:
            self._victim_until_s = -inf
        self._scores.pop(lease.number, None)
        reported_bytes = outcome.usage.peak_memory_bytes if outcome.usage else None
        peak_bytes = max(self._peaks.pop(lease.number, 0), reported_bytes or 0)
        usage = _with_peak(gpu_usage, lease, peak_bytes)
        # A job can end by itself before the stop reaches it. Its success then stands.
        if lease.verdict and lease.verdict.took_too_much_memory and not outcome.is_success():
            detail = f"{_STOPPED}, and {_overuse_and_advice(lease, peak_bytes)}"
            outcome = outcome._replace(detail=detail, took_too_much_memory=True)
        elif outcome.oom_kill and outcome.cause == "exited":
            outcome = self._after_a_kill(lease, outcome, peak_bytes)
        return outcome._replace(usage=usage, oom_kill=None)

    def _track_peak(
        self, lease: LeaseRecord, used_bytes: int, now_s: float, may_save: bool
    ) -> Effects:
        effects = Effects()
        old_peak_bytes = self._peaks.get(lease.number, 0)
        peak_bytes = max(old_peak_bytes, used_bytes)
        self._peaks[lease.number] = peak_bytes
        has_just_passed = _is_over(lease, peak_bytes) and not _is_over(lease, old_peak_bytes)
        if has_just_passed:
            fact = _overuse(lease, peak_bytes)
            notice = f"warning: {fact}; it is stopped if its host runs short of memory"
            effects.act.append(AmendJob(lease=lease, notice=notice))
            effects.notes.append(warning("job_warned", job=lease.job_id, reason=fact))
        job = self._leases.started.get(lease.number)
        has_lasted = job is not None and now_s - job.started_s >= SAVE_AFTER_S
        has_grown = peak_bytes > lease.peak_memory_bytes * PEAK_GROWTH_TO_SAVE
        if may_save and (has_just_passed or (has_lasted and has_grown)):
            effects.persist.append(self._leases.on_peak_memory(lease.number, peak_bytes))
        return effects

    def _is_short(self) -> bool:
        """Return whether the machine is nearly full, or the jobs have nearly all that it offers."""
        if self._room is None:
            return False
        used_bytes = sum(size.used_bytes for size in self._sizes.values())
        offer = MemoryRoom(self._offered_bytes, available_bytes=self._offered_bytes - used_bytes)
        return self._room.is_short() or (self._offered_bytes > 0 and offer.is_short())

    def _stop_the_furthest_over(self, now_s: float, may_save: bool) -> Effects:
        running = self._leases.running
        excess_bytes = {
            number: size.used_bytes - running[number].memory_bytes
            for number, size in self._sizes.items()
            if _is_over(running[number], size.used_bytes) and not running[number].verdict
        }
        if not excess_bytes:
            return Effects()
        number = max(excess_bytes, key=excess_bytes.__getitem__)
        detail = f"{_STOPPED}, and {_overuse_and_advice(running[number], self._peaks[number])}"
        self._leases.on_peak_memory(number, self._peaks[number])
        lease = self._leases.on_overuse(number, detail, self._longest_grace_s, of_ram=True)
        self._victim = number
        self._victim_until_s = now_s + lease.grace_s + DYING_S
        return Effects(
            persist=[lease] if may_save else [],
            act=[AmendJob(lease=lease, notice=detail), StopJob(lease=lease)],
            notes=[warning("job_stopped", job=lease.job_id, reason=detail)],
        )

    def _after_a_kill(self, lease: LeaseRecord, outcome: Outcome, peak_bytes: int) -> Outcome:
        """Return the outcome of a job that failed just as the kernel killed for memory."""
        used = f"it used {format_size(peak_bytes)}"
        if _is_over(lease, peak_bytes):
            detail = f"{_KILLED}, and {_overuse_and_advice(lease, peak_bytes)}"
            is_to_blame = True
        elif outcome.oom_kill == "nearby":
            return outcome
        elif lease.memory_bytes:
            reserved = format_size(lease.memory_bytes)
            detail = (
                f"{_KILLED}, although {used} of the {reserved} that it reserved: "
                "see what else uses memory there, and run it again"
            )
            is_to_blame = False
        else:
            detail = f"{_KILLED}; {used}, and had reserved none: {_advice(peak_bytes)}"
            is_to_blame = peak_bytes > UNRESERVED_BLAME * self._total_bytes
        return outcome._replace(cause="fault", detail=detail, took_too_much_memory=is_to_blame)

    def _allowance_bytes(self, lease: LeaseRecord) -> int:
        size = self._sizes.get(lease.number)
        return lease.memory_bytes or (int(size.used_bytes * UNRESERVED_ALLOWANCE) if size else 0)

    def _score(self, lease: LeaseRecord) -> int:
        lead_bytes = self._largest_allowance_bytes - self._allowance_bytes(lease)
        if size := self._sizes.get(lease.number):  # The kernel weighs one process at a time.
            lead_bytes += max(size.used_bytes - size.largest_process_bytes, 0)
        return min(MARGIN_SCORE + 1000 * max(lead_bytes, 0) // self._total_bytes, HIGHEST_SCORE)

    def _changed_scores(self, only_known: bool = False) -> list[object]:
        """Return an action for each job whose score is out of date.

        `only_known` leaves out the jobs that have no score yet, whose workshops may not have them.
        """
        actions: list[object] = []
        for number, lease in self._leases.running.items():
            if self._total_bytes and (number in self._scores or not only_known):
                score = self._score(lease)
                if abs(score - self._scores.get(number, 0)) >= LEAST_SCORE_CHANGE:
                    self._scores[number] = score
                    actions.append(SetOomScore(lease=lease, oom_score=score))
        return actions


def _is_over(lease: LeaseRecord, size_bytes: int) -> bool:
    return lease.memory_bytes > 0 and size_bytes > max(lease.memory_bytes, LEAST_OVERUSE_BYTES)


def _with_peak(usage: Usage | None, lease: LeaseRecord, peak_bytes: int) -> Usage | None:
    if not peak_bytes:
        return usage
    if usage is None:
        usage = Usage()
    text = usage.warning
    if _is_over(lease, peak_bytes):
        own_text = _overuse_and_advice(lease, peak_bytes)
        text = f"{text}; {own_text}" if text else own_text
    return usage._replace(peak_memory_bytes=peak_bytes, warning=text)


def _overuse(lease: LeaseRecord, peak_bytes: int) -> str:
    reserved = format_size(lease.memory_bytes)
    return f"it used {format_size(peak_bytes)} of memory, over the {reserved} that it reserved"


def _advice(peak_bytes: int) -> str:
    return f"ask for {as_option(suggested_bytes(peak_bytes), '--memory')} or more, or use less"


def _overuse_and_advice(lease: LeaseRecord, peak_bytes: int) -> str:
    return f"{_overuse(lease, peak_bytes)}: {_advice(peak_bytes)}"
