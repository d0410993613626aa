"""The waiting jobs, one heap for each shape, so that a decision looks only at the heads."""

import heapq

from gpubus.messages.jobs import Job
from gpubus.services.scheduler.policies import QueueOrder
from gpubus.services.scheduler.shapes import Shape


class Queue:
    def __init__(self, order: QueueOrder) -> None:
        self._order = order
        self._heaps: dict[Shape, list[tuple[float, int]]] = {}
        self.needs_paths = False  # Set as such a job comes, for whoever asks the hosts.
        self._waiting: set[int] = set()  # A heap keeps a removed job until it comes to the top.

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, job: Job) -> None:
        self._waiting.add(job.id)
        heap = self._heaps.setdefault(Shape.of(job.spec, job.user), [])
        self.needs_paths |= bool(job.spec.needs or job.spec.shared)
        heapq.heappush(heap, (self._order.rank(job), job.id))

    def remove(self, job: Job) -> None:
        self._waiting.remove(job.id)
        shape = Shape.of(job.spec, job.user)
        heap = self._heaps[shape]
        while heap and heap[0][1] not in self._waiting:
            heapq.heappop(heap)
        if not heap:
            del self._heaps[shape]

    def heads(self) -> list[tuple[int, Shape]]:
        """The first job of each shape, in the queue's order."""
        firsts = sorted((heap[0], shape) for shape, heap in self._heaps.items())
        return [(job_id, shape) for (_, job_id), shape in firsts]
