"""Decides which counter in a job's log is the job's own, and so gives its pace and its total.

A log has many counters: bars for downloads and for loading data, a loop over epochs, a loop over
batches inside that, and validation in between. Two runs of one command must choose alike, or their
paces would be in different units. The choice is made in four steps:

1. Lines that are plainly about other work, by their title or their unit, are passed over.
2. Of two nested bars, the inner one counts if it runs once for each step of the outer one. If it
   runs less often it is a validation, and the outer one counts.
3. The job's main work is the counter that has run for longest, preferring any that shows signs of
   training.
4. Of the counters that run alongside that one, the finest gives the pace, and the one with the most
   time left gives the total. A count of epochs gives it only if no other counter can.

This module touches no disk and no clock.
"""

import re
from collections.abc import Iterable

from gpubus.messages.outcomes import Metrics
from gpubus.messages.records import Record
from gpubus.model.log_numbers import Count, Place, is_a_quality, place_in
from gpubus.services.host.workshop.progress.counters import CounterKey, Epoch, LogCounter
from gpubus.services.host.workshop.progress.pace import Estimates

MOST_COUNTERS = 12
LONGEST_TITLE_CHARS = 20
SAME_TOTAL_SHARE = 0.05  # Epochs may differ in length by this much, as when batches are bucketed.

_OTHER_WORK = re.compile(
    r"\b(?:val|valid|validat[a-z]+|eval|evaluat[a-z]+|test|testing|sanity|predict[a-z]*"
    r"|(?:down|up|pre)?load(?:ing|ed)?|fetch[a-z]*|extract[a-z]*|resolving|reading|writing|scanning"
    r"|sav(?:e|ed|ing)|checkpoint|resum[a-z]+|restor[a-z]+|skip[a-z]*|cach(?:e|ing)|map|filter"
    r"|tokeni[sz][a-z]+|preprocess[a-z]*|preparing|converting|split|best)\b"
    r"(?![./]| ?[=:] ?[0-9]*\.[0-9]| (?:loss|acc))"  # Those are a file's name, or a metric.
)
_TRAINING = re.compile(r"train|epoch|\bstep|\biter|fine-?tun")
_STEP_UNIT = re.compile(r"it|iter[a-z]*|steps?|batch(?:es)?|epochs?|updates?")
_BYTE_UNIT = re.compile(r"[kmgt]?i?b|bytes?")
_WORD = re.compile(rf"[a-z]{{1,{LONGEST_TITLE_CHARS}}}")


class Saved(Record, frozen=True, kw_only=True):
    """The state of a LogProgress, from which the next workshop goes on."""

    counters: tuple[LogCounter, ...] = ()
    epoch: Epoch | None = None

    def is_sound(self) -> bool:
        counters = self.counters
        return len(counters) <= MOST_COUNTERS and all(each.pace.is_sound() for each in counters)


