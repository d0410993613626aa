"""Starts, follows and stops the builds of environments.

Only a host can tell whether it has a job's environment. So a job is granted as if it had, and a
cached environment costs nothing here. Otherwise:

1. The host hands the lease back, with the environment's name. The job never started, so it returns
   to its place in the queue with no attempt spent.
2. The scheduler grants that host a **build**: a lease with no GPU, which has the job's account,
   files and variables, and runs only the installer. The job's record names it, for its log.
3. The job's shape has an **environment key**, and `waits.py` says which hosts that key is kept
   from. A sweep's jobs share one key, so one build holds them all back and changes no job.
4. If the build succeeds, the host is open to the key again. If it fails, the jobs fail, unless they
   can run elsewhere or are due another build.

A build never runs a job's command, so it is always safe to forget one or to begin it again. Its
grant is sent once. A build that its host does not list is forgotten, and its jobs are then granted
and handed back afresh. A build that no job waits for is stopped.
"""

from collections.abc import Iterable
from math import inf

from gpubus.messages import levels
from gpubus.messages.frames import Beacon, Frame, JobDone, JobStart, StopLease
from gpubus.messages.jobs import Build, Job
from gpubus.messages.outcomes import Outcome
from gpubus.model.effects import Effects, Send, note
from gpubus.services.scheduler.builds.waits import OpenBuild, Wait
from gpubus.services.scheduler.capacity import environment_key
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.lifecycle.beacons import HostReports
from gpubus.services.scheduler.state.cluster import ClusterState

REVIEW_EVERY_S = 0.25
UNLISTED_S = 3.0  # A build is forgotten once its host's beacons have left it out for so long.
BUILDS_OF_A_USER_ON_A_HOST = 4
# A build may fail for a passing reason, such as the network. That should not cost a whole sweep.
REBUILDS_FOR_SEVERAL_JOBS = 2
REBUILD_AFTER_S = 5.0  # The pause grows by so much with each failure.


