"""This rank's copy of the model and the optimizer, beside the common model."""

import io
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from gpubus.model.errors import InputError
from gpubus.train.weights import Weights

Layout = dict[str, str]  # By name: a shape and a type.


class Replica(Weights):
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        others: Mapping[str, Any],
        *,
        sets_own_lr: bool,
    ) -> None:
        self.optimizer = optimizer
        self._others, self._sets_own_lr = others, sets_own_lr
        stepped = {p for group in optimizer.param_groups for p in group["params"]}
        if not stepped or not stepped <= set(model.parameters()):
            raise InputError(
                "the optimizer has parameters that are not the model's, so they would never be "
                "averaged.\nPut everything that is trained in one nn.Module, such as a ModuleList."
            )
        super().__init__(model)
        self._frozen = [p for p in model.parameters() if not p.requires_grad]
        # The common model as of the last averaging. Under `sync`, or alone, that is this one.
        self.common: Tensor | None = None
        self.momentum: Tensor | None = None

    def round_as_stored(self, flat: Tensor) -> None:
        """Or a newcomer, who gets the model, would not quite have the others' `common`."""
        for tensor, part in self.parts_of(flat):
            if tensor.dtype != flat.dtype:
                part.copy_(part.to(tensor.dtype))

    @contextmanager
    def as_common(self) -> Iterator[None]:
        """Sets this rank's own steps aside for a moment."""
        own = None if self.common is None else self.flat()
        if self.common is not None:
            self.load_flat(self.common)
        try:
            yield
        finally:
            if own is not None:
                self.load_flat(own)

    def has_thawed(self) -> bool:
        return any(p.requires_grad for p in self._frozen)

    def lr(self) -> float:
        return max(float(group.get("lr") or 0) for group in self.optimizer.param_groups)

    def first_lrs(self) -> list[float]:
        """Before any scheduler had its say."""
        groups = self.optimizer.param_groups
        return [float(group.get("initial_lr", group.get("lr")) or 0) for group in groups]

    def layout(self) -> Layout:
        layout = {
            name: f"{list(each.shape)} {str(each.dtype).removeprefix('torch.')}"
            for name, each in self.model.state_dict().items()
            if isinstance(each, Tensor)
        }
        sizes = [len(group["params"]) for group in self.optimizer.param_groups]
        layout["the optimizer"] = f"{type(self.optimizer).__name__} with groups of {sizes}"
        return layout | {f"state[{name!r}]": "given" for name in self._others}

    def dump(self, *, only_the_model: bool = False) -> bytes:
        with self.as_common():
            state: dict[str, Any] = {"model": self.model.state_dict()}
            if not only_the_model:
                state["optimizer"] = _plain(self.optimizer.state_dict())
                state["momentum"] = self.momentum
                state["state"] = self._states()
            torch.save(state, data := io.BytesIO())
        return data.getvalue()

    def _states(self) -> dict[str, Any]:
        return {name: _plain(each.state_dict()) for name, each in self._others.items()}

    def check_that_it_loads(self) -> None:
        """Or that would be found out only when a checkpoint is needed. Weights are left out."""
        plain = {n: v for n, v in self.model.state_dict().items() if not isinstance(v, Tensor)}
        groups = _plain(self.optimizer.state_dict()["param_groups"])
        torch.save([plain, self._states(), groups], data := io.BytesIO())
        _loaded(data.getvalue())

    def load(self, data: bytes) -> None:
        state = _loaded(data)
        self.model.load_state_dict(state["model"])
        self.common = None
        if "optimizer" in state:
            if self._sets_own_lr:
                state["optimizer"]["param_groups"] = self.optimizer.state_dict()["param_groups"]
            self.optimizer.load_state_dict(state["optimizer"])
            self.momentum = None if state["momentum"] is None else state["momentum"].to(self.device)
            for name, each in self._others.items():
                each.load_state_dict(state["state"][name])


def _plain(value: Any) -> Any:
    """A schedule that uses NumPy leaves its scalars about, which `_loaded` would refuse."""
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    return value.item() if isinstance(value, numpy.generic) else value


def _loaded(data: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            "the saved state holds more than tensors and plain values, so it is not loaded.\n"
            "Keep other objects out of each state_dict(), and out of the optimizer's settings."
        ) from None


def difference(ours: Mapping[str, object], theirs: Mapping[str, object]) -> tuple[str, ...]:
    """The first name on which they differ, with our value and theirs. Empty if there is none."""
    for name in {**ours, **theirs}:
        if ours.get(name) != theirs.get(name):
            return name, *(str(each.get(name, "missing")) for each in (ours, theirs))
    return ()
