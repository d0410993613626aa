"""Matches the GPUs of a scan with those that a host has been offering.

A lease names its GPUs by index, and NVML's indexes shift when a GPU drops out or a MIG slice is
made. A faulty GPU also cannot say what it is. So each scan is read in the light of the last one.
"""

from collections.abc import Sequence
from itertools import count
from math import isclose

from gpubus.messages.hosts import Gpu
from gpubus.services.host.gpus.nvml import Sample, ScannedGpu

_MISSING = "is no longer listed by the driver; if it was taken out, run `gpubus restart`"
STEADY_WITHIN_BYTES = 64 * 2**20  # A smaller change in a GPU's figures does not make it another.
STEADY_SPEED_WITHIN = 0.1  # The same for its speed, as a share. Boost clocks can shift.


def recognized(cards: Sequence[ScannedGpu], known: Sequence[Gpu]) -> list[ScannedGpu]:
    """Return the scanned GPUs, with whatever they no longer report filled in from `known`."""
    by_uuid = {gpu.uuid: gpu for gpu in known if gpu.uuid}
    listed = {card.gpu.uuid for card in cards if card.gpu.uuid}
    by_index = {gpu.index: gpu for gpu in known if not gpu.mig and gpu.uuid not in listed}
    completed = []
    for card in cards:
        before = by_uuid.get(card.gpu.uuid) if card.gpu.uuid else by_index.get(card.gpu.index)
        if before:
            gpu = _completed(card, before)
            card = card._replace(gpu=gpu, parent_uuid=card.parent_uuid or gpu.uuid)
        completed.append(card)
    return completed


def _completed(card: ScannedGpu, before: Gpu) -> Gpu:
    """Return the GPU's description, kept the same as `before` unless it has really changed."""
    now = card.gpu
    if card.sample.fault:
        return before._replace(index=now.index, by_uuid=False)
    gpu = now._replace(
        uuid=now.uuid or before.uuid,
        model=now.model or before.model,
        rated_speed=_steady_speed(now.rated_speed, before.rated_speed),
    )
    change_bytes = max(
        abs((now.memory_bytes or 0) - (before.memory_bytes or 0)),
        abs(now.driver_bytes - before.driver_bytes),
    )
    if now.memory_bytes is None or change_bytes < STEADY_WITHIN_BYTES:
        return gpu._replace(memory_bytes=before.memory_bytes, driver_bytes=before.driver_bytes)
    return gpu


def _steady_speed(now: float | None, before: float | None) -> float | None:
    if now is None or (before is not None and isclose(now, before, rel_tol=STEADY_SPEED_WITHIN)):
        return before
    return now


def missing(cards: Sequence[ScannedGpu], known: Sequence[Gpu]) -> list[ScannedGpu]:
    """Return a faulty `ScannedGpu` for each known GPU that has gone with no other in its place.

    The driver drops a dead GPU from its list altogether when it is loaded again.
    """
    listed = {card.parent_uuid for card in cards}
    known_uuids = {gpu.uuid for gpu in known}
    if all(card.gpu.uuid not in known_uuids for card in cards):  # This is another machine.
        return []
    gone = [gpu for gpu in known if gpu.uuid and not gpu.mig and gpu.uuid not in listed]
    refilled = {card.parent for card in cards if card.gpu.uuid not in known_uuids}
    sample = Sample(fault=_MISSING)
    return [
        ScannedGpu(gpu=gpu, sample=sample, parent=gpu.index, access="unreachable", is_missing=True)
        for gpu in gone
        if gpu.index not in refilled
    ]


def numbered(cards: Sequence[ScannedGpu], kept: Sequence[Gpu]) -> list[int]:
    """Return an index for each GPU: its own among `kept`, or else NVML's if that is free."""
    kept_indexes = {gpu.uuid: gpu.index for gpu in kept if gpu.uuid}
    taken = {kept_indexes[uuid] for card in cards if (uuid := card.gpu.uuid) in kept_indexes}
    highest = max((gpu.index for gpu in (*kept, *(card.gpu for card in cards))), default=0)
    spare_indexes = count(highest + 1)
    indexes = []
    for card in cards:
        if card.gpu.uuid in kept_indexes:
            index = kept_indexes[card.gpu.uuid]
        else:
            index = next(spare_indexes) if card.gpu.index in taken else card.gpu.index
        taken.add(index)
        indexes.append(index)
    return indexes
