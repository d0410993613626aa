"""Elastic gangs: how they start, grow, shrink and end."""

from itertools import permutations

import pytest

from gpubus.home.settings import UserSettings
from gpubus.messages import asking, frames
from gpubus.messages.hosts import HeldLease, PathSeen
from gpubus.messages.outcomes import Outcome, Start
from gpubus.reports.usage import usage_by_user
from gpubus.services.client.operations import only
from gpubus.services.scheduler.lifecycle.elastic import PAUSE_S
from support.bench import FAILURE, STOPPED, SUCCESS, SchedulerBench, bodies, from_host, from_user

KILLED = Outcome(cause="exited", exit_code=137, signal="SIGKILL")


class Lab(SchedulerBench):
    """Hosts of 4, 1 and 1 GPUs, which hold whatever they are granted."""

    def __init__(self, path, **settings):
        super().__init__(path, **settings)
        self.quiet = set()
        for number, (name, gpus) in enumerate({"a": 4, "b": 1, "c": 1}.items()):
            self.beacon(name, gpus, address=f"10.0.0.{number}")

    def beacons(self):
        for name, host in list(self.core.state.hosts.items()):
            held = [
                HeldLease(
                    number=number,
                    job_id=job_id,
                    user="ann",
                    gpus=lease.gpus,
                    start=Start(),
                    port=29500,
                )
                for number, (job_id, lease) in host.leases.items()
            ]
            if name not in self.quiet:
                self.beacon(name, leases=tuple(held))

    def wait(self, seconds):
        for _ in range(int(seconds) // 2 + 1):
            self.step(after_s=2), self.beacons()

    def gang(self, least, most, **options):
        job_id = self.submit(gang="ranks", nodes=least, max_nodes=most, **options)
        self.beacons(), self.beacons()
        return job_id

    def job(self, job_id=1):
        return self.core.state.job(job_id)

    def ranks(self, job_id=1):
        job = self.job(job_id)
        return [job.leases.index(lease) for lease in job.staying()]

    def end(self, outcome, *ranks, job_id=1):
        """Rank None is the rendezvous."""
        job = self.job(job_id)
        leases = [job.elastic.rendezvous if n is None else job.leases[n] for n in ranks]
        dones = [
            (
                e.host,
                frames.JobDone(
                    job_id=job_id, user="ann", number=e.number, outcome=outcome, age_s=0
                ),
            )
            for e in leases
        ]
        return self.step(*(from_host(*each) for each in dones))


@pytest.fixture
def new_lab(tmp_path):
    return lambda **settings: Lab(tmp_path / "journal.db", **settings)


@pytest.fixture
def lab(new_lab):
    return new_lab()


def test_it_starts_with_what_is_free_beside_a_rendezvous_that_knows_nothing_private(lab):
    lab.submit(gpus=2)
    lab.submit(gang="ranks", nodes=2, max_nodes=8)
    *ranks, rendezvous = lab.grants[1:]
    assert [(each.rank.number, each.rank.elastic_size) for each in ranks] == [
        (n, 4) for n in range(4)
    ]
    assert all(each.rank.local_gpus == each.lease.gpus for each in ranks)
    assert (rendezvous.lease.gpus, rendezvous.env, rendezvous.lease.host) == (
        (),
        b"",
        ranks[0].lease.host,
    )
    assert [each.rank.picks_the_port() for each in lab.grants[1:]] == [False] * 4 + [True]


def test_it_grows_into_gpus_as_they_fall_idle_up_to_its_most(lab):
    blocker = lab.submit(gpus=4)
    gang = lab.gang(1, 5)
    assert lab.ranks(gang) == [0, 1]
    lab.done(blocker)
    assert lab.ranks(gang) == [0, 1, 2, 3, 4] and lab.grants[-1].rank.meeting.go


@pytest.mark.parametrize("queue", ["fifo", "auto", "fair", "backfill", "sjf"])
def test_it_gives_back_just_what_a_waiting_job_needs_and_takes_it_again(new_lab, queue):
    lab = new_lab(queue=queue)
    lab.gang(2, 6)
    waiter = lab.submit(user="bob", gpus=2)
    assert lab.ranks() == [0, 1, 4, 5]
    (listed,) = lab.answer(from_user(asking.ListJobs(selection=only(waiter), foresee=True))).jobs
    assert listed.expected_start_at == pytest.approx(lab.now_s, abs=1)
    lab.end(STOPPED, 2, 3)
    assert lab.job(waiter).state == "running" and lab.core.state.quotas.in_use("ann") == 4
    lab.done(waiter)
    assert len(lab.ranks()) == 4
    lab.wait(PAUSE_S)
    assert lab.ranks() == [0, 1, 4, 5, 6, 7] and lab.job().elastic.losses == 0


def test_it_keeps_its_oldest_ranks_and_yields_to_no_lower_priority(lab):
    lab.gang(1, 6)
    lab.submit(priority=-1), lab.submit(gpus=4)
    assert len(lab.ranks()) == 6


def test_it_does_not_grow_onto_a_host_that_a_waiting_job_needs(lab):
    first, _ = lab.submit(gpus=2), lab.submit(gpus=2)
    gang = lab.gang(1, 6)
    lab.submit(gpus=4), lab.done(first)
    assert len(lab.ranks(gang)) == 2


def test_it_grows_only_where_its_ranks_reach_each_other_and_not_on_an_old_host(lab):
    (
        lab.beacon("far", 2, vlan=20, address="10.0.1.1"),
        lab.beacon("old", 2, level=0, address="10.0.0.9"),
    )
    lab.gang(3, 10)
    assert {lease.host for lease in lab.job().leases} == {"a", "b", "c"}


def test_it_stays_within_its_owners_limit_and_shrinks_for_their_other_jobs(new_lab):
    lab = new_lab(user=(UserSettings(name="ann", max_gpus=3),))
    lab.gang(1, 6)
    assert lab.ranks() == [0, 1, 2]
    other = lab.submit()
    lab.end(STOPPED, 2)
    assert (lab.ranks(), lab.job(other).state) == ([0, 1], "running")


def test_it_lives_while_its_least_remain_even_across_a_restart(lab):
    lab.gang(4, 6)
    lab.end(KILLED, 0)
    lab.restart(), lab.beacons()
    lab.end(FAILURE, 5)
    assert (lab.ranks(), lab.job().must_stop()) == ([1, 2, 3, 4], False)
    stops = bodies(lab.end(KILLED, 1), frames.StopLease)
    assert len(stops) == 3  # And not the rendezvous, which they need to stop in good order.
    assert len(bodies(lab.end(STOPPED, 2, 3, 4), frames.StopLease)) == 1
    assert lab.job().state == "failed" and "rank 1 on a: killed by SIGKILL" in lab.job().reason


def test_each_lost_rank_doubles_the_pause_before_it_is_replaced(lab):
    lab.gang(1, 2)
    for rank, pause_s in ((1, PAUSE_S), (2, 2 * PAUSE_S)):
        lab.end(FAILURE, rank)
        lab.wait(pause_s - 4)
        assert lab.ranks() == [0]
        lab.wait(4)
        assert lab.ranks() == [0, rank + 1]


@pytest.mark.parametrize(
    ("late", "state"), [(FAILURE._replace(exit_code=75), "succeeded"), (FAILURE, "failed")]
)
def test_after_one_rank_has_finished_only_an_excluded_one_may_fail(lab, late, state):
    lab.gang(1, 2)
    lab.end(SUCCESS, 0), lab.end(late, 1)
    assert lab.job().state == state


def finished(outcome, *finishers):
    """The outcome of a rank that saw the training end."""
    return outcome._replace(finishers=finishers)


@pytest.mark.parametrize("order", list(permutations(range(3))))
@pytest.mark.parametrize("failure", [FAILURE, KILLED, Outcome(cause="fault", detail="a reboot")])
@pytest.mark.parametrize("leader_reports", [True, False])
def test_it_fails_if_its_leader_does_after_the_training(lab, order, failure, leader_reports):
    lab.gang(1, 3)
    of_the_leader = finished(failure, 0, 1, 2) if leader_reports else failure
    for rank in order:
        lab.end(finished(SUCCESS, 0, 1, 2) if rank else of_the_leader, rank)
        lab.now_s += 3600
        lab.restart()
    assert (lab.job().state, lab.job().exit_code()) == ("failed", failure.exit_code)
    assert lab.job().reason.startswith("rank 0 on a: ")


@pytest.mark.parametrize("order", list(permutations(range(3))))
@pytest.mark.parametrize(("saved", "state"), [(SUCCESS, "succeeded"), (FAILURE, "failed")])
def test_only_the_last_leader_counts_if_the_first_died_in_training(lab, order, saved, state):
    lab.gang(1, 3)
    outcomes = [FAILURE, finished(saved, 1, 2), finished(SUCCESS, 1, 2)]
    for rank in order:
        lab.end(outcomes[rank], rank)
    assert lab.job().state == state
    assert state == "succeeded" or lab.job().blamed == 1


def test_another_finishers_failure_fails_it_but_lets_the_leader_save(lab):
    lab.gang(1, 2)
    assert not bodies(lab.end(finished(FAILURE, 0, 1), 1), frames.StopLease)
    lab.wait(2 * PAUSE_S)
    assert lab.ranks() == [0]
    lab.end(finished(SUCCESS, 0, 1), 0)
    assert (lab.job().state, lab.job().reason) == ("failed", "rank 1 on a: exited with code 1")


def test_a_failed_save_is_retried(lab):
    lab.gang(1, 2, retries=1)
    lab.end(FAILURE, 0), lab.end(finished(SUCCESS, 0, 1), 1)
    assert (lab.job().attempts, lab.job().setback) == (2, "rank 0 on a: exited with code 1")
    lab.beacons(), lab.beacons()
    lab.end(finished(SUCCESS, 0, 1), 0, 1)
    assert lab.job().state == "succeeded"


@pytest.mark.parametrize(("silent_s", "state"), [(20, "succeeded"), (80, "failed")])
def test_it_waits_for_a_last_leader_whose_host_is_silent(new_lab, silent_s, state):
    lab = new_lab(lost_after=40)
    lab.gang(1, 6)
    lab.end(KILLED, 0, 1, 2, 3)
    lab.quiet.add(lab.job().leases[4].host)
    lab.end(finished(SUCCESS, 4, 5), 5)
    lab.wait(silent_s)
    lab.end(finished(SUCCESS, 4, 5), 4)
    assert lab.job().state == state


@pytest.mark.parametrize(
    ("rank", "outcome", "later_s", "state"),
    [
        (0, FAILURE, 5, "failed"),
        (0, FAILURE, 600, "succeeded"),
        (0, KILLED, 5, "succeeded"),
        (0, FAILURE._replace(exit_code=75), 5, "succeeded"),
        (1, FAILURE, 5, "succeeded"),
    ],
)
def test_with_no_finishers_reported_a_leaders_late_error_fails_it(
    lab, rank, outcome, later_s, state
):
    lab.gang(1, 2)
    lab.end(outcome, rank)
    lab.wait(later_s)
    lab.end(SUCCESS, *lab.ranks())
    assert lab.job().state == state


def test_a_silent_host_holds_up_neither_the_gang_nor_its_end(lab):
    lab.gang(2, 6)
    lab.quiet.add("c")
    lab.wait(30)
    assert (lab.show(1).state, lab.show(1).reason) == (
        "running",
        "its host c is silent, and the rest go on",
    )
    lab.end(SUCCESS, *range(5))
    assert lab.job().state == "succeeded" and lab.core.state.hosts["c"].strays


def test_one_ranks_success_is_not_that_of_a_cancelled_gang_whose_other_hosts_are_silent(new_lab):
    lab = new_lab(lost_after=60)
    lab.gang(2, 6)
    lab.step(from_user(asking.CancelJobs(selection=only(1))))
    lab.quiet |= {"a", "b"}
    lab.end(SUCCESS, 5)
    lab.wait(30)
    assert lab.job().state == "running"
    lab.wait(60)
    assert lab.job().state == "lost"


@pytest.mark.parametrize(("host", "state"), [("c", "running"), ("a", "lost")])
def test_it_outlives_any_host_but_that_of_its_rendezvous(new_lab, host, state):
    lab = new_lab(lost_after=20)
    lab.gang(2, 6)
    lab.quiet.add(host)
    lab.wait(60)
    assert lab.job().state == state


def test_the_end_of_its_rendezvous_stops_it_and_a_retry_begins_anew(lab):
    lab.gang(2, 3, retries=1)
    lab.end(KILLED, None), lab.end(STOPPED, 0, 1, 2)
    assert (lab.job().attempts, lab.ranks()) == (2, [0, 1, 2])
    assert "its gang's rendezvous ended: killed by SIGKILL" in lab.job().setback


@pytest.mark.parametrize(
    ("last", "state", "attempts"), [(SUCCESS, "succeeded", 1), (STOPPED, "running", 2)]
)
def test_it_succeeds_if_all_its_ranks_finish_without_the_rendezvous(lab, last, state, attempts):
    lab.gang(2, 3, retries=1)
    lab.end(KILLED, None), lab.end(SUCCESS, 0, 1), lab.end(last, 2)
    assert (lab.job().state, lab.job().attempts) == (state, attempts)


def test_its_owner_is_charged_for_the_gpus_that_it_held_at_each_time(lab):
    blocker = lab.submit(user="bob", gpus=4)
    gang = lab.gang(1, 6)
    lab.wait(98), lab.done(blocker), lab.wait(98)
    lab.end(SUCCESS, *range(6), job_id=gang)
    (usage,) = usage_by_user([lab.job(gang)], 0, lab.now_s)
    assert usage.gpu_s == pytest.approx(2 * 100 + 6 * 100, rel=0.03)


def test_a_restart_of_the_scheduler_costs_no_rank_and_a_drain_only_spare_ones(lab):
    lab.gang(1, 6)
    lab.restart(), lab.step(), lab.beacons()
    assert len(lab.ranks()) == 6
    lab.step(from_user(asking.DrainHost(name="a", draining=True), role="admin"))
    assert lab.ranks() == [0, 4, 5]


def test_a_rank_beyond_the_least_neither_delays_the_start_nor_fails_it(lab):
    lab.submit(gang="ranks", nodes=2, max_nodes=6)
    lab.end(Outcome(cause="fault", detail="it cannot connect"), 4)
    lab.quiet.add("c")
    lab.beacons()
    assert (lab.ranks(), lab.job().meeting.go) == ([0, 1, 2, 3, 5], True)


def test_it_goes_on_growing_onto_hosts_that_have_what_it_needs(lab):
    def tell_of_paths():
        lab.step(
            *(
                from_host(h, frames.PathsSeen(paths=(PathSeen(path=b"/data", proof=""),)))
                for h in "abc"
            )
        )

    blocker = lab.submit(gpus=4)
    request = lab.request(gang="ranks", nodes=1, max_nodes=6, needs=(b"/data",))
    lab.step(request), tell_of_paths(), lab.step(request)
    lab.wait(20), lab.done(blocker)
    assert len(lab.ranks(2)) == 6


def test_preempted_it_waits_for_no_silent_rank_and_resumes_where_its_oldest_were(lab):
    lab.gang(1, 6)
    job = lab.job()
    spec = job.spec._replace(preemptible=True, snapshot=b"root")
    lab.core.state.amend(job._replace(spec=spec))
    lab.end(KILLED, 0, 1, 2, 3)
    lab.quiet.add("c")
    lab.wait(20)
    lab.submit(host="b", priority=5), lab.end(STOPPED, 4)
    assert (lab.job().preemptions, lab.job().resumes_on()) == (1, ("b",))


def test_its_rendezvous_is_in_no_other_jobs_way(lab):
    lab.beacon("a", 4, address="10.0.0.0", cpu_jobs=1)
    lab.gang(5, 5, preemptible=True)
    waiter = lab.submit(gpus=0, host="a", priority=5)
    assert (lab.job(waiter).state, lab.job().must_stop()) == ("running", False)


def test_two_gangs_of_one_owner_make_way_together(new_lab):
    lab = new_lab(user=(UserSettings(name="ann", max_gpus=4),))
    lab.gang(1, 2, host="a"), lab.gang(1, 2, host="a")
    lab.submit(gpus=2)
    assert (lab.ranks(1), lab.ranks(2)) == ([0], [0])


def test_it_is_refused_where_no_host_is_new_enough(bench):
    bench.beacon("old", 4, level=0)
    refusal = bench.answer(bench.request(gang="ranks", max_nodes=2))
    assert "knows elastic gangs" in refusal.message
