"""Under `pause_long_jobs`, long preemptible jobs make way for short ones, within bounds."""

from math import inf

import pytest

from gpubus.messages import asking, frames
from gpubus.messages.hosts import HeldLease
from gpubus.messages.jobs import Selection
from gpubus.messages.limits import MAX_DURATION_S
from gpubus.messages.outcomes import Metrics, Start
from gpubus.model.choices import PauseLimits
from gpubus.services.scheduler.granting import preemption
from support.bench import GIB, STOPPED, SUCCESS, bodies, from_host, from_user, gpus_of_sizes

HOUR_S = 3600.0
LIMITS = PauseLimits()
GUESSED_RESTART_S = 70.0  # Of a job that reports no steps, with the default --grace.


class Lab:
    """A bench whose clock obeys the core's timers, and whose jobs start once they are granted."""

    def __init__(self, bench):
        self.bench = bench
        self.metrics = {}  # What each job reports, by its id.

    def report(self):
        """Send each host's beacon, with the leases that it has."""
        state = self.bench.core.state
        beacons = []
        for host in state.hosts.values():
            held = tuple(map(self._held, host.leases.values()))
            beacon = frames.Beacon(inventory=host.inventory, leases=held)
            beacons.append(from_host(host.name, beacon))
        return self.bench.step(*beacons)

    def _held(self, entry):
        job = self.job(entry.job_id)
        return HeldLease(
            job_id=job.id,
            user=job.user,
            number=entry.lease.number,
            gpus=entry.lease.gpus,
            start=Start(),
            metrics=self.metrics.get(job.id),
        )

    def wait(self, duration_s):
        """Let time pass, and step the core only when it has asked to be woken."""
        bench = self.bench
        until_s = bench.now_s + duration_s
        wake_at_s = self.report().wake_at_s
        while wake_at_s <= until_s:
            bench.now_s = max(wake_at_s, bench.now_s)
            wake_at_s = bench.step().wake_at_s
        bench.now_s = until_s

    def long(self, name="train", **options):
        return self.bench.submit(name=name, preemptible=True, **options)

    def short(self, user="bob", estimate_s=5.0, **options):
        return self.bench.submit(user=user, estimate_s=estimate_s, **options)

    def job(self, job_id):
        return self.bench.core.state.jobs[job_id]

    def pausing(self):
        jobs = self.bench.core.state.jobs.values()
        return [job.id for job in jobs if job.preempted_for and job.preemption_cause == "pause"]

    def stop(self, job_id):
        run_s = self.bench.now_s - self.job(job_id).started_at
        self.bench.done(job_id, STOPPED._replace(run_s=run_s, metrics=self.metrics.get(job_id)))

    def pause(self, long, **options):
        """Pause the job for a new short one, and return that one once it is running."""
        short = self.short(**options)
        self.wait(GUESSED_RESTART_S + 1)
        assert self.pausing() == [long]
        self.stop(long)
        return short

    def is_paused_for_a_short_job(self, **options):
        short = self.short(**options)
        self.wait(2 * GUESSED_RESTART_S)
        is_paused = bool(self.pausing())
        self.bench.cancel(short, user=options.get("user", "bob"))
        return is_paused


@pytest.fixture
def new_lab(new_bench):
    def make(gpus=1, **settings):
        defaults = {"queue": "auto", "pause_long_jobs": True, "silent_after": inf}
        bench = new_bench(**defaults | settings)
        bench.beacon("box", gpus)
        return Lab(bench)

    return make


@pytest.fixture
def lab(new_lab):
    return new_lab()


def test_a_long_job_is_paused_for_a_short_one_and_then_goes_on_with_its_retries(lab):
    long = lab.long(retries=1)
    lab.wait(HOUR_S)
    short = lab.short()
    lab.wait(GUESSED_RESTART_S - 1)
    assert lab.pausing() == []  # A GPU might have come free for less than a restart costs.
    lab.wait(2)
    assert lab.bench.show(long).reason == f"stopping: paused for job {short}"
    lab.stop(long)
    assert lab.bench.running() == [short]
    assert lab.bench.show(long).reason.startswith(
        "paused for job 2, and first in the queue in 10h11m at the latest; waiting for 1 GPU"
    )
    lab.bench.done(short)
    job = lab.job(long)
    assert (job.state, job.attempts, job.pauses, job.failures) == ("running", 2, 1, 0)


def test_nothing_is_paused_without_the_setting(new_lab):
    lab = new_lab(pause_long_jobs=False)
    lab.long()
    lab.wait(HOUR_S)
    assert not lab.is_paused_for_a_short_job()


def test_time_alone_makes_a_job_pausable_once_it_has_run_for_ten_restarts(lab):
    long = lab.long()
    lab.short()
    lab.wait(10 * GUESSED_RESTART_S - 1)
    assert lab.pausing() == []
    lab.wait(2)
    assert lab.pausing() == [long]


