"""`wait`: waits for jobs to end, and exits 0 if all succeeded."""

import argparse
import json

from gpubus.api.connection.blocking import Session
from gpubus.api.results import fields_of
from gpubus.bus.calls import Operation
from gpubus.cli.arguments import add_json, duration
from gpubus.cli.connection import connect
from gpubus.cli.job_output import stderr_may_explain
from gpubus.cli.job_selection import add_selection, selection_of
from gpubus.cli.main import Action
from gpubus.cli.terminal import say
from gpubus.home.machine import now_s
from gpubus.messages.jobs import FINAL_STATES, TIME_LIMIT_CODE, Job, Selection
from gpubus.model.errors import InputError
from gpubus.model.units import format_duration
from gpubus.services.client import operations, reruns
from gpubus.views.tallies import by_state

ASK_S = 2.0  # Even --timeout 0 leaves time to ask.
FAILURES_SHOWN = 10


def define_wait(parser: argparse.ArgumentParser) -> Action:
    add_selection(parser, all_help="all your jobs, those that have already ended too")
    parser.add_argument("--timeout", type=duration, metavar="T", help="exit 124 after this long")
    add_json(parser)
    return _wait


def _wait(arguments: argparse.Namespace) -> int:
    named = selection_of(arguments)
    timeout_s = arguments.timeout
    began_s = now_s()

    def left_s(at_least_s: float) -> float | None:
        return None if timeout_s is None else max(began_s + timeout_s - now_s(), at_least_s)

    with connect() as session:
        core = session.core
        try:
            selection = session.run(named.resolve(session), left_s(ASK_S))
            jobs = session.run(_standing(session, selection), left_s(ASK_S))
            if not jobs and arguments.name:
                raise InputError(f"you have no job named {arguments.name}.")
            while any(job.state not in FINAL_STATES for job in jobs):
                watches = [core.watch_from(job) for job in jobs]
                jobs = session.run(operations.wait(core, watches), left_s(0))
                if selection.sweep and any(job.state != "succeeded" for job in jobs):
                    # They may have been rerun in the meantime.
                    jobs = session.run(_standing(session, selection), left_s(ASK_S))
        except TimeoutError:
            say(f"still waiting after {format_duration(timeout_s)}; the jobs go on.")
            return TIME_LIMIT_CODE
    if arguments.json:
        print(json.dumps([fields_of(job) for job in jobs], indent=2))
    _summarize(jobs)
    return 0 if all(job.state == "succeeded" for job in jobs) else 1


def _standing(session: Session, selection: Selection) -> Operation[list[Job]]:
    """Return the jobs to wait for. Unless ids were given, a sweep's rerun replaces its original."""
    jobs = yield from operations.list_jobs(
        session.core, selection, patience_s=float("inf"), must_be_whole=True
    )
    return jobs if selection.ranges else reruns.as_sweeps_stand(jobs)


def _summarize(jobs: list[Job]) -> None:
    failures = [job for job in jobs if job.state != "succeeded"]
    for job in failures[-FAILURES_SHOWN:]:
        more = f"; see gpubus logs {job.id} --stderr" if stderr_may_explain(job) else ""
        say(f"job {job.id} {job.state}: {job.reason}{more}")
    warned = [job for job in jobs if job.state == "succeeded" and job.warning()]
    for job in warned[-FAILURES_SHOWN:]:
        say(f"job {job.id} had a warning: {job.warning()}")
    if len(jobs) > 1:
        say(f"{by_state((job, 1) for job in jobs)}.")
