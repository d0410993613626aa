"""Checks this home's services, its connection to the cluster, and clocks and versions."""

import resource
import socket
from collections.abc import Iterator
from contextlib import closing

import gpubus
from gpubus.api.connection.blocking import Session
from gpubus.bus.calls import call
from gpubus.cluster.doctor.findings import Finding, Verdict, failure
from gpubus.cluster.doctor.hosts import check_hosts, check_recovery, check_set_speeds, check_standby
from gpubus.cluster.doctor.logout import logout_warning
from gpubus.cluster.local import control
from gpubus.cluster.local.nodes import expected_services
from gpubus.home.addresses import parse_address
from gpubus.home.machine import now_s
from gpubus.home.network import credentials, has_joined, own_network
from gpubus.home.paths import Home
from gpubus.home.presence import SUPERVISOR, all_running, last_error, running, this_build
from gpubus.home.settings import read_settings
from gpubus.messages.asking import HostList, ListHosts
from gpubus.messages.files import AskRoom, Room
from gpubus.messages.members import SCHEDULER, STORE, BusAddress
from gpubus.model.errors import GpubusError
from gpubus.model.text import some_of
from gpubus.model.units import format_duration, format_size
from gpubus.runtime.open_files import HOW_TO_RAISE
from gpubus.services.host.accounts.exposure import exposures, hosts_for_other_users

PATIENCE_S = 3.0
SKEW_S = 5.0
ENOUGH_FILES = 1024
ON_THE_HEAD = "On the head, `gpubus status` shows what is running, and `gpubus up` starts it."


def examine(home: Home) -> Iterator[Finding]:
    try:
        yield from _check_services(home)
        yield from _check_confinement(home)
        if has_joined(home) or all_running(home):
            yield from _check_connection(home)
    except GpubusError as error:
        yield failure("home", error, "Mend that file, and run `gpubus restart`.")
    except OSError as error:
        detail = f"cannot read {error.filename}: {error.strerror}."
        yield Finding("home", "fail", detail, "Set GPUBUS_HOME to a folder of yours.")


def _check_confinement(home: Home) -> Iterator[Finding]:
    if sentences := exposures(home):
        yield Finding("confinement", "warn", sentences[0], "\n".join(sentences[1:]))
    elif hosts := hosts_for_other_users(home):
        names = some_of([host.name for host in hosts])
        detail = f"other users' jobs on {names} are confined. /tmp and /dev/shm are common to all."
        yield Finding("confinement", "ok", detail)


def _check_services(home: Home) -> Iterator[Finding]:
    if home.settings.exists():
        read_settings(home.settings)
    alive = {each.name: each for each in all_running(home)}
    expected = expected_services(home)
    if not alive and (expected or not has_joined(home)):
        verdict: Verdict = "fail" if has_joined(home) else "warn"
        yield Finding("services", verdict, "none is running.", "Start them with: gpubus up")
        return
    for name in (name for name in expected if name not in alive):
        why, _, advice = last_error(home, name).partition("\n")
        yield Finding(
            "services", "fail", f"{name} is not running. {why}", advice or "gpubus restart"
        )
    for each in (each for each in alive.values() if each.stage == "connecting"):
        why, _, advice = (each.notice or "it has not reached its bus.").partition("\n")
        yield Finding(
            "services", "fail", f"{each.name} is not serving: {why}", advice or ON_THE_HEAD
        )
    if alive and alive.keys() >= {*expected}:
        yield Finding("services", "ok", f"{len(alive)} are running.")
    restart = "Run `gpubus restart`; jobs keep running."
    if any(each.build != this_build() for each in alive.values()):
        yield Finding("versions", "warn", "the services here are of an earlier install.", restart)
    if running(home, SUPERVISOR) and control.has_unapplied_settings(home):
        yield Finding("services", "warn", "gpubus.toml has changed since they started.", restart)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if alive and most_files < ENOUGH_FILES:
        detail = f"they may open only {most_files} files, and a bus needs one for each member."
        yield Finding("services", "warn", detail, HOW_TO_RAISE)
    if alive and (warning := logout_warning()):
        detail, _, fix = warning.partition("\n")
        yield Finding("services", "warn", detail, fix)


