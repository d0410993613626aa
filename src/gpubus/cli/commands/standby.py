"""`standby`: names the host that keeps a copy of the head, shows that copy, or ends the role."""

import argparse
import time
from collections.abc import Iterator
from typing import Any

from gpubus.api.connection.blocking import Session
from gpubus.cli.arguments import add_json, checked
from gpubus.cli.connection import connect
from gpubus.cli.main import Action
from gpubus.cli.tables import print_fields, print_json
from gpubus.cli.terminal import Narrator, if_interrupted, say
from gpubus.cluster.membership.invite import require_admin
from gpubus.home.addresses import parse_address
from gpubus.home.tables import node_name
from gpubus.messages import levels
from gpubus.messages.members import Listen
from gpubus.messages.standby import (
    STALE_AFTER_S,
    AppointStandby,
    DismissStandby,
    StandbyReport,
    StandbyStatus,
)
from gpubus.model.errors import GpubusError, InputError
from gpubus.model.units import format_duration
from gpubus.services.client.standby import ask_standby, copy_age_s, why_stale

ASK_EVERY_S = 0.1
SILENCE_S = 30.0  # A standby reports three times in this time.
PROBLEM_S = 10.0  # A problem that lasts this long is not a passing one.
DELETE_WITHIN_S = 10.0

WHAT_CAN_BE_LOST = """\
a takeover can lose what the head learned in its last minute:
  jobs that were submitted and had not started, and cancels, holds and updates;
  snapshots, checkpoints, data sets and logs that had not reached {host}; large ones take longer;
  and, of any age, the outputs and in-place files that are only on the head's own disk."""


def define_standby(parser: argparse.ArgumentParser) -> Action:
    parser.description = (
        "Keep a copy of the head on HOST, at most a minute old. If the head dies, run\n"
        "`gpubus takeover` there. HOST gets all the head's keys, so it is trusted as the head is.\n"
        "With no HOST, show the standby and its copy."
    )
    parser.add_argument("host", nargs="?", type=checked(node_name), metavar="HOST")
    parser.add_argument(
        "--listen",
        action="append",
        type=checked(_parse_listen),
        metavar="[VLAN=]ADDR",
        help="where members would find the head on HOST; by default HOST picks",
    )
    parser.add_argument(
        "--off", action="store_true", help="end the role, and delete the copy and its keys"
    )
    add_json(parser)
    return _standby


def _parse_listen(text: str) -> Listen:
    vlan, separator, address = text.rpartition("=")
    if separator and not (vlan.isascii() and vlan.isdigit() and len(vlan) <= 4):
        raise InputError(f"{vlan!r} is not a VLAN's id.\nWrite it as 20=10.0.2.5.")
    return Listen(address=str(parse_address(address)), vlan=int(vlan) if separator else None)


def _standby(arguments: argparse.Namespace) -> int:
    if arguments.off and arguments.host:
        raise InputError("--off takes no host, since there is only one standby.\nLeave it out.")
    if arguments.listen and not arguments.host:
        raise InputError("--listen needs a host.\nRun: gpubus standby HOST --listen ADDR")
    with connect() as session:
        if arguments.host:
            request = AppointStandby(host=arguments.host, listen=tuple(arguments.listen or ()))
            status = _appoint(session, request)
        elif arguments.off:
            status = _dismiss(session)
        else:
            status = session.run(ask_standby(session.core))
            if not arguments.json:
                _show(status)
    if arguments.json:
        print_json(_as_json(status))
    return 1 if arguments.off and status.undeleted else 0


def _appoint(session: Session, request: AppointStandby) -> StandbyStatus:
    require_admin(session, "name a standby")
    host = request.host
    before = session.run(ask_standby(session.core)).standby
    session.run(ask_standby(session.core, request))
    with if_interrupted(f"{host} is the standby, and goes on copying. See: gpubus standby"):
        report = next(report for _, report in _reports(session, host))
        if report.address_problem:
            undo = request._replace(listen=before.listen) if before else DismissStandby()
            session.run(ask_standby(session.core, undo))
            raise InputError(report.address_problem)
        say(
            f"{host} is now trusted as the head is: it gets all the head's keys, and every job's "
            "environment."
        )
        status = _wait_for_the_copy(session, host)
    say(f"{host} has a copy of the head, and keeps it at most a minute old.")
    say(f"if the head dies, run `gpubus takeover` on {host}.")
    say(WHAT_CAN_BE_LOST.format(host=host))
    if status.report and status.report.lacks:
        say(f"for now, the copy lacks {', '.join(status.report.lacks)}.")
    _warn(status)
    return status


def _wait_for_the_copy(session: Session, host: str) -> StandbyStatus:
    """Wait until the host has a fresh journal, and all of the Store that it can have."""
    narrator = Narrator()
    first_bytes = None
    well_s = time.monotonic()
    reports = _reports(session, host)
    while True:
        status, report = next(reports)
        if first_bytes is None:
            first_bytes = report.received_bytes
        done_bytes = max(report.received_bytes - first_bytes, 0)
        if _is_settled(status, report):
            narrator.progress("copying the head", done_bytes, done_bytes)
            return status
        narrator.progress("copying the head", done_bytes, done_bytes + report.awaited_bytes + 1)
        if report.problem is None:
            well_s = time.monotonic()
        elif time.monotonic() - well_s > PROBLEM_S:
            raise GpubusError(f"{report.problem}\n{_still_the_standby(host)}")


