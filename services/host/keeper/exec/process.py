"""One process that the exec server starts in a job, with its pipes or its terminal."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import struct
import subprocess
import termios
from collections.abc import Sequence
from functools import partial

from .. import ulimits
from ..protocol import LaunchSpec
from .protocol import CHUNK_BYTES, OWN_SHELL, STDERR, STDOUT
from .surroundings import Surroundings

_RUN_OWN_SHELL = b'for s in "$SHELL" bash sh; do command -v "$s" >/dev/null && exec "$s" "$@"; done'
_EXTRA_NAMES = b"GPUBUS_EXEC_KEEP"  # Tells a container's prefix which variables to pass on.
_END_OF_FILE_KEY = b"\x04"
_F_SETPIPE_SZ = 1031  # Python names it only from 3.10.


class ExecProcess:
    """The process leads a session of its own. Its descriptors here never block."""

    def __init__(
        self,
        spec: LaunchSpec,
        surroundings: Surroundings,
        argv: list[bytes],
        extra_env: dict[bytes, bytes],
        size: Sequence[int] | None,
    ) -> None:
        """Start the process, on a terminal if there is a `size`. Raise OSError if that fails."""
        self.has_terminal = size is not None
        self.input: int | None
        self.outputs: dict[int, bytes]  # The kind of message that each descriptor gives.
        if size is None:
            (stdin, self.input), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
            self.outputs = {out: STDOUT, err: STDERR}
            for fd in (stdin, stdout):
                with contextlib.suppress(OSError):  # The account's pipes may be at their limit.
                    fcntl.fcntl(fd, _F_SETPIPE_SZ, 2 * CHUNK_BYTES)
        else:
            self.input, stdin = os.openpty()
            stdout = stderr = stdin
            self.outputs = {os.dup(self.input): STDOUT}
            self.resize(size)
        if argv[0] == OWN_SHELL.encode():
            argv = [b"/bin/sh", b"-c", _RUN_OWN_SHELL, b"gpubus", *argv[1:]]
        if spec.exec_prefix:
            argv = [*map(os.fsencode, spec.exec_prefix), *argv]
            extra_env = {**extra_env, _EXTRA_NAMES: b" ".join(extra_env)}
        env = {**surroundings.env, **extra_env}
        if self.has_terminal:  # With these, curses would ignore the terminal's own size.
            env.pop(b"COLUMNS", None)
            env.pop(b"LINES", None)
        try:
            self._process = subprocess.Popen(
                argv,
                env=env,
                cwd=surroundings.cwd,
                umask=spec.umask,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
                preexec_fn=partial(_finish_child, spec, self.has_terminal),
            )
        except BaseException:
            self.close()
            raise
        finally:
            for fd in {stdin, stdout, stderr}:
                os.close(fd)
        for fd in (self.input, *self.outputs):
            os.set_blocking(fd, False)

    def poll(self) -> int | None:
        """Return the exit code, the negated number of a fatal signal, or None while it runs."""
        return self._process.poll()

    def resize(self, size: Sequence[int]) -> None:
        if self.has_terminal and self.input is not None:
            rows, columns = size
            fcntl.ioctl(self.input, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def signal(self, number: int) -> None:
        """Signal the process's group, and on a terminal the group in the foreground too."""
        groups = {self._process.pid}
        if self.has_terminal and self.input is not None:
            with contextlib.suppress(OSError):
                groups.add(os.tcgetpgrp(self.input) or self._process.pid)
        for group in groups:
            with contextlib.suppress(OSError):
                os.killpg(group, number)

    def hang_up(self) -> None:
        self.signal(signal.SIGHUP if self.has_terminal else signal.SIGTERM)
        self.signal(signal.SIGCONT)

    def end_input(self) -> None:
        if self.input is None:
            return
        if self.has_terminal:
            with contextlib.suppress(OSError):
                os.write(self.input, _END_OF_FILE_KEY)
        else:
            os.close(self.input)
            self.input = None

    def close_output(self, fd: int) -> None:
        del self.outputs[fd]
        os.close(fd)

    def close(self) -> None:
        for fd in list(self.outputs):
            self.close_output(fd)
        if self.input is not None:
            os.close(self.input)
            self.input = None


def _finish_child(spec: LaunchSpec, has_terminal: bool) -> None:
    """This runs in the new process, before its program does."""
    if has_terminal:
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    ulimits.apply(ulimits.changes_for(spec.ulimits))
