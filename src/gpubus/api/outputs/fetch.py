"""Brings back what a snapshot job wrote, from the hosts that ran it."""

import os
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NamedTuple

from gpubus.api.cache import Origin
from gpubus.api.observer import Observer
from gpubus.api.outputs.changes import Changes
from gpubus.api.outputs.listing import Listing, WantedOutputs, list_outputs, out_of_reach
from gpubus.api.outputs.transfer import Transfer
from gpubus.api.outputs.write import OutputWriter
from gpubus.bus.calls import Caller, Operation, call
from gpubus.home.paths import Home
from gpubus.messages import files
from gpubus.messages.frames import Ack
from gpubus.messages.jobs import FINAL_STATES, Job
from gpubus.messages.leftovers import CLUTTER, is_within
from gpubus.messages.members import SCHEDULER
from gpubus.messages.specs import JobSpec
from gpubus.model.errors import GpubusError
from gpubus.model.text import printable, some_of
from gpubus.model.units import counted

PASSES = 4  # A running job may change a file while it is being read.
ACK_PATIENCE_S = 5.0
OLD_HOST_PATIENCE_S = 1.0
MOST_NAMED = 5  # In a message about many files.


class Fetch(NamedTuple):
    """What a fetch did."""

    written: list[bytes]  # Paths from the folder, without the files that were there already.
    has_outputs: bool  # Whether the job has written anything that was asked for.
    is_complete: bool = True  # False if something was left out as still being written.


class _Passes(NamedTuple):
    """How the passes of a fetch ended. Paths are from the snapshot's top."""

    listing: Listing  # The last one.
    failed: dict[bytes, str]  # Why, by path.
    left_out: list[bytes]  # The files and folders that the job is still writing.


def fetch(
    caller: Caller,
    home: Home,
    wanted: WantedOutputs,
    folder: bytes,
    observer: Observer,
    *,
    over_other_jobs: bool = False,
) -> Operation[Fetch]:
    """Bring the outputs into `folder`. If this raises, running it again goes on from there."""
    job = wanted.job
    top = top_for(job.spec, folder)

    def from_folder(path: bytes) -> bytes:
        return path if top == folder else os.path.relpath(path, job.spec.subfolder)

    def shown(path: bytes) -> str:
        return printable(os.fsdecode(os.path.normpath(os.path.join(folder, from_folder(path)))))

    writer = writer_for(home, wanted, top, over_other_jobs=over_other_jobs)
    with closing(writer):
        try:
            listing, failed, left_out = yield from _make_passes(caller, wanted, writer, observer)
        finally:
            _tell_of_diversions(writer, job.id, shown, observer)
    if failed:
        named = list(failed.items())[:MOST_NAMED]
        lines = [printable(f"{os.fsdecode(path)}: {why}") for path, why in named]
        fact = f"{counted(len(failed), 'file')} of job {job.id} could not be fetched."
        advice = f"They stay on its host. Try an empty folder: gpubus fetch {job.id} DIR"
        raise GpubusError("\n".join([fact, *lines, advice]))
    if left_out:
        fact = f"job {job.id} is still writing {some_of([*map(shown, left_out)], MOST_NAMED)}"
        unfinished = set(left_out)
        is_all = all(is_within(entry.path, unfinished) for entry in listing.entries())
        if is_all and not writer.written:
            raise GpubusError(f"{fact}, and has nothing else.\nFetch again in a while.")
        observer.notice(f"{fact}, so that is left out.")
    tell_what_stays(listing, observer)
    has_listed = bool(listing.remotes or listing.left_behind)
    if has_listed and not wanted.only and not listing.skipped_hosts:
        yield from _say_fetched(caller, wanted, observer)
    return Fetch(
        written=[from_folder(path) for path in dict.fromkeys(writer.written)],
        has_outputs=bool(listing.entries()),
        is_complete=not left_out,
    )


def writer_for(
    home: Home, wanted: WantedOutputs, top: bytes, *, over_other_jobs: bool = False
) -> OutputWriter:
    job = wanted.job
    return OutputWriter(
        home,
        top,
        (job.id, wanted.folder),
        over_other_jobs=over_other_jobs,
        origin=Origin(submitted_at=job.submitted_at, finished_at=job.finished_at, sweep=job.sweep),
    )


def top_for(spec: JobSpec, folder: bytes) -> bytes:
    """Return the folder that stands for the snapshot's top, in a fetch into `folder`.

    That is `folder` itself, unless it is the subfolder in which the job started: the very one that
    it was submitted from, or the same one in another clone of the repository.
    """
    if not spec.subfolder:
        return folder
    with suppress(OSError):
        if os.path.samefile(folder, os.path.join(spec.cwd, spec.subfolder)):
            return spec.cwd
    real = os.path.realpath(folder)
    above = real.removesuffix(b"/" + spec.subfolder)
    is_a_clone = above not in (real, b"") and os.path.exists(os.path.join(above, b".git"))
    return above if spec.git and is_a_clone else folder


