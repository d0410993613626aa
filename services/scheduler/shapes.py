"""The part of a job that decides where it fits. Jobs of one shape are interchangeable."""

from typing import NamedTuple

from gpubus.messages.jobs import JobSpec, SharedPath


class Limits(NamedTuple):
    """Which hosts it may have."""

    user: str
    machine: str | None
    shared: SharedPath | None
    needs: tuple[bytes, ...]
    host: str | None
    vlan: int | None

    def paths(self) -> tuple[bytes, ...]:
        return (*self.needs, self.shared.path) if self.shared else self.needs


class Shape(NamedTuple):
    gpus: int
    nodes: int
    gang: str | None
    limits: Limits | None  # None for a scenario's or a trace's job, which any host can run.

    @classmethod
    def of(cls, spec: JobSpec, user: str) -> "Shape":
        limits = None
        if spec.machine or spec.snapshot or spec.needs or spec.host or spec.vlan:
            limits = Limits(user, spec.machine, spec.shared, spec.needs, spec.host, spec.vlan)
        return cls(spec.gpus, spec.nodes, spec.gang, limits)

    def anywhere(self) -> "Shape":
        """As it would be with a snapshot."""
        return self._replace(limits=self.limits and self.limits._replace(machine=None, shared=None))
