"""`forward`: opens ports of a job on this machine's loopback, until the job ends."""

import argparse
import json

import uvloop

from gpubus.api.connection.asynchronous import AsyncSession
from gpubus.api.connection.job_command import require_rank
from gpubus.api.forwarding.forwarder import Forwarder
from gpubus.api.submit.values import list_ports
from gpubus.cli.arguments import add_json, count
from gpubus.cli.main import Action
from gpubus.cli.signals import treat_termination_as_ctrl_c
from gpubus.cli.terminal import say
from gpubus.home.paths import Home
from gpubus.messages import levels
from gpubus.messages.jobs import FINAL_STATES, Job
from gpubus.messages.specs import ANY_PORT, PortMapping
from gpubus.model.errors import GpubusError, InputError
from gpubus.services.client import operations


def define_forward(parser: argparse.ArgumentParser) -> Action:
    parser.description = (
        "Open ports of one of your jobs on this machine's loopback, until the job ends.\n"
        "Ctrl-C stops forwarding, and the job goes on."
    )
    parser.add_argument("id", type=count, metavar="ID", help="the job's id")
    parser.add_argument(
        "ports",
        nargs="*",
        metavar="[LOCAL:]PORT",
        help="a port of the job, and its number here (default: those of the job's --port)",
    )
    parser.add_argument("--rank", type=count, metavar="N", help="of a gang's rank (default 0)")
    add_json(parser)
    parser.set_defaults(is_intermixed=True)
    return _forward


def _forward(arguments: argparse.Namespace) -> int:
    mappings = list_ports(arguments.ports, "port")
    treat_termination_as_ctrl_c()
    job = uvloop.run(_forward_to_the_end(arguments, mappings))
    say(f"job {job.id} {job.state}, so its ports are closed.")
    return 0


async def _forward_to_the_end(
    arguments: argparse.Namespace, mappings: tuple[PortMapping, ...]
) -> Job:
    session = AsyncSession(Home.locate(), start=False)
    try:
        await session.run(operations.require(session.core, levels.STREAMS))
        job = await session.run(operations.show(session.core, arguments.id))
        mappings = mappings or job.spec.ports
        _check(job, session.user, mappings, arguments.rank)
        forwarder = Forwarder(session, mappings, say, arguments.rank)
        try:
            await forwarder.listen(job)
            _print_ports(forwarder, job, as_json=arguments.json)
            return await forwarder.serve(job.id)
        finally:
            await forwarder.close()
    finally:
        await session.close()


def _check(job: Job, user: str, mappings: tuple[PortMapping, ...], rank: int | None) -> None:
    if job.user != user:
        raise GpubusError(f"job {job.id} is {job.user}'s, and only its owner may connect to it.")
    if job.state in FINAL_STATES:
        raise GpubusError(f"job {job.id} has ended ({job.state}), so it has no ports.")
    if not mappings:
        raise InputError(
            f"job {job.id} was submitted with no --port.\n"
            f"Name the port that it listens on, as in: gpubus forward {job.id} 6006"
        )
    has_free_port = any(each.port == ANY_PORT for each in job.spec.ports)
    if not has_free_port and any(each.port == ANY_PORT for each in mappings):
        raise InputError(
            f"job {job.id} was not submitted with --port 0, so its host picked no port for it.\n"
            "Name the port that it listens on."
        )
    require_rank(job, rank or 0)


def _print_ports(forwarder: Forwarder, job: Job, *, as_json: bool) -> None:
    if as_json:  # On one line, so that a program can read it while the command goes on.
        ports = [{"local": each.local, "port": each.port} for each in forwarder.ports]
        print(json.dumps(ports), flush=True)
    else:
        for each in forwarder.ports:
            print(each.in_words(job.id), flush=True)
    if job.state == "queued":
        say(f"job {job.id} is still queued. Its ports work once it runs.")
