"""Environments are built while their jobs wait in the queue, and hold no GPU."""

import pytest

from gpubus.messages import asking, frames
from gpubus.messages.hosts import HeldLease
from gpubus.messages.outcomes import Outcome, Start
from gpubus.services.scheduler.builds.builds import (
    BUILDS_OF_A_USER_ON_A_HOST,
    REBUILD_AFTER_S,
    REBUILDS_FOR_SEVERAL_JOBS,
    UNLISTED_S,
)
from gpubus.services.scheduler.builds.waits import AVOID_FOR_S
from gpubus.services.scheduler.state.lease_frames import BUILDS_BEFORE_AN_ATTEMPT
from support.bench import FAILURE, STOPPED, SUCCESS, SchedulerBench, bodies, from_host, from_user

NOT_INSTALLED = FAILURE._replace(detail="its requirements could not be installed")
WITH_FILE = {"requirements": b"r.txt", "reads_build_logs": True}


def with_file(name):
    return WITH_FILE | {"requirements": name}


class Lab(SchedulerBench):
    """Its hosts hand back the jobs whose environments they lack, and list their builds."""

    def __init__(self, path, **hosts):
        super().__init__(path)
        self.built = set()  # Hosts, each with a requirements file.
        self.builds = []  # Every grant of a build.
        self.open_builds = []
        self.stopped = []
        self.alive = list(hosts)
        self._answered = 0
        for name, gpus in hosts.items():
            self.beacon(name, gpus)

    def run(self, seconds=1.0):
        for _ in range(round(seconds / 0.25)):
            self._answer_grants()
            self._obey(self.step(after_s=0.25))
            for name in self.alive:
                self._obey(self.beacon(name, leases=self._held_on(name)))
        self._answer_grants()

    def _held_on(self, name):
        builds = [each for each in self.open_builds if each.lease.host == name]
        return tuple(
            HeldLease(
                number=each.lease.number, job_id=each.job_id, user=each.user, gpus=(), is_build=True
            )
            for each in builds
        )

    def _obey(self, effects):
        for send in effects.send:
            for build in list(self.open_builds) if isinstance(send.body, frames.StopLease) else ():
                if (build.lease.host, build.lease.number) == (send.dst, send.body.number):
                    self.stopped.append(build.lease.host)
                    self.end_build(STOPPED, build)

    def _answer_grants(self):
        while self._answered < len(self.grants):
            grant = self.grants[self._answered]
            self._answered += 1
            file = grant.spec.requirements
            if grant.lease.is_build:
                self.builds.append(grant)
                self.open_builds.append(grant)
            elif grant.builds_apart and (grant.lease.host, file) not in self.built:
                name = repr((file, grant.spec.argv))
                self._end(grant, Outcome(cause="returned", lacks_environment=name))
            elif not grant.rank:
                start = frames.JobStart(
                    job_id=grant.job_id, user=grant.user, number=grant.lease.number, start=Start()
                )
                self.step(from_host(grant.lease.host, start))

    def _end(self, grant, outcome):
        done = frames.JobDone(
            job_id=grant.job_id, user=grant.user, number=grant.lease.number, outcome=outcome
        )
        self.step(from_host(grant.lease.host, done))

    def end_build(self, outcome=SUCCESS, build=None):
        build = build or self.open_builds[0]
        self.open_builds.remove(build)
        if outcome.is_success():
            self.built.add((build.lease.host, build.spec.requirements))
        self._end(build, outcome)

    def fail_every_build_of_a_sweep(self):
        """Return the last of the builds."""
        for failures in range(1, REBUILDS_FOR_SEVERAL_JOBS + 1):
            self.end_build(NOT_INSTALLED)
            self.run(REBUILD_AFTER_S * failures + 1)
        (last,) = self.open_builds
        self.end_build(NOT_INSTALLED)
        return last

    def siblings(self, total, **spec):
        request = self.request(**spec)
        more = tuple(frames.Sibling(key=f"s{n}", argv=(b"true",), name="") for n in range(1, total))
        first = self.answer(request._replace(body=request.body._replace(siblings=more))).job_id
        return list(range(first, first + total))

    def building_on(self):
        return [each.lease.host for each in self.open_builds]


@pytest.fixture
def one_host(tmp_path):
    return Lab(tmp_path / "journal.db", a=1)


@pytest.fixture
def three_hosts(tmp_path):
    return Lab(tmp_path / "journal.db", a=1, b=1, c=1)


def test_others_use_the_gpu_during_a_build_and_the_job_then_keeps_its_place(one_host):
    lab = one_host
    job = lab.submit(**WITH_FILE, time_s=1.0, setup=b"echo")
    lab.run()
    second, third = lab.submit(), lab.submit()
    assert lab.running() == [second]
    shown = lab.show(job)
    assert (shown.state, shown.reason) == ("queued", "building its environment on a")
    (build,) = lab.builds
    assert (build.lease.gpus, build.env) == ((), b"A=1")
    assert (build.spec.time_s, build.spec.setup) == (None, None)
    lab.end_build()
    lab.done(second)
    assert lab.running() == [job]
    assert (lab.show(job).attempts, lab.show(third).state) == (1, "queued")


