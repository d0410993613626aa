"""Brings back what a snapshot job wrote, from the hosts that ran it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from gpubus.api.files.landing import Landing
from gpubus.api.observer import Observer
from gpubus.bus.calls import Caller, Operation, call
from gpubus.bus.transfer import pipeline
from gpubus.home.paths import Home
from gpubus.messages import files
from gpubus.messages.files import CHUNK_BYTES, Output, OutputChunk, ReadOutput
from gpubus.messages.frames import Ack, HostList, ListHosts
from gpubus.messages.jobs import FINAL_STATES, Job
from gpubus.messages.members import SCHEDULER
from gpubus.model.errors import GpubusError, InputError, Unreachable
from gpubus.model.units import counted

FIRST_TRY_S = 3.0
TRIES = 3
NAMED = 5


class Wanted(NamedTuple):
    job: Job
    attempt: int
    only: Sequence[str] = ()

    @property
    def folder(self) -> int:
        """The attempt under which its hosts keep its files."""
        return self.job.folder_of(self.attempt)

    def is_in_last_folder(self) -> bool:
        last = Wanted(self.job, self.job.attempts)
        return (self.folder, self.hosts().keys()) == (last.folder, last.hosts().keys())

    def hosts(self) -> dict[str, int]:
        """Each with the first rank on it. Those that an elastic gang has left come last."""
        names = [lease.host for lease in self.job.leases_of(self.attempt)]
        return {host: names.index(host) for host in sorted(names, key=self.has_left)}

    def has_left(self, host: str) -> bool:
        job = self.job
        is_last = self.attempt > len(job.earlier)
        return is_last and all(lease.host != host for lease in job.members())

    def matches(self, path: bytes) -> bool:
        """A pattern may name the file, its name alone, or a folder above it."""
        parts = os.fsdecode(path).split("/")
        names = [parts[-1], *("/".join(parts[:depth]) for depth in range(1, len(parts) + 1))]
        patterns = [pattern.removeprefix("./").rstrip("/") for pattern in self.only]
        return not patterns or any(fnmatchcase(n, p) for n in names for p in patterns)


class Remote(NamedTuple):
    host: str
    path: bytes  # On that host.
    output: Output  # With the path that it gets here.


def list_outputs(
    caller: Caller, wanted: Wanted, on_skipped: Callable[[str], None]
) -> Operation[list[Remote]]:
    """Where several of a gang's hosts have one path, all but the first get a suffix."""
    job, found, taken = wanted.job, list[Remote](), set[bytes]()
    if job.spec.snapshot is None:
        raise InputError(
            f"job {job.id} ran in place, so there is nothing to fetch.\n"
            f"Its files are in {os.fsdecode(job.spec.cwd)}."
        )
    is_settled = job.knows_its_files() and wanted.attempt == job.attempts
    # One that ended in the queue, or before it could resume, has an earlier attempt's files.
    may_inherit = wanted.folder <= len(job.earlier)
    if is_settled and not job.outputs and not may_inherit:
        return []
    for host, rank in wanted.hosts().items():
        try:
            outputs = yield from _outputs_on(caller, wanted, host)
        except GpubusError:
            if not wanted.has_left(host):
                raise
            on_skipped(host)
            continue
        for output in outputs:
            path = output.entry.path
            if path in taken and output.entry.kind != "folder":
                output = Output(output.entry._replace(path=b"%s.rank%d" % (path, rank)))
            taken.add(path)
            found.append(Remote(host, path, output))
    if is_settled and job.outputs and job.outputs.files and not found:
        raise GpubusError(f"the outputs of job {job.id} have been pruned from its host.")
    return [remote for remote in found if wanted.matches(remote.path)]


def out_of_reach(host: str) -> str:
    return f"{host}, which the gang went on without, is out of reach. Its files stay there."


def _outputs_on(caller: Caller, wanted: Wanted, host: str) -> Operation[list[Output]]:
    job, outputs = wanted.job, list[Output]()
    while True:
        after = outputs[-1].entry.path if outputs else b""
        request = files.ListOutputs(job.id, job.user, wanted.folder, after)
        try:
            page = yield from call(caller, host, request, files.OutputList, FIRST_TRY_S)
        except Unreachable:
            page = yield from _ask_again(caller, host, request)
        outputs += page.outputs
        if not page.more or not page.outputs:
            return outputs


def _ask_again(
    caller: Caller, host: str, request: files.ListOutputs
) -> Operation[files.OutputList]:
    hosts = (yield from call(caller, SCHEDULER, ListHosts(), HostList)).hosts
    state = next((each.state for each in hosts if each.name == host), None)
    if state is None:
        raise GpubusError(
            f"the outputs of job {request.job_id} are on {host}, which has left the cluster.\n"
            "Look in its hosts/ folder; a pilot saves them in the --folder of `gpubus pilots`."
        )
    try:
        if state == "silent":
            raise Unreachable(f"{host} is silent.")
        return (yield from call(caller, host, request, files.OutputList))
    except Unreachable as error:
        raise GpubusError(
            f"{error}\nThe outputs of job {request.job_id} stay there for now."
        ) from None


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
