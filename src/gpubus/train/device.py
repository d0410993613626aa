"""The device that a job was granted, and getting a batch onto it."""

import os
from collections.abc import Mapping
from typing import Any

import torch


def granted_device() -> torch.device:
    """CUDA when the slot is a real GPU, even if CUDA is broken: that must fail, not crawl."""
    return torch.device("cuda" if os.environ.get("CUDA_VISIBLE_DEVICES") else "cpu")


def rank_device() -> torch.device:
    """This rank's GPU among those that it can see, under gpubus, torchrun or neither."""
    is_a_job = "GPUBUS_JOB_ID" in os.environ
    if not (granted_device().type == "cuda" if is_a_job else torch.cuda.is_available()):
        return torch.device("cpu")
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    return torch.device("cuda", local_rank % max(torch.cuda.device_count(), 1))


def moved(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    if hasattr(batch, "to"):
        return batch.to(device, non_blocking=True) if torch.is_tensor(batch) else batch.to(device)
    if isinstance(batch, Mapping):
        return {key: moved(value, device) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        items = [moved(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch
