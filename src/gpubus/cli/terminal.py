"""The command line's connection to the cluster, and its two output streams."""

import codecs
import os
import re
import select
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from gpubus.api.local import find_cluster
from gpubus.api.session import Session
from gpubus.home.paths import Home
from gpubus.home.presence import all_running
from gpubus.messages.jobs import FINAL_STATES, Job, Stream
from gpubus.model.effects import Note
from gpubus.model.text import printable

# Kept: colours, and the moves that progress bars need. Dropped: hiding the cursor, and the
# choice of character set that `tput sgr0` sends. Anything else is spelled out.
_DROPPED = re.compile(r"\x1b\[\?25[hl]|\x1b\(B|\x0f")
_CONTROL = re.compile(r"(\x1b\[[0-9;:]{0,64}[mKABCDG])|[\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_UNFINISHED = re.compile(r"\x1b(\(|\[\??[0-9;:]{0,64})?\Z")


def say(message: str) -> None:
    with suppress(OSError):  # After a hang-up there is no terminal.
        for line in message.split("\n"):
            print(f"gpubus: {printable(line)}", file=sys.stderr, flush=True)


@contextmanager
def connect(*, start: bool = False) -> Iterator[Session]:
    with closing(Session(find_cluster(Home.locate(), start=start), on_note=_tell)) as session:
        yield session


def _tell(note: Note) -> None:
    peer = note.fields["peer"]
    if note.event == "contact_regained":
        say(f"{peer} is back.")
    elif all_running(Home.locate()):
        say(f"no answer from {peer}; still trying.")
    else:
        say("the cluster is down. This goes on after `gpubus up`.")


class JobOutput:
    """Writes a job's output: byte for byte, except what could take over a terminal."""

    def __init__(self, fds: dict[Stream, int]) -> None:
        self._fds = fds
        self._filters = {name: TerminalFilter() for name, fd in fds.items() if os.isatty(fd)}
        self._told: str | None = None

    def write(self, stream: Stream, data: bytes, *, last: bool = False) -> None:
        if stream in self._filters:
            data = self._filters[stream].feed(data, last)
        fd, rest = self._fds[stream], memoryview(data)
        while rest:
            try:
                rest = rest[os.write(fd, rest) :]
            except BlockingIOError:  # Some other program left this pipe non-blocking.
                select.select([], [fd], [])

    def close(self) -> None:
        for stream in self._filters:
            with suppress(OSError):
                self.write(stream, b"", last=True)

    def tell_status(self, job: Job) -> None:
        """Says why there is no output, and again only when the state changes."""
        if job.reason and job.state != self._told and not job.cancelled_by:
            verb = "" if job.state in FINAL_STATES else "is "
            say(f"job {job.id} {verb}{job.state}: {job.reason}")
        elif self._told == "queued" and job.leases:
            say(f"job {job.id} is running on {job.leases[0].host}.")
        self._told = job.state


class TerminalFilter:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._coloured = False

    def feed(self, data: bytes, last: bool = False) -> bytes:
        text = self._held + self._decoder.decode(data, last)
        unfinished = None if last else _UNFINISHED.search(text, max(len(text) - 70, 0))
        cut = unfinished.start() if unfinished else len(text)
        text, self._held = text[:cut], text[cut:]
        text = _CONTROL.sub(lambda match: match[1] or printable(match[0]), _DROPPED.sub("", text))
        self._coloured |= "\x1b" in text
        return (text + "\x1b[0m" * (last and self._coloured)).encode()