def _is_settled(status: StandbyStatus, report: StandbyReport) -> bool:
    age_s = copy_age_s(status)
    if age_s is None or age_s > STALE_AFTER_S or report.problem:
        return False
    if not status.standby or status.standby.buses != report.buses:
        return False
    is_busy = report.is_refreshing_store or report.awaited_bytes > 0
    has_the_store = report.store_age_s is not None and not is_busy
    return has_the_store or report.store_problem is not None


def _reports(session: Session, host: str) -> Iterator[tuple[StandbyStatus, StandbyReport]]:
    """Yield the standby's latest report again and again. Raise GpubusError if it falls silent."""
    heard_s = time.monotonic()
    while True:
        status = session.run(ask_standby(session.core))
        if status.standby is None or status.standby.host != host:
            raise GpubusError(f"{host} is no longer the standby: its role was ended meanwhile.")
        if status.report and status.heard_ago_s < SILENCE_S:
            heard_s = time.monotonic() - status.heard_ago_s
            yield status, status.report
        elif time.monotonic() - heard_s > SILENCE_S:
            raise GpubusError(f"{host} does not answer.\n{_still_the_standby(host)}")
        time.sleep(ASK_EVERY_S)


def _still_the_standby(host: str) -> str:
    return f"{host} stays the standby, and keeps trying. To end that, run: gpubus standby --off"


def _dismiss(session: Session) -> StandbyStatus:
    require_admin(session, "end a standby's role")
    before = session.run(ask_standby(session.core))
    status = session.run(ask_standby(session.core, DismissStandby()))
    hosts = status.undeleted
    if before.standby:
        say(f"{before.standby.host} is no longer the standby.")
    elif not hosts:
        say("there is no standby.")
    deadline_s = time.monotonic() + DELETE_WITHIN_S
    while status.undeleted and time.monotonic() < deadline_s:
        time.sleep(ASK_EVERY_S)
        status = session.run(ask_standby(session.core))
    for host in hosts:
        if host in status.undeleted:
            say(
                f"{host} has not deleted its copy yet, so it still has the head's keys.\n"
                "It does so as soon as it hears from the head. To be sure, delete the folder "
                "`standby` in its home."
            )
        else:
            say(f"{host} has deleted its copy of the head, with the keys.")
    return status


def _show(status: StandbyStatus) -> None:
    if status.standby is None:
        say("there is no standby. Name one with: gpubus standby HOST")
        for host in status.undeleted:
            say(f"{host} was the standby, and has not deleted its copy yet.")
        return
    report = status.report
    age_s = copy_age_s(status)
    fields: dict[str, object] = {"standby": status.standby.host}
    if report is None:
        fields["copy"] = "not known"
    elif age_s is None:
        fields["copy"] = "none yet"
    else:
        fields["copy"] = f"{format_duration(age_s)} old"
        fields["lacks"] = ", ".join(report.lacks) or "nothing"
    if buses := status.standby.buses:
        fields["would listen"] = ", ".join(f"{bus.endpoint} (VLAN {bus.vlan})" for bus in buses)
    print_fields(fields)
    _warn(status)


def _warn(status: StandbyStatus) -> None:
    assert status.standby
    host = status.standby.host
    report = status.report
    stale = why_stale(status)
    problems = [stale] if stale else []
    if report:
        latest = (report.problem, report.address_problem, report.store_problem)
        problems += [each for each in latest if each and each not in (stale or "")]
        problems += [
            f"the head was rolled back, so {host} has kept its newer copy in {folder}."
            for folder in report.kept
        ]
    for problem in problems:
        say(problem)
    if status.waiting:
        say(f"no job can start: {status.waiting}.")
    if status.too_old:
        say(
            f"these hosts would not follow a takeover: {', '.join(status.too_old)}.\n"
            f"Upgrade them, and any router on their way, to gpubus {levels.STANDBY.release}."
        )


def _as_json(status: StandbyStatus) -> dict[str, Any]:
    standby = status.standby
    report = status.report or StandbyReport(since=0)
    store_age_s = None if report.store_age_s is None else report.store_age_s + status.heard_ago_s
    return {
        "host": standby.host if standby else None,
        "age_s": copy_age_s(status),
        "store_age_s": store_age_s,
        "stale": why_stale(status) is not None,
        "lacks": list(report.lacks),
        "problem": report.problem or report.address_problem or report.store_problem,
        "buses": [{"vlan": b.vlan, "endpoint": b.endpoint} for b in standby.buses]
        if standby
        else [],
        "kept": list(report.kept),
        "too_old": list(status.too_old),
        "undeleted": list(status.undeleted),
        "waiting": status.waiting,
    }
