"""`status`: what is running in this home, where it listens, and whether it is up to date."""

import argparse
from contextlib import closing
from typing import Any

import gpubus
from gpubus.api.session import Session
from gpubus.cli.arguments import add_json
from gpubus.cli.main import Action
from gpubus.cli.tables import print_fields, print_json, print_table
from gpubus.cli.terminal import say
from gpubus.cluster import control
from gpubus.home.network import BusAddress, bus_name, credentials
from gpubus.home.paths import Home
from gpubus.home.presence import SUPERVISOR, all_running, last_error, this_build
from gpubus.messages.frames import BusQuery, BusReport
from gpubus.messages.members import BUS
from gpubus.model.errors import Unreachable
from gpubus.services.client import operations

_ORDER = (SUPERVISOR, "bus", "router", "scheduler", "host", "client")


def define_status(parser: argparse.ArgumentParser) -> Action:
    parser.description = "Show the services, endpoints and versions. Exit 1 unless all are running."
    add_json(parser)
    return _status


def _status(arguments: argparse.Namespace) -> int:
    home = Home.locate()
    alive = sorted(all_running(home), key=lambda service: _ORDER.index(service.role))
    services: list[dict[str, Any]] = [
        {
            "role": service.role,
            "name": service.name,
            "pid": service.pid,
            "vlan": service.vlan,
            "state": service.stage,
            "version": service.version,
            "stale": service.build != this_build(),
        }
        for service in alive
    ]
    vlans = {service.name: service.vlan for service in alive}
    services += [
        {"role": "keeper", "name": host, "pid": pid, "vlan": vlans.get(host), "job": job_id}
        for host, (pid, job_id) in control.keepers(home)
    ]
    buses, missing = [], []
    if alive:
        network = credentials(home).network
        buses = [_bus_fields(home, bus, bus_name(bus.vlan) in vlans) for bus in network.buses]
        expected = [bus_name(bus.vlan) for bus in network.buses]
        expected += [m.name for m in network.members if m.role not in ("admin", "user")]
        missing = [name for name in expected if name not in vlans]
    if arguments.json:
        fields = {"home": str(home.state), "version": gpubus.__version__}
        print_json({**fields, "services": services, "buses": buses})
    elif services:
        _print(home, services, buses)
    if not alive:
        say(f"the cluster in {home.state} is not running. Start it with: gpubus up")
    for name in missing:
        say(f"{name} is not running. {last_error(home, name)}".rstrip())
    if SUPERVISOR in vlans and control.has_unapplied_settings(home):
        say("gpubus.toml has changed since these services started: run `gpubus restart`.")
    if any(service.get("stale") for service in services):
        say("gpubus was installed again since these services started: run `gpubus restart`.")
    return 0 if alive and not missing else 1


def _bus_fields(home: Home, bus: BusAddress, is_running: bool) -> dict[str, Any]:
    report = _report(home, bus.vlan) if is_running else None
    return {
        "vlan": bus.vlan,
        "endpoint": bus.endpoint,
        "publish_endpoint": bus.publish_endpoint,
        "public_key": bus.key,
        "frames": report and report.frames,
        "refused": report and report.refused,
    }


def _report(home: Home, vlan: int) -> BusReport | None:
    with closing(Session(credentials(home), vlan=vlan, patience_s=2)) as session:
        try:
            return session.run(operations.call(session.core, BUS, BusQuery(), BusReport))
        except Unreachable:
            return None


def _print(home: Home, services: list[dict[str, Any]], buses: list[dict[str, Any]]) -> None:
    print_fields({"home": home.state})
    print()
    print_table(("ROLE", "NAME", "VLAN", "PID", "STATE", "VERSION"), [*map(_row, services)])
    if buses:
        print()
        rows = [
            (
                *(bus[key] for key in ("vlan", "endpoint", "publish_endpoint", "frames")),
                ", ".join(f"{n:,} {cause}" for cause, n in (bus["refused"] or {}).items()) or None,
            )
            for bus in buses
        ]
        print_table(("VLAN", "PORTS", "SUBSCRIBERS", "FRAMES", "REFUSED"), rows)


def _row(service: dict[str, Any]) -> tuple[object, ...]:
    identity = (service[key] for key in ("role", "name", "vlan", "pid"))
    if service["role"] == "keeper":
        return *identity, f"job {service['job']}" if service["job"] else "idle", None
    return *identity, service["state"], service["version"] + " (stale)" * service["stale"]