class Builds:
    """Takes the hosts' reports in the place of `HostReports`, to which it passes them on."""

    def __init__(self, state: ClusterState, reports: HostReports, now_s: float) -> None:
        self._state = state
        self._reports = reports
        self._open: dict[tuple[str, int], OpenBuild] = {}  # By host and lease number.
        self._waits: dict[bytes, Wait] = {}  # By environment key.
        self._closed: dict[bytes, set[Host]] = {}  # The hosts that each key is kept from.
        self._review_at_s = -inf
        for job in state.jobs.values():
            if job.builds and job.state == "queued":
                self._recover(job, now_s)

    def _recover(self, job: Job, now_s: float) -> None:
        """Take the job's last builds to be under way, until their hosts' beacons say otherwise."""
        for build in job.builds:
            place = (build.host, build.number)
            if build.attempt > job.attempts and place not in self._open:
                self._open[place] = OpenBuild(build, job.user, seen_s=now_s)
                self._wait_of(job).builds.append(self._open[place])

    def is_busy(self) -> bool:
        """Whether there is anything to review."""
        return bool(self._waits)

    # The hosts' reports.

    def on_frame(self, frame: Frame, now_s: float) -> Effects:
        body = frame.body
        if isinstance(body, JobDone) and body.outcome.lacks_environment:
            return self._on_handed_back(frame, body, now_s)
        effects = self._reports.on_frame(frame, now_s)
        if isinstance(body, Beacon):
            effects += self._on_beacon(frame.src, body, now_s)
        elif isinstance(body, JobDone) and (frame.src, body.number) in self._open:
            effects += self._on_build_ended(self._open[frame.src, body.number], body.outcome, now_s)
        elif isinstance(body, JobStart) and self._waits:
            self._on_job_started(frame.src, body.number)
        return effects

    def _on_handed_back(self, frame: Frame, done: JobDone, now_s: float) -> Effects:
        state = self._state
        host = state.hosts.get(frame.src)
        held = host.leases.get(done.number) if host else None
        granted = state.jobs[held.job_id] if held else None
        effects = self._reports.on_frame(frame, now_s)
        job = state.jobs.get(granted.id) if granted else None
        if granted is None or job is None or job.state != "queued":
            return effects  # It is a resend, or the job was cancelled meanwhile.

        effects.send += state.notices_of_grant(granted, is_handed_back=True)
        environment = done.outcome.lacks_environment
        if not job.environment_key:
            job = job._replace(environment_key=environment_key.of_one_job(job, environment))
            effects += state.amend(job)
        wait = self._wait_of(job)
        wait.ready_on.discard(frame.src)
        self._review_at_s = now_s
        if wait.may_spread(now_s):
            for name in dict.fromkeys(lease.host for lease in granted.founders()):
                # Another host of a gang would have its own name for the environment.
                name_there = environment if name == frame.src else ""
                effects += self._build_on(state.hosts[name], granted, name_there, wait, now_s)
        return effects

    def _build_on(
        self, host: Host, granted: Job, environment: str, wait: Wait, now_s: float
    ) -> Effects:
        """Have the host build the environment of a job that was granted there, unless it does."""
        can_build = levels.ENVIRONMENTS.is_known_at(host.inventory.known_level())
        if not can_build or host.name in wait.ready_on or wait.is_building_on(host.name):
            return Effects()
        users_builds = self._builds_on(host, granted.user)
        for each in users_builds:
            if environment and each.build.environment == environment:
                wait.builds.append(each)
                return Effects()
        if len(users_builds) >= BUILDS_OF_A_USER_ON_A_HOST:
            return Effects()
        build, effects = self._state.grant_build(granted, host, environment)
        self._open[host.name, build.number] = OpenBuild(build, granted.user, seen_s=now_s)
        wait.builds.append(self._open[host.name, build.number])
        effects.notes.append(note("build_granted", job=granted.id, host=host.name))
        return effects

    def _on_beacon(self, name: str, beacon: Beacon, now_s: float) -> Effects:
        """Note the builds that the host has, and stop those that are not wanted."""
        effects = Effects()
        for held in beacon.leases:
            if not held.is_build:
                continue
            if known := self._open.get((name, held.number)):
                known.seen_s = now_s
            else:
                stop = StopLease(job_id=held.job_id, user=held.user, number=held.number)
                effects.send.append(Send(name, stop))
        return effects

    def _on_job_started(self, host_name: str, number: int) -> None:
        host = self._state.hosts.get(host_name)
        if host and (held := host.leases.get(number)):
            wait = self._waits.get(self._state.jobs[held.job_id].environment_key)
            if wait and not held.lease.is_rendezvous:
                wait.ready_on.add(host_name)

    def _on_build_ended(self, ended: OpenBuild, outcome: Outcome, now_s: float) -> Effects:
        """Go on after a build. One that was cut short, as by a reboot, proves nothing."""
        build = ended.build
        effects = Effects()
        for key, wait in self._forget(ended).items():
            if outcome.is_success():
                wait.ready_on.add(build.host)
                wait.failed_on.pop(build.host, None)
                wait.spread_at_s = now_s + REVIEW_EVERY_S
            elif outcome.cause == "exited" or outcome.took_too_much_memory:
                wait.failed_on.setdefault(build.host, []).append(now_s)
                effects += self._fail_jobs(key, wait, build, outcome, now_s)
        self._review_at_s = now_s
        return effects

    def _fail_jobs(
        self, key: bytes, wait: Wait, build: Build, outcome: Outcome, now_s: float
    ) -> Effects:
        """Fail the jobs that wait for a failed build, unless they can run or build elsewhere.

        A job may have as many more builds as it has retries. Several that wait together get a few
        more in any case.
        """
        state = self._state
        effects = Effects()
        ready = (host for host in state.hosts.values() if host.name in wait.ready_on)
        if wait.fits_on(ready, state.pool.islands):
            return effects
        wait.failures += 1
        wait.spread_at_s = now_s + REBUILD_AFTER_S * wait.failures
        waiting = [
            job
            for job in state.jobs.values()
            if job.environment_key == key
            and job.state == "queued"
            and not (job.held or state.backlog.pending(job))
        ]
        if len(waiting) > 1 and wait.failures <= REBUILDS_FOR_SEVERAL_JOBS:
            return effects
        doomed = [job for job in waiting if job.spec.retries < wait.failures]
        how = outcome.signal or f"exit code {outcome.exit_code}"
        why = outcome.detail or f"it ended with {how}"
        why = f"its build on {build.host} failed: {why}"
        of_jobs = Outcome(
            cause="exited", exit_code=1, detail=why, stderr_bytes=outcome.stderr_bytes
        )
        for job in reversed(doomed):
            job = job.with_builds([build])._replace(outcome=of_jobs)
            effects += state.finish(job, "failed", why, now_s, now_s)
        return effects

    # The review, which comes before the granting cycle.

    def review(self, now_s: float) -> Effects:
        """Drop the builds that are lost or unwanted, and mark the hosts that each key may have."""
        if now_s < self._review_at_s:
            return Effects(wake_at_s=self._review_at_s)
        self._review_at_s = now_s + REVIEW_EVERY_S
        self._count_jobs(now_s)
        effects = Effects(wake_at_s=self._review_at_s)
        for each in list(self._open.values()):
            if not self._is_worth_waiting_for(each):
                self._forget(each)
                build = each.build
                stop = StopLease(job_id=build.job_id, user=each.user, number=build.number)
                effects.send.append(Send(build.host, stop))
        self._mark_hosts(now_s)
        return effects

    def _count_jobs(self, now_s: float) -> None:
        """Count each key's jobs in the queue, and drop the keys that have no job left to start."""
        queue = self._state.queue
        queue.rescore(now_s)
        for wait in self._waits.values():
            wait.jobs = 0
        for shape, lanes in queue.shapes.items():
            if shape.constraints and (found := self._waits.get(shape.constraints.environment)):
                found.jobs += sum(len(lane.entries) for lane in lanes)
        for job in queue.aside.values():
            if found := self._waits.get(job.environment_key):
                found.jobs += 1
        if empty := {key for key, wait in self._waits.items() if not wait.jobs}:
            may_come_back = (job for job in self._granted_jobs() if job.started_at is None)
            for key in empty.difference(job.environment_key for job in may_come_back):
                del self._waits[key]

    def _is_worth_waiting_for(self, open_build: OpenBuild) -> bool:
        state = self._state
        host = state.hosts.get(open_build.build.host)
        waits = self._waits_for(open_build).values()
        if not waits or host is None or host.is_forgotten() or host.is_emptying():
            return False
        if host.is_silent():  # The build may well go on, and is given up only for another host.
            return not any(wait.fits_on(state.hosts.values(), state.pool.islands) for wait in waits)
        return host.heard_s < open_build.seen_s + UNLISTED_S

    def _mark_hosts(self, now_s: float) -> None:
        hosts = list(self._state.hosts.values())
        before = self._closed
        self._closed = {}
        for key, wait in self._waits.items():
            closed = set(wait.closed_hosts(hosts, self._state.pool.islands, now_s))
            closed.update(self._hosts_with_no_turn(wait))
            self._closed[key] = closed
            for host in closed:
                host.on_environment(key, is_closed=True)
        for key, were_closed in before.items():
            for host in were_closed.difference(self._closed.get(key, ())):
                host.on_environment(key, is_closed=False)

    def _hosts_with_no_turn(self, wait: Wait) -> list[Host]:
        """Return the hosts that would have to build, and have all the builds that a user may."""
        names = {each.build.host for each in self._open.values() if each.user == wait.user}
        hosts = (self._state.hosts[name] for name in names - wait.ready_on)
        most = BUILDS_OF_A_USER_ON_A_HOST
        return [host for host in hosts if len(self._builds_on(host, wait.user)) >= most]

    # What users are shown.

    def awaited_by(self, job: Job) -> list[Build]:
        """Return the builds that are under way for a waiting job."""
        wait = self._waits.get(job.environment_key)
        return [each.build for each in wait.builds] if wait else []

    def failed_hosts_of(self, job: Job) -> list[str]:
        """Return the hosts on which the last build for a waiting job has failed."""
        wait = self._waits.get(job.environment_key)
        return list(wait.failed_on) if wait else []

    # Helpers.

    def _wait_of(self, job: Job) -> Wait:
        key = job.environment_key
        if key not in self._waits:
            shape = self._state.queue.shape_of(job).with_files_anywhere()
            started = (each for each in self._granted_jobs() if each.started_at is not None)
            alike = (each for each in started if each.environment_key == key)
            ready_on = {lease.host for each in alike for lease in each.founders()}
            self._waits[key] = Wait(job.user, shape, ready_on=ready_on)
        return self._waits[key]

    def _waits_for(self, build: OpenBuild) -> dict[bytes, Wait]:
        return {key: wait for key, wait in self._waits.items() if build in wait.builds}

    def _forget(self, build: OpenBuild) -> dict[bytes, Wait]:
        """Drop a build, and return the waits that it was part of."""
        del self._open[build.build.host, build.build.number]
        waits = self._waits_for(build)
        for wait in waits.values():
            wait.builds.remove(build)
        return waits

    def _builds_on(self, host: Host, user: str) -> list[OpenBuild]:
        builds = self._open.values()
        return [each for each in builds if each.build.host == host.name and each.user == user]

    def _granted_jobs(self) -> Iterable[Job]:
        state = self._state
        return (state.jobs[job_id] for host in state.hosts.values() for job_id in host.job_ids())