def test_a_cached_environment_takes_one_grant(one_host):
    one_host.built.add(("a", b"r.txt"))
    job = one_host.submit(**WITH_FILE)
    assert one_host.running() == [job]
    one_host.run()
    assert not one_host.builds and not one_host.show(job).environment_key


def test_one_job_builds_on_one_host_and_runs_there(three_hosts):
    lab = three_hosts
    job = lab.submit(**WITH_FILE)
    lab.run(3)
    lab.end_build()
    lab.run()
    (build,) = lab.builds
    assert lab.show(job).leases[0].host == build.lease.host


def test_a_job_whose_host_was_taken_builds_elsewhere_and_runs_where_it_first_can(three_hosts):
    lab = three_hosts
    job = lab.submit(**WITH_FILE)
    lab.run()
    other = lab.submit(host="a")
    lab.end_build()
    lab.run()
    assert lab.building_on() == ["b"]
    lab.done(other)
    lab.run()
    assert (lab.show(job).leases[0].host, lab.stopped) == ("a", ["b"])


def test_a_sweep_builds_once_and_then_on_each_other_host_that_it_can_use(three_hosts):
    lab = three_hosts
    lab.siblings(100, **WITH_FILE)
    lab.run()
    assert len(lab.building_on()) == 1 and len(lab.grants) == 4
    lab.end_build()
    lab.run()
    assert len(lab.running()) == 1 and len(lab.building_on()) == 2
    lab.end_build()
    lab.end_build()
    lab.run()
    assert lab.running() == [1, 2, 3] and len(lab.builds) == 3


def test_three_failed_builds_fail_the_whole_sweep_and_each_job_names_the_last_log(three_hosts):
    lab = three_hosts
    jobs = lab.siblings(20, **WITH_FILE)
    lab.run()
    build = lab.fail_every_build_of_a_sweep()
    lab.run()
    for job in map(lab.show, jobs):
        assert (job.state, job.attempts) == ("failed", 0)
        assert job.reason == f"its build on {build.lease.host} failed: {NOT_INSTALLED.detail}"
        assert (job.builds[-1].job_id, job.builds[-1].host) == (build.job_id, build.lease.host)
    assert [each.lease.host for each in lab.builds] == ["a", "b", "c"]


def test_a_failed_build_spares_the_jobs_of_another_environment(one_host):
    lab = one_host
    jobs = [lab.submit(**WITH_FILE), lab.submit(**with_file(b"other.txt"))]
    lab.run()
    lab.end_build(NOT_INSTALLED)
    assert [lab.show(job).state for job in jobs] == ["failed", "queued"]


def test_a_sweep_loses_no_job_to_a_build_that_fails_for_a_passing_reason(one_host):
    lab = one_host
    jobs = lab.siblings(3, **WITH_FILE)
    lab.run()
    lab.end_build(NOT_INSTALLED)
    lab.run(REBUILD_AFTER_S - 1)
    assert lab.show(jobs[-1]).reason == "its build on a failed, and it waits for another"
    lab.run(2)
    lab.end_build()
    assert [lab.show(job).state for job in jobs] == ["running", "queued", "queued"]


def test_a_sweep_gets_back_a_host_whose_build_has_failed_once(three_hosts):
    lab = three_hosts
    lab.built.add(("a", b"r.txt"))
    lab.siblings(10, **WITH_FILE, exclude=("c",))
    lab.run()
    lab.end_build(NOT_INSTALLED)
    lab.run(AVOID_FOR_S + 1)
    lab.end_build()
    assert len(lab.running()) == 2


def test_the_job_of_a_client_of_0_3_builds_in_its_own_log_where_that_client_looks(one_host):
    job = one_host.submit(requirements=b"r.txt")
    one_host.run()
    assert one_host.running() == [job] and not one_host.builds


def test_a_failure_on_one_host_spares_a_sweep_that_runs_on_another(three_hosts):
    lab = three_hosts
    lab.built.add(("a", b"r.txt"))
    jobs = lab.siblings(10, **WITH_FILE, exclude=("c",))
    lab.run()
    lab.end_build(NOT_INSTALLED)
    lab.run(3)
    assert {lab.show(job).state for job in jobs} == {"running", "queued"}
    assert len(lab.builds) == 1


def test_a_job_with_a_retry_builds_again_on_another_host_and_keeps_the_retry(three_hosts):
    lab = three_hosts
    job = lab.submit(**WITH_FILE, retries=1)
    lab.run()
    lab.end_build(NOT_INSTALLED)
    lab.run(REBUILD_AFTER_S + 1)
    assert lab.building_on() == ["b"]
    lab.end_build()
    shown = lab.show(job)
    assert (shown.state, shown.attempts, shown.failures) == ("running", 1, 0)