def test_a_job_that_starts_in_a_moment_is_paused_within_a_minute(lab):
    long = lab.long()
    lab.metrics[long] = Metrics(step=1, first_step_s=0.5)
    lab.short()
    lab.wait(60)
    assert lab.pausing() == [long]


@pytest.mark.parametrize(
    ("running", "waiting"),
    [
        ({"preemptible": False}, {}),
        ({"priority": 1}, {}),
        ({}, {"estimate_s": 2 * HOUR_S}),
        ({"estimate_s": HOUR_S + 300}, {}),
        ({"time_s": HOUR_S + 300}, {}),
    ],
    ids=["not preemptible", "outranks", "both long", "nearly done", "nearly out of time"],
)
def test_a_job_is_left_alone(lab, running, waiting):
    lab.bench.submit(**{"preemptible": True} | running)
    lab.wait(HOUR_S)
    assert not lab.is_paused_for_a_short_job(**waiting)


def test_a_job_whose_progress_shows_it_nearly_done_is_left_alone(lab):
    long = lab.long()
    lab.short(estimate_s=10 * HOUR_S)  # While a job waits, the running ones are reviewed.
    lab.wait(HOUR_S)
    lab.metrics[long] = Metrics(step=990, total=1000, left_s=200)
    assert not lab.is_paused_for_a_short_job(user="cy")


def test_a_job_is_left_alone_when_others_of_its_name_ended_at_about_its_age(lab):
    for seed in range(8):
        lab.bench.ran(HOUR_S + 200, name=f"train{seed}")
    lab.long("train8")
    lab.wait(HOUR_S)
    assert not lab.is_paused_for_a_short_job()


def test_a_job_is_not_paused_for_one_that_it_submitted(lab):
    parent = lab.long()
    lab.wait(HOUR_S)
    child = lab.job(lab.short(user="ann"))
    lab.bench.core.state.amend(child._replace(ancestors=(parent,)))
    lab.wait(HOUR_S)
    assert lab.pausing() == []


def test_jobs_of_one_command_do_not_pause_each_other(lab):
    first, _ = lab.long(), lab.long()
    lab.wait(HOUR_S)
    lab.bench.done(lab.pause(first))
    running = lab.bench.running()
    lab.wait(HOUR_S / 2)
    assert (running, lab.pausing()) == ([first], [])


def test_a_job_on_its_owners_vlan_is_never_paused(new_lab):
    lab = new_lab(owned_vlans=(10,))
    lab.long()
    lab.wait(HOUR_S)
    assert not lab.is_paused_for_a_short_job()
    assert not lab.is_paused_for_a_short_job(on_vlan=20)


def test_a_job_that_began_its_steps_again_is_not_paused_twice(lab):
    long = lab.long()
    lab.wait(HOUR_S)
    lab.metrics[long] = Metrics(step=5000, steps_per_s=1.5, first_step_s=1)
    short = lab.short()
    lab.wait(GUESSED_RESTART_S)
    lab.stop(long)
    lab.metrics[long] = Metrics(step=2, first_step_s=1)
    lab.bench.done(short)
    lab.wait(100 * HOUR_S)
    assert not lab.is_paused_for_a_short_job()


def test_the_longest_jobs_are_paused_and_no_more_than_are_needed(new_lab):
    lab = new_lab(gpus=4)
    jobs = []
    for name in "abcd":
        jobs.append(lab.long(name, user=name))
        lab.wait(HOUR_S)
    lab.short(gpus=2)
    lab.wait(HOUR_S)
    assert lab.pausing() == jobs[:2]
    lab.short(user="cy")
    lab.wait(HOUR_S)
    assert lab.pausing() == jobs[:3]


def test_a_job_that_is_outranked_goes_before_any_is_paused(new_lab):
    lab = new_lab(gpus=2)
    long, humble = lab.long(), lab.long(priority=-1)
    lab.wait(HOUR_S)
    lab.short(gpus=2)
    lab.wait(HOUR_S)
    causes = [lab.job(job_id).why_preempted() for job_id in (long, humble)]
    assert causes == ["paused for job 3", "preempted for job 3"]


def test_a_share_pauses_only_the_shares_on_the_gpu_that_it_gets(new_lab):
    lab = new_lab(gpus=gpus_of_sizes(24, 24))
    for _ in range(4):
        lab.long(gpu_memory_bytes=12 * GIB)
    lab.wait(HOUR_S)
    lab.short(gpu_memory_bytes=20 * GIB)
    lab.wait(HOUR_S)
    first, second = (lab.job(job_id).leases[0].gpus for job_id in lab.pausing())
    assert first == second


def test_a_job_of_two_hosts_is_paused_whole_and_pauses_others_on_both(lab):
    lab.bench.beacon("other", 1)
    wide = lab.long(nodes=2)
    lab.wait(HOUR_S)
    short = lab.short(nodes=2)
    lab.wait(GUESSED_RESTART_S + 1)
    for lease in lab.job(wide).leases:
        done = frames.JobDone(job_id=wide, user="ann", number=lease.number, outcome=STOPPED)
        lab.bench.step(from_host(lease.host, done))
    assert (lab.bench.running(), lab.job(wide).pauses) == ([short], 1)


