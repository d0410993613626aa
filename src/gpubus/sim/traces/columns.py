"""Makes jobs of a table's rows: CSV of any common layout, and Slurm's sacct output."""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

from gpubus.home.texts import BadLine
from gpubus.sim.traces import cells
from gpubus.sim.traces.gpu_kinds import MemoryReader, SlurmGpus, models_in
from gpubus.sim.traces.headers import Header, header_of
from gpubus.sim.traces.tables import Table
from gpubus.sim.traces.trace import LeftOut, Trace, TraceJob

UNREADABLE_SHARE = 0.1  # With more than this, the file is at fault and not a few of its rows.
MOST_TITLES_NAMED = 8
_TEXT = ("user", "name", "id", "state", "tres", "asked_tres", "asked_model", "ran_on")
_INSTANTS = ("submit", "start", "end")
_NOT_ENDED = ("RUNNING", "PENDING", "SUSPENDED")


class _Unusable(Exception):
    """This row is a job that cannot be replayed. The message says why."""


class _Unreadable(Exception):
    """This row has a cell that makes no sense."""

    def __init__(self, title: str, text: str) -> None:
        self.title = title
        self.text = text


class _Kind(NamedTuple):
    """What a row says of its GPUs besides their number. The fields are as in a TraceJob."""

    share: float = 1.0
    min_gpu_memory_bytes: int = 0
    asked_models: tuple[str, ...] = ()
    ran_on: str = ""


def read_jobs(name: str, table: Table) -> Trace:
    """Return a table's jobs. A bad row is left out, but too many of them are an error."""
    left_out = LeftOut()
    rows = list(_job_rows(table, left_out))
    reader = _RowReader(table, rows)
    jobs = []
    unreadable = []
    for line, row in rows:
        try:
            jobs.append(reader.job(line, row))
        except _Unusable as why:
            left_out.add(str(why), line)
        except _Unreadable as cell:
            unreadable.append((line, cell.title, cell.text))
            left_out.add(f"has a value in {cell.title} that cannot be read", line)
    if len(unreadable) > max(UNREADABLE_SHARE * len(rows), 1) or (unreadable and not jobs):
        line, title, text = unreadable[0]
        raise BadLine(
            line,
            f"cannot read {text!r:.40} in {title} ({len(unreadable):,} such rows).\n"
            "Write numbers as 90, durations as 90s or 01:30:00, and dates as 2024-02-01 13:00:00.",
        )
    notices = _notices_of_gpu_columns(table.header)
    for meaning, first in reader.first_unreadable_line.items():
        title = table.header.columns[meaning].title
        subject = "an estimate" if meaning == "estimate" else f"a value in {title!r:.60}"
        notices.append(f"{subject} that cannot be read counts as none (first on line {first}).")
    if reader.has_rounded_gpus_up:
        notices.append("a number of GPUs such as 1.5 is rounded up.")
    notices += _notices_of_demands(table.header, jobs, reader.guessed_memory_unit())
    return Trace.of(name, jobs, left_out, *notices)


def _notices_of_gpu_columns(header: Header) -> list[str]:
    """Say where the numbers of GPUs come from, if the header leaves any doubt."""
    notices = []
    columns = header.columns
    source = columns.get("gpus") or columns.get("tres")
    if source is None:
        notices.append(
            "no column gives GPUs, so each job takes one. Name one `gpus` to change that."
        )
    elif "parts" in columns:
        notices.append(f"a job's GPUs are its {source.title} times its {columns['parts'].title}.")
    if unread := header.unread_gpu_titles:
        listed = ", ".join(f"{title!r:.60}" for title in unread[:MOST_TITLES_NAMED])
        if len(unread) > MOST_TITLES_NAMED:
            listed += f" and {len(unread) - MOST_TITLES_NAMED} more"
        notice = f"columns that are not read: {listed}."
        if source and "parts" not in columns:
            notice += f" The numbers of GPUs come from {source.title}."
        notices.append(notice)
    return notices