def test_jobs_that_came_apart_share_a_build_which_lasts_while_any_of_them_waits(one_host):
    lab = one_host
    first, second = lab.submit(**WITH_FILE), lab.submit(**WITH_FILE, gpus=0)
    lab.run()
    assert len(lab.builds) == 1
    lab.cancel(first)
    lab.run()
    assert [build.job_id for build in lab.show(second).builds] == [first]
    lab.cancel(second)
    lab.run()
    assert lab.stopped == ["a"] and not lab.core._builds.is_busy()


def test_a_build_outlasts_a_restart_of_the_scheduler(three_hosts):
    lab = three_hosts
    job = lab.submit(**WITH_FILE)
    lab.run()
    lab.restart()
    lab.run(2 * UNLISTED_S)
    assert lab.show(job).reason == "building its environment on a"
    lab.end_build(NOT_INSTALLED)
    assert lab.show(job).state == "failed" and len(lab.builds) == 1


def test_a_build_whose_grant_was_lost_is_granted_afresh(one_host):
    lab = one_host
    lab.submit(**WITH_FILE)
    lab.run()
    lab.open_builds.clear()
    lab.run(UNLISTED_S + 1)
    assert lab.building_on() == ["a"]


def test_a_job_leaves_a_build_on_a_host_that_falls_silent_or_is_drained(three_hosts):
    lab = three_hosts
    lab.submit(**WITH_FILE)
    lab.run()
    lab.alive.remove("a")
    lab.run(20)
    lab.step(from_user(asking.DrainHost(name="b", draining=True), role="admin"))
    lab.run()
    assert (lab.stopped, lab.building_on()) == (["a", "b"], ["c"])


def test_the_only_host_keeps_its_build_through_a_silence(one_host):
    one_host.submit(**WITH_FILE)
    one_host.run()
    one_host.alive.clear()
    one_host.run(20)
    one_host.alive.append("a")
    one_host.run()
    assert len(one_host.builds) == 1 and not one_host.stopped


def test_a_gangs_hosts_build_at_once(three_hosts):
    lab = three_hosts
    gang = lab.submit(**WITH_FILE, gang="nodes", nodes=2)
    lab.run()
    assert lab.show(gang).reason == "building its environment on a, b"
    lab.end_build()
    lab.run()
    assert lab.building_on() == ["b"]
    lab.end_build()
    shown = lab.show(gang)
    assert ([lease.host for lease in shown.leases], shown.attempts) == (["a", "b"], 1)


def test_a_job_whose_builds_never_serve_it_builds_under_its_own_lease_at_last(one_host):
    lab = one_host
    job = lab.submit(**WITH_FILE)
    for _ in range(BUILDS_BEFORE_AN_ATTEMPT):
        lab.run()
        lab.end_build()
        lab.built.clear()
    lab.run()
    assert lab.running() == [job] and not lab.grants[-1].builds_apart


def test_a_user_has_only_so_many_builds_on_a_host(one_host):
    lab = one_host
    jobs = [lab.submit(**with_file(b"%d" % n)) for n in range(BUILDS_OF_A_USER_ON_A_HOST + 1)]
    lab.submit(user="bob", **WITH_FILE)
    lab.run()
    assert len(lab.open_builds) == BUILDS_OF_A_USER_ON_A_HOST + 1
    assert lab.show(jobs[-1]).reason == "waiting for its turn to build its environment"
    lab.end_build()
    lab.done(jobs[0])
    lab.run()
    assert lab.show(jobs[-1]).reason == "building its environment on a"


def test_a_sweep_that_fails_as_it_is_built_sends_its_notices(one_host):
    one_host.sweep(2, **WITH_FILE, notify=True)
    one_host.run()
    one_host.fail_every_build_of_a_sweep()
    listing = one_host.step(from_user(asking.ListJobs(selection=asking.Selection())))
    names = [job.spec.name for job in bodies(listing, asking.JobList)[0].jobs]
    assert sorted(names) == ["", "", "notify-1", "notify-2"]


def test_siblings_whose_commands_choose_other_packages_do_not_fail_together(one_host):
    lab = one_host
    request = lab.request(**WITH_FILE)
    first, second = ((b"uv", b"run", b"--extra", extra, b"x.py") for extra in (b"bad", b"good"))
    body = request.body._replace(
        spec=request.body.spec._replace(argv=first),
        siblings=(frames.Sibling(key="second", argv=second, name=""),),
    )
    lab.step(request._replace(body=body))
    lab.run()
    assert [each.spec.argv for each in lab.builds] == [(b"true", *first), (b"true", *second)]
    lab.end_build(NOT_INSTALLED)
    assert [lab.show(job).state for job in (1, 2)] == ["failed", "queued"]
