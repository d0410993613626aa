"""Starts one contender and answers requests, a line of JSON each, until its input closes."""

import json
import os
import select
import signal
import sys
import threading
from importlib import import_module

from .contender import Contender


def interrupt_on_hang_up(fd: int) -> None:
    """So that it stops in the middle of a request too, however the arena has ended."""
    hang_up = select.poll()
    hang_up.register(fd, select.POLLHUP)
    hang_up.poll()
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def serve(module: str, kind: str, folder: str) -> None:
    # The contender and its children get neither pipe.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    os.chdir(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_on_hang_up, args=[requests.fileno()], daemon=True).start()

    contender: Contender = getattr(import_module(module, __package__), kind)()
    try:
        print(json.dumps(contender.version), file=answers)
        for line in requests:
            request, *arguments = json.loads(line)
            print(json.dumps(getattr(contender, request)(*arguments)), file=answers)
        threading.Event().wait()  # For the interrupt, which must not land in `stop`.
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        contender.stop()


if __name__ == "__main__":
    serve(*sys.argv[1:])