class LogProgress:
    """All the counters of one job's log."""

    def __init__(self, saved: Saved) -> None:
        self._counters = {counter.key: counter for counter in saved.counters}  # The latest last.
        self._epoch = saved.epoch  # The last that any line has named.

    def saved(self) -> Saved:
        return Saved(counters=tuple(self._counters.values()), epoch=self._epoch)

    # Reading.

    def on_gap(self, stream: str) -> None:
        """Take note that some of a stream's lines are skipped."""
        for key, counter in self._counters.items():
            if key.stream == stream:
                self._counters[key] = counter.after_gap()

    def on_lines(self, stream: str, lines: Iterable[str], age_s: float | None) -> None:
        """Take in a stream's next lines. The last was written at this age of the job, if known."""
        done_before = {key: counter.done for key, counter in self._counters.items()}
        for line in lines:
            if (place := place_in(line)) and not _is_other_work(place):
                self._on_place(stream, place)
        for key, counter in self._counters.items():
            if counter.done != done_before.get(key):
                pace = counter.pace.with_step(counter.done, age_s)
                self._counters[key] = counter._replace(pace=pace)

    def _on_place(self, stream: str, place: Place) -> None:
        if place.epoch:
            self._on_epoch(stream, place, place.epoch)
        if place.step is None:
            return
        key = self._key_of(stream, place, place.step)
        outer = self._outer_bar(key)
        epoch = self._epoch
        if outer and not (place.epoch and place.epoch.total):
            epoch = Epoch(number=outer.step, total=outer.key.total, first=0.0)
            names_epoch = False
        else:
            names_epoch = place.epoch is not None
        counter = self._take(key) or LogCounter.starting_at(key, place.step.value, epoch)
        self._counters[key] = counter.with_line(
            place.step.value, epoch, names_epoch=names_epoch
        )._replace(
            is_training=counter.is_training or _is_training(place),
            outer=outer.key if outer else None,
        )

    def _on_epoch(self, stream: str, place: Place, count: Count) -> None:
        """Remember the epoch, and count it too, for a job that prints nothing finer."""
        before = self._epoch or Epoch(number=count.value)
        first = 0.0 if count.value == 0 else before.first
        self._epoch = Epoch(number=count.value, total=count.total or before.total, first=first)
        is_summary = bool(place.metrics) and place.step is None  # The epoch is over, then.
        title = "summary" if is_summary else "heading"
        key = CounterKey(stream=stream, kind="epoch", title=title, total=count.total)
        epochs_done = count.value
        if count.total:
            epochs_done = max(count.value - first + (1 if is_summary else 0), 0)
        counter = self._take(key) or LogCounter.starting_at(key, epochs_done, epoch=None)
        counter = counter.with_line(epochs_done, epoch=None, names_epoch=False)
        self._counters[key] = counter._replace(is_training=True)

    def _key_of(self, stream: str, place: Place, count: Count) -> CounterKey:
        """Return the key of the counter that a line goes on with, or else a new key."""
        words = _WORD.findall(place.title) or [""]
        title = words[0] if place.kind == "bar" else words[-1]
        key = CounterKey(
            stream=stream, kind=place.kind, title=title, total=count.total, depth=place.depth
        )
        # A nested bar that stays on the screen is drawn for the last time at the top level.
        is_full = not key.depth and count.value == count.total
        if is_full and (nested := key._replace(depth=1)) in self._counters:
            return nested
        if key in self._counters:
            return key
        return next((known for known in self._counters if _differ_a_little(known, key)), key)

    def _outer_bar(self, inner: CounterKey) -> LogCounter | None:
        if not inner.depth:
            return None
        latest_first = reversed(self._counters.values())
        bars = (each for each in latest_first if each.key.kind == "bar" and not each.key.depth)
        return next(bars, None)

    def _take(self, key: CounterKey) -> LogCounter | None:
        """Remove a counter, to be put back as the latest. For a new one, make room."""
        if key not in self._counters and len(self._counters) >= MOST_COUNTERS:
            longest = max(self._counters.values(), key=_weight)
            del self._counters[next(known for known in self._counters if known != longest.key)]
        return self._counters.pop(key, None)

    # Concluding.

    def estimates(self) -> Estimates | None:
        """Return the job's pace, and its step and total if they are those of the whole job."""
        candidates = self._candidates()
        if not candidates:
            return None
        main = max(candidates, key=_weight)
        alongside = [each for each in candidates if _runs_alongside(each, main)]
        pace = max(alongside, key=_fineness).pace
        metrics = Metrics(
            steps_per_s=pace.steps_per_s(), first_step_s=pace.first_step_s(), is_from_log=True
        )
        last_s = max(each.pace.samples[-1].age_s for each in alongside)
        if any(each.pace.samples[0].age_s > last_s for each in candidates):
            return Estimates(metrics, pace)  # The job has gone on to other work.
        finer = [each for each in alongside if each.key.kind != "epoch"]
        return (
            _with_latest_end(metrics, finer)
            or _with_latest_end(metrics, alongside)
            or Estimates(metrics, pace)
        )

    def _candidates(self) -> list[LogCounter]:
        """Return the counters that have moved, with only one of each two nested bars."""
        passed_over = set()
        for inner in self._counters.values():
            if inner.outer and (outer := self._counters.get(inner.outer)):
                is_inner_loop = outer.done - outer.pace.first_step <= inner.laps + 1
                passed_over.add(outer.key if is_inner_loop else inner.key)
        moving = (each for each in self._counters.values() if each.pace.span_s())
        return [each for each in moving if each.key not in passed_over]


def _is_other_work(place: Place) -> bool:
    if _OTHER_WORK.search(place.title) or _BYTE_UNIT.fullmatch(place.unit):
        return True
    return bool(place.unit) and not _STEP_UNIT.fullmatch(place.unit) and not _is_training(place)


def _is_training(place: Place) -> bool:
    if place.kind in ("step", "iter") or _TRAINING.search(place.title):
        return True
    return any(map(is_a_quality, place.metrics))


def _differ_a_little(known: CounterKey, key: CounterKey) -> bool:
    if not known.total or not key.total or known._replace(total=key.total) != key:
        return False
    return abs(known.total - key.total) <= SAME_TOTAL_SHARE * known.total


def _weight(counter: LogCounter) -> tuple[bool, float]:
    return counter.is_training, counter.pace.span_s()


def _fineness(counter: LogCounter) -> tuple[bool, bool, bool, int, float]:
    kind = counter.key.kind
    return kind != "epoch", counter.is_training, kind == "bar", counter.key.depth, counter.done


def _runs_alongside(counter: LogCounter, main: LogCounter) -> bool:
    own, mains = counter.pace.samples, main.pace.samples
    overlaps = own[-1].age_s > mains[0].age_s and own[0].age_s < mains[-1].age_s
    return overlaps and counter.pace.span_s() >= main.pace.span_s() / 2


def _with_latest_end(metrics: Metrics, counters: list[LogCounter]) -> Estimates | None:
    with_totals = filter(None, (_with_total(metrics, counter) for counter in counters))
    return max(with_totals, key=lambda each: each.metrics.left_s or 0, default=None)


def _with_total(metrics: Metrics, counter: LogCounter) -> Estimates | None:
    """Add a counter's step, total and time left, if the counter stands for the whole job."""
    key = counter.key
    if key.title and not counter.is_training:  # A bar for something else, such as "Indexing".
        return None
    if key.depth > (1 if counter.outer else 0):  # Not all of the loops around it are known.
        return None
    if (whole := counter.of_whole_job()) is None:
        return None
    step, total = whole
    left_s = counter.pace.time_for_s(total - step)
    return Estimates(metrics._replace(step=step, total=total, left_s=left_s), counter.pace)
