"""Submits the probe as ordinary jobs, collects their reports, and leaves none of them running."""

import contextlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

from gpubus.api import methods
from gpubus.api.connection.blocking import Session
from gpubus.api.observer import Observer
from gpubus.api.submit import send
from gpubus.api.submit.batch import describe_jobs
from gpubus.api.submit.options import JobOptions
from gpubus.cluster.doctor.deep import probe
from gpubus.home.machine import machine_id
from gpubus.home.paths import Home
from gpubus.messages.hosts import HostView
from gpubus.messages.jobs import FINAL_STATES, Job, Selection
from gpubus.model.errors import GpubusError
from gpubus.model.ranges import merged
from gpubus.services.client import operations, speeds
from gpubus.services.client.core import Watch

POLL_S = 0.2
# The doctor asks only for GPUs that are free, so a probe that waits longer has lost its GPU.
QUEUED_PATIENCE_S = 15.0
CANCEL_PATIENCE_S = 60.0
TIME_LIMIT = "5m"
TIME_LIMIT_WITH_AN_INSTALL = "1h"
Report = dict[str, Any]


@dataclass(frozen=True)
class Software:
    """Says how the lab's jobs find their Python and their torch."""

    python: str | None = None
    requirements: str | None = None
    setup: str | None = None


@dataclass
class Probe:
    """One job of the probe, as it was last seen."""

    job: Job
    reports: list[Report] = field(default_factory=list)  # One for each rank that has reported.
    last_error_line: str = ""

    def is_settled(self) -> bool:
        """Return whether waiting longer would tell nothing more."""
        if self.job.state in FINAL_STATES or self.job.state == "unknown":
            return True
        # A gang ends by itself, whereas a one-GPU probe reports and then holds its GPU.
        return bool(self.reports) and not self.job.spec.gang


class ProbeJobs(Observer):
    """All the jobs of one examination. The working directory must hold the probe's script."""

    def __init__(self, session: Session, home: Home, software: Software) -> None:
        self._session = session
        self._home = home
        self._software = software
        self._uncancelled: list[int] = []

    def hosts(self) -> dict[str, HostView]:
        listed = self._session.run(operations.list_hosts(self._session.core))
        return {host.name: host for host in listed}

    def has_invited_users(self) -> bool:
        roster = self._session.run(operations.list_members(self._session.core)).roster
        invited = (invitation.member for invitation in roster.invitations)
        return any(member.role == "user" for member in (*roster.members, *invited))

    def is_the_admins(self) -> bool:
        return self._session.role == "admin"

    def report_speeds(self, speed_by_model: dict[str, float]) -> None:
        self._session.run(speeds.report_measured(self._session.core, speed_by_model))

    def submit(
        self,
        arguments: Sequence[str],
        hosts: Sequence[HostView],
        count: int = 1,
        **options: Unpack[JobOptions],
    ) -> list[Probe]:
        """Submit `count` equal jobs, whose options must keep them to `hosts`."""
        software = self._software
        common: JobOptions = {
            "name": "doctor",
            "snapshot": True,
            "time": TIME_LIMIT_WITH_AN_INSTALL if software.requirements else TIME_LIMIT,
            "requirements": software.requirements,
            "setup": software.setup,
        }
        command = [self._python_for(hosts), "probe.py", *arguments]
        batch = describe_jobs([command] * count, common | options)
        session = self._session
        watches = session.run(send.send(session.core, self._home, session.user, batch, self))
        probes = [Probe(job=self._look_up(watch.job_id)) for watch in watches]
        for each in probes:
            self._refresh(each)
        return probes

    def accepted(self, watch: Watch) -> None:
        self._uncancelled.append(watch.job_id)

    def await_reports(self, probes: Sequence[Probe]) -> None:
        """Return when each probe has reported, has ended, or has waited too long to start."""
        give_up_at_s = time.monotonic() + QUEUED_PATIENCE_S
        while unsettled := [each for each in probes if not each.is_settled()]:
            time.sleep(POLL_S)
            for each in unsettled:
                self._refresh(each)
            all_wait = all(each.job.state == "queued" for each in unsettled)
            if all_wait and time.monotonic() > give_up_at_s:
                return

    def cancel(self, probes: Sequence[Probe]) -> set[int]:
        """Cancel all the jobs, and wait for these to end. Return the ids of any that did not."""
        self.cancel_all()
        running = {each.job.id for each in probes if each.job.state == "running"}
        give_up_at_s = time.monotonic() + CANCEL_PATIENCE_S
        while running and time.monotonic() < give_up_at_s:
            time.sleep(POLL_S)
            running = {each for each in running if self._look_up(each).state not in FINAL_STATES}
        return running

    def cancel_all(self) -> None:
        if self._uncancelled:
            ranges = tuple(merged((job_id, job_id) for job_id in self._uncancelled))
            self._session.run(operations.cancel(self._session.core, Selection(ranges=ranges)))
            self._uncancelled.clear()

    def _python_for(self, hosts: Sequence[HostView]) -> str:
        """Return the program to run. A job on this machine has our PATH, which may lack python."""
        if self._software.python:
            return self._software.python
        is_prepared = self._software.requirements or self._software.setup
        runs_here = any(host.machine == machine_id() for host in hosts)
        return "python3" if runs_here and not (is_prepared or shutil.which("python")) else "python"

    def _look_up(self, job_id: int) -> Job:
        return self._session.run(operations.show(self._session.core, job_id))

    def _refresh(self, each: Probe) -> None:
        each.job = self._look_up(each.job.id)
        if each.job.state == "unknown" or not (each.job.start or each.job.outcome):
            return
        marked = [line.partition(probe.MARK) for line in self._log_lines(each.job, stderr=False)]
        each.reports = [json.loads(text) for _, mark, text in marked if mark and text.endswith("}")]
        if each.job.state in FINAL_STATES:
            lines = self._log_lines(each.job, stderr=True)
            each.last_error_line = lines[-1][:300] if lines else ""

    def _log_lines(self, job: Job, *, stderr: bool) -> list[str]:
        log = self._session.run(methods.read_log(self._session.core, job.id, stderr))
        return log.decode(errors="replace").strip().splitlines()


@contextlib.contextmanager
def probe_jobs(session: Session, home: Home, software: Software) -> Iterator[ProbeJobs]:
    """Work in a folder that holds the probe alone, so that no file of the user's is sent."""
    jobs = ProbeJobs(session, home, software)
    with tempfile.TemporaryDirectory(prefix="gpubus-doctor-") as folder:
        shutil.copyfile(probe.__file__, os.path.join(folder, "probe.py"))
        Path(folder, ".gpubus.toml").touch()  # No project's defaults further up apply.
        with contextlib.chdir(folder):
            try:
                yield jobs
            finally:
                with contextlib.suppress(GpubusError):  # Then their time limits end them.
                    jobs.cancel_all()
