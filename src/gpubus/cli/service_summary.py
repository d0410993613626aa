"""Says what a home's services are doing, once a command such as `up` or `join` has started them."""

import time
from collections import Counter
from contextlib import closing

from gpubus.api.connection.blocking import Session
from gpubus.bus.calls import call
from gpubus.cli.terminal import if_interrupted, say
from gpubus.cluster.doctor.logout import logout_warning
from gpubus.home.addresses import parse_address
from gpubus.home.network import credentials, own_network
from gpubus.home.paths import Home
from gpubus.home.presence import Service, all_running
from gpubus.home.salvage_report import untold_lines
from gpubus.messages.asking import HostList, ListHosts
from gpubus.messages.members import SCHEDULER
from gpubus.model.recovery_text import needs_attention, recovery_lines
from gpubus.model.units import counted

MOST_FAULTS_SHOWN = 8
AWAIT_HOSTS_S = 20.0
ROLLBACK_IS_NEWS_S = 120.0


def describe_services(home: Home) -> None:
    services = all_running(home)
    network = own_network(home)
    listing = _listing_once_recovered(home) if _runs(services, "scheduler") else None
    lines = [*untold_lines(home), *(_rollback_lines(listing) if listing else ())]
    lines += [service.notice for service in services if service.notice]
    lines += [f"{s.name} is up, {s.offers}." for s in services if s.role == "host" and s.offers]
    if any(service.role == "runner" for service in services):
        lines.append("your runner is up: on this machine your jobs run under your own account.")
    if network:
        for bus in network.buses:
            if _runs(services, "bus", bus.vlan):
                lines += _bus_lines(bus.vlan, bus.endpoint)
        if network.cluster:
            routers = [member for member in network.members if member.role == "router"]
            lines += [_router_line(router.name, router.vlans) for router in routers]
    if listing:
        lines += _cluster_lines(home, listing)
    say("\n".join(filter(None, [*lines, logout_warning()])))


def _runs(services: list[Service], role: str, vlan: int | None = None) -> bool:
    return any(each.role == role and vlan in (None, each.vlan) for each in services)


def _bus_lines(vlan: int, endpoint: str) -> list[str]:
    address = parse_address(endpoint)
    if address.is_loopback():
        return []
    return [f"VLAN {vlan} listens on {address}; `gpubus invite` lets others join."]


def _router_line(name: str, vlans: tuple[int, ...]) -> str:
    if len(vlans) > 1:
        return f"{name} is up, and joins VLANs {', '.join(map(str, vlans))}."
    return (
        f"{name} is up, on VLAN {vlans[0]} alone.\n"
        "Give it its other network: gpubus vlan add ID --listen ADDRESS"
    )


def _listing_once_recovered(home: Home) -> HostList:
    """Return the hosts. After a rollback, first wait a little for them to say what they ran."""
    deadline_s = time.monotonic() + AWAIT_HOSTS_S
    with (
        if_interrupted("the head goes on by itself. `gpubus doctor` shows how far it is."),
        closing(Session(credentials(home))) as session,
    ):
        while True:
            listing = session.run(call(session.core, SCHEDULER, ListHosts(), HostList))
            is_asking = listing.recovery and listing.recovery.is_asking
            if not is_asking or time.monotonic() > deadline_s:
                return listing
            time.sleep(0.05)


def _rollback_lines(listing: HostList) -> list[str]:
    report = listing.recovery
    if report is None:
        return []
    is_news = listing.now_at - report.noticed_at < ROLLBACK_IS_NEWS_S
    return recovery_lines(report) if is_news or needs_attention(report) else []


def _cluster_lines(home: Home, listing: HostList) -> list[str]:
    """Return what the scheduler knows of other machines' hosts, and of the queue."""
    local_names = {service.name for service in all_running(home)}
    others = [host for host in listing.hosts if host.name not in local_names]
    lines = []
    if not listing.hosts:
        lines.append("the cluster is up, with no host: `gpubus up --host` adds this machine.")
    elif others:
        states = ", ".join(f"{n} {state}" for state, n in Counter(h.state for h in others).items())
        lines.append(f"the cluster has {counted(len(others), 'host')} elsewhere: {states}.")
        faults = [
            f"on {host.name}, GPU {view.gpu.index} {view.use.blocked}."
            for host in others
            for view in host.gpus
            if view.use.faulty
        ]
        lines += faults[:MOST_FAULTS_SHOWN]
        if len(faults) > MOST_FAULTS_SHOWN:
            lines.append(f"`gpubus hosts` shows all {len(faults):,} GPUs that cannot be used.")
    if listing.queued:
        lines.append(f"the queue holds {counted(listing.queued, 'job')}: see `gpubus jobs`.")
    return lines
