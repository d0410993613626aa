"""A rank's line to its rendezvous. Two threads keep it alive, whatever the training is doing."""

import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from gpubus.home.addresses import Address
from gpubus.model.elastic import EXCLUDED_CODE
from gpubus.model.errors import GpubusError
from gpubus.train.rendezvous.core import PROTOCOL, Message

BEATS_IN_A_TIMEOUT = 6
CONNECT_WITHIN_S = 60.0


class Link:
    def __init__(self, address: Address, job: str, rank: int, timeout_s: float) -> None:
        self.members: Message = {"number": 0}
        self.ending: Message | None = None  # `over` or `excluded`.
        self.is_broken = self.is_wanted = self.is_cut = False
        self.keys: dict[str, str] = {}  # Of this membership.
        self._is_current: bool | None = None
        self._news, self._closed = threading.Condition(), threading.Event()
        self._socket, self._sending = _connect(address), threading.Lock()
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _patience_ms(timeout_s)
        )
        self._timeout_s = timeout_s
        self.say("hello", protocol=PROTOCOL, job=job, rank=rank, timeout_s=timeout_s)
        self._threads = [
            threading.Thread(target=f, daemon=True) for f in (self._listen, self._beat)
        ]
        for thread in self._threads:
            thread.start()

    def say(self, what: str, **fields: Any) -> None:
        line = json.dumps({"say": what, "number": self.members["number"], **fields}) + "\n"
        with self._sending, self._minding_errors():
            self._socket.sendall(line.encode())

    def wait_for(self, holds: Callable[[], object], timeout_s: float | None = None) -> None:
        """Or until nothing more will be heard."""
        with self._news:
            self._news.wait_for(lambda: holds() or self.ending or self.is_cut, timeout_s)

    def is_current(self) -> bool:
        """With no answer it is, since nobody can have formed another membership either."""
        self._is_current = None
        self.say("ask")
        self.wait_for(lambda: self._is_current is not None, self._timeout_s)
        return self._is_current is not False and not self.is_excluded()

    def is_excluded(self) -> bool:
        return self.ending is not None and self.ending["say"] == "excluded"

    def close(self) -> None:
        self._closed.set()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        self._socket.close()

    @contextmanager
    def _minding_errors(self) -> Iterator[None]:
        """A reset shows that the rendezvous has gone. After a timeout it may have dropped us."""
        try:
            yield
        except ConnectionError:
            pass
        except OSError:
            why = "it could not reach its rendezvous"
            self.ending = self.ending or {"say": "excluded", "why": why}

    def _beat(self) -> None:
        while not self._closed.wait(self._timeout_s / BEATS_IN_A_TIMEOUT):
            self.say("beat")
            if self.is_excluded() and not self._closed.wait(max(self._timeout_s, 10)):
                os._exit(EXCLUDED_CODE)  # Its training hangs, and holds a GPU.

    def _listen(self) -> None:
        with suppress(ValueError), self._minding_errors(), self._socket.makefile("rb") as lines:
            for line in lines:
                with self._news:
                    self._hear(json.loads(line))
                    self._news.notify_all()
        with self._news:
            self.is_cut = True
            self._news.notify_all()

    def _hear(self, message: Message) -> None:
        match message["say"]:
            case "members":
                self.members, self.keys = message, {}
                self.is_broken = self.is_wanted = False
            case "put":
                self.keys[message["key"]] = message["value"]
            case "current":
                self._is_current = message["yes"]
            case "wanted":
                self.is_wanted = True
            case "broken":
                self.is_broken = True
            case "over" | "excluded":
                self.ending = message


def _patience_ms(timeout_s: float) -> int:
    return int(min(max(timeout_s, 10) * 1000, 2**31 - 1))


def _connect(address: Address) -> socket.socket:
    """The rendezvous starts at the same time as the first ranks."""
    until_s = time.monotonic() + CONNECT_WITHIN_S
    while True:
        try:
            connection = socket.create_connection((address.host, address.port), CONNECT_WITHIN_S)
        except OSError as error:
            if time.monotonic() > until_s:
                raise GpubusError(
                    f"cannot reach the gang's rendezvous at {address}: {error}."
                ) from None
            time.sleep(0.1)
        else:
            connection.settimeout(None)
            return connection
