"""The cluster on which a trace is replayed, and the terms of `--cluster` that describe one."""

import re
from collections.abc import Iterable, Mapping, Sequence
from math import inf
from typing import NamedTuple

from gpubus.messages import levels
from gpubus.messages.hosts import Gpu, Inventory
from gpubus.messages.limits import MAX_GPUS
from gpubus.model.choices import SchedulerConfig
from gpubus.model.emulated_gpus import LONGEST_MODEL, is_a_size
from gpubus.model.errors import InputError
from gpubus.model.units import parse_size

MAX_HOSTS = 10_000
SMALLEST_GPU_BYTES = 2**20  # A smaller size must have lost its unit.
UNLIMITED = 2**62
VLAN = 10  # Of every host and user.
Hosts = dict[str, tuple[Gpu, ...]]  # By name.


class Cluster(NamedTuple):
    """The hosts on which a trace is replayed, and their scheduler's settings."""

    hosts: Hosts
    policy: SchedulerConfig = SchedulerConfig(
        queue="fifo",
        placement="best-fit",
        max_queued=UNLIMITED,
        silent_after_s=inf,
        lost_after_s=inf,
        keep_env_s=inf,
    )
    assumed_bytes: Mapping[str, int] = {}  # By model: the memory of a GPU that gives none.

    def under(self, queue: str | None = None, placement: str | None = None) -> "Cluster":
        """Return the cluster with another queue order or placement rule."""
        policy = self.policy
        chosen = policy._replace(
            queue=queue or policy.queue, placement=placement or policy.placement
        )
        return self._replace(policy=chosen)

    def gpus(self) -> list[Gpu]:
        return [gpu for gpus in self.hosts.values() for gpu in gpus]

    def inventories(self) -> dict[str, Inventory]:
        """Return what each host tells the scheduler that it has, in the order of their names."""
        return {
            name: Inventory(
                machine=name,
                boot="",
                ledger="",
                vlan=VLAN,
                gpus=tuple(map(self._with_a_size, gpus)),
                level=levels.LEVEL,
            )
            for name, gpus in sorted(self.hosts.items())
        }

    def _with_a_size(self, gpu: Gpu) -> Gpu:
        if gpu.memory_bytes or not self.assumed_bytes:
            return gpu
        return gpu._replace(memory_bytes=self.assumed_bytes.get(gpu.model_name()))


def models_of(clusters: Iterable[Cluster]) -> list[str]:
    """Return the clusters' models, in the order of their first GPUs. An unknown one is ""."""
    return list(dict.fromkeys(gpu.model_name() for each in clusters for gpu in each.gpus()))


def parse_hosts(terms: Sequence[str], prefix: str = "host", known: Iterable[str] = ()) -> Hosts:
    """Return the hosts of terms such as 16x8 or 2x4:K80:12G. The names sort in the order given.

    V100 and v100 are one model. It is spelt as in `known`, or else as in its first term.
    """
    hosts: list[tuple[Gpu, ...]] = []
    spellings = {model.casefold(): model for model in known}
    for term in terms:
        counts, _, rest = term.partition(":")
        model, _, memory = (part.strip() for part in rest.partition(":"))
        match = re.fullmatch(r"([0-9]{1,9}) *[x*] *([0-9]{1,9})", counts.strip().lower())
        if (
            not match
            or not 0 < int(match[1]) <= MAX_HOSTS - len(hosts)
            or not 0 < int(match[2]) <= MAX_GPUS
            or term.rstrip().endswith(":")
        ):
            raise InputError(
                f"--cluster {term!r} is not HOSTSxGPUS[:MODEL[:MEMORY]], `live` or a scenario "
                "file.\nWrite 16x8 or 1x2:V100,2x4:K80:12G, "
                f"with up to {MAX_HOSTS:,} hosts of {MAX_GPUS:,} GPUs."
            )
        _check_model(term, counts, model)
        model = spellings.setdefault(model.casefold(), model)
        memory_bytes = _memory_bytes(term, memory) if memory else _bytes_in_name(model)
        gpus = tuple(
            Gpu(index=index, model=model or None, memory_bytes=memory_bytes)
            for index in range(int(match[2]))
        )
        hosts += [gpus] * int(match[1])
    digits = len(str(len(hosts) - 1))
    return {f"{prefix}{number:0{digits}}": gpus for number, gpus in enumerate(hosts)}


def _check_model(term: str, counts: str, model: str) -> None:
    if is_a_size(model):
        raise InputError(
            f"--cluster {term!r} has a size where the model belongs.\n"
            f"Write {counts}:MODEL:{model}, or {counts}::{model} for GPUs of no particular model."
        )
    if len(model) > LONGEST_MODEL or not model.isprintable():
        raise InputError(
            f"--cluster {term!r} does not name a model.\n"
            f"Write one such as V100, in up to {LONGEST_MODEL} printable characters."
        )


def _bytes_in_name(model: str) -> int | None:
    """Return the size that a name such as V100-SXM2-16GB gives."""
    size = re.search(r"\b[1-9][0-9]{0,2} ?GB\b", model, re.IGNORECASE)
    return parse_size(size[0]) if size else None


def _memory_bytes(term: str, text: str) -> int:
    try:
        size_bytes = parse_size(text)
    except InputError:
        size_bytes = 0
    if size_bytes < SMALLEST_GPU_BYTES:
        raise InputError(
            f"--cluster {term!r} has {text!r} where each GPU's memory belongs.\n"
            "Write a size with its unit, as in 2x4:K80:12G."
        )
    return size_bytes
