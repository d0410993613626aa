"""Runs a command inside one's own running job. `exec`, `shell`, `attach` and ssh are built on it.

`keeper/exec/protocol.py` has the messages, and says how a command outlives its connection.
"""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from math import inf
from typing import Any, NamedTuple, Self

from gpubus.api.connection.asynchronous import AsyncSession
from gpubus.home.machine import now_s
from gpubus.messages import levels
from gpubus.messages.jobs import FINAL_STATES, Job, Lease
from gpubus.messages.streams import Target
from gpubus.model.errors import GpubusError, InputError, Unreachable
from gpubus.runtime.streams import Stream, StreamError
from gpubus.services.client import operations
from gpubus.services.host.keeper.exec import protocol
from gpubus.services.host.keeper.exec.protocol import Message

KEEP_COMMAND_S = 30.0  # A command is ended once its host has not heard from its client so long.
KEEP_SHELL_S = 24 * 3600.0
BEAT_S = 1.0
CUT_OFF_BEATS = 5
SLOW_START_BEATS = 3
RETRY_S = 0.1
GOODBYE_S = 2.0
ACKS_IN_A_WINDOW = 4
_TARGET = Target(is_exec=True, patience_ms=24 * 3600 * 1000)  # The job's files may be on the way.


class Size(NamedTuple):
    rows: int
    columns: int


class Output(NamedTuple):
    data: bytes
    is_stderr: bool  # All that a terminal shows counts as stdout.


class Exit(NamedTuple):
    code: int  # As a shell gives it: 127 for a missing program, and 128 plus a signal's number.
    signal: str | None  # The name of the signal that ended the command, such as "SIGINT".
    detail: str | None  # Why the command could not start.
    has_job_ended: bool  # The job was ending by then, which ends its commands.


class CommandRefused(GpubusError):
    """The job's keeper turned this client away. `cause` is one of those in its protocol."""

    def __init__(self, job_id: int, cause: str, reason: str) -> None:
        super().__init__(f"job {job_id}: {reason}.")
        self.cause = cause
        self.reason = reason


def require_own_unfinished(job: Job, user: str) -> None:
    """Raise GpubusError unless the user may work in the job, now or once it has started."""
    if job.user != user:
        raise GpubusError(f"job {job.id} is {job.user}'s, and only its owner may work in it.")
    if job.state in FINAL_STATES:
        raise GpubusError(
            f"job {job.id} has ended ({job.state}), so nothing can run in it.\n"
            f"Read what it printed: gpubus logs {job.id}"
        )


def require_rank(job: Job, rank: int) -> None:
    """Raise InputError unless the job has the rank, or may get it later."""
    ranks = max(job.spec.nodes, job.spec.max_nodes, len(job.leases))
    if rank >= ranks:
        has = f"ranks 0 to {ranks - 1}" if ranks > 1 else "only rank 0"
        raise InputError(f"job {job.id} has {has}, so there is no rank {rank}.")


async def running_lease(session: AsyncSession, job: Job, rank: int = 0) -> Lease:
    """Return the lease of a rank of one's own running job, or raise GpubusError to say why not."""
    await session.run(operations.require(session.core, levels.STREAMS))
    require_own_unfinished(job, session.user)
    require_rank(job, rank)
    if not job.leases:
        why = f": {job.reason}" if job.reason else ""
        raise GpubusError(f"job {job.id} is queued{why}.\nTry again once it runs.")
    if rank >= len(job.leases):
        raise GpubusError(f"rank {rank} of job {job.id} has not started.\nTry again later.")
    if not _is_running(job, job.leases[rank]):
        raise GpubusError(f"rank {rank} of job {job.id} has ended.\nName another with --rank.")
    return job.leases[rank]


