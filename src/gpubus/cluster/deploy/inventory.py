"""The inventory: which machines make a cluster, and how ssh reaches each."""

import re
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

from gpubus.home.addresses import Address, parse_address
from gpubus.home.files import check_format
from gpubus.home.settings import DEFAULT_VLAN, Name, VlanId, account_name
from gpubus.home.tables import (
    Place,
    boolean,
    list_of,
    node_name,
    one_of,
    parse_versioned,
    read_table,
    vlan_id,
    whole,
)
from gpubus.home.texts import read_text
from gpubus.messages.members import is_reserved
from gpubus.model.choices import PLACEMENTS, QUEUE_ORDERS
from gpubus.model.emulated_gpus import parse_emulated_gpus
from gpubus.model.errors import InputError

INVENTORY_FORMAT = 1
HEAD = "head"


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        raise InputError(f"{value!r} is not one line of text, in quotes.")
    return value


def _destination(value: object) -> str:
    if not re.fullmatch(r"\w[\w.@:%\\-]*", text := _text(value).strip()) or text.count(":") == 1:
        raise InputError(
            f'{value!r} is not a machine for ssh, such as "box1" or "lab@10.0.1.5".\n'
            "A port goes in `port`, and options in `ssh_options`."
        )
    return text


def _path(value: object) -> str:
    if not (text := _text(value)).startswith(("/", "~/")):
        raise InputError(f"{value!r} is not a full path.\nStart it with / or ~/.")
    return text


def _variable(value: object) -> str:
    if not re.match(r"[A-Za-z_]\w*=", text := _text(value), re.A):
        raise InputError(f'{value!r} is not NAME=VALUE, such as "CUDA_VISIBLE_DEVICES=0,1".')
    if text.startswith("GPUBUS_HOME="):
        raise InputError("GPUBUS_HOME is not set here.\nGive the folder as `home`.")
    return text


def _gpu_shape(value: object) -> str:
    parse_emulated_gpus(value)
    return str(value)


@dataclass(frozen=True, kw_only=True)
class Access:
    """The keys that a machine may take from [defaults]."""

    port: Annotated[int | None, whole(1, 65535)] = None
    ssh_options: Annotated[tuple[str, ...], list_of(_text)] = ()
    python: Annotated[str, _text] = "python3"
    venv: Annotated[str | None, _path] = None
    home: Annotated[str | None, _path] = None
    env: Annotated[tuple[str, ...], list_of(_variable)] = ()
    extras: Annotated[tuple[str, ...], list_of(one_of(("torch", "plot")))] = ()
    pip_options: Annotated[tuple[str, ...], list_of(_text)] = ()
    at_boot: Annotated[bool, boolean] = True


@dataclass(frozen=True, kw_only=True)
class Machine(Access):
    """A machine that ssh reaches. This class and those below are the tables of the file."""

    ssh: Annotated[str, _destination]


@dataclass(frozen=True, kw_only=True)
class Head(Machine):
    listen: Annotated[Address, parse_address]
    host: Annotated[bool | None, boolean] = None
    emulate_gpus: Annotated[str | None, _gpu_shape] = None
    queue: Annotated[str | None, one_of(QUEUE_ORDERS)] = None
    placement: Annotated[str | None, one_of(PLACEMENTS)] = None
    shared_paths: Annotated[tuple[str, ...], list_of(_path)] = ()


@dataclass(frozen=True, kw_only=True)
class Joiner(Machine):
    """A machine that joins the head, as a router, a host or a user."""

    name: Name
    vlan: Annotated[int | None, vlan_id] = None


@dataclass(frozen=True, kw_only=True)
class Host(Joiner):
    emulate_gpus: Annotated[str | None, _gpu_shape] = None


@dataclass(frozen=True, kw_only=True)
class User(Joiner):
    account: Annotated[str | None, account_name] = None


@dataclass(frozen=True)
class Vlan:
    id: VlanId
    listen: Annotated[Address, parse_address]
    router: Annotated[str | None, node_name] = None  # None puts its bus on the head.


