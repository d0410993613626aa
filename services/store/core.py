"""The Store's core. Whatever it acknowledges is in the same batch's commit."""

from collections.abc import Sequence

from gpubus.messages.data import FindDataSet, ListDataSets, NameDataSet, RemoveDataSet
from gpubus.messages.files import Prune, PutLog
from gpubus.messages.frames import Frame, ReadLog
from gpubus.messages.job_keys import RequestChecked
from gpubus.model import job_requests
from gpubus.model.ages import STEADY_CLOCK, Ages
from gpubus.model.effects import Effects, answer
from gpubus.model.ownership import refusal_for
from gpubus.services.store.changes import Quotas, Shelf
from gpubus.services.store.cleanup import Cleaner
from gpubus.services.store.data_sets import DataSets
from gpubus.services.store.logs import LogCopies
from gpubus.services.store.snapshots import Snapshots


class StoreCore:
    def __init__(
        self, quotas: Quotas, shelf: Shelf, now_s: float, ages: Ages = STEADY_CLOCK
    ) -> None:
        self._cleaner = Cleaner(quotas, shelf, now_s, ages)
        self._snapshots = Snapshots(quotas, shelf, self._cleaner)
        self._data_sets = DataSets(shelf, self._cleaner)
        self._logs = LogCopies(quotas.log_bytes, shelf)

    def step(self, events: Sequence[object], now_s: float) -> Effects:
        effects = Effects()
        frames = [event for event in events if isinstance(event, Frame)]
        for frame in frames:
            effects += self._on_frame(frame, now_s)
        effects += self._snapshots.end_batch(now_s)
        cleaned = self._cleaner.end_batch([f for f in frames if f.role == "scheduler"], now_s)
        self._data_sets.end_batch(now_s)
        self._logs.end_batch()
        effects += cleaned
        return effects

    def unanswered_prunes(self) -> list[Frame]:
        return self._cleaner.unanswered_prunes()

    def _on_frame(self, frame: Frame, now_s: float) -> Effects:
        match frame.body:
            case PutLog() as put:
                return self._logs.put(frame, put, now_s)
            case ReadLog() if frame.role == "job":
                return job_requests.have_checked(frame)
            case RequestChecked() as checked:
                return job_requests.on_checked(checked, lambda each: self._on_frame(each, now_s))
            case ReadLog() as request:
                return self._logs.read(frame, request)
            case FindDataSet() | ListDataSets() | NameDataSet() | RemoveDataSet():
                return self._data_sets.on_request(frame, now_s)
            case Prune() as prune:
                if refusal := refusal_for(frame, prune.user, "that history", "prune it"):
                    return answer(frame, refusal)
                return self._cleaner.prune(frame, prune, now_s)
        return self._snapshots.on_request(frame, now_s)
