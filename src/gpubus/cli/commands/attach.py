"""`attach`: takes up a shell or a notebook that was left."""

import argparse
import asyncio
from functools import partial

from gpubus.api.connection.asynchronous import AsyncSession
from gpubus.api.connection.job_command import CommandRefused, running_lease
from gpubus.cli.arguments import count
from gpubus.cli.commands import notebook
from gpubus.cli.connection import connect
from gpubus.cli.job_terminal import JobTerminal, terminal_size, terminal_variables
from gpubus.cli.leaving import Leave, until_signalled
from gpubus.cli.main import Action
from gpubus.home.paths import Home
from gpubus.model.errors import GpubusError
from gpubus.services.client import operations
from gpubus.services.host.keeper.exec.protocol import NO_SHELL
from gpubus.views.keyboard import require_a_terminal


def define_attach(parser: argparse.ArgumentParser) -> Action:
    parser.description = (
        "Take up a shell that you left, or that lost its terminal, and show its recent output.\n"
        "A terminal that still has the shell is detached from it. Ctrl-] detaches this one.\n"
        "Of a notebook, it prints the link again, as `gpubus notebook --job ID` does."
    )
    add = parser.add_argument
    add("id", type=count, metavar="ID", help="the job")
    add("--shell", type=count, metavar="N", help="which of its shells (default: the last one left)")
    add("--rank", type=count, default=0, metavar="N", help="of a gang, which rank (default: 0)")
    return _attach


def _attach(arguments: argparse.Namespace) -> int:
    if arguments.shell is None and not arguments.rank and _is_a_notebook(arguments.id):
        return notebook.reconnect(arguments.id)
    advice = f"To follow a job's output, use `gpubus logs {arguments.id} --follow`."
    require_a_terminal("attach", advice)
    # Not on uvloop, which would leave the user's terminal non-blocking.
    return asyncio.run(until_signalled(partial(_work, arguments)))


def _is_a_notebook(job_id: int) -> bool:
    with connect() as session:
        return session.run(operations.show(session.core, job_id)).spec.interactive == "notebook"


async def _work(arguments: argparse.Namespace, leave: Leave) -> int:
    session = AsyncSession(Home.locate(), start=False)
    try:
        job = await session.run(operations.show(session.core, arguments.id))
        lease = await running_lease(session, job, arguments.rank)
        terminal = JobTerminal(session, job, lease, arguments.rank, leave)
        try:
            await terminal.command.attach(
                arguments.shell, env=terminal_variables(), size=terminal_size()
            )
        except CommandRefused as refusal:
            if refusal.cause != NO_SHELL:
                raise
            rank = f" --rank {arguments.rank}" if arguments.rank else ""
            raise GpubusError(
                f"{refusal}\nOpen one in it: gpubus shell --job {job.id}{rank}\n"
                f"Or follow its output: gpubus logs {job.id} --follow"
            ) from None
        return await terminal.work(ends_when_killed=False)
    finally:
        await session.close()
