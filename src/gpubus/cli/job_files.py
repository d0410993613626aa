"""Brings back a job's files, for `fetch` and at the end of `run`, and says what came."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from gpubus.api.connection.blocking import Session
from gpubus.api.outputs import fetch, listing
from gpubus.cli.arguments import attempt_of
from gpubus.cli.job_failures import Failures
from gpubus.cli.terminal import Narrator, listed, say
from gpubus.home.paths import Home
from gpubus.messages.jobs import Job
from gpubus.model.errors import GpubusError, InputError
from gpubus.model.text import some_of
from gpubus.model.units import counted, format_size
from gpubus.services.client.ids import format_ids

RUN_FETCHES_BYTES = 2**30  # The most that `run` fetches without being asked.


def fetch_into(
    session: Session, wanted: listing.WantedOutputs, folder: str, *, after_run: bool = False
) -> list[str]:
    """Bring the outputs into `folder`, say what came, and return the paths that were written."""
    operation = fetch.fetch(
        session.core,
        Home.locate(),
        wanted,
        os.fsencode(folder),
        Narrator(),
        over_other_jobs=after_run,
    )
    done = session.run(operation)
    job = wanted.job
    names = [os.fsdecode(path) for path in done.written]
    if names:
        origin = f" from job {job.id}" if job.sweep else ""
        say(f"fetched {some_of(names, 3)}{origin}.")
    elif done.has_outputs:
        what = f"all that job {job.id} wrote" if done.is_complete else "the rest"
        say(f"{what} is here already.")
    else:
        say_nothing_was_written(wanted)
    return [os.path.join(folder, name) for name in names]


class ManyFetched(NamedTuple):
    """What a fetch of several jobs did."""

    written: list[str]
    exit_code: int  # 0 only if no job's fetch failed.


def fetch_each(
    session: Session,
    jobs: Sequence[Job],
    folder: str,
    *,
    only: Sequence[str] = (),
    attempt: int | None = None,
) -> ManyFetched:
    """Bring each job's outputs into `folder/ID/`, and say what came. A failure stops no other."""
    written: list[str] = []
    with_outputs: list[int] = []
    without: list[int] = []

    def fetch_one(wanted: listing.WantedOutputs) -> None:
        job_id = wanted.job.id
        own_folder = os.path.join(folder, str(job_id))
        operation = fetch.fetch(
            session.core, Home.locate(), wanted, os.fsencode(own_folder), Narrator()
        )
        done = session.run(operation)
        names = [os.fsdecode(path) for path in done.written]
        if names:
            say(f"fetched {some_of(names, 3)} into {os.path.normpath(own_folder)}/.")
        elif done.has_outputs:
            with_outputs.append(job_id)
        else:
            without.append(job_id)
        written.extend(os.path.join(own_folder, name) for name in names)

    exit_code = for_each_job(jobs, fetch_one, only=only, attempt=attempt)
    if with_outputs:
        say(f"the files of {listed(with_outputs)} are here already.")
    if without:
        say(f"nothing{' that matches' if only else ''} was found for {listed(without)}.")
    return ManyFetched(written=written, exit_code=exit_code)


def for_each_job(
    jobs: Sequence[Job],
    work: Callable[[listing.WantedOutputs], None],
    *,
    only: Sequence[str],
    attempt: int | None,
) -> int:
    """Call `work` with each job's outputs, and return an exit code that tells of any failure.

    A host that is away is waited for once, and not again for each of its jobs.
    """
    if len(jobs) > 1 and all(job.spec.snapshot is None for job in jobs):
        folders = dict.fromkeys(os.fsdecode(job.spec.cwd) for job in jobs)
        raise InputError(
            f"those jobs ran in place, so there is nothing to fetch.\n"
            f"Their files are in {some_of(list(folders))}."
        )
    failures = Failures(len(jobs))
    away: set[str] = set()
    for job in jobs:
        with failures.noted_for(job.id):
            wanted = listing.WantedOutputs(job, attempt_of(job, attempt), only)
            needed = {host for host in wanted.hosts() if not wanted.has_left(host)}
            if job.spec.snapshot and needed & away and not wanted.is_known_to_be_empty():
                raise GpubusError(f"its outputs are on {min(needed & away)}, which is away.")
            try:
                work(wanted)
            except listing.HostIsAway as error:
                away.add(error.host)
                raise
    return failures.conclude("get the files of")


