"""The settings of a cluster's services, as `gpubus.toml` and scenarios give them.

Each class is one table of the file, and each field is one key, with its parser and its default.
`tables.py` says how they are read. Durations are in seconds and sizes in bytes.
"""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Annotated, Any

from gpubus.home.addresses import LOOPBACK, Address, parse_address
from gpubus.home.tables import (
    Place,
    boolean,
    fraction,
    interval,
    list_of,
    node_name,
    one_of,
    parse_versioned,
    read_table,
    vlan_id,
    whole,
)
from gpubus.home.texts import read_text
from gpubus.messages.limits import SHORTEST_IDLE_LIMIT_S
from gpubus.model.choices import (
    DEFAULT_FAILOVER_TERM_S,
    DEFAULT_HALF_LIFE_S,
    DEFAULT_KEEP_JOBS_S,
    DEFAULT_WEIGHT,
    PLACEMENTS,
    QUEUE_ORDERS,
    Allowance,
    SchedulerConfig,
)
from gpubus.model.emulated_gpus import EmulatedGpu, parse_emulated_gpus
from gpubus.model.errors import InputError
from gpubus.model.router_rules import Rule, parse_rule
from gpubus.model.units import parse_duration, parse_size

SETTINGS_FORMAT = 1
DEFAULT_VLAN = 10
Name = Annotated[str, node_name]
VlanId = Annotated[int, vlan_id]
Seconds = Annotated[float, parse_duration]
Interval = Annotated[float, interval]


def _vlan_list(value: object) -> tuple[int, ...]:
    vlans = tuple(map(vlan_id, value)) if isinstance(value, list) else ()
    if not vlans or len(set(vlans)) < len(vlans):
        raise InputError(f"{value!r} is not a list of different VLANs, such as [10, 20].")
    return vlans


def _retention(value: object) -> float:
    return inf if str(value).strip().lower() == "forever" else parse_duration(value)


def _idle_limit(value: object) -> float:
    if (seconds := _retention(value)) < SHORTEST_IDLE_LIMIT_S:
        raise InputError(f'{value!r} is too short: the least is 1s. For no limit, write "forever".')
    return seconds


def _folder(value: object) -> str:
    if not isinstance(value, str) or not os.path.isabs(value) or "\0" in value:
        raise InputError(f'{value!r} is not a full path, such as "/data".')
    return os.path.normpath(value)


def account_name(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"\w[\w.@\\$-]{0,63}", value, re.A):
        raise InputError(f"{value!r} is not the name of a Unix account.")
    if value == "root":
        raise InputError("jobs run as root only when root submits them.\nName another account.")
    return value


def _host_address(value: object) -> str:
    host, port = parse_address(value)
    if port or not (":" in host or host.replace(".", "").isdigit()):
        raise InputError(f"{value!r} is not a numeric address with no port, such as 10.0.1.5.")
    return host


def _port_range(value: object) -> range:
    ends = re.fullmatch(r"([0-9]{1,5}) *- *([0-9]{1,5})", str(value).strip())
    if not ends or not 1024 <= int(ends[1]) <= int(ends[2]) <= 65535:
        raise InputError(f'{value!r} is not a range of ports from 1024 up, such as "29500-29999".')
    return range(int(ends[1]), int(ends[2]) + 1)


def _term(value: object) -> float:
    if (seconds := parse_duration(value)) < 1:
        raise InputError(f"{value!r} is too short: the least is 1s.")
    return seconds