def test_a_user_at_their_limit_pauses_nobody(new_lab):
    lab = new_lab(gpus=2, max_gpus_per_user=1)
    lab.long(), lab.bench.submit(user="bob")
    lab.wait(HOUR_S)
    assert not lab.is_paused_for_a_short_job()
    assert lab.is_paused_for_a_short_job(user="cy")


def test_a_long_job_at_the_front_of_the_queue_does_not_put_an_end_to_pauses(new_lab):
    lab = new_lab(gpus=2)
    long, blocker = lab.long(), lab.bench.submit(user="cy")
    late = lab.long(user="dee", estimate_s=100 * HOUR_S)
    lab.wait(HOUR_S)
    for _ in range(40):  # Short jobs pass it on one GPU, until it has waited for too long.
        if lab.pausing() or late in lab.bench.running():
            break
        following = lab.short()
        lab.bench.done(blocker, SUCCESS)
        blocker = following
    assert (lab.pausing(), lab.job(long).preempted_for) == ([long], late)


# The bounds.


def test_a_pause_ends_on_time_across_a_restart_and_the_job_takes_a_gpu_back(lab):
    long = lab.long(estimate_s=1000 * HOUR_S)
    lab.wait(10 * HOUR_S)
    not_so_short = lab.pause(long, preemptible=True)
    lab.wait(HOUR_S)
    lab.bench.restart()
    lab.wait(LIMITS.longest_pause_s - HOUR_S - 5)
    assert lab.pausing() == []
    lab.wait(10)
    assert lab.pausing() == [not_so_short]
    lab.stop(not_so_short)
    assert lab.bench.running() == [long]


def test_short_jobs_pass_a_paused_one_only_until_its_pause_is_over(lab):
    long = lab.long()
    lab.wait(HOUR_S)
    first = lab.pause(long)
    second, third = lab.short(), lab.short()
    lab.bench.done(first)
    assert lab.bench.running() == [second]
    lab.wait(11 * HOUR_S)
    assert lab.bench.show(long).reason.startswith("first in the queue, since its pause for job 2")
    lab.bench.done(second)
    assert (lab.bench.running(), lab.job(third).state) == ([long], "queued")


def test_a_job_is_paused_only_until_its_waits_add_up_to_the_limit(lab):
    blocker, long = lab.bench.submit(user="cy"), lab.long()
    lab.wait(LIMITS.most_waited_s - HOUR_S)
    lab.bench.done(blocker)
    lab.wait(10 * HOUR_S)
    short = lab.pause(long)
    assert lab.job(long).paused_until() == pytest.approx(lab.bench.now_s + HOUR_S, abs=2)
    lab.wait(HOUR_S)
    lab.bench.done(short)
    lab.wait(10 * HOUR_S)
    assert not lab.is_paused_for_a_short_job()


def test_a_job_is_paused_only_so_many_times_even_across_restarts(lab):
    lab.bench.reconfigure(pause_limits=PauseLimits(most_pauses=2))
    lab.wait(1)
    long = lab.long()
    for _ in range(2):
        lab.wait(HOUR_S)
        lab.bench.done(lab.pause(long))
        lab.bench.restart()
    lab.wait(HOUR_S)
    assert not lab.is_paused_for_a_short_job()


def test_a_job_whose_record_has_no_room_for_more_leases_is_not_paused(lab, monkeypatch):
    monkeypatch.setattr(preemption, "MAX_EARLIER_LEASES", 1)
    long = lab.long()
    lab.wait(HOUR_S)
    lab.bench.done(lab.pause(long))
    lab.wait(HOUR_S)
    assert not lab.is_paused_for_a_short_job()


# Expected starts.


def expected_in_s(lab, job_id):
    query = asking.ListJobs(selection=Selection(ranges=((job_id, job_id),)), foresee=True)
    effects = lab.bench.step(from_user(query))
    while not (pages := bodies(effects, asking.JobList)):
        effects = lab.bench.step()
    return pages[0].jobs[0].expected_start_at - lab.bench.now_s


def test_expected_starts_count_on_a_pause_and_on_its_end(lab):
    long = lab.long(estimate_s=1000 * HOUR_S)
    lab.wait(10 * HOUR_S)
    short = lab.short(preemptible=True, estimate_s=100 * HOUR_S)
    assert expected_in_s(lab, short) == pytest.approx(GUESSED_RESTART_S)
    lab.wait(GUESSED_RESTART_S)
    lab.stop(long)
    assert expected_in_s(lab, long) == pytest.approx(LIMITS.longest_pause_s)


def test_a_host_that_reports_an_absurd_run_time_cannot_derail_a_forecast(lab):
    for _ in range(2):
        lab.bench.done(lab.bench.submit(), SUCCESS._replace(run_s=1.7e308))
    _, waiting = lab.bench.submit(), lab.bench.submit()
    assert expected_in_s(lab, waiting) == pytest.approx(MAX_DURATION_S)