@dataclass(frozen=True)
class Inventory:
    head: Head
    format: Annotated[int, whole(1)] = INVENTORY_FORMAT
    defaults: Access = Access()
    vlan: tuple[Vlan, ...] = ()
    router: tuple[Joiner, ...] = ()
    host: tuple[Host, ...] = ()
    user: tuple[User, ...] = ()

    def joiners(self) -> list[tuple[str, Joiner]]:
        """Return each joiner with its role, after any router that it is behind."""
        routers = sorted(self.router, key=lambda router: len(self.routers_above(router)))
        groups = (("router", routers), ("host", self.host), ("user", self.user))
        return [(role, each) for role, group in groups for each in group]

    def routers_above(self, joiner: Joiner) -> list[str]:
        """Return the routers on the joiner's way to the head, the nearest first.

        If they form a loop, the list ends before it would repeat.
        """
        owners = {vlan.id: vlan.router for vlan in self.vlan}
        head_side_vlans = {router.name: router.vlan for router in self.router}
        above: list[str] = []
        vlan = joiner.vlan
        while vlan and (name := owners.get(vlan)) and name not in above:
            above.append(name)
            vlan = head_side_vlans.get(name)
        return above


M = TypeVar("M", bound=Machine)


def read_inventory(path: Path) -> Inventory:
    document = parse_versioned(read_text(path), path, INVENTORY_FORMAT)
    inventory = read_table(Inventory, document, Place(path))
    check_format(path, inventory.format, INVENTORY_FORMAT)
    _check_vlans(inventory, path)
    _check_joiners(inventory, path)
    if inventory.head.host is False and inventory.head.emulate_gpus:
        where = Place(path, HEAD).of("emulate_gpus")
        raise InputError(
            f"{where}: emulate_gpus needs a host, and host = false leaves none.\nDrop one."
        )

    def with_defaults(machine: M, table: dict[str, Any]) -> M:
        unset = (field.name for field in fields(Access) if field.name not in table)
        return replace(machine, **{key: getattr(inventory.defaults, key) for key in unset})

    groups: dict[str, Any] = {
        role: tuple(map(with_defaults, getattr(inventory, role), document.get(role, ())))
        for role in ("router", "host", "user")
    }
    return replace(inventory, head=with_defaults(inventory.head, document[HEAD]), **groups)


def _check_vlans(inventory: Inventory, path: Path) -> None:
    taken = {DEFAULT_VLAN: "is the head's own"}
    for number, vlan in enumerate(inventory.vlan, 1):
        place = Place(path, "vlan", number)
        if vlan.id in taken:
            raise InputError(f"{place.of('id')}: VLAN {vlan.id} {taken[vlan.id]}.\nChoose another.")
        taken[vlan.id] = "is listed twice"
        if vlan.router not in (None, *(router.name for router in inventory.router)):
            raise InputError(
                f"{place.of('router')}: no [[router]] is named {vlan.router}.\n"
                "Add it, or leave `router` out for a VLAN whose bus is on the head."
            )


def _check_joiners(inventory: Inventory, path: Path) -> None:
    names = {HEAD}
    vlans = (None, DEFAULT_VLAN, *(vlan.id for vlan in inventory.vlan))
    for role in ("router", "host", "user"):
        for number, joiner in enumerate(getattr(inventory, role), 1):
            place = Place(path, role, number)
            name = joiner.name
            if name in names or is_reserved(name):
                raise InputError(f"{place.of('name')}: the name {name} is taken.\nChoose another.")
            names.add(name)
            if joiner.vlan not in vlans:
                raise InputError(
                    f"{place.of('vlan')}: there is no VLAN {joiner.vlan}.\n"
                    "Add a [[vlan]] with that id, or leave `vlan` out for the head's."
                )
            if name in inventory.routers_above(joiner):
                raise InputError(
                    f"{place.of('vlan')}: {name} would reach the head through itself.\n"
                    "A router's `vlan` is the one on the head's side of it."
                )
