"""A command on a real terminal, whose screen is kept by a terminal emulator."""

import fcntl
import os
import select
import signal
import subprocess
import termios

import pyte

from support.cluster import GPUBUS
from support.machines import Account
from support.waiting import until

VARIABLES = {"TERM": "xterm", "SHELL": "/bin/sh", "PS1": "ready> ", "LANG": "C.UTF-8"}


def _how_to_start(cluster, arguments):
    if isinstance(cluster, Account):
        variables = (f"{name}={value}" for name, value in VARIABLES.items())
        command = ("env", *variables, cluster.machine.python, "-m", "gpubus", *arguments)
        return {"args": cluster.machine.command(*cluster.as_them(*command))}
    env = {k: v for k, v in cluster.env.items() if k not in ("COLUMNS", "LINES", "NO_COLOR")}
    return {"args": [*GPUBUS, *arguments], "env": env | VARIABLES, "cwd": cluster.work}


class Terminal:
    """`gpubus ARGUMENTS`, in a cluster's home or as an `Account` on a machine of namespaces."""

    def __init__(self, cluster, *arguments, rows=30, columns=120):
        self.fd, self.theirs = os.openpty()
        self.screen = pyte.Screen(columns, rows)
        self._stream, self.raw = pyte.ByteStream(self.screen), b""
        termios.tcsetwinsize(self.theirs, (rows, columns))
        self.mode = termios.tcgetattr(self.theirs)
        self.process = subprocess.Popen(
            **_how_to_start(cluster, list(map(str, arguments))),
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.theirs),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.fd)
        os.close(self.theirs)

    def text(self):
        while select.select([self.fd], [], [], 0)[0]:
            self.raw += (data := os.read(self.fd, 2**16))
            self._stream.feed(data)
        return "\n".join(line.rstrip() for line in self.screen.display)

    def drain(self):
        """Return all the output so far, and leave the screen as it was, which is much faster."""
        while select.select([self.fd], [], [], 0)[0]:
            self.raw += os.read(self.fd, 2**16)
        return self.raw

    def shows(self, *parts):
        try:
            return until(lambda: all(part in self.text() for part in parts)) and self.text()
        except AssertionError:
            raise AssertionError(f"{parts} never came on:\n{self.text()}") from None

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def resize(self, rows, columns):
        self.screen.resize(rows, columns)
        termios.tcsetwinsize(self.theirs, (rows, columns))
        self.process.send_signal(signal.SIGWINCH)

    def exit_code(self):
        """It must leave the terminal as it found it."""
        until(lambda: self.text() is None or self.process.poll() is not None)
        assert "Traceback" not in self.text() and termios.tcgetattr(self.theirs) == self.mode
        return self.process.returncode
