"""`exec`: runs one more command inside a running job."""

import argparse
import asyncio
import os
import select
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
from gpubus.cli.arguments import count
from gpubus.cli.job_output import JobOutput
from gpubus.cli.leaving import until_signalled
from gpubus.cli.main import Action
from gpubus.cli.terminal import say
from gpubus.home.paths import Home
from gpubus.model.errors import InputError
from gpubus.services.client import operations
from gpubus.services.host.keeper.exec.protocol import CHUNK_BYTES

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


async def _see_through(command: JobCommand, argv: list[str], leave: Callable[[int], None]) -> int:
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
    _in_a_thread(partial(_copy_input, command, loop))
    await asyncio.wrap_future(_in_a_thread(partial(_copy_output, command, loop)))
    assert command.exit is not None
    if command.exit.detail:
        say(f"{command.exit.detail}.{_hint_for(argv)}")
    if command.exit.has_job_ended and command.exit.code:
        say(f"job {command.job_id} has ended, and so has the command.")
    return command.exit.code


def _hint_for(argv: list[str]) -> str:
    return " A whole command line needs `sh -c` before it." if " " in argv[0] else ""


def _in_a_thread(work: Callable[[], None]) -> Future[None]:
    """Start work that may block for good on a standard stream, and that an exit leaves behind."""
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

    while data := _read_input():
        if not _on_the_loop(send(data), loop):
            return
    loop.call_soon_threadsafe(command.write_eof)


def _read_input() -> bytes:
    while True:
        try:
            return os.read(0, CHUNK_BYTES)
        except BlockingIOError:  # Some other program left it non-blocking.
            select.select([0], [], [])
        except OSError:
            return b""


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
