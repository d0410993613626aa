"""`shell`: opens a terminal on a GPU, or in a job that is running.

Either way, the shell is started and kept by the job's exec server, on its host. A shell with a GPU
of its own is the **main shell** of a job that does nothing else, and that ends when the shell does.
"""

import argparse
import asyncio
from contextlib import suppress
from functools import partial

from gpubus.api.connection.asynchronous import AsyncSession
from gpubus.api.connection.job_command import KEEP_SHELL_S, CommandRefused, running_lease
from gpubus.api.submit import send
from gpubus.api.submit.batch import Batch, describe_job
from gpubus.api.submit.options import GROUPS, JobOptions
from gpubus.bus.calls import until
from gpubus.cli.arguments import count, duration
from gpubus.cli.job_options import add_job_options, command_of, options_of
from gpubus.cli.job_output import JobOutput
from gpubus.cli.job_terminal import (
    JobTerminal,
    cancel_shell_job,
    tell_of_end,
    terminal_size,
    terminal_variables,
)
from gpubus.cli.leaving import Leave, until_signalled
from gpubus.cli.main import Action
from gpubus.cli.terminal import Narrator
from gpubus.home.paths import Home
from gpubus.messages import levels
from gpubus.messages.jobs import Job
from gpubus.model.errors import GpubusError, InputError, Unreachable
from gpubus.services.client import operations
from gpubus.services.client.core import Watch
from gpubus.services.host.keeper.exec.protocol import JOB_ENDED, OWN_SHELL, TAKEN_OVER
from gpubus.views.keyboard import require_a_terminal

# A shell runs once and cold, whatever the project's defaults are.
_ONCE: JobOptions = {"warm": False, "retries": 0, "preemptible": False, "failover": False}
LOOK_EVERY_S = 0.2


def define_shell(parser: argparse.ArgumentParser) -> Action:
    add = parser.add_argument
    add("--job", type=count, metavar="ID", help="open it in this running job of yours")
    add("--rank", type=count, metavar="N", help="with --job of a gang, which rank (default: 0)")
    add(
        "--keep-for",
        type=duration,
        default=KEEP_SHELL_S,
        metavar="T",
        help="how long it waits for `attach` once it is left (default: 24h); 0 ends it at once",
    )
    add_job_options(parser, for_shell=True)
    parser.usage = "%(prog)s [OPTIONS] [-- COMMAND...]"
    parser.description = (
        "Open a terminal on a GPU, with your shell or COMMAND in it. The job ends when that does.\n"
        "Ctrl-] or a lost connection leaves it running, and `gpubus attach ID` takes it up again."
    )
    return _shell


def _shell(arguments: argparse.Namespace) -> int:
    if arguments.job is None:
        require_a_terminal("shell", "For a command that needs none, use `gpubus run`.")
        work = partial(_in_a_new_job, _batch_of(arguments), arguments.keep_for)
    else:
        _refuse_job_options(arguments)
        require_a_terminal("shell", "For a command that needs none, use `gpubus exec`.")
        work = partial(_in_a_running_job, arguments)
    # Not on uvloop, which would leave the user's terminal non-blocking.
    return asyncio.run(until_signalled(work))


def _batch_of(arguments: argparse.Namespace) -> Batch:
    if arguments.rank is not None:
        raise InputError("--rank names a rank of a running gang.\nName the gang with --job ID.")
    options: JobOptions = {"name": "shell", **options_of(arguments), **_ONCE, "shell": False}
    options["env"] = {**terminal_variables(), **(options["env"] or {})}
    batch = describe_job(command_of(arguments) or [OWN_SHELL], options)
    # A project's defaults may ask for a gang, or for the ports of its trainings.
    spec = batch.specs[0]._replace(nodes=1, gang=None, max_nodes=0, ports=(), interactive="shell")
    return batch._replace(specs=[spec])


def _refuse_job_options(arguments: argparse.Namespace) -> None:
    for option in (option for group in GROUPS.values() for option in group):
        if getattr(arguments, option.name, None) is not None:
            raise InputError(
                f"{option.flag} is for a new job, and job {arguments.job} is running already.\n"
                f"Leave out {option.flag} or --job."
            )


async def _in_a_running_job(arguments: argparse.Namespace, leave: Leave) -> int:
    rank = arguments.rank or 0
    session = AsyncSession(Home.locate(), start=False)
    try:
        job = await session.run(operations.show(session.core, arguments.job))
        lease = await running_lease(session, job, rank)
        terminal = JobTerminal(session, job, lease, rank, leave)
        await terminal.command.start_shell(
            command_of(arguments) or [OWN_SHELL],
            env=terminal_variables(),
            size=terminal_size(),
            keep_s=arguments.keep_for,
        )
        return await terminal.work(ends_when_killed=True)
    finally:
        await session.close()


async def _in_a_new_job(batch: Batch, keep_s: float, leave: Leave) -> int:
    session = AsyncSession(Home.locate(), quiet=False)
    try:
        await session.run(operations.require(session.core, levels.STREAMS))
        watch = await _submit(session, batch)
        try:
            terminal = await _open_main_shell(session, watch, keep_s, leave)
        except (asyncio.CancelledError, GpubusError) as error:
            if not (isinstance(error, CommandRefused) and error.cause == TAKEN_OVER):
                await cancel_shell_job(session, watch.job_id)  # There is no shell to keep yet.
            raise
        if terminal is None:
            return await tell_of_end(session, watch.job_id)
        return await terminal.work(ends_when_killed=True)
    finally:
        await session.close()


async def _submit(session: AsyncSession, batch: Batch) -> Watch:
    """Submit the job. At a signal, stop in a way that leaves no job behind."""
    is_leaving = False
    sending = asyncio.create_task(
        session.run(
            send.send(
                session.core, session.home, session.user, batch, Narrator(), lambda: is_leaving
            )
        )
    )
    try:
        (watch,) = await asyncio.shield(sending)
    except asyncio.CancelledError:
        is_leaving = True
        with suppress(GpubusError, InterruptedError):
            for accepted in await sending:
                await cancel_shell_job(session, accepted.job_id)
        raise
    return watch


async def _open_main_shell(
    session: AsyncSession, watch: Watch, keep_s: float, leave: Leave
) -> JobTerminal | None:
    """Wait for the job, and start its shell. Return None if the job ends before that."""
    output = JobOutput({})
    while not watch.ended:
        job = await _news_of(session, watch)
        if job is None or watch.ended:
            continue
        if not job.leases:
            output.tell_status(job)
        else:
            terminal = JobTerminal(session, job, job.leases[0], 0, leave)
            try:
                await terminal.command.start_shell(
                    None, env={}, size=terminal_size(), keep_s=keep_s
                )
                return terminal
            except CommandRefused as refusal:
                if refusal.cause != JOB_ENDED:  # Or its host has put it back in the queue.
                    raise
    return None


async def _news_of(session: AsyncSession, watch: Watch) -> Job | None:
    """Wait briefly for a grant or an end. Return the job, or None if the scheduler is silent."""
    known = watch.leases
    with suppress(TimeoutError):
        await session.run(until(lambda: bool(watch.ended) or watch.leases != known), LOOK_EVERY_S)
    with suppress(Unreachable):
        job = await session.run(operations.show(session.core, watch.job_id))
        session.core.learn(job)
        return job
    return None
