"""What a column's name says that it holds."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

# For each meaning, the names that have it, the most trusted first.
NAMES = {
    "submit": "submit submittime submitted submittedat submittedtime submission submissiontime"
    " submitdate arrival arrivaltime creationtime created createdat timestamp",
    "start": "start starttime started startedat scheduledtime",
    "end": "end endtime ended finish finishtime finished finishedat deletiontime",
    "duration": "elapsedraw duration runtime run elapsed elapsedtime executiontime",
    "gpus": "gpus gpu gpunum numgpus numgpu ngpus ngpu gpucount numberofgpus gpusrequested",
    "tres": "alloctres reqtres allocgres reqgres",
    "share": "gpumilli",
    "estimate": "timelimitraw estimate timelimit requestedtime estimatedduration",
    "user": "user username userid client owner",
    "name": "jobname name",
    "id": "jobid id jobidraw job",
    "state": "state status",
}
_UNITS_S = {
    **dict.fromkeys(("ms", "millis", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 1.0),
    **dict.fromkeys(("min", "mins", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hours"), 3600.0),
    **dict.fromkeys(("d", "days"), 86400.0),
}
_SLURMS = {"alloctres", "reqtres", "allocgres", "reqgres", "jobidraw", "elapsedraw", "alloccpus"}


class Column(NamedTuple):
    position: int
    title: str
    unit_s: float | None  # Where its name gives one, as in `duration (min)`.


class Header(NamedTuple):
    columns: dict[str, Column]  # By meaning.
    width: int
    is_slurms: bool

    def lacks(self) -> str | None:
        if "submit" not in self.columns:
            return "submit times"
        if "duration" not in self.columns and not {"start", "end"} <= self.columns.keys():
            return "durations"
        return None


def header_of(titles: Sequence[str]) -> Header:
    by_name: dict[str, Column] = {}
    for position, title in enumerate(titles):
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", unicodedata.normalize("NFKC", title))
        words = re.findall(r"[a-z0-9]+", spaced.lower())
        unit_s = _UNITS_S.get(words[-1]) if len(words) > 1 else None
        name = "".join(word for word in (words[:-1] if unit_s else words) if word != "in")
        unit_s = 60.0 if name == "timelimitraw" else unit_s
        by_name.setdefault(name, Column(position, title.strip(), unit_s))
    columns = {
        meaning: by_name[name]
        for meaning, names in NAMES.items()
        for name in reversed(names.split())
        if name in by_name
    }
    is_slurms = bool(_SLURMS & by_name.keys()) or {"JobID", "Submit"} <= {*map(str.strip, titles)}
    return Header(columns, len(titles), is_slurms)
