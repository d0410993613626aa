"""A model's trained weights and its float buffers, as one flat tensor."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from gpubus.model.errors import InputError


class Weights:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.parameters: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
        if not self.parameters or any(p.is_complex() for p in self.parameters):
            raise InputError("the model needs real parameters that require gradients.")
        self.parameter_count = sum(p.numel() for p in self.parameters)
        self.device = self.parameters[0].device
        is_double = any(p.dtype == torch.float64 for p in self.parameters)
        self._dtype = torch.float64 if is_double else torch.float32
        names = model.state_dict().keys()  # Others are caches, whose sizes may differ by rank.
        self._buffers = [  # One that is not finite is a constant, such as an attention mask.
            name
            for name, buffer in model.named_buffers()
            if name in names and buffer.is_floating_point() and buffer.isfinite().all()
        ]

    def buffers(self) -> list[Tensor]:
        """By name each time, since a module may replace its own."""
        return [self.model.get_buffer(name) for name in self._buffers]

    def flat(self, tensors: Sequence[Tensor] | None = None) -> Tensor:
        """A copy of the weights and then the buffers, or of these."""
        tensors = [*self.parameters, *self.buffers()] if tensors is None else tensors
        return torch.cat([each.detach().reshape(-1).to(self._dtype) for each in tensors])

    def parts_of(self, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each weight and buffer, with its part of `flat`."""
        tensors = [*self.parameters, *self.buffers()]
        for tensor, part in zip(
            tensors, torch.split(flat, [t.numel() for t in tensors]), strict=True
        ):
            yield tensor, part.view(tensor.shape)

    def load_flat(self, flat: Tensor) -> None:
        for tensor, part in self.parts_of(flat):
            tensor.data.copy_(part)

    def is_finite(self) -> bool:
        tensors = [*self.parameters, *self.buffers()]
        return bool(torch.stack([each.detach().isfinite().all() for each in tensors]).all())
