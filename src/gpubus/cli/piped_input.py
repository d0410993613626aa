"""Warns a user who pipes input into `run` or `submit`. Without --stdin, a job's is empty."""

import fcntl
import os
import stat
import sys
import termios

from gpubus.cli.terminal import say

_STDIN = 0


def warn_of_unread_input() -> bool:
    """Warn if input is waiting on stdin, and return whether it is. Nothing is read from it."""
    if not _has_waiting_input():
        return False
    say(
        "warning: the input on stdin is not passed on to the job, whose stdin is empty.\n"
        "Use `gpubus run --stdin`, or save it in a file and use --shell -- 'COMMAND < FILE'. "
        "If it is not meant for the job, add </dev/null."
    )
    return True


def _has_waiting_input() -> bool:
    try:
        status = os.fstat(_STDIN)
        if stat.S_ISREG(status.st_mode):
            # A shell's `while read` loop has read a part of its file, and the rest is the loop's.
            return status.st_size > 0 and os.lseek(_STDIN, 0, os.SEEK_CUR) == 0
        if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
            waiting = fcntl.ioctl(_STDIN, termios.FIONREAD, bytes(4))
            return int.from_bytes(waiting, sys.byteorder) > 0
    except OSError:
        pass
    return False