def _notices_of_demands(header: Header, jobs: list[TraceJob], unit: str | None) -> list[str]:
    """Say how the columns of models and of memory are understood. Traces differ in that."""
    notices = []
    if (column := header.columns.get("asked_model")) and any(job.asked_models for job in jobs):
        notices.append(
            f"a job runs only on the model in its {column.title}. If that is merely where it "
            "happened to run, rename the column `ran_on`."
        )
    if unit:
        title = header.columns["gpu_memory"].title
        notices.append(f"{title} is read in {unit}. End its name in _gb or _mb to say which.")
    return notices


def _job_rows(table: Table, left_out: LeftOut) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Yield the rows that may be jobs, cut down to the cells of `header.columns`, in that order."""
    header = table.header
    seen = set()
    places = [(column.position, meaning in _TEXT) for meaning, column in header.columns.items()]
    submit = header.columns["submit"]
    id_column = header.columns.get("id")
    for line, row in table.rows:
        if not "".join(row).strip(" \t\xa0-=:") or (row[0].startswith("#") and len(row) == 1):
            continue  # A blank row, a rule or a comment.
        if len(row) > header.width and "".join(row[header.width :]).strip():
            left_out.add("has more fields than the header", line)
            continue
        row += [""] * (header.width - len(row))
        if row[submit.position].strip() == submit.title and not header_of(row).lacks():
            continue  # The header again, where two files were joined.
        kept = tuple(
            row[at].strip() if is_text else cells.cleaned(row[at]) for at, is_text in places
        )
        if header.is_slurms and id_column:
            if "." in row[id_column.position]:
                continue  # A step is part of its job, and no job itself.
            if kept in seen:
                left_out.add("repeats an earlier row", line)
                continue
            seen.add(kept)
        yield line, kept


class _RowReader:
    """Makes a job of each row. A column gets its reader when one of its cells is first needed."""

    def __init__(self, table: Table, rows: list[tuple[int, tuple[str, ...]]]) -> None:
        self._columns = table.header.columns
        self._slurm = table.header.is_slurms
        self._places = {meaning: place for place, meaning in enumerate(self._columns)}
        self._readers: dict[str, cells.Reader] = {}
        self._rows = rows
        self._delimiter = table.delimiter
        self.first_unreadable_line: dict[str, int] = {}  # By the meaning of an optional column.
        self.has_rounded_gpus_up = False

    def guessed_memory_unit(self) -> str | None:
        read = self._readers.get("gpu_memory")
        return read.guessed_unit if isinstance(read, MemoryReader) else None

    def _new_reader(self, meaning: str) -> cells.Reader:
        column = self._columns[meaning]
        delimiter = self._delimiter
        # Instants are judged together: a start may show which way round a submit's date is.
        related = _INSTANTS if meaning in _INSTANTS else (meaning,)
        places = [self._places[each] for each in related if each in self._places]
        if meaning == "submit" and "duration" in self._places:
            places = places[:1]  # The others may never be needed, and may be in any state.
        given = [(line, row[place]) for line, row in self._rows for place in places if row[place]]
        if meaning in ("gpus", "parts", "share", "thousandths"):
            read = cells.number_reader(column, given, delimiter)
        elif meaning == "gpu_memory":
            read = MemoryReader(column, given, delimiter)
        elif meaning in _INSTANTS:
            read = cells.instant_reader(column, given, delimiter)
        else:
            read = cells.duration_reader(column, given, delimiter, slurm=self._slurm)
        self._readers[meaning] = read
        return read

    def job(self, line: int, row: tuple[str, ...]) -> TraceJob:
        submit_s = self._value(row, "submit")
        if submit_s is None:
            raise _Unusable("has no submit time")
        if self._slurm and self._text(row, "state").upper() in _NOT_ENDED:
            raise _Unusable("had not ended")
        estimate_s = self._optional_value(line, row, "estimate")
        duration_s = self._duration_s(row)
        gpus = self._gpus(row)
        kind = self._kind(line, row)
        return TraceJob(
            submit_s=submit_s,
            duration_s=duration_s,
            gpus=gpus,
            estimate_s=estimate_s if estimate_s and estimate_s > 0 else None,
            user=self._text(row, "user") or "trace",
            name=self._text(row, "name") or self._text(row, "id"),
            id=self._text(row, "id"),
            line=line,
            share=kind.share,
            min_gpu_memory_bytes=kind.min_gpu_memory_bytes,
            asked_models=kind.asked_models,
            ran_on=kind.ran_on,
        )

    def _duration_s(self, row: tuple[str, ...]) -> float:
        if self._slurm and "start" in self._columns and not self._text(row, "start"):
            raise _Unusable("never started")
        if (duration_s := self._value(row, "duration")) is not None:
            return duration_s
        if not {"start", "end"} <= self._columns.keys():
            raise _Unusable("has no run time")
        start_s, end_s = self._value(row, "start"), self._value(row, "end")
        if start_s is None or end_s is None:
            raise _Unusable("never started" if start_s is None else "had not ended")
        return round(end_s - start_s, 6)

    def _gpus(self, row: tuple[str, ...]) -> int:
        if "gpus" in self._columns:
            gpus = self._value(row, "gpus")
            if gpus is None:
                raise _Unusable("does not say how many GPUs")
            self.has_rounded_gpus_up |= gpus > 1 and gpus != ceil(gpus)
            return ceil(gpus) * self._parts(row)
        if "tres" not in self._columns:
            return 1
        tres = self._text(row, "tres")
        if tres.endswith("+"):
            raise _Unusable("has its resources cut short; save it with sacct --parsable2")
        return SlurmGpus.listed_in(tres).number

    def _kind(self, line: int, row: tuple[str, ...]) -> _Kind:
        memory_bytes = ceil(self._optional_value(line, row, "gpu_memory") or 0)
        asked = models_in(self._text(row, "asked_model"))
        ran_on = models_in(self._text(row, "ran_on").replace(" + ", "|"))  # As in jobs.csv.
        if "tres" in self._columns:  # Slurm's allocation is no demand, though its request is.
            given = SlurmGpus.listed_in(self._text(row, "tres"))
            wanted = SlurmGpus.listed_in(self._text(row, "asked_tres"))
            memory_bytes = memory_bytes or wanted.memory_bytes or given.memory_bytes
            asked = asked or wanted.models
            ran_on = ran_on or given.models
        return _Kind(
            share=self._share(line, row),
            min_gpu_memory_bytes=memory_bytes,
            asked_models=asked,
            ran_on=ran_on[0] if len(ran_on) == 1 else "",
        )

    def _share(self, line: int, row: tuple[str, ...]) -> float:
        """Return the part of each GPU that the job asks for. A 0 means that none is given."""
        for meaning, whole in (("share", 1), ("thousandths", 1000)):
            if part := self._optional_value(line, row, meaning):
                if 0 < part <= whole:
                    return part / whole
                self.first_unreadable_line.setdefault(meaning, line)
        gpus = self._value(row, "gpus")
        return gpus if gpus and 0 < gpus < 1 else 1.0

    def _parts(self, row: tuple[str, ...]) -> int:
        """Return how many workers or nodes the job has, where its GPUs are given for each."""
        if "parts" not in self._columns:
            return 1
        title = self._columns["parts"].title
        parts = self._value(row, "parts")
        if parts is None:
            raise _Unusable(f"has no {title}")
        if parts < 0 or parts != int(parts):
            raise _Unreadable(title, self._text(row, "parts"))
        return int(parts)

    def _text(self, row: tuple[str, ...], meaning: str) -> str:
        return row[self._places[meaning]] if meaning in self._places else ""

    def _optional_value(self, line: int, row: tuple[str, ...], meaning: str) -> float | None:
        """Do as `_value` does, for a cell without which the job can still be replayed."""
        try:
            return self._value(row, meaning)
        except _Unreadable:
            self.first_unreadable_line.setdefault(meaning, line)
            return None

    def _value(self, row: tuple[str, ...], meaning: str) -> float | None:
        """Return the number in a row's cell, or None if it is empty or there is no such column."""
        if not (text := self._text(row, meaning)):
            return None
        read = self._readers.get(meaning) or self._new_reader(meaning)
        try:
            return read(text)
        except (ValueError, ArithmeticError):
            raise _Unreadable(self._columns[meaning].title, text) from None