def _gpu_list(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _log_limit(value: object) -> int:
    if (limit_bytes := parse_size(value)) < 2**16:
        raise InputError(f"{value!r} is too small: the least is 64K.")
    return limit_bytes


def _ratio(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0.001 <= value <= 1000:
        raise InputError(f"{value!r} is not a number from 0.001 to 1000.")
    return float(value)


def _model(value: object) -> str:
    if not isinstance(value, str) or not any(map(str.isalnum, value)):
        raise InputError(f'{value!r} is not the name of a model in quotes, such as "RTX 4090".')
    return " ".join(value.split())


def _user(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{value!r} is not a user's name.")
    return value


Retention = Annotated[float, _retention]
Size = Annotated[int, parse_size]
Limit = Annotated[int | None, whole(0)]
Paths = Annotated[tuple[str, ...], list_of(_folder)]


@dataclass(frozen=True)
class UserSettings:
    """One `[[scheduler.user]]` table."""

    name: Annotated[str, _user]
    weight: Annotated[float, _ratio] = DEFAULT_WEIGHT
    max_gpus: Limit = None
    max_queued: Limit = None
    max_priority: Limit = None
    max_cpu_jobs: Limit = None


@dataclass(frozen=True)
class GpuSettings:
    """One `[[scheduler.gpu]]` table."""

    model: Annotated[str, _model]
    speed: Annotated[float, _ratio]


@dataclass(frozen=True)
class SchedulerSettings:
    """The `[scheduler]` table."""

    vlan: VlanId = DEFAULT_VLAN
    queue: Annotated[str, one_of(QUEUE_ORDERS)] = QUEUE_ORDERS[0]
    placement: Annotated[str, one_of(PLACEMENTS)] = PLACEMENTS[0]
    max_queued: Annotated[int, whole(1)] = 200_000
    silent_after: Interval = 10.0
    lost_after: Interval = 7 * 86400.0
    keep_env: Seconds = 7 * 86400.0
    keep_jobs: Retention = DEFAULT_KEEP_JOBS_S
    failover_term: Annotated[float, _term] = DEFAULT_FAILOVER_TERM_S
    gang_start: Interval = 600.0
    gang_vlans: Annotated[tuple[tuple[int, ...], ...], list_of(_vlan_list)] = ()
    shared_paths: Paths = ()
    max_gpus_per_user: Limit = None
    max_queued_per_user: Limit = None
    max_priority_per_user: Limit = None
    max_cpu_jobs_per_user: Limit = None
    half_life: Interval = DEFAULT_HALF_LIFE_S
    prefer_own_vlan: Annotated[bool, boolean] = True
    owned_vlans: Annotated[tuple[int, ...], list_of(vlan_id)] = ()
    grant_ahead: Seconds = 0.05
    pause_long_jobs: Annotated[bool, boolean] = False
    move_jobs: Annotated[bool, boolean] = True
    interactive_idle_limit: Annotated[float, _idle_limit] = inf
    user: tuple[UserSettings, ...] = ()
    gpu: tuple[GpuSettings, ...] = ()

    def config(self) -> SchedulerConfig:
        """Return these settings in the form that the scheduler's core takes."""
        return SchedulerConfig(
            queue=self.queue,
            placement=self.placement,
            max_queued=self.max_queued,
            silent_after_s=self.silent_after,
            lost_after_s=self.lost_after,
            keep_env_s=self.keep_env,
            keep_jobs_s=self.keep_jobs,
            failover_term_s=self.failover_term,
            gang_start_s=self.gang_start,
            gang_vlans=self.gang_vlans,
            shared_paths=tuple(map(os.fsencode, self.shared_paths)),
            allowances=tuple((user.name, self._allowance(user)) for user in self.user),
            allowance=self._allowance(UserSettings(name="")),
            half_life_s=self.half_life,
            prefer_own_vlan=self.prefer_own_vlan,
            owned_vlans=self.owned_vlans,
            grant_ahead_s=self.grant_ahead,
            gpu_speeds=tuple((gpu.model, gpu.speed) for gpu in self.gpu),
            pause_long_jobs=self.pause_long_jobs,
            move_jobs=self.move_jobs,
            interactive_idle_limit_s=(
                None if self.interactive_idle_limit == inf else self.interactive_idle_limit
            ),
        )

    def _allowance(self, user: UserSettings) -> Allowance:
        return Allowance(
            weight=user.weight,
            max_gpus=_first_given(user.max_gpus, self.max_gpus_per_user),
            max_queued=_first_given(user.max_queued, self.max_queued_per_user),
            max_priority=_first_given(user.max_priority, self.max_priority_per_user),
            max_cpu_jobs=_first_given(user.max_cpu_jobs, self.max_cpu_jobs_per_user),
            own_limits=tuple(
                key
                for key, value in vars(user).items()
                if key.startswith("max_") and value is not None
            ),
        )


def _first_given(*limits: int | None) -> float:
    return next((limit for limit in limits if limit is not None), inf)


@dataclass(frozen=True)
class HostSettings:
    """One `[[host]]` table."""

    name: Name
    vlan: VlanId = DEFAULT_VLAN
    enabled: Annotated[bool, boolean] = True
    emulate_gpus: Annotated[tuple[EmulatedGpu, ...], parse_emulated_gpus] = ()
    visible_gpus: Annotated[str | None, _gpu_list] = None
    beacon: Interval = 1.0
    cpu_jobs: Annotated[int, whole(0)] = max(16, os.cpu_count() or 1)
    cpus: Annotated[int | None, whole(1)] = None  # By default, all that the host may use.
    memory: Annotated[int | None, parse_size] = None
    log_limit: Annotated[int, _log_limit] = 256 * 2**20
    outsider_memory: Size = 2**30
    outsider_utilization: Annotated[float, fraction] = 0.1
    cuda_context: Size = 2**30
    stop_overuse_after: Interval = 5.0
    warn_idle_after: Retention = 900.0
    address: Annotated[str | None, _host_address] = None
    gang_ports: Annotated[range, _port_range] = range(29500, 30000)
    account: Annotated[str, account_name] = "nobody"
    accounts_dir: Annotated[str, _folder] = "/var/lib/gpubus-jobs"
    confine: Annotated[bool, boolean] = True
    confine_read: Paths = ()
    confine_write: Paths = ()
    confine_hide: Paths = ()
    trusted_users: Annotated[tuple[str, ...], list_of(node_name)] = ()
    tool_folders: Annotated[tuple[str, ...] | None, list_of(_folder)] = None
    cache_limit: Size = 10 * 2**30
    keep_fetched: Retention = 7 * 86400.0
    keep_logs: Retention = inf


@dataclass(frozen=True)
class RouterSettings:
    """One `[[router]]` table."""

    name: Name
    vlans: Annotated[tuple[int, ...], _vlan_list]
    deny: Annotated[tuple[Rule, ...], list_of(parse_rule)] = ()


@dataclass(frozen=True)
class BusSettings:
    """One `[[bus]]` table."""

    vlan: VlanId
    listen: Annotated[Address, parse_address] = Address(LOOPBACK)  # noqa: RUF009


@dataclass(frozen=True)
class StoreSettings:
    """The `[store]` table."""

    quota: Size = 20 * 2**30
    snapshot_limit: Size = 2 * 2**30
    keep_snapshots: Retention = 7 * 86400.0
    log_limit: Annotated[int, _log_limit] = 16 * 2**20
    log_quota: Size = 2 * 2**30
    keep_logs: Retention = 30 * 86400.0


@dataclass(frozen=True)
class NodeSettings:
    """The tables that a home's settings and a scenario both have."""

    format: Annotated[int, whole(1)] = SETTINGS_FORMAT
    scheduler: SchedulerSettings = SchedulerSettings()
    host: tuple[HostSettings, ...] = ()
    router: tuple[RouterSettings, ...] = ()


@dataclass(frozen=True)
class Settings(NodeSettings):
    """A home's whole `gpubus.toml`."""

    joined: Annotated[bool, boolean] = False  # Then it has no scheduler and no Store.
    runner: Annotated[bool, boolean] = False
    bus: tuple[BusSettings, ...] = ()
    store: StoreSettings = StoreSettings()


def parse_document(text: str, path: Path) -> dict[str, Any]:
    """Return a settings file's tables. Only its syntax, format and repeats are checked."""
    document = parse_versioned(text, path, SETTINGS_FORMAT)
    _check_distinct(document, path, "user", "name")
    _check_distinct(document, path, "gpu", "model", same_as=str.casefold)
    return document


def _check_distinct(
    document: dict[str, Any], path: Path, table: str, key: str, same_as: Callable[[str], str] = str
) -> None:
    """Refuse two `[[scheduler.TABLE]]` tables with the same value of `key`."""
    scheduler = document.get("scheduler")
    tables = scheduler.get(table) if isinstance(scheduler, dict) else None
    if not isinstance(tables, list):  # `read_table` says what is wrong with any other shape.
        return
    seen = set()
    for number, each in enumerate(tables, 1):
        name = each.get(key) if isinstance(each, dict) else None
        if not name or not isinstance(name, str):
            continue
        if same_as(name) in seen:
            place = Place(path, f"scheduler.{table}", number=number).of(key)
            raise InputError(f"{place}: {name!r} is given twice.\nPut their settings in one table.")
        seen.add(same_as(name))


def parse_settings(text: str, path: Path) -> Settings:
    document = parse_document(text, path)
    settings = read_table(Settings, document, Place(path))
    foreign_keys = ("scheduler", "store") if settings.joined else ("runner",)
    for key in foreign_keys:
        if key in document:
            home = "the head" if settings.joined else "a home that has joined"
            raise InputError(f"{Place(path).of(key)}: {key} is a setting only for {home}.")
    if settings.scheduler.pause_long_jobs and settings.scheduler.queue != "auto":
        raise InputError(
            f"{Place(path, 'scheduler').of('pause_long_jobs')}: pause_long_jobs needs the queue "
            f'order "auto", and the order is "{settings.scheduler.queue}".\n'
            'Keep to queue = "auto", or remove pause_long_jobs from that file.'
        )
    return settings


def read_settings(path: Path) -> Settings:
    return parse_settings(read_text(path), path)
