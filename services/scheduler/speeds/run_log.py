"""Remembers the last few runs of each command and family, and what they show."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from gpubus.messages.jobs import Job
from gpubus.model.command_keys import CommandKeys
from gpubus.services.scheduler.journal.speed_records import CommandRuns, Run
from gpubus.services.scheduler.speeds.comparison import Comparison, compare
from gpubus.services.scheduler.speeds.general import GeneralSpeeds

RUNS_ON_A_MODEL = 6  # Few enough that the speeds follow a change to the code.
MOST_ENTRIES = 3000  # Of those with a comparison, and as many again of the others.


class Entry(NamedTuple):
    record: CommandRuns
    comparison: Comparison | None


class RunLog:
    """Keeps the entries by their keys, and keeps the general speeds' sums true to them.

    When it is full, it forgets the entry that has gone longest without a run. Entries with no
    comparison are counted apart, so that a large sweep cannot push out all that has been learnt.
    """

    def __init__(self, general: GeneralSpeeds) -> None:
        self._general = general
        self._compared: OrderedDict[bytes, Entry] = OrderedDict()
        self._others: OrderedDict[bytes, Entry] = OrderedDict()
        self._forgotten: list[bytes] = []

    def __iter__(self) -> Iterator[Entry]:
        return chain(self._compared.values(), self._others.values())

    def get(self, key: bytes) -> Entry | None:
        return self._compared.get(key) or self._others.get(key)

    def add_run(self, job: Job, keys: CommandKeys, run: Run) -> None:
        """Add a run to its command and its family, in the place of any older news of that run."""
        for key in keys:
            entry = self.get(key)
            record = entry.record if entry else _new_record(job, keys, key)
            is_varied = record.is_varied or record.first_command != keys.command
            self.put(record._replace(runs=_with_run(record.runs, run), is_varied=is_varied))

    def put(self, record: CommandRuns) -> None:
        self._remove(record.key)
        # A family of one command would only repeat that command's comparison.
        is_news = record.is_varied or not record.is_family()
        entry = Entry(record, compare(record) if is_news else None)
        entries = self._compared if entry.comparison else self._others
        entries[record.key] = entry
        if entry.comparison:
            self._general.add(entry.comparison)
        if len(entries) > MOST_ENTRIES:
            oldest = next(iter(entries))
            self._remove(oldest)
            self._forgotten.append(oldest)

    def take_forgotten(self) -> list[bytes]:
        """Return the keys that have been forgotten since the last call."""
        keys = [key for key in self._forgotten if not self.get(key)]
        self._forgotten.clear()
        return keys

    def _remove(self, key: bytes) -> None:
        entry = self._compared.pop(key, None) or self._others.pop(key, None)
        if entry and entry.comparison:
            self._general.remove(entry.comparison)


def _new_record(job: Job, keys: CommandKeys, key: bytes) -> CommandRuns:
    return CommandRuns(
        key=key,
        family=keys.family,
        first_command=keys.command,
        user=job.user,
        name=job.spec.name,
        gpus=job.spec.total_gpus(),
    )


def _with_run(runs: tuple[Run, ...], run: Run) -> tuple[Run, ...]:
    others = [each for each in runs if (each.job_id, each.attempt) != (run.job_id, run.attempt)]
    on_its_model = [each for each in others if each.model == run.model]
    if len(on_its_model) >= RUNS_ON_A_MODEL:
        others.remove(on_its_model[0])
    return (*others, run)
