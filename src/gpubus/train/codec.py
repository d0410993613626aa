"""Makes a flat tensor smaller for a slow link: one byte a value, and a scale for each block."""

import torch
from torch import Tensor

BLOCK = 1024
_SCALE_BYTES = 4


def to_int8(values: Tensor) -> Tensor:
    """As bytes: the scales, and then the values."""
    blocks = torch.nn.functional.pad(values.float(), (0, -len(values) % BLOCK)).view(-1, BLOCK)
    scales = blocks.abs().amax(1, keepdim=True) / 127
    steps = (blocks / scales.clamp(min=torch.finfo().tiny)).round().to(torch.int8)
    return torch.cat([scales.flatten().view(torch.uint8), steps.flatten().view(torch.uint8)])


def from_int8(data: Tensor, length: int) -> Tensor:
    cut = _SCALE_BYTES * -(-length // BLOCK)
    scales, steps = data[:cut].clone().view(torch.float32), data[cut:].view(torch.int8)
    return (steps.view(-1, BLOCK) * scales[:, None]).flatten()[:length]
