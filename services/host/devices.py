"""The GPUs that a host offers, real or emulated, and its machine-wide hold on the real ones."""

import contextlib
import errno
import os
import socket
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from gpubus.home.files import read_record, write_record
from gpubus.home.settings import HostSettings
from gpubus.messages.hosts import Gpu, GpuUse
from gpubus.model.errors import GpubusError
from gpubus.model.units import counted, format_size
from gpubus.services.host import nvml
from gpubus.services.host.closing import peer_of
from gpubus.services.host.leases import GpusSampled
from gpubus.services.host.outsiders import Bounds
from gpubus.services.host.survey import Survey, Tenants
from gpubus.services.host.workshop.environments import account_name

FALLBACK_GPUS = 2


class _Taken(GpubusError):
    """Another cluster holds the GPU."""


class _Remembered(NamedTuple):
    gpus: tuple[Gpu, ...]


class Devices:
    def __init__(
        self, settings: HostSettings, folder: Path, *, has_jobs: bool, may_emulate: bool = True
    ) -> None:
        self._fallback = FALLBACK_GPUS if may_emulate else 0
        self.notice: str | None = None
        self.gpus: tuple[Gpu, ...] = ()
        self._cards: list[nvml.Card] = []
        self._locks: list[socket.socket] = []
        self._out_of_order: tuple[GpuUse, ...] = ()
        count, memory_bytes = settings.emulate_gpus
        if not count:
            self._find_real_ones(settings, folder / "gpus.json", has_jobs)
        self.real = bool(self._cards)
        bounds = Bounds(settings.outsider_memory, settings.outsider_utilization)
        self._surveys = {card.gpu.index: Survey(card.gpu.index, bounds) for card in self._cards}
        self.gpus = self.gpus or tuple(
            Gpu.emulated_as(settings.name, index, memory_bytes)
            for index in range(count or self._fallback)
        )

    def _find_real_ones(self, settings: HostSettings, memory: Path, has_jobs: bool) -> None:
        """A host that has had real GPUs stays up without them, and never swaps in emulated ones."""
        known = read_record(memory, _Remembered).gpus if memory.exists() else ()
        visible = settings.visible_gpus
        try:
            cards = nvml.discover(
                os.environ.get("CUDA_VISIBLE_DEVICES") if visible is None else visible
            )
            self._locks = [_lock(card.gpu) for card in cards]
        except (nvml.NoGpus, GpubusError) as error:
            why = str(error).partition("\n")[0].removesuffix(".")
            if known and (has_jobs or not isinstance(error, _Taken)):
                self.gpus = known
                self._out_of_order = tuple(
                    GpuUse(g.index, blocked=f"is unavailable: {why}") for g in known
                )
                self.notice = (
                    f"{why}, so jobs wait for the GPUs of {settings.name}.\n"
                    "Mend that and run `gpubus restart`, or use `gpubus up --emulate-gpus 2`."
                )
            elif isinstance(error, nvml.NoGpus) and not self._fallback:
                self.notice = (
                    f"{why}, so {settings.name} takes only jobs with --gpus 0.\n"
                    "To offer GPUs that compute on the CPU: gpubus up --emulate-gpus 2"
                )
            elif isinstance(error, nvml.NoGpus):
                self.notice = (
                    f"{why}, so {settings.name} offers {counted(FALLBACK_GPUS, 'emulated GPU')}: "
                    "their jobs compute on the CPU."
                )
            else:
                raise
            return
        self._cards, self.gpus = cards, tuple(card.gpu for card in cards)
        if self.gpus != known:
            write_record(memory, _Remembered(self.gpus))

    def in_words(self) -> str:
        kinds = Counter((gpu.model or "unnamed", gpu.memory_bytes) for gpu in self.gpus)
        parts = [
            f"{number} x {model}" + (f" ({format_size(size)})" if size else "")
            for (model, size), number in kinds.items()
        ]
        return (
            f"with {counted(len(self.gpus), 'GPU')}: {', '.join(parts)}" if parts else "with no GPU"
        )

    def sample(self, shared: Collection[int]) -> dict[int, nvml.Sample]:
        """May block for as long as the driver likes."""
        for lock in self._locks:  # Those who asked who holds it have their answer.
            with contextlib.suppress(BlockingIOError):
                lock.accept()[0].close()
        return {
            gpu.index: nvml.sample(handle, by_process=gpu.index in shared)
            for gpu, handle, _ in self._cards
        }

    def judge(self, samples: Mapping[int, nvml.Sample], tenants: Tenants) -> GpusSampled:
        judged = [self._surveys[index].judge(sample, tenants) for index, sample in samples.items()]
        return GpusSampled(
            self._out_of_order or tuple(use for use, _ in judged),
            tuple(footprint for _, footprints in judged for footprint in footprints),
        )


def _lock(gpu: Gpu) -> socket.socket:
    """An abstract socket needs no shared folder, dies with its process, and names its holder."""
    address = f"\0gpubus-gpu-{gpu.uuid or gpu.index}"
    lock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        lock.bind(address)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        raise _Taken(
            f"GPU {gpu.index} is already offered by another gpubus cluster{_holder(address)}.\n"
            "To use that cluster, have its admin run `gpubus invite --user NAME`, and join it.\n"
            "Or give each cluster its own cards with CUDA_VISIBLE_DEVICES, or use --emulate-gpus."
        ) from None
    lock.listen()
    return lock


def _holder(address: str) -> str:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        if probe.connect_ex(address):
            return ""
        pid, uid = peer_of(probe)
    return f", run by {account_name(uid)} (its host is pid {pid})"
