"""Brings back what a snapshot job wrote, from the hosts that ran it."""

import os
from collections.abc import Iterator
from contextlib import closing, suppress

from gpubus.api.files.landing import Landing
from gpubus.api.files.listing import Remote, Wanted, list_outputs, out_of_reach
from gpubus.api.observer import Observer
from gpubus.bus.calls import Caller, Operation, call
from gpubus.bus.transfer import pipeline
from gpubus.home.paths import Home
from gpubus.messages import files
from gpubus.messages.files import CHUNK_BYTES, Output, OutputChunk, ReadOutput
from gpubus.messages.frames import Ack
from gpubus.messages.jobs import FINAL_STATES
from gpubus.messages.members import SCHEDULER
from gpubus.model.errors import GpubusError
from gpubus.model.units import counted

TRIES = 3
NAMED = 5


def fetch(
    caller: Caller,
    home: Home,
    wanted: Wanted,
    folder: bytes,
    observer: Observer,
    *,
    over_other_jobs: bool = False,
) -> Operation[list[bytes]]:
    """Returns the paths written. If it raises, running it again goes on from where it was."""
    job, failed, skipped = wanted.job, dict[bytes, str](), set[str]()
    with closing(
        Landing(home, folder, (job.id, wanted.folder), over_other_jobs=over_other_jobs)
    ) as landing:
        for _ in range(TRIES):  # A running job may change a file while it is being read.
            listed = yield from list_outputs(caller, wanted, skipped.add)
            if listed:
                os.makedirs(folder, exist_ok=True)
            transfer = _Transfer(wanted, landing, observer, listed)
            yield from transfer.run(caller)
            failed = transfer.failed
            if not transfer.torn:
                break
    for path, instead in landing.set_aside[:NAMED]:
        observer.notice(
            f"{os.fsdecode(path)} differs here, so the job's is in {os.fsdecode(instead)}."
        )
    if len(landing.set_aside) > NAMED:
        observer.notice(
            f"{counted(len(landing.set_aside) - NAMED, 'more file')} went aside likewise."
        )
    if failed:
        lines = [f"{os.fsdecode(path)}: {why}" for path, why in list(failed.items())[:NAMED]]
        raise GpubusError(
            "\n".join(
                [f"{counted(len(failed), 'file')} of job {job.id} could not be fetched.", *lines]
            )
            + f"\nThey stay on its host. Try an empty folder: gpubus fetch {job.id} DIR"
        )
    for host in sorted(skipped):
        observer.notice(out_of_reach(host))
    if listed and not wanted.only and not skipped:
        yield from _say_fetched(caller, wanted)
    return landing.written


def _say_fetched(caller: Caller, wanted: Wanted) -> Operation[None]:
    """Unless an attempt works in that folder, or may yet."""
    job = wanted.job
    if job.state not in FINAL_STATES and wanted.folder == job.folder_of(job.attempts):
        return
    attempts = dict.fromkeys(wanted.hosts(), wanted.folder)
    attempts[SCHEDULER] = job.attempts if wanted.is_in_last_folder() else wanted.attempt
    for keeper, attempt in attempts.items():
        with suppress(GpubusError):  # Then they are only kept for longer.
            yield from call(caller, keeper, files.Fetched(job.id, job.user, attempt), Ack, 5)


class _Transfer:
    def __init__(
        self, wanted: Wanted, landing: Landing, observer: Observer, listed: list[Remote]
    ) -> None:
        self.failed: dict[bytes, str] = {}
        self.torn = False
        self._wanted, self._landing, self._observer = wanted, landing, observer
        self._remotes = [remote for remote in listed if not landing.has(remote.output.entry)]
        self._done, self._total = 0, sum(remote.output.entry.size for remote in self._remotes)
        self._reading: dict[bytes, Output] = {}

    def run(self, caller: Caller) -> Operation[None]:
        for host in self._wanted.hosts():
            requests = self._requests([remote for remote in self._remotes if remote.host == host])
            yield from pipeline(
                caller, host, requests, OutputChunk, self._on_chunk, 4 * caller.patience_s
            )
        if self._total:
            self._observer.progress("fetching", self._total, self._total)

    def _requests(self, remotes: list[Remote]) -> Iterator[ReadOutput]:
        job, attempt = self._wanted.job, self._wanted.folder
        for _, path, output in remotes:
            entry = output.entry
            try:
                have = self._landing.received_bytes(entry) if entry.size else 0
                if have == entry.size:
                    self._landing.finish(output)
            except (OSError, ValueError) as error:
                self._fail(output, error)
                continue
            self._done, self._reading[path] = self._done + have, output
            for offset in range(have, entry.size, CHUNK_BYTES):
                if entry.path not in self.failed:
                    length = min(CHUNK_BYTES, entry.size - offset)
                    yield ReadOutput(job.id, job.user, attempt, path, offset, length)

    def _on_chunk(self, request: ReadOutput, chunk: OutputChunk) -> None:
        output = self._reading[request.path]
        entry, self._done = output.entry, self._done + request.length
        if entry.path in self.failed:
            return
        if (len(chunk.data), chunk.size, chunk.mtime_ns) != (
            request.length,
            entry.size,
            entry.mtime_ns,
        ):
            self.failed[entry.path], self.torn = chunk.error or "it keeps changing", True
            self._landing.abandon(entry)
            return
        try:
            self._landing.write(entry, request.offset, chunk.data)
            if request.offset + request.length == entry.size:
                self._landing.finish(output)
        except (OSError, ValueError) as error:
            self._fail(output, error)
        self._observer.progress("fetching", min(self._done, self._total - 1), self._total)

    def _fail(self, output: Output, error: Exception) -> None:
        why = error.strerror if isinstance(error, OSError) else str(error)
        if isinstance(error, NotADirectoryError):
            why = "a folder on its way is a link or a file here"
        self.failed[output.entry.path] = why or "it cannot be written"
