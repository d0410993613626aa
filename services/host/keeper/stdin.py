"""Feeds a job's standard input, for `gpubus run --stdin`.

The job reads a pipe. Its keeper holds the other end, and fills it from a **sender**, who connects
to a Unix socket in the lease's folder. A connection may break at any moment, as when the host
daemon restarts, so the end of a connection is never taken for the end of the input.

- The sender writes **pieces**: a length of 4 bytes, and then so many bytes. An empty piece ends
  the input.
- The keeper writes **receipts**: how many bytes it has put in the pipe, and whether the pipe is
  closed. It writes one as soon as a sender connects, and that sender goes on from there.

A job that has read all there is, and whose sender stays away, is **cut off**. Its keeper then stops
it with the pipe still open, so that it cannot take a part of its input for the whole.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import socket
import struct
import termios
import time

from . import sockets

SOCKET_NAME = "stdin.sock"
LENGTH = struct.Struct("!I")
RECEIPT = struct.Struct("!Q?")
CUT_OFF = "its input was cut off, because the `gpubus run` that sent it went away"
_READ_BYTES = 2**18
_PIPE_BYTES = 2**20  # A large pipe wakes the keeper less often.
_F_SETPIPE_SZ = 1031


class StdinFeeder:
    """The keeper's end of one job's input. Call `proceed` whenever `fileno` is readable."""

    def __init__(self, folder: str, patience_s: float) -> None:
        """`patience_s` is how long the job may be without a sender."""
        self._listener = sockets.listen_in(folder, SOCKET_NAME)
        self.jobs_end, pipe = os.pipe()  # The caller closes `jobs_end` once the job has it.
        os.set_blocking(pipe, False)
        with contextlib.suppress(PermissionError):  # The account has used up its share of pipes.
            fcntl.fcntl(pipe, _F_SETPIPE_SZ, _PIPE_BYTES)
        self._pipe: int | None = pipe
        self._patience_s = patience_s
        self._written_bytes = 0
        self._sender: socket.socket | None = None
        self._alone_since_s = time.monotonic()
        # The rest belongs to the present sender.
        self._received = bytearray()
        self._piece_left_bytes = 0
        self._last_receipt = b""
        self._epoll = select.epoll()
        self._epoll.register(self._listener, select.EPOLLIN)
        self._epoll.register(pipe, 0)

    def fileno(self) -> int:
        return self._epoll.fileno()

    def proceed(self) -> None:
        """Do all that can be done without waiting."""
        ready = dict(self._epoll.poll(0))
        if self._pipe is not None and ready.get(self._pipe, 0) & select.EPOLLERR:
            self._close_pipe()  # The job has closed its input.
        if self._listener.fileno() in ready:
            self._accept()
        elif self._sender and ready.get(self._sender.fileno(), 0) & ~select.EPOLLOUT:
            self._receive(self._sender)
        is_pipe_full = not self._fill_pipe()
        if self._pipe is not None:
            self._epoll.modify(self._pipe, select.EPOLLOUT if is_pipe_full else 0)
        is_receipt_due = not self._send_receipt()
        if self._sender:
            wanted = 0 if is_pipe_full else select.EPOLLIN
            self._epoll.modify(self._sender, wanted | (select.EPOLLOUT if is_receipt_due else 0))

    def is_cut_off(self) -> bool:
        if self._pipe is None or self._sender:
            return False
        if time.monotonic() < self._alone_since_s + self._patience_s:
            return False
        nothing = bytes(4)
        return fcntl.ioctl(self._pipe, termios.FIONREAD, nothing) == nothing

    def close(self) -> None:
        self._drop_sender()
        self._close_pipe()
        self._close_own_objects()

    def become_stdin(self) -> None:
        """Make the pipe this process's standard input. This runs in a warm job's new process."""
        os.dup2(self.jobs_end, 0)
        # Left open, they would close their numbers as the job exits, and those are its files then.
        self._close_own_objects()

    def _close_own_objects(self) -> None:
        self._listener.close()
        self._epoll.close()

    def _accept(self) -> None:
        """Take a new sender in place of the old one, whose connection may be dead unnoticed."""
        try:
            connection, _ = self._listener.accept()
        except OSError:
            return
        if sockets.is_from_a_confined_job(connection):
            connection.close()
            return
        self._drop_sender()
        connection.setblocking(False)
        self._sender = connection
        self._epoll.register(connection, select.EPOLLIN)

    def _drop_sender(self) -> None:
        if self._sender:
            self._epoll.unregister(self._sender)
            self._sender.close()
            self._sender = None
            self._alone_since_s = time.monotonic()
        self._received.clear()
        self._piece_left_bytes = 0
        self._last_receipt = b""

    def _receive(self, sender: socket.socket) -> None:
        try:
            data = sender.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._drop_sender()
        elif self._pipe is not None:
            self._received += data

    def _fill_pipe(self) -> bool:
        """Move what was received to the pipe. Return False if the pipe has no room for it all."""
        while self._pipe is not None and self._received:
            if self._piece_left_bytes:
                try:
                    count = os.write(self._pipe, self._received[: self._piece_left_bytes])
                except BlockingIOError:
                    return False
                except BrokenPipeError:
                    self._close_pipe()
                    break
                del self._received[:count]
                self._piece_left_bytes -= count
                self._written_bytes += count
            elif len(self._received) >= LENGTH.size:
                (self._piece_left_bytes,) = LENGTH.unpack_from(self._received)
                del self._received[: LENGTH.size]
                if not self._piece_left_bytes:
                    self._close_pipe()
            else:
                break
        return True

    def _send_receipt(self) -> bool:
        """Tell the sender of any news. Return False if its socket has no room for that yet."""
        receipt = RECEIPT.pack(self._written_bytes, self._pipe is None)
        if self._sender is None or receipt == self._last_receipt:
            return True
        try:
            self._sender.send(receipt)  # A Unix socket takes so few bytes whole, or not at all.
        except BlockingIOError:
            return False
        except OSError:
            self._drop_sender()
        else:
            self._last_receipt = receipt
        return True

    def _close_pipe(self) -> None:
        if self._pipe is not None:
            self._epoll.unregister(self._pipe)
            os.close(self._pipe)
            self._pipe = None