def _make_passes(
    caller: Caller, wanted: WantedOutputs, writer: OutputWriter, observer: Observer
) -> Operation[_Passes]:
    """Read the job's files, and again those that it changed meanwhile. See `changes.py`."""
    may_change = wanted.job.state not in FINAL_STATES
    changes = Changes()
    listing = yield from list_outputs(caller, wanted)
    changes.on_listing(remote.output.entry for remote in listing.remotes)
    half_made: set[bytes] = set()
    for _ in range(PASSES):
        remotes = listing.remotes if listing.entries() else []
        if remotes:
            writer.prepare(changes.folders())
        transfer = Transfer(wanted, writer, observer, remotes, changes)
        yield from transfer.run(caller)
        if transfer.unread or (may_change and remotes):
            listing = yield from list_outputs(caller, wanted)
            changes.on_listing(remote.output.entry for remote in listing.remotes)
        if may_change and not transfer.unwritten:
            half_made = changes.half_made()
        if not transfer.unread and not half_made:
            break
    failed = dict(transfer.unwritten)
    left_out = [path for path in writer.take_back(half_made) if changes.exists(path)]
    for path, error in transfer.unread.items():
        if not may_change:
            failed[path] = error or "it keeps changing"
        elif not changes.exists(path) or is_within(path, set(left_out)):
            continue
        elif error or (changes.always_changes(path) and not changes.only_grows(path)):
            failed[path] = error or "it keeps changing"
        else:
            left_out.append(path)
    return _Passes(listing=listing, failed=failed, left_out=sorted(left_out))


def tell_what_stays(listing: Listing, observer: Observer) -> None:
    """Name what a fetch does not bring, apart from clutter."""
    leftovers = [path for path in listing.left_behind if os.path.basename(path) not in CLUTTER]
    if leftovers:
        names = some_of([f"{os.fsdecode(path)}/" for path in leftovers], MOST_NAMED)
        observer.notice(f"environments and caches are not fetched: {names}.")
    for host in sorted(listing.skipped_hosts):
        observer.notice(out_of_reach(host))


def _tell_of_diversions(
    writer: OutputWriter, job_id: int, shown: Callable[[bytes], str], observer: Observer
) -> None:
    """Say which files did not get, or did not keep, their own names."""
    for aside in writer.set_aside[:MOST_NAMED]:
        path = shown(aside.path)
        instead = shown(aside.instead)
        if aside.other_job is None:
            observer.notice(f"{path} differs here, so the job's is in {instead}.")
        else:
            observer.notice(
                f"{path} is from job {aside.other_job}, so job {job_id}'s is in {instead}."
            )
    if len(writer.set_aside) > MOST_NAMED:
        more = counted(len(writer.set_aside) - MOST_NAMED, "more file")
        observer.notice(f"{more} went aside likewise, with .job{job_id} after the name.")
    if len(writer.moved_away) == 1:
        moved = writer.moved_away[0]
        whose = "the earlier" if moved.other_job is None else f"job {moved.other_job}'s"
        observer.notice(f"{whose} {shown(moved.path)} is now in {shown(moved.instead)}.")
    elif writer.moved_away:
        places = {b"/".join(each.instead.split(b"/")[:2]) for each in writer.moved_away}
        observer.notice(
            f"the earlier versions of {counted(len(writer.moved_away), 'file')} are now in "
            f"{some_of([f'{shown(place)}/' for place in sorted(places)], MOST_NAMED)}."
        )


def _say_fetched(caller: Caller, wanted: WantedOutputs, observer: Observer) -> Operation[None]:
    """Tell the hosts and the scheduler that the outputs are here, so that they may be deleted.

    Nothing is said while an attempt works in their folder, or may yet.
    """
    job = wanted.job
    if job.state not in FINAL_STATES and wanted.folder == job.folder_of(job.attempts):
        return
    attempts = dict.fromkeys(wanted.hosts(), wanted.folder)
    attempts[SCHEDULER] = job.attempts if wanted.is_in_last_folder() else wanted.attempt
    for node, attempt in attempts.items():
        request = files.Fetched(job_id=job.id, user=job.user, attempt=attempt)
        with suppress(GpubusError):  # The outputs are then only kept for longer.
            yield from call(caller, node, request, Ack, ACK_PATIENCE_S)
    if wanted.is_in_last_folder():
        yield from _say_old_folders_were_fetched(caller, job, observer)


def _say_old_folders_were_fetched(caller: Caller, job: Job, observer: Observer) -> Operation[None]:
    """Let the folders expire that the last one was copied from, since it had all their files.

    An elastic gang takes along only the folders of its oldest ranks, and its record does not say
    which those were. So its old folders stay, unless all its ranks shared one.
    """
    has_begun = job.started_at if job.leases else job.attempts not in job.unbegun
    if not has_begun:  # The last folder may be only half built.
        return
    folder = job.folder_of(job.attempts)
    while folder in job.moved:
        old = WantedOutputs(job, folder - 1)
        if job.spec.max_nodes and len(old.hosts()) > 1:
            observer.notice(
                f"the gang moved after attempt {old.attempt}, without its spare ranks' files.\n"
                f"Those are kept until: gpubus fetch {job.id} DIR --attempt {old.attempt}"
            )
            return
        folder = old.folder
        request = files.Fetched(job_id=job.id, user=job.user, attempt=folder)
        for host in old.hosts():
            with suppress(GpubusError):  # A job often moves because its host is away.
                yield from call(caller, host, request, Ack, OLD_HOST_PATIENCE_S)