def say_nothing_was_written(wanted: listing.WantedOutputs) -> None:
    job = wanted.job
    that_matches = " that matches" if wanted.only else ""
    if job.spec.outputs and not wanted.only:
        that_matches = f" that its --outputs names ({some_of(job.spec.outputs)})"
    if not wanted.is_in_last_folder():
        say(
            f"attempt {wanted.attempt} of job {job.id} wrote nothing{that_matches}, "
            "or its folder has been pruned."
        )
        return
    say(f"job {job.id} has written nothing{that_matches}{'' if job.finished_at else ' so far'}.")
    if wanted.folder > 1:
        earlier = f"gpubus fetch {job.id} --attempt {wanted.folder - 1}"
        say(f"its earlier attempts had another folder: {earlier}")


def say_if_the_folder_is_shared(wanted: listing.WantedOutputs) -> None:
    """Warn that an earlier attempt's files are not as it left them, if a later one went on."""
    last = wanted.attempt
    while last < wanted.job.attempts and last + 1 in wanted.job.resumed:
        last += 1
    if last != wanted.attempt and wanted.job.spec.snapshot:
        say(
            f"attempt {last} went on in the folder of attempt {wanted.attempt}, "
            "so these are the files of both."
        )


def fit_an_automatic_fetch(session: Session, jobs: list[Job]) -> bool:
    """Return whether these ended jobs' outputs are small enough for `run` to fetch unasked."""
    if sum(job.outputs.size_bytes for job in jobs if job.outputs) <= RUN_FETCHES_BYTES:
        return True
    size_bytes = 0
    for job in jobs:  # A host of release 0.3 has counted environments, which are not fetched.
        try:
            listed = session.run(
                listing.list_outputs(session.core, listing.WantedOutputs(job, job.attempts))
            )
        except GpubusError:
            return False
        size_bytes += sum(entry.size for entry in listed.entries())
        if size_bytes > RUN_FETCHES_BYTES:
            return False
    return True


def say_how_to_fetch(jobs: list[Job]) -> None:
    outputs = [job.outputs for job in jobs if job.outputs]
    size = format_size(sum(each.size_bytes for each in outputs))
    first = jobs[0].id
    if len(jobs) > 1:
        wrote = f"{counted(len(jobs), 'job')} wrote {size}"
        ids = format_ids((job.id, job.id) for job in jobs)
        say(f"{wrote}. Bring each one's files into a folder of its own: gpubus fetch {ids} DIR")
    else:
        wrote = f"job {first} wrote {counted(outputs[0].files, 'file')} ({size})"
        them = "it" if outputs[0].files == 1 else "them"
        say(f"{wrote}. Bring {them} here with: gpubus fetch {first}")


def folder_it_came_from(job: Job) -> str:
    """Return the job's folder on this machine, as "." if we are in it, so that paths are short."""
    folder = os.fsdecode(job.spec.cwd)
    with suppress(OSError):
        if os.path.samefile(fetch.top_for(job.spec, b"."), folder):
            return "."
    return folder


def fetch_after_run(session: Session, job: Job) -> bool:
    """Bring an ended job's outputs to the folder that it came from. Return False on a failure."""
    folder = folder_it_came_from(job)
    try:
        fetch_into(session, listing.WantedOutputs(job, job.attempts), folder, after_run=True)
    except (GpubusError, OSError) as error:
        say(f"{error}\nGo on with: gpubus fetch {job.id}")
        return False
    return True
