"""Signals for the commands that make jobs, which must always be able to say what they made."""

import signal


class Detached(Exception):
    """The command is leaving its jobs to go on, because of this signal."""


class Signals:
    """The first Ctrl-C is only noted, so that it cannot come between a submit and its answer."""

    def __init__(self) -> None:
        self.interrupted = False
        signal.signal(signal.SIGINT, self._on_interrupt)
        for number in (signal.SIGHUP, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._detach)

    def _on_interrupt(self, number: int, frame: object) -> None:
        if self.interrupted:
            self._detach(number, frame)
        self.interrupted = True

    def _detach(self, number: int, _: object) -> None:
        raise Detached(number)
