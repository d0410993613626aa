"""Works out what each column of a trace holds, from its title."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

# For each meaning that a column can have, the names that give it, the most trusted first.
NAMES = {
    "submit": "submit submittime submitted submittedat submittedtime submission submissiontime"
    " submitdate arrival arrivaltime creationtime created createdat timestamp",
    "start": "start starttime started startedat scheduledtime",
    "end": "end endtime ended finish finishtime finished finishedat deletiontime",
    "duration": "elapsedraw duration runtime run elapsed elapsedtime executiontime",
    "gpus": "gpus gpu gpunum numgpus numgpu ngpus ngpu gpucount numberofgpus gpusrequested"
    " totalgpus gputotal gpunumber gpunums nbgpus nrgpus allocgpus allocatedgpus gpusallocated"
    " gpualloc gpurequest gpurequests gpusrequest gpurequested requestedgpus requestedgpu"
    " requestgpus reqgpus reqgpu gpureq gpusreq",
    "tres": "alloctres reqtres allocgres reqgres",
    "asked_tres": "reqtres reqgres",
    "share": "gpushare gpufraction",
    "thousandths": "gpumilli",
    "asked_model": "gpuspec requestedgputype requestedgpumodel reqgputype requiredgputype"
    " gpuconstraint gputype gpumodel gpuname gpukind cardtype cardmodel acceleratortype",
    "ran_on": "ranon measuredon",
    "gpu_memory": "mingpumemory mingpumem gpumemory gpumem gpuram vram requestedgpumemory"
    " gpumemoryrequest gpumemrequest reqgpumem memorypergpu peakgpumemory maxgpumemory",
    "estimate": "timelimitraw estimate timelimit requestedtime estimatedduration",
    "user": "user username userid client owner",
    "name": "jobname name",
    "id": "jobid id jobidraw job",
    "state": "state status",
}
# These names count the GPUs of one part of a job. With each, the names that count its parts.
_WORKERS = "workernum workers numworkers nworkers workercount"
_NODES = "nodenum nodes numnodes nnodes nodecount"
_PARTS = {
    "gpurequest": _WORKERS,  # As in Alibaba's traces. With no such column, a job is one worker.
    "gpusperworker": _WORKERS,
    "gpuperworker": _WORKERS,
    "gpuspernode": _NODES,
    "gpupernode": _NODES,
}
_TIMES = ("submit", "start", "end", "duration", "estimate")
_NAMES_OF_TIMES = {name for meaning in _TIMES for name in NAMES[meaning].split()}
_UNITS_S = {
    **dict.fromkeys(("ms", "millis", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 1.0),
    **dict.fromkeys(("min", "mins", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hours"), 3600.0),
    **dict.fromkeys(("d", "days"), 86400.0),
}
_UNITS_BYTES = {
    **dict.fromkeys(("b", "bytes"), 1),
    **dict.fromkeys(("m", "mb", "mib"), 2**20),
    **dict.fromkeys(("g", "gb", "gib"), 2**30),
}
# Only sacct prints columns of these names.
_SLURMS = {"alloctres", "reqtres", "allocgres", "reqgres", "jobidraw", "elapsedraw", "alloccpus"}


class Column(NamedTuple):
    position: int
    title: str
    unit_s: float | None  # Where its name gives one, as in `duration (min)`.
    unit_bytes: int | None = None  # The same, as in `gpu_memory_gb`.


class Header(NamedTuple):
    """What a table's titles say about its columns."""

    columns: dict[str, Column]  # By meaning.
    width: int
    is_slurms: bool
    unread_gpu_titles: tuple[str, ...]  # Of the columns that speak of GPUs and have no meaning.

    def lacks(self) -> str | None:
        """Return what a replay needs and no column gives, in words, or None."""
        if "submit" not in self.columns:
            return "submit times"
        if "duration" not in self.columns and not {"start", "end"} <= self.columns.keys():
            return "durations"
        return None


def header_of(titles: Sequence[str]) -> Header:
    by_name: dict[str, Column] = {}
    for position, title in enumerate(titles):
        name, unit_s = _name_and_unit(title)
        name, unit_bytes = _name_and_size_unit(name)
        by_name.setdefault(name, Column(position, title.strip(), unit_s, unit_bytes))
    columns = {
        meaning: by_name[name]
        for meaning, names in NAMES.items()
        for name in reversed(names.split())
        if name in by_name
    }
    columns |= _gpus_by_part(by_name, columns)
    if {"model", "jct_s", "client"} <= by_name.keys():  # Elsewhere, a model is a neural network.
        columns.setdefault("ran_on", by_name["model"])
    is_slurms = bool(_SLURMS & by_name.keys()) or {"JobID", "Submit"} <= {*map(str.strip, titles)}
    read = {column.position for column in columns.values()}
    unread_gpu_titles = tuple(
        title.strip()
        for position, title in enumerate(titles)
        if position not in read and "gpu" in unicodedata.normalize("NFKC", title).lower()
    )
    return Header(
        columns=columns, width=len(titles), is_slurms=is_slurms, unread_gpu_titles=unread_gpu_titles
    )


def _name_and_unit(title: str) -> tuple[str, float | None]:
    """Return a title as NAMES spells it, and the seconds in its unit if it gives one."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", unicodedata.normalize("NFKC", title))
    words = [word for word in re.findall(r"[a-z0-9]+", spaced.lower()) if word != "in"]
    if len(words) < 2 or words[-1] not in _UNITS_S:
        name = "".join(words)
        return name, 60.0 if name == "timelimitraw" else None
    name = "".join(words[:-1])
    if name in _NAMES_OF_TIMES:
        return name, 60.0 if name == "timelimitraw" else _UNITS_S[words[-1]]
    # Only a time has a unit: `GPU(s)` is a plural, and `gpu_hours` is no count of GPUs.
    return name if "(s)" in spaced.lower() else "_".join(words), None


def _name_and_size_unit(name: str) -> tuple[str, int | None]:
    """Take the unit off a name of GPU memory, and return it as its number of bytes."""
    for unit, unit_bytes in _UNITS_BYTES.items():
        if name.endswith(unit) and name.removesuffix(unit) in NAMES["gpu_memory"].split():
            return name.removesuffix(unit), unit_bytes
    return name, None


def _gpus_by_part(by_name: dict[str, Column], columns: dict[str, Column]) -> dict[str, Column]:
    """Return the columns whose product is a job's GPUs, unless another one has the total."""
    for name, names_of_parts in _PARTS.items():
        parts = [by_name[each] for each in names_of_parts.split() if each in by_name]
        if name in by_name and parts:
            has_no_total = "gpus" not in columns and "tres" not in columns
            if has_no_total or columns.get("gpus") == by_name[name]:
                return {"gpus": by_name[name], "parts": parts[0]}
    return {}
