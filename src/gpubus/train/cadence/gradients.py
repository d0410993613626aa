"""The `sync` policy: averages the gradients as each backward pass ends.

That is before the script clips or unscales them, as with DistributedDataParallel.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpubus.model.errors import GpubusError
from gpubus.train.cadence.group import Group
from gpubus.train.cadence.progress import Report, Round
from gpubus.train.cadence.replica import Replica
from gpubus.train.cadence.rounds import UNSPOILT, exchange_reports


class AfterBackward:
    """Calls `action` once for each backward pass through the model."""

    def __init__(self, replica: Replica, action: Callable[[], None]) -> None:
        self._action, self._pass = action, -1
        register: Any = Tensor.register_post_accumulate_grad_hook
        self._hooks = [register(p, self._note) for p in replica.parameters]

    def _note(self, _: Tensor) -> None:
        if (this_pass := torch._C._current_graph_task_id()) != self._pass:
            self._pass = this_pass
            torch.autograd.Variable._execution_engine.queue_callback(self._action)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


def average_gradients(group: Group, replica: Replica, report: Report, *, has_any: bool) -> Round:
    """Weighted by their samples. If a rank is ending and has none, the step counts for no one."""
    if has_any:
        gradients = [p.grad for p in replica.parameters]
        dense = [
            torch.zeros_like(p) if gradient is None else gradient.to_dense()
            for p, gradient in zip(replica.parameters, gradients, strict=True)
        ]
        flat = replica.flat([*dense, *replica.buffers()])
        report = report._replace(
            no_gradient=[n for n, gradient in enumerate(gradients) if gradient is None],
            has_overflowed=not flat.isfinite().all(),
        )
    reports = exchange_reports(group, report)
    having = [each for each in reports if each.no_gradient is not None]
    if not having:
        return Round(reports)
    if len(having) < len(reports):
        _check_that_the_idle_are_ending(reports)
        return Round([each._replace(batches=0) for each in reports])
    if len({each.has_stepped for each in reports}) > 1:
        raise GpubusError(
            "some ranks stepped their optimizers after the last batch, and some did not.\n"
            "Under policy='sync' all must. With gradient accumulation in an elastic gang, a "
            f"newcomer counts from 0: use policy='cadence'.\n{UNSPOILT}"
        )
    mean = group.add_up(flat.mul_(report.samples / sum(each.samples for each in reports)))
    unused = set.intersection(*(set(each.no_gradient or ()) for each in having))
    for n, (tensor, part) in enumerate(replica.parts_of(mean)):
        if n >= len(gradients):
            tensor.data.copy_(part)
        elif (gradient := gradients[n]) is not None and gradient.is_sparse:
            tensor.grad = part.to(tensor.dtype).to_sparse(1)
        elif n not in unused:
            tensor.grad = dense[n].copy_(part)
    return Round(reports)


def _check_that_the_idle_are_ending(reports: list[Report]) -> None:
    idle = [each for each in reports if each.no_gradient is None]
    if skipped := [each for each in idle if not {"stop", "leave"} & {*each.wishes}]:
        raise GpubusError(
            f"rank {skipped[0].rank} skipped backward() for a batch, and other ranks did not.\n"
            f"Under policy='sync' all must take the same steps.\n{UNSPOILT}"
        )
