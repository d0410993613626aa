"""`tap`: prints the frames that a VLAN's bus publishes, as they pass."""

import argparse
import json
import os
import time
from collections.abc import Generator
from contextlib import closing, suppress
from itertools import islice
from math import inf
from typing import get_args

from gpubus.api.connection.locate import find_cluster
from gpubus.bus.subscriber import Subscriber
from gpubus.bus.topics import parties
from gpubus.cli.arguments import count
from gpubus.cli.connection import connect
from gpubus.cli.main import Action
from gpubus.cli.terminal import say
from gpubus.home.network import Credentials
from gpubus.home.paths import Home
from gpubus.messages import frames
from gpubus.messages.codec import BadFrame, decode
from gpubus.messages.frames import KIND_OF, Frame
from gpubus.messages.members import SCHEDULER, member_of
from gpubus.messages.records import pack, unpack_plain
from gpubus.model.errors import InputError
from gpubus.model.text import printable
from gpubus.model.units import counted
from gpubus.services.client import operations

KINDS = [KIND_OF[kind] for kind in get_args(frames.Lifecycle)]


def define_tap(parser: argparse.ArgumentParser) -> Action:
    add = parser.add_argument
    add(
        "--vlan", type=count, metavar="ID", help="only this one's (default: all that your bus sees)"
    )
    add("--kind", action="append", choices=KINDS, help="only these; repeatable")
    add("--count", type=count, metavar="N", help="stop after this many")
    add("--json", action="store_true", help="print each frame whole, as a line of JSON")
    return _tap


def _tap(arguments: argparse.Namespace) -> int:
    home = Home.locate()
    home.refuse_in_a_job()
    mine = find_cluster(home, start=False)
    members = None if arguments.vlan is None else _members_of(arguments.vlan, mine)

    def is_wanted(published: tuple[str, Frame]) -> bool:
        topic, frame = published
        if KIND_OF[type(frame.body)] not in (arguments.kind or KINDS):
            return False
        if members is None or topic.startswith(f"vlan.{arguments.vlan}."):
            return True
        # A frame between two VLANs has the topic of only one of them.
        return not members.isdisjoint(parties(frame))

    with closing(_published(mine)) as passing:
        for topic, frame in islice(filter(is_wanted, passing), arguments.count):
            print(_as_json(topic, frame) if arguments.json else _as_line(topic, frame), flush=True)
    return 0


def _members_of(vlan: int, mine: Credentials) -> set[str]:
    """Return the names of a VLAN's members. Raise InputError if our bus cannot see its frames."""
    with connect() as session:
        roster = session.run(operations.list_members(session.core)).roster
    if not roster.bus(vlan):
        known = ", ".join(str(bus.vlan) for bus in roster.buses)
        raise InputError(f"there is no VLAN {vlan}.\nThis cluster has: {known}.")
    own = mine.member.vlans[0]
    if own != vlan and own not in roster.named(SCHEDULER)[0].vlans:
        raise InputError(
            f"your bus, of VLAN {own}, does not see the frames of VLAN {vlan}.\n"
            "Run this on that VLAN, or on the scheduler's."
        )
    return {member.name for member in roster.members if vlan in member.vlans}


def _published(mine: Credentials) -> Generator[tuple[str, Frame], None, None]:
    """Yield each topic and frame that our own bus publishes, for ever."""
    with closing(Subscriber(mine, "vlan.")) as subscriber:
        published = subscriber.receive(timeout_s=3)
        if published is None:
            endpoint = subscriber.port.bus.publish_endpoint
            say(f"nothing yet from {endpoint}; `gpubus doctor` checks the way there.")
        while True:
            if published:
                name, data = published
                with suppress(BadFrame):
                    yield name.decode(), decode(data)
            published = subscriber.receive(timeout_s=inf)


def _as_json(topic: str, frame: Frame) -> str:
    envelope = {"t": time.time(), "topic": topic, "kind": KIND_OF[type(frame.body)]}
    body = unpack_plain(pack(frame.body, whole=True))
    fields = {**envelope, "src": frame.src, "dst": frame.dst, "path": frame.path, "body": body}
    return json.dumps(fields, default=os.fsdecode)


def _as_line(topic: str, frame: Frame) -> str:
    clock = time.strftime("%H:%M:%S") + f"{time.time() % 1:.4f}"[1:-1]
    way = f"{member_of(frame.src)} -> {member_of(frame.dst)}"
    kind = KIND_OF[type(frame.body)]
    return printable(f"{clock}  vlan {topic.split('.')[1]}  {kind:<11}  {way:<24}  {_gist(frame)}")


def _gist(frame: Frame) -> str:
    """Return the few words that say what a frame is about."""
    match body := frame.body:
        case frames.Beacon():
            return f"{body.free_slots} of {len(body.inventory.gpus)} GPUs free"
        case frames.JobRequest():
            more = f", and {len(body.siblings)} like it" if body.siblings else ""
            return f"{body.spec.name}, for {counted(body.spec.total_gpus(), 'GPU')}{more}"
        case frames.LeaseGrant(job_id=job_id, lease=lease):
            return f"job {job_id}, lease {lease.number} of {lease.host}, GPUs {list(lease.gpus)}"
        case frames.JobStart():
            return f"job {body.job_id}, {'warm' if body.start.warm else 'cold'}"
        case frames.JobDone(job_id=job_id, outcome=outcome):
            code = "" if outcome.exit_code is None else f" with code {outcome.exit_code}"
            return f"job {job_id} {outcome.cause}{code}"
    return ""
