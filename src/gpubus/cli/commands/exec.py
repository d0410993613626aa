"""`exec`: runs one more command inside a running job."""

import argparse
import asyncio
import errno
import os
import signal
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from contextlib import closing, suppress
from functools import partial
from typing import Any, TypeVar

import uvloop

from gpubus.api.connection.asynchronous import AsyncSession
from gpubus.api.connection.job_command import JobCommand, running_lease
from gpubus.api.forwarding.stdin_sender import read_input
from gpubus.cli.arguments import count
from gpubus.cli.job_output import JobOutput
from gpubus.cli.leaving import Leave, until_signalled
from gpubus.cli.main import Action
from gpubus.cli.terminal import say
from gpubus.home.paths import Home
from gpubus.model.errors import GpubusError, InputError
from gpubus.services.client import operations

T = TypeVar("T")


def define_exec(parser: argparse.ArgumentParser) -> Action:
    parser.usage = "%(prog)s ID [--rank N] -- COMMAND..."
    parser.description = (
        "Run a command in your running job's folder, with its variables and its GPUs.\n"
        "The command gets this one's input and Ctrl-C, and gives it its exit code.\n"
        "For a terminal, use `gpubus shell --job ID`."
    )
    parser.add_argument("id", type=count, metavar="ID", help="the job")
    parser.add_argument(
        "--rank", type=count, default=0, metavar="N", help="of a gang, which rank (default: 0)"
    )
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, help="the program and its arguments, passed untouched"
    )
    return partial(_exec, parser)


def _exec(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    argv: list[str] = arguments.command
    if argv and argv[0].startswith("-"):  # argparse leaves it all that follows the id.
        options_end = argv.index("--") if "--" in argv else len(argv)
        parser.parse_args([*argv[:options_end], str(arguments.id)], arguments)
        argv = argv[options_end + 1 :]
    if not argv:
        raise InputError(
            f"there is no command to run.\nPut one after --: gpubus exec {arguments.id} -- ls"
        )
    return uvloop.run(_run(arguments.id, arguments.rank, argv))


async def _run(job_id: int, rank: int, argv: list[str]) -> int:
    session = AsyncSession(Home.locate(), start=False)
    try:
        job = await session.run(operations.show(session.core, job_id))
        lease = await running_lease(session, job, rank)
        async with JobCommand(session, job_id, lease, say) as command:
            return await until_signalled(partial(_see_through, command, argv))
    finally:
        await session.close()


async def _see_through(command: JobCommand, argv: list[str], leave: Leave) -> int:
    await command.start(argv)

    def pass_on(number: signal.Signals) -> None:
        if command.is_cut_off:
            leave(number)
        command.signal(number.name)

    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGQUIT):
        loop.add_signal_handler(number, pass_on, number)
    # In a shell's background, reading the terminal then fails, and does not stop this process.
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)
    sending = asyncio.wrap_future(_in_a_thread(partial(_copy_input, command, loop)))
    showing = asyncio.wrap_future(_in_a_thread(partial(_copy_output, command, loop)))
    try:
        await asyncio.wait((sending, showing), return_when=asyncio.FIRST_COMPLETED)
        if not showing.done():
            sending.result()
        await showing
    finally:
        sending.cancel()
        showing.cancel()
    assert command.exit is not None
    if command.exit.detail:
        say(f"{command.exit.detail}.{_hint_for(argv)}")
    if command.exit.has_job_ended and command.exit.code:
        say(f"job {command.job_id} has ended, and so has the command.")
    return command.exit.code


def _hint_for(argv: list[str]) -> str:
    return " A whole command line needs `sh -c` before it." if " " in argv[0] else ""


def _in_a_thread(work: Callable[[], None]) -> Future[None]:
    """Start work that may block for good on stdin or stdout, and that an exit leaves behind."""
    future: Future[None] = Future()

    def run() -> None:
        future.set_running_or_notify_cancel()
        try:
            work()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=run, daemon=True).start()
    return future


def _copy_input(command: JobCommand, loop: asyncio.AbstractEventLoop) -> None:
    async def send(data: bytes) -> bool:
        command.write(data)
        return await command.drain()

    is_a_terminal = os.isatty(0)
    try:
        while data := read_input(0, is_a_terminal=is_a_terminal):
            if not _on_the_loop(send(data), loop):
                return
    except OSError as error:
        # A shell's background cannot read its terminal, and `nohup` leaves no input to read.
        if not is_a_terminal and error.errno != errno.EBADF:
            raise GpubusError(
                f"its input cannot be read: {error.strerror}.\n"
                "The command was stopped, so that it takes no part of that for the whole."
            ) from None
    loop.call_soon_threadsafe(command.write_eof)


def _copy_output(command: JobCommand, loop: asyncio.AbstractEventLoop) -> None:
    with closing(JobOutput({"stdout": 1, "stderr": 2})) as here:
        while output := _on_the_loop(command.read(), loop):
            here.write("stderr" if output.is_stderr else "stdout", output.data)


def _on_the_loop(coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> T | None:
    """Wait in a thread for the coroutine's value, which is None if the loop has stopped."""
    with suppress(CancelledError, RuntimeError):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()
    coroutine.close()
    return None
