"""The device that a job was granted."""

import os

import torch


def granted_device() -> torch.device:
    """CUDA when the slot is a real GPU, even if CUDA is broken: that must fail, not crawl."""
    return torch.device("cuda" if os.environ.get("CUDA_VISIBLE_DEVICES") else "cpu")
