"""The GPUs that a host offers, real or emulated, as they come, fail and recover.

A host looks at its machine again every second, and every look may change the offer. A faulty GPU
stays in the offer, blocked, so that `gpubus hosts` shows it and its jobs wait for it. A host that
has had real GPUs never swaps in emulated ones, so that no training moves quietly to the CPU.
"""

import contextlib
import os
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from gpubus.home.files import read_record, write_record
from gpubus.home.settings import HostSettings
from gpubus.messages.hosts import Gpu
from gpubus.messages.records import Record
from gpubus.model.emulated_gpus import EmulatedGpu, as_offered
from gpubus.model.errors import GpubusError
from gpubus.model.units import counted, format_size
from gpubus.services.host.gpus import container_pids, numbering, visibility
from gpubus.services.host.gpus.attribution import GpuAttribution, HostJobs
from gpubus.services.host.gpus.locks import GpuLocks
from gpubus.services.host.gpus.nvml import Request, Sample, Scan, ScannedGpu
from gpubus.services.host.gpus.nvml_process import NvmlProcess
from gpubus.services.host.gpus.outsiders import OutsiderLimits, why_unusable
from gpubus.services.host.gpus.visibility import Selection
from gpubus.services.host.records import GpusSampled

FALLBACK_GPUS = 2
_FILE_NAME = "gpus.json"
ANSWER_WITHIN_S = 5.0  # The GPUs are blocked once the driver has been silent for this long.
FIRST_ANSWER_WITHIN_S = 15.0  # A host that knows no GPU yet waits longer, as it would offer none.
LONGEST_NOTICE = 2000  # In characters. A service's presence file has room for little more.
BROKEN_DRIVER_ADVICE = (
    "Check that nvidia-smi does; after a driver upgrade, reboot.\n"
    "To go on without real GPUs: gpubus up --emulate-gpus 2"
)
_TAKEN_ADVICE = (
    "To use that cluster, have its admin run `gpubus invite --user NAME`, and join it.\n"
    "Or give each cluster its own cards with CUDA_VISIBLE_DEVICES, or use --emulate-gpus."
)


class _StoredGpus(Record, frozen=True, kw_only=True):
    """A host's `gpus.json`."""

    gpus: tuple[Gpu, ...]
    visible: str | None = None  # The host's `visible_gpus` setting, or its CUDA_VISIBLE_DEVICES.
    selection: Selection | None = None  # What `visible` named when every GPU could be counted.


