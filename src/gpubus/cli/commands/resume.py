"""`resume`: gives jobs again to a host that was drained or set aside, and to its cards."""

import argparse

from gpubus.cli.connection import connect
from gpubus.cli.host_requests import send_host_request
from gpubus.cli.main import Action
from gpubus.cli.terminal import say
from gpubus.messages.asking import DrainHost
from gpubus.model.errors import GpubusError
from gpubus.model.text import printable
from gpubus.services.client import operations


def define_resume(parser: argparse.ArgumentParser) -> Action:
    parser.add_argument("host", metavar="HOST")
    return _resume


def _resume(arguments: argparse.Namespace) -> int:
    send_host_request(DrainHost(name=arguments.host, draining=False))
    with connect() as session:
        hosts = session.run(operations.list_hosts(session.core))
    for host in hosts:
        if host.name == arguments.host and host.is_set_aside:
            raise GpubusError(
                f"{host.name} is still set aside: {printable(host.reason or '')}\n"
                "Mend that there. The host then takes jobs again by itself."
            )
    say(f"{arguments.host} takes jobs again.")
    return 0