class JobCommand:
    """One command in a job, with the job's folder, variables, GPUs and rights.

    Call one of `start`, `start_shell` and `attach`. Then one task may `read` while another writes.
    A broken connection is made again, and no byte is lost. Any other failure is a GpubusError from
    those three or from `read`. As a context manager, it is closed at the end of the block.

    `tell` gets a sentence for the user when the start is slow, and when the host falls silent.
    """

    def __init__(
        self,
        session: AsyncSession,
        job_id: int,
        lease: Lease,
        tell: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.job_id = job_id
        self.lease = lease
        self.exit: Exit | None = None
        self.shell: int | None = None  # A shell's number in its job. The next three are a shell's.
        self.other_shells: list[int] = []
        self.is_main = False  # The job ends with this shell.
        self.keep_s = KEEP_COMMAND_S
        self._session = session
        self._tell = tell
        self._client = os.urandom(12).hex()
        self._id: str | None = None  # Known from the first welcome on.
        self._size: Size | None = None
        self._stream: Stream | None = None  # While it is welcome.
        self._tasks: list[asyncio.Task[None]] = []
        self._error: GpubusError | None = None
        self._changed = asyncio.Event()  # For callers. It is replaced each time that it is set.
        self._has_news = asyncio.Event()  # There is something to send.
        self._silent_beats = 0
        self._failing_since_s = inf
        self._unread: deque[Message] = deque()
        self._received = 0  # The host's numbered messages.
        self._unacknowledged_bytes = 0
        self._unconfirmed: deque[Message] = deque()  # Our own numbered messages.
        self._unconfirmed_bytes = 0
        self._confirmed = 0
        self._sent = 0  # On this connection, or confirmed on an earlier one.
        self._backlog_bytes = 0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def is_cut_off(self) -> bool:
        return self._silent_beats >= CUT_OFF_BEATS

    async def start(
        self,
        argv: Sequence[str | bytes],
        *,
        env: Mapping[str, str] | None = None,
        size: Size | None = None,
        keep_s: float = KEEP_COMMAND_S,
    ) -> None:
        """Start a command: on a terminal if there is a `size`, and otherwise with pipes.

        `env` is added to the job's variables. An `argv` of `[OWN_SHELL]` is the user's shell, and
        any further words are that shell's arguments.
        """
        self._size = size
        await self._open({"start": _start_fields(argv, env, keep_s) | {"size": size}})

    async def start_shell(
        self, argv: Sequence[str] | None, *, env: Mapping[str, str], size: Size, keep_s: float
    ) -> None:
        """Start a shell, which can be left. With no `argv`, open a shell job's main shell."""
        self._size = size
        await self._open({"start": _shell_fields(argv, env, keep_s) | {"size": size}})

    async def attach(self, shell: int | None, *, env: Mapping[str, str], size: Size) -> None:
        """Take up a shell. `env` is for a main shell that nobody has opened yet."""
        self._size = size
        or_start = _shell_fields(None, env, KEEP_SHELL_S)
        await self._open({"attach": {"shell": shell, "size": size, "or_start": or_start}})

    async def read(self) -> Output | None:
        """Return the next output, or None once the command has ended and `exit` says how."""
        while not self._unread:
            if self.exit:
                return None
            await self._wait_for_a_change()
        message = self._unread.popleft()
        self._unacknowledged_bytes += message.cost_bytes()
        window_bytes = protocol.window_bytes(has_terminal=self._size is not None)
        if self._unacknowledged_bytes >= window_bytes / ACKS_IN_A_WINDOW:
            self._has_news.set()
        return Output(data=message.body, is_stderr=message.kind == protocol.STDERR)

    def write(self, data: bytes) -> None:
        """Queue input for the command. Await `drain` afterwards, unless there is only a little."""
        for start in range(0, len(data), protocol.CHUNK_BYTES):
            self._queue(Message(protocol.INPUT, data[start : start + protocol.CHUNK_BYTES]))

    async def drain(self) -> bool:
        """Wait until the command has room for more input. Return False if it never will."""
        while not (self.exit or self._error):
            if self._unconfirmed_bytes + self._backlog_bytes < protocol.WINDOW_BYTES:
                return True
            await self._changed.wait()
        return False

    def write_eof(self) -> None:
        self._queue(Message(protocol.INPUT))

    def resize(self, size: Size) -> None:
        self._size = size
        self._queue(protocol.with_fields(protocol.RESIZE, size=size))

    def signal(self, name: str) -> None:
        """Send a signal, such as "SIGINT", to the command's process group."""
        self._queue(protocol.with_fields(protocol.SIGNAL, name=name))

    async def close(self, *, keep: bool = False) -> None:
        """End the command if it still runs, or with `keep` leave a shell for `attach`."""
        stream = self._stream
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._fail(GpubusError("the command was closed."))
        if stream is None:
            return
        self._stream = None
        last = [Message(protocol.LEAVE if keep else protocol.HANG_UP)]
        if self.exit:
            last = [protocol.with_fields(protocol.ACK, consumed=self._received)]
        elif keep:  # The last keys may have come with the one that leaves.
            last = [*self._unsent(), *last]
        with suppress(StreamError, TimeoutError):
            async with asyncio.timeout(0 if self.is_cut_off else GOODBYE_S):
                await stream.write(b"".join(message.encode() for message in last))
                await stream.close()
        stream.abort()

    async def _open(self, request: dict[str, Any]) -> None:
        self._tasks = [
            asyncio.create_task(self._keep_connected(request)),
            asyncio.create_task(self._keep_beating()),
        ]
        while self._id is None:
            await self._wait_for_a_change()

    async def _keep_beating(self) -> None:
        """Count the host's silence in beats, so that no time counts in which this machine slept."""
        while not self.exit:
            await asyncio.sleep(BEAT_S)
            self._has_news.set()
            self._silent_beats += 1
            if self._id is None:
                if self._silent_beats == SLOW_START_BEATS:
                    self._tell(f"waiting for job {self.job_id} to start its command.")
            elif self._silent_beats == CUT_OFF_BEATS:
                self._tell("no answer from its host; still trying. Ctrl-C leaves.")
            elif self._silent_beats * BEAT_S > 2 * max(self.keep_s, KEEP_COMMAND_S):
                message = f"{self.lease.host} does not answer. It ends the command by itself."
                self._fail(Unreachable(message))

    async def _keep_connected(self, request: dict[str, Any]) -> None:
        try:
            while not self.exit:
                try:
                    await self._converse(request)
                except StreamError as error:
                    if error.cause == "denied" or (error.cause == "refused" and self._id is None):
                        raise
                    if error.cause == "lost" and self._gives_up_starting():
                        raise
                    if error.cause == "job_ended":  # Or else its host has yet to hear of it.
                        await self._require_running()
                except Unreachable:
                    if self._gives_up_starting():
                        raise
                await asyncio.sleep(RETRY_S * min(1 + self._silent_beats, 10))
        except GpubusError as error:
            self._fail(error)

    def _gives_up_starting(self) -> bool:
        """Take note of a failure to reach the host, and return whether to report it."""
        self._failing_since_s = min(self._failing_since_s, now_s())
        patience_s = self._session.core.patience_s
        return self._id is None and now_s() > self._failing_since_s + patience_s

    async def _require_running(self) -> None:
        with suppress(Unreachable):
            job = await self._session.run(operations.show(self._session.core, self.job_id))
            if not _is_running(job, self.lease):
                raise CommandRefused(self.job_id, protocol.JOB_ENDED, "it is no longer running")

    async def _converse(self, request: dict[str, Any]) -> None:
        """Serve one connection, until it ends or the command does."""
        stream = await self._session.open_stream(self.job_id, self.lease, _TARGET)
        self._failing_since_s = inf
        if self._id is not None:
            request = {"resume": {"id": self._id, "received": self._received, "size": self._size}}
        decoder = protocol.Decoder()
        sending = asyncio.create_task(self._keep_sending(stream))
        try:
            hello = protocol.with_fields(protocol.HELLO, client=self._client, **request)
            await stream.write(hello.encode())
            while not self.exit and (data := await stream.read()):
                for message in decoder.feed(data):
                    self._on_message(stream, message)
                self._on_change()
        except GpubusError:
            self._drop(stream)
            raise
        finally:
            sending.cancel()
        if not self.exit:
            self._drop(stream)

    def _drop(self, stream: Stream) -> None:
        stream.abort()
        self._stream = None

    async def _keep_sending(self, stream: Stream) -> None:
        with suppress(StreamError):
            while await self._has_news.wait():
                self._has_news.clear()
                if self._stream is not stream:  # It is not welcome yet.
                    continue
                messages = self._unsent()
                self._sent += len(messages)
                self._unacknowledged_bytes = 0
                consumed = self._received - len(self._unread)
                messages.append(protocol.with_fields(protocol.ACK, consumed=consumed))
                await stream.write(b"".join(message.encode() for message in messages))

    def _on_message(self, stream: Stream, message: Message) -> None:
        if message.kind in (protocol.STDOUT, protocol.STDERR):
            self._received += 1
            self._unread.append(message)
        elif message.kind == protocol.EXIT:
            self._received += 1
            fields = message.fields()
            self.exit = Exit(
                code=fields["exit_code"],
                signal=fields["signal"],
                detail=fields["detail"],
                has_job_ended=fields["has_job_ended"],
            )
        elif message.kind == protocol.STATUS:
            fields = message.fields()
            self._confirm(fields["received"])
            self._backlog_bytes = fields["backlog_bytes"]
        elif message.kind == protocol.WELCOME:
            self._stream = stream
            self._on_welcome(message.fields())
        elif message.kind == protocol.REFUSED:
            fields = message.fields()
            raise CommandRefused(self.job_id, fields["cause"], fields["reason"])
        if self._id is not None:
            self._silent_beats = 0

    def _on_welcome(self, welcome: dict[str, Any]) -> None:
        self._id = welcome["id"]
        self.shell = welcome["shell"]
        self.other_shells = welcome["other_shells"]
        self.is_main = welcome["is_main"]
        self.keep_s = welcome["keep_s"]
        if welcome["is_fresh"]:  # Both ends count from the start again, and old keys are dropped.
            self._confirm(self._confirmed + len(self._unconfirmed))
            self._confirmed = 0
            self._received = 0
        self._confirm(welcome["received"])
        self._sent = self._confirmed
        self._has_news.set()

    def _unsent(self) -> list[Message]:
        return list(islice(self._unconfirmed, self._sent - self._confirmed, None))

    def _queue(self, message: Message) -> None:
        self._unconfirmed.append(message)
        self._unconfirmed_bytes += message.cost_bytes()
        self._has_news.set()

    def _confirm(self, count: int) -> None:
        while self._confirmed < count and self._unconfirmed:
            self._unconfirmed_bytes -= self._unconfirmed.popleft().cost_bytes()
            self._confirmed += 1

    def _fail(self, error: GpubusError) -> None:
        self._error = self._error or error
        self._on_change()

    def _on_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _wait_for_a_change(self) -> None:
        if self._error:
            raise self._error
        await self._changed.wait()


def _is_running(job: Job, lease: Lease) -> bool:
    """Return whether the lease is still one of the job's, as far as the scheduler knows."""
    ended_ranks = {*job.done_on, *(job.elastic.out if job.elastic else ())}
    return job.state not in FINAL_STATES and any(
        (each.host, each.number) == (lease.host, lease.number) and rank not in ended_ranks
        for rank, each in enumerate(job.leases)
    )


def _start_fields(
    argv: Sequence[str | bytes], env: Mapping[str, str] | None, keep_s: float
) -> dict[str, Any]:
    return {
        "argv": [_as_text(word) for word in argv],
        "env": {_as_text(name): _as_text(value) for name, value in (env or {}).items()},
        "keep_s": keep_s,
    }


def _shell_fields(
    argv: Sequence[str] | None, env: Mapping[str, str], keep_s: float
) -> dict[str, Any]:
    return _start_fields(argv or (), env, keep_s) | {"is_shell": True, "is_main": argv is None}


def _as_text(word: str | bytes) -> str:
    """Latin-1 maps every byte to a character and back, whatever the two locales are."""
    return os.fsencode(word).decode("latin-1")