class Devices:
    """The host's offer of GPUs, which each `look` brings up to date.

    `has_jobs` says that the ledger has leases, which name GPUs by their indexes. `may_emulate` lets
    a host that finds no driver at its start offer emulated GPUs.
    """

    def __init__(
        self,
        settings: HostSettings,
        folder: Path,
        nvml_process: NvmlProcess,
        *,
        has_jobs: bool,
        may_emulate: bool = True,
    ) -> None:
        self.gpus: tuple[Gpu, ...] = ()
        self.notice: str | None = None  # What whoever starts the host should be told.
        self._settings = settings
        self._nvml_process = nvml_process
        self._has_jobs = has_jobs
        self._may_emulate = may_emulate
        self._visible = settings.visible_gpus
        if self._visible is None:
            self._visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._path = folder / _FILE_NAME
        self._stored = _StoredGpus(gpus=())
        self._locks = GpuLocks()
        self._samples: dict[int, Sample] = {}  # By index, for each real GPU.
        self._attributions: dict[int, GpuAttribution] = {}
        self._selection: Selection | None = None
        self._most_open_cards = 0  # The most physical GPUs that any one scan could open.
        self._by_uuid = False  # Whether jobs must be given their GPUs by UUID, and not by index.
        self._has_looked = False
        self.wants_real_gpus = not settings.emulate_gpus
        if not self.wants_real_gpus:
            self.gpus = as_offered(settings.name, settings.emulate_gpus)
        elif self._path.exists():
            self._stored = read_record(self._path, _StoredGpus)

    @property
    def real(self) -> bool:
        """Whether the GPUs on offer are real ones, working or not."""
        return bool(self._samples)

    def close(self) -> None:
        self._nvml_process.close()

    async def look(self, shared: Collection[int] = ()) -> None:
        """Bring `gpus`, their samples and `notice` up to date.

        `shared` are the GPUs on which each process's utilization is wanted. The first look raises
        GpubusError if the host should not start at all.
        """
        if not self.wants_real_gpus:
            return
        known = self._known()
        request = Request(
            shared=tuple(gpu.uuid for gpu in known if gpu.uuid and gpu.index in shared),
            measured=tuple(gpu.uuid for gpu in known if gpu.uuid and gpu.memory_bytes),
        )
        patience_s = ANSWER_WITHIN_S if known or self._has_looked else FIRST_ANSWER_WITHIN_S
        scan = await self._nvml_process.scan(request, patience_s)
        self._locks.dismiss_callers()
        cards = numbering.recognized(scan.cards, known)
        if chosen := self._choose(cards):
            self._offer(chosen, cards)
        elif cards:
            why = f"CUDA_VISIBLE_DEVICES={self._visible!r} hides every GPU"
            self._offer_without_real_gpus(Scan(trouble="absent", why=why))
        else:
            self._offer_without_real_gpus(scan)
        self._has_looked = True

    def attribute(self, jobs: HostJobs) -> GpusSampled:
        """Return what the last look showed each job, and each outsider, to be doing."""
        results = [
            self._attribution_of(gpu.index).attribute(
                self._samples[gpu.index], jobs, gpu.driver_bytes
            )
            for gpu in self.gpus
            if gpu.index in self._samples
        ]
        return GpusSampled(
            use=tuple(use for use, _ in results),
            footprints=tuple(footprint for _, footprints in results for footprint in footprints),
        )

    def in_words(self) -> str:
        if not self.gpus:
            return "with no GPU"
        return f"with {counted(len(self.gpus), 'GPU')}: {models_in_words(self.gpus)}"

    def _known(self) -> tuple[Gpu, ...]:
        """Return the real GPUs that are on offer, or else those that an earlier daemon stored."""
        return self.gpus if self.real else self._stored.gpus

    def _attribution_of(self, index: int) -> GpuAttribution:
        if index not in self._attributions:
            settings = self._settings
            self._attributions[index] = GpuAttribution(
                index,
                OutsiderLimits(settings.outsider_memory, settings.outsider_utilization),
                context_bytes=settings.cuda_context,
                in_container=container_pids.in_container(),
            )
        return self._attributions[index]

    def _choose(self, cards: list[ScannedGpu]) -> list[ScannedGpu]:
        """Return the GPUs that are this host's, with those that have gone missing.

        When a GPU drops out, CUDA's numbers move on to GPUs that may be somebody else's. The host
        then stays with the GPUs that its numbers named before.
        """
        if not cards:
            return []
        if self._visible is None:
            return cards + numbering.missing(cards, self._known())
        missing = []
        if self._stored.visible == self._visible:
            self._selection = self._selection or self._stored.selection
            missing = numbering.missing(cards, self._known())
        open_cards = len({card.parent for card in cards if card.access == "open"})
        self._most_open_cards = max(self._most_open_cards, open_cards)
        has_dropped_out = (
            open_cards < self._most_open_cards
            or any(card.access == "unreachable" for card in cards)
            or bool(missing)
        )
        if not has_dropped_out:
            self._selection = visibility.resolve(self._visible, cards)
        selection = self._selection or visibility.resolve(self._visible, cards)
        return visibility.select(selection, cards) + missing

    def _offer(self, chosen: list[ScannedGpu], all_cards: list[ScannedGpu]) -> None:
        """Number and lock the chosen GPUs, and make them the host's offer."""
        # Leases name GPUs by index, so indexes hold for as long as there may be a lease.
        # A missing GPU also keeps its index, which NVML has given to the next one.
        has_missing = any(card.is_missing for card in chosen)
        keeps_indexes = self._has_looked or self._has_jobs or has_missing
        indexes = numbering.numbered(chosen, kept=self._known() if keeps_indexes else ())
        is_renumbered = any(
            index != card.gpu.index for index, card in zip(indexes, chosen, strict=True)
        )
        # This is never undone, so a GPU that keeps failing and recovering changes the offer once.
        self._by_uuid |= is_renumbered or not visibility.cuda_counts_as_nvml(all_cards)
        offered = {
            index: card._replace(gpu=card.gpu._replace(index=index, by_uuid=self._by_uuid))
            for index, card in sorted(zip(indexes, chosen, strict=True), key=lambda pair: pair[0])
        }
        taken = self._lock([card.gpu for card in offered.values() if card.access == "open"])
        self.gpus = tuple(card.gpu for card in offered.values())
        self._samples = {
            index: _sample_of(card, taken.get(index)) for index, card in offered.items()
        }
        self.notice = self._notice_of_faults([card for card in all_cards if card not in chosen])
        # A missing GPU is forgotten at the next start, since it may have been taken out.
        self._store([card.gpu for card in offered.values() if not card.is_missing])

    def _lock(self, gpus: list[Gpu]) -> dict[int, str]:
        """Return why each GPU that another cluster holds is blocked, or refuse to start."""
        taken = self._locks.lock_only(gpus)
        must_serve = self._has_looked or (self._has_jobs and self._stored.gpus)
        if taken and not must_serve:
            index = min(taken)
            raise GpubusError(f"GPU {index} {taken[index]}.\n{_TAKEN_ADVICE}")
        return taken

    def _store(self, gpus: list[Gpu]) -> None:
        record = _StoredGpus(gpus=tuple(gpus), visible=self._visible, selection=self._selection)
        if record != self._stored:
            with contextlib.suppress(OSError):  # On a full disk, the next look tries again.
                write_record(self._path, record)
                self._stored = record

    def _notice_of_faults(self, others: list[ScannedGpu]) -> str | None:
        """Return a notice of the faults of the host's GPUs, and of the machine's `others`."""
        name = self._settings.name
        lines = [
            f"on {name}, GPU {index} {why}."
            for index, sample in self._samples.items()
            if (why := why_unusable(sample))
        ]
        if lines:
            lines.append("A GPU in that state gets no job. `gpubus doctor` there says what to do.")
        lines += [
            f"GPU {card.parent}, which {name} does not offer, {card.sample.fault}."
            for card in others
            if card.is_broken()
        ]
        return "\n".join(lines)[:LONGEST_NOTICE] or None

    def _offer_without_real_gpus(self, scan: Scan) -> None:
        """Settle what to offer while no real GPU can be seen."""
        name = self._settings.name
        why = scan.why[:LONGEST_NOTICE]
        if known := self._known():
            self.gpus = known
            self._samples = {gpu.index: Sample(fault=f"is unavailable: {why}") for gpu in known}
            self.notice = (
                f"{why}, so jobs wait for the GPUs of {name}.\n"
                "They start once that is mended. To go on without: gpubus up --emulate-gpus 2"
            )
            return
        if not self._has_looked and scan.trouble == "broken":
            raise GpubusError(f"{why}.\n{BROKEN_DRIVER_ADVICE}")
        if not self._has_looked and scan.trouble == "absent" and self._may_emulate:
            self.gpus = as_offered(name, [EmulatedGpu()] * FALLBACK_GPUS)
        if self.gpus:
            self.notice = (
                f"{why}, so {name} offers {counted(len(self.gpus), 'emulated GPU')}: "
                "their jobs compute on the CPU."
            )
        else:
            self.notice = (
                f"{why}, so {name} takes only jobs with --gpus 0 until it finds a GPU.\n"
                "To offer GPUs that compute on the CPU: gpubus up --emulate-gpus 2"
            )


def _sample_of(card: ScannedGpu, why_taken: str | None) -> Sample:
    """Return the GPU's sample, or one with the host's own reason not to hand the GPU out."""
    if card.sample.fault:
        return card.sample
    if why_taken:
        return Sample(fault=why_taken)
    if card.gpu.by_uuid and not card.gpu.uuid:
        return Sample(fault="has no UUID, and CUDA may give its index to another card")
    return card.sample


def remembered_gpus(folder: Path) -> tuple[Gpu, ...]:
    """Return the real GPUs that the host with that folder last saw."""
    path = folder / _FILE_NAME
    return read_record(path, _StoredGpus).gpus if path.exists() else ()


def models_in_words(gpus: Sequence[Gpu]) -> str:
    """Return a phrase such as "2 x NVIDIA L4 (22.5 GiB), 1 x Tesla T4 (15 GiB)"."""
    kinds = Counter((gpu.model_in_words() or "unnamed", gpu.memory_bytes) for gpu in gpus)
    return ", ".join(
        f"{number} x {model}" + (f" ({format_size(size_bytes)})" if size_bytes else "")
        for (model, size_bytes), number in kinds.items()
    )
