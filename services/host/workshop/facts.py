"""What a workshop is told of its host."""

from typing import NamedTuple

from gpubus.messages.hosts import Gpu

REF_BITS = 40  # A request's ref, above these bits, names the workshop that made it.


class Facts(NamedTuple):
    name: str
    ledger: str
    machine: str
    gpus: tuple[Gpu, ...]
    log_limit_bytes: int
    work_share: float
    gang_ports: tuple[int, int]  # Inclusive.
    cache_limit_bytes: int
    keep_fetched_s: float | None  # None is for ever.
    keep_logs_s: float | None
    slot: int = 1  # Its refs' upper bits.
    cpus: int = 0
    cpu_jobs: int = 0
    bus: str = ""  # As a job is told of it.
