"""The GPUs that a host offers, real or emulated, and its machine-wide hold on the real ones."""

import contextlib
import errno
import os
import pwd
import socket
import struct
from collections.abc import Collection, Mapping

from gpubus.home.settings import HostSettings
from gpubus.messages.hosts import Gpu, GpuUse
from gpubus.model.errors import GpubusError
from gpubus.model.units import counted
from gpubus.services.host import nvml
from gpubus.services.host.outsiders import Bounds, why_blocked

FALLBACK_GPUS = 2


class Devices:
    def __init__(self, settings: HostSettings) -> None:
        self.notice: str | None = None
        self._bounds = Bounds(settings.outsider_memory, settings.outsider_utilization)
        self._cards: list[nvml.Card] = []
        count, memory_bytes = settings.emulate_gpus
        if not count:
            visible = settings.visible_gpus
            try:
                self._cards = nvml.discover(
                    os.environ.get("CUDA_VISIBLE_DEVICES") if visible is None else visible
                )
            except nvml.NoGpus as why:
                count = FALLBACK_GPUS
                self.notice = (
                    f"{why}, so {settings.name} offers {counted(count, 'emulated GPU')}: "
                    "their jobs compute on the CPU."
                )
        self._locks = [_lock(card.gpu) for card in self._cards]
        self.real = bool(self._cards)
        self.gpus = tuple(card.gpu for card in self._cards) or tuple(
            Gpu(index, f"EMU-{settings.name}-{index}", "emulated", memory_bytes, emulated=True)
            for index in range(count)
        )

    def sample(self) -> dict[int, nvml.Sample]:
        """May block for as long as the driver likes."""
        for lock in self._locks:  # Those who asked who holds it have their answer.
            with contextlib.suppress(BlockingIOError):
                lock.accept()[0].close()
        return {card.gpu.index: nvml.sample(card.handle) for card in self._cards}

    def judge(
        self, samples: Mapping[int, nvml.Sample], keepers: Mapping[int, Collection[int]]
    ) -> tuple[GpuUse, ...]:
        """`keepers` has an entry for each GPU that a job holds or lately held."""
        return tuple(
            GpuUse(
                index,
                sample.used_bytes,
                sample.utilization,
                why_blocked(sample, self._bounds, keepers.get(index)),
            )
            for index, sample in samples.items()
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
        raise GpubusError(
            f"GPU {gpu.index} is already offered by another gpubus cluster{_holder(address)}.\n"
            "Submit to that cluster, from its account and with its GPUBUS_HOME, or stop it.\n"
            "Or give each cluster its own cards with CUDA_VISIBLE_DEVICES, or use --emulate-gpus."
        ) from None
    lock.listen()
    return lock


def _holder(address: str) -> str:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        if probe.connect_ex(address):
            return ""
        peer = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    pid, uid, _ = struct.unpack("iII", peer)
    try:
        user = pwd.getpwuid(uid).pw_name
    except KeyError:
        user = str(uid)
    return f", run by {user} (its host is pid {pid})"
