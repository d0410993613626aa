"""The kinds of job that host health has evidence about. evidence.py says what a kind is."""

from collections import OrderedDict
from collections.abc import Hashable

from gpubus.messages.jobs import Job
from gpubus.services.scheduler.health.evidence import (
    Case,
    Kind,
    kind_key,
)

MAX_KINDS = 2000
FORGET_S = 3600.0  # A case is dropped when its spot could have been tried for so long, and was not.


class Kinds:
    """Finds a job's kind, and forgets old evidence. Others only read the public dicts."""

    def __init__(self) -> None:
        self.troubled: dict[Hashable, Kind] = {}  # Those that have cases.
        self.suspicious: dict[Hashable, Kind] = {}  # Those that have suspects.
        self._kinds: OrderedDict[Hashable, Kind] = OrderedDict()  # The latest used comes last.

    def of(self, job: Job) -> Kind:
        key = kind_key(job)
        kind = self._kinds.pop(key, None) or self.troubled.get(key) or Kind(key, job)
        self._kinds[key] = kind
        if len(self._kinds) > MAX_KINDS:
            _, oldest = self._kinds.popitem(last=False)
            if not oldest.suspects:
                self.troubled.pop(oldest.key, None)
        return kind

    def add_suspect(self, kind: Kind, case: Case, now_s: float) -> None:
        case.suspected_s = now_s
        kind.suspects[case.spot] = case
        self.suspicious[kind.key] = kind

    def add_troubled(self, kind: Kind) -> None:
        self.troubled[kind.key] = kind

    def unlist_those_without_suspects(self) -> None:
        self.suspicious = {key: kind for key, kind in self.suspicious.items() if kind.suspects}

    def forget_host(self, name: str) -> None:
        for kind in self.troubled.values():
            for case in [case for case in kind.cases.values() if case.spot.host == name]:
                kind.drop(case, is_excused=False)

    def forget_old_cases(self, now_s: float) -> None:
        for kind in list(self.troubled.values()):
            for case in list(kind.cases.values()):
                if now_s > max(case.strikes[-1].at_s, case.trials.due_s) + FORGET_S:
                    kind.drop(case, is_excused=False)
            if not kind.cases and now_s > kind.last_failure_s + FORGET_S:
                del self.troubled[kind.key]
