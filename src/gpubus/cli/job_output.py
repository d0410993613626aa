"""Passes a job's output and its exit code on, as if the job ran in this terminal."""

import codecs
import os
import re
import select
from contextlib import suppress

from gpubus.cli.terminal import say
from gpubus.messages.jobs import CANCELLED_CODE, FINAL_STATES, Build, Job, Stream
from gpubus.model.text import printable

# Kept: colours, and the moves that progress bars need. Dropped: hiding the cursor, and the
# choice of character set that `tput sgr0` sends. Anything else is spelled out.
_DROPPED = r"\x1b\[\?25[hl]|\x1b\(B|\x0f"
_CONTROL = r"(\x1b\[[0-9;:]{0,64}[mKABCDG])|[\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f]"
_UNFINISHED = r"\x1b(\(|\[\??[0-9;:]{0,64})?\Z"


def exit_status(job: Job) -> int:
    """Return the code with which a command exits, once the job that it followed has ended."""
    code = job.exit_code()
    if code is not None:
        return code
    return CANCELLED_CODE if job.state == "cancelled" else 1


def has_more_to_say(job: Job) -> bool:
    """Tell whether an ended job's reason adds anything to its own output and exit code.

    A failed gang's reason does, since it names the rank that failed.
    """
    outcome = job.outcome
    if job.state != "failed" or outcome is None or job.spec.gang:
        return bool(job.reason)
    is_plain_exit = outcome.cause == "exited" and not outcome.signal and not outcome.detail
    return bool(job.reason) and not is_plain_exit


class JobOutput:
    """Writes a job's output byte for byte, except what could take over a terminal.

    It also says on standard error why there is no output yet, and when a new attempt begins.
    """

    def __init__(self, fds: dict[Stream, int]) -> None:
        self._fds = fds
        self._filters = {name: TerminalFilter() for name, fd in fds.items() if os.isatty(fd)}
        self._told: tuple[int, str] | None = None  # The job, and the state that was last told.
        self._told_of_builds: tuple[Build, ...] = ()

    def write(self, stream: Stream, data: bytes, *, last: bool = False) -> None:
        if stream in self._filters:
            data = self._filters[stream].feed(data, last)
        fd = self._fds[stream]
        rest = memoryview(data)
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
        """Say why there is no output. That is said again for a new state, or a new build."""
        is_news = self._told != (job.id, job.state)
        if job.state == "queued" and not set(job.builds).issubset(self._told_of_builds):
            self._told_of_builds = job.builds
            is_news = True
        if is_news and job.reason and job.state != "running" and not job.cancelled_by:
            verb = "" if job.state in FINAL_STATES else "is "
            say(f"job {job.id} {verb}{job.state}: {job.reason}")
        elif self._told == (job.id, "queued") and job.leases:
            say(f"job {job.id} is running on {job.leases[0].host}.")
        self._told = (job.id, job.state)

    def tell_setback(self, job: Job, attempt: int) -> None:
        """Say that an attempt is over. A record has the reason only for the latest, and moves."""
        how = "."
        if job.setback and attempt == len(job.earlier):
            how = f": {job.setback}"
        elif move := next((each for each in job.moves if each.attempt == attempt), None):
            how = f": moving {move.in_words()}"
        say(f"attempt {attempt} of job {job.id} is over{how}")

    def tell_restart(self, job_id: int, attempt: int, host: str) -> None:
        say(f"job {job_id} starts again, on {host}: attempt {attempt}.")
        self._told = (job_id, "running")


class TerminalFilter:
    """Makes one stream safe for a terminal, although a chunk may end inside an escape sequence."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unfinished = ""  # The start of an escape sequence, which waits for the next chunk.
        self._coloured = False

    def feed(self, data: bytes, last: bool = False) -> bytes:
        """Return what can be written so far. After the `last` chunk the colours are reset."""
        text = self._unfinished + self._decoder.decode(data, last)
        unfinished = None if last else re.compile(_UNFINISHED).search(text, max(len(text) - 70, 0))
        cut = unfinished.start() if unfinished else len(text)
        self._unfinished = text[cut:]
        text = re.sub(_DROPPED, "", text[:cut])
        text = re.sub(_CONTROL, lambda match: match[1] or printable(match[0]), text)
        self._coloured |= "\x1b" in text
        if last and self._coloured:
            text += "\x1b[0m"
        return text.encode()


def stderr_may_explain(job: Job) -> bool:
    """Tell whether an ended job's standard error is worth pointing to."""
    if job.outcome is None or not job.outcome.stderr_bytes:
        return False
    return job.state == "failed" or not job.outcome.stdout_bytes
