"""The settings of a cluster's services, as `gpubus.toml` and scenarios give them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from gpubus.home.files import check_format, read_text
from gpubus.home.tables import (
    Place,
    boolean,
    fraction,
    interval,
    node_name,
    one_of,
    parse_toml,
    read_table,
    whole,
)
from gpubus.model.choices import PLACEMENTS, QUEUE_ORDERS, Policy
from gpubus.model.errors import InputError
from gpubus.model.units import parse_duration, parse_gpu_shape, parse_size

SETTINGS_FORMAT = 1
DEFAULT_VLAN = 10
Name = Annotated[str, node_name]
VlanId = Annotated[int, whole(1, 4094)]
Seconds = Annotated[float, parse_duration]
Interval = Annotated[float, interval]


def _vlan_list(value: object) -> tuple[int, ...]:
    vlans = tuple(map(whole(1, 4094), value)) if isinstance(value, list) else ()
    if len(vlans) < 2 or len(set(vlans)) < len(vlans):
        raise InputError(f"{value!r} is not a list of two or more VLANs, such as [10, 20].")
    return vlans


def _gpu_list(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _log_limit(value: object) -> int:
    if (limit_bytes := parse_size(value)) < 2**16:
        raise InputError(f"{value!r} is too small: the least is 64K.")
    return limit_bytes


@dataclass(frozen=True)
class SchedulerSettings:
    vlan: VlanId = DEFAULT_VLAN
    queue: Annotated[str, one_of(QUEUE_ORDERS)] = QUEUE_ORDERS[0]
    placement: Annotated[str, one_of(PLACEMENTS)] = PLACEMENTS[0]
    max_queued: Annotated[int, whole(1)] = 200_000
    silent_after: Interval = 10.0
    lost_after: Interval = 7 * 86400.0
    keep_env: Seconds = 7 * 86400.0

    def policy(self) -> Policy:
        times_s = (self.silent_after, self.lost_after, self.keep_env)
        return Policy(self.queue, self.placement, self.max_queued, *times_s)


@dataclass(frozen=True)
class HostSettings:
    name: Name
    vlan: VlanId = DEFAULT_VLAN
    enabled: Annotated[bool, boolean] = True
    emulate_gpus: Annotated[tuple[int, int | None], parse_gpu_shape] = (0, None)
    visible_gpus: Annotated[str | None, _gpu_list] = None
    beacon: Interval = 1.0
    cpu_jobs: Annotated[int, whole(0)] = max(16, os.cpu_count() or 1)
    log_limit: Annotated[int, _log_limit] = 256 * 2**20
    outsider_memory: Annotated[int, parse_size] = 2**30
    outsider_utilization: Annotated[float, fraction] = 0.1


@dataclass(frozen=True)
class RouterSettings:
    name: Name
    vlans: Annotated[tuple[int, ...], _vlan_list]


@dataclass(frozen=True)
class Settings:
    format: Annotated[int, whole(1)] = SETTINGS_FORMAT
    scheduler: SchedulerSettings = SchedulerSettings()
    host: tuple[HostSettings, ...] = ()
    router: tuple[RouterSettings, ...] = ()


def parse_document(text: str, path: Path) -> dict[str, Any]:
    """The tables of a settings file, once it is known that this release can read them."""
    document = parse_toml(text, path)
    if isinstance(found := document.get("format"), int):
        check_format(path, found, SETTINGS_FORMAT)
    return document


def parse_settings(text: str, path: Path) -> Settings:
    return read_table(Settings, parse_document(text, path), Place(path))


def read_settings(path: Path) -> Settings:
    return parse_settings(read_text(path), path)