def _check_connection(home: Home) -> Iterator[Finding]:
    is_a_user = not has_joined(home) or home.membership.exists()
    network = credentials(home).network if is_a_user else own_network(home)
    findings = [_check_bus(bus) for bus in network.buses] if network else []
    yield from findings
    if not is_a_user:  # A host's key is in use by the host.
        fix = "Run this on the head too, or join here as a user as well."
        yield Finding("cluster", "warn", "only a user can check its clocks and versions.", fix)
    elif any(each.verdict != "fail" for each in findings):
        with closing(Session(credentials(home), patience_s=PATIENCE_S)) as session:
            try:
                yield from _check_cluster(session, on_the_head=not has_joined(home))
            except GpubusError as error:
                yield failure("reachability", error, ON_THE_HEAD)


def _check_bus(bus: BusAddress) -> Finding:
    address = parse_address(bus.endpoint)
    where = f"the bus of VLAN {bus.vlan}, at {address},"
    try:
        socket.create_connection((address.host, address.port or 0), PATIENCE_S).close()
    except OSError as error:
        fix = f"If `gpubus status` on its machine shows it, open TCP port {address.port} there."
        detail = f"{where} cannot be reached: {error.strerror or 'no answer'}."
        return Finding("reachability", "fail", detail, f"{fix}\nIf not, run `gpubus up` there.")
    publisher = parse_address(bus.publish_endpoint)
    try:
        socket.create_connection((publisher.host, publisher.port or 0), PATIENCE_S).close()
    except OSError:
        fix = f"Only `gpubus tap` needs that. For it, open TCP port {publisher.port} there."
        return Finding("reachability", "warn", f"{where} cannot be subscribed to.", fix)
    return Finding("reachability", "ok", f"{where} takes connections.")


def _check_cluster(session: Session, *, on_the_head: bool) -> Iterator[Finding]:
    for _ in range(2):  # The first includes the handshake.
        asked_s = now_s()
        listing = session.run(call(session.core, SCHEDULER, ListHosts(), HostList))
    took_s = now_s() - asked_s
    yield Finding("reachability", "ok", f"the scheduler answers in {1000 * took_s:.1f} ms.")
    if listing.now_at:
        yield _check_clock(asked_s + took_s / 2 - listing.now_at, took_s)
    yield from check_hosts(listing, on_the_head=on_the_head)
    yield from check_set_speeds(session)
    yield from check_recovery(listing)
    if on_the_head:
        yield from check_standby(session)
    yield _check_versions(listing)
    room = session.run(call(session.core, STORE, AskRoom(), Room))
    detail = (
        f"your snapshots take {format_size(room.used_bytes)} of {format_size(room.quota_bytes)}."
    )
    if room.used_bytes > 0.9 * room.quota_bytes:
        yield Finding("store", "warn", detail, "Free some with: gpubus prune")
    else:
        yield Finding("store", "ok", detail)


def _check_clock(ahead_s: float, round_trip_s: float) -> Finding:
    if abs(ahead_s) <= SKEW_S + round_trip_s:
        return Finding("clocks", "ok", "this machine's agrees with the scheduler's.")
    way = "ahead of" if ahead_s > 0 else "behind"
    detail = f"this machine's is {format_duration(abs(ahead_s))} {way} the scheduler's."
    fix = (
        "Jobs are not affected, but the waits shown are. Turn on NTP: timedatectl set-ntp true\n"
        "If the head's was put right by under 30 seconds, run `gpubus restart` there."
    )
    return Finding("clocks", "warn", detail, fix)


def _check_versions(listing: HostList) -> Finding:
    versions = {"the scheduler": listing.version} | {h.name: h.version for h in listing.hosts}
    others = [
        f"{name} has {version or '0.2 or older'}"
        for name, version in versions.items()
        if version != gpubus.__version__
    ]
    if not others:
        return Finding("versions", "ok", f"gpubus {gpubus.__version__} here and on every host.")
    fix = "Upgrade the older ones, the head first, and run `gpubus restart` on each."
    return Finding("versions", "warn", f"this is {gpubus.__version__}, but {some_of(others)}.", fix)
