"""Hosts and cards on which jobs fail at once, and the failures that are no host's fault."""

from random import Random

import pytest

from support.health_bench import HealthBench, crash, success

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.system) for seed in range(1, 4))]
SHORT_S, LONG_S = 0.02, 180.0


def bench_where(fails, run_s=LONG_S, **options):
    """Return a bench on which the attempts that `fails` picks crash, and all others succeed."""

    def fate(attempt):
        jitter = bench.random.uniform(0.5, 1.5)
        return crash(0.05 * jitter) if fails(attempt) else success(run_s * jitter)

    bench = HealthBench(fate, **options)
    return bench


def nothing_was_blamed(bench):
    return not bench.logged("host_set_aside") and not bench.logged("jobs_kept_away")


def with_a_set_aside(bad_hosts, **options):
    """Return a bench whose sweep has just had `a` set aside. It fails while in `bad_hosts`."""
    bench = bench_where(lambda attempt: attempt.host in bad_hosts, run_s=3000, **options)
    bench.sweep(50, retries=2)
    bench.run(10)
    assert bench.logged("host_set_aside") == [("a", None)]
    return bench


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("run_s", [SHORT_S, LONG_S])
@pytest.mark.parametrize(
    ("gpus", "most_lost"), [pytest.param(1, 8, marks=pytest.mark.system), (8, 14)]
)
def test_with_one_bad_host_of_five_all_500_jobs_succeed(gpus, most_lost, run_s, seed):
    bad = "abcde"[(seed + gpus) % 5]
    bench = bench_where(lambda attempt: attempt.host == bad, run_s, gpus=gpus, seed=seed + gpus)
    bench.sweep(500, retries=2)
    bench.run()
    assert len(bench.ended) == 500 and not bench.failed()
    assert len(bench.lost) <= most_lost
    assert bench.logged("host_set_aside") == [(bad, None)]
    assert bad not in {grant.lease.host for grant in bench.lined_up}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("queue", ["auto", "fifo", "fair"])
def test_with_no_retries_only_a_handful_fail(queue, seed):
    bench = bench_where(lambda attempt: attempt.host == "c", queue=queue, seed=seed)
    bench.sweep(60)
    bench.run()
    assert 0 < len(bench.failed()) <= 7


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("run_s", [0.3, LONG_S])
def test_one_bad_card_is_set_aside_and_its_host_goes_on(run_s, seed):
    bench = bench_where(lambda a: (a.host, a.gpus) == ("b", (3,)), run_s, gpus=8, seed=seed)
    bench.sweep(200, retries=2)
    bench.run()
    assert not bench.failed() and len(bench.lost) <= 7
    assert bench.logged("host_set_aside") == [("b", 3)]
    host = bench.host("b")
    assert (host.state, host.is_set_aside, host.free_slots) == ("up", False, 7)
    assert host.reason.startswith("GPU 3 is set aside: ") and "failed there" in host.gpus[3].reason
    assert host.gpus[3].use.blocked.startswith("is set aside")


def test_a_host_is_set_aside_before_any_job_has_succeeded_and_the_reason_is_given():
    bench = with_a_set_aside({"a"})
    assert not bench.ended
    host = bench.host("a")
    assert (host.state, host.is_set_aside, host.free_slots) == ("draining", True, 0)
    assert "5 jobs of ann's sweep 1 failed there at once" in host.reason
    assert "exited with code 1" in host.reason
    assert "a is set aside: 5 jobs" in bench.show(20).reason


def test_it_is_tried_with_one_job_at_a_time_after_growing_pauses_until_it_works():
    bad_hosts = {"a"}
    bench = with_a_set_aside(bad_hosts, gpus=2)
    before = len(bench.lost)
    bench.run(1200)
    first, second = (attempt.at_s - 1000 for attempt in bench.lost[before:])
    assert 120 < first < 130 and second - first == pytest.approx(960, abs=2)
    bad_hosts.clear()
    bench.run()
    trial, following = [each for each in bench.attempts if each.host == "a"][before + 2 :][:2]
    assert following.at_s - trial.at_s >= 5
    assert bench.logged("host_cleared") == [("a", None)] and bench.host("a").reason is None


def test_resume_clears_a_host_at_once():
    bad_hosts = {"a"}
    bench = with_a_set_aside(bad_hosts, gpus=2)
    bad_hosts.clear()
    bench.resume("a")
    host = bench.host("a")
    assert (host.state, host.reason, len(host.jobs)) == ("up", None, 2)


def test_a_host_that_has_rebooted_is_tried_at_once():
    bad_hosts = {"a"}
    bench = with_a_set_aside(bad_hosts)
    bad_hosts.clear()
    bench.inventories["a"] = bench.inventories["a"]._replace(boot="later")
    bench.run(1)
    bench.run(10)
    assert bench.host("a").state == "up"


@pytest.mark.parametrize("gpus", [1, 8])
def test_a_host_that_breaks_in_the_middle_of_a_sweep_is_set_aside(gpus):
    bench = bench_where(lambda a: a.host == "d" and a.index >= 5 * gpus, run_s=30, gpus=gpus)
    bench.sweep(30 * gpus, retries=2)
    bench.run()
    assert not bench.failed() and len(bench.lost) <= 6 + 2 * gpus
    assert ("d", None) in bench.logged("host_set_aside")


def test_a_sweep_is_not_fed_to_the_only_free_host_while_nothing_can_be_compared():
    bench = bench_where(lambda attempt: attempt.host == "a", run_s=100)
    for name in "bcde":
        bench.submit("bob", host=name)
    ids = bench.sweep(20, retries=2)
    bench.run(10)
    assert len(bench.lost) == 5 and nothing_was_blamed(bench)
    assert "jobs like it are kept from a for now" in bench.show(ids[5]).reason
    bench.run()
    assert not bench.failed()


def test_jobs_that_a_loop_submits_one_by_one_count_as_alike():
    bench = bench_where(lambda attempt: attempt.host == "a")
    for seed in range(30):
        bench.submit(name=f"train-{seed}")
        bench.run(0.2)
    bench.run(10)
    assert len(bench.failed()) <= 6 and bench.logged("host_set_aside") == [("a", None)]


def test_unrelated_jobs_whose_retries_run_elsewhere_set_a_host_aside():
    bench = bench_where(lambda attempt: attempt.host == "a", run_s=1)
    for user in ("ann", "bob", "cyd", "dan"):
        bench.submit(user, retries=1)
        bench.run()
    assert not bench.failed() and len(bench.lost) == 3
    assert "3 unrelated jobs failed there at once" in bench.host("a").reason


@pytest.mark.parametrize(("gpus", "retries"), [(1, 2), (8, 0)])
def test_a_broken_script_sets_nothing_aside_and_fails_promptly(gpus, retries):
    bench = bench_where(lambda attempt: True, gpus=gpus)
    bench.sweep(80, retries=retries)
    bench.run(10)
    assert len(bench.failed()) == 80 and nothing_was_blamed(bench)


def test_a_script_that_is_only_slower_to_fail_elsewhere_clears_the_host_again():
    bench = HealthBench(lambda attempt: crash(0.05 if attempt.host == "a" else 20))
    bench.sweep(30)
    bench.run(25)
    assert bench.host("a").state == "up"


def test_a_user_who_keeps_trying_a_broken_script_is_never_held_up():
    bench = bench_where(lambda attempt: attempt.job_id > 1, hosts="ab")
    bench.submit(host="b")
    for _ in range(10):
        job_id = bench.submit()
        bench.run(5)
        assert job_id in bench.ended
    assert nothing_was_blamed(bench)


CRASHING = {
    "a third": lambda index: Random(index).random() < 0.33,
    "most": lambda index: Random(index).random() < 0.7,
    "the first": lambda index: index < 8,
    "the second wave": lambda index: 4 <= index < 40,
    "the last": lambda index: index >= 70,
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("gpus", "run_s"), [(1, 10.0), (8, SHORT_S)])
@pytest.mark.parametrize("which", CRASHING)
def test_parameters_that_crash_set_nothing_aside(which, gpus, run_s, seed):
    crashes = CRASHING[which]
    bench = bench_where(lambda attempt: crashes(attempt.index), run_s, gpus=gpus, seed=seed)
    bench.sweep(100, retries=seed % 3)
    bench.run()
    assert len(bench.failed()) == sum(map(crashes, range(100))) and nothing_was_blamed(bench)


@pytest.mark.parametrize("queue", ["auto", "fifo"])
def test_a_script_that_is_broken_for_one_user_on_one_host_keeps_only_that_users_jobs_away(queue):
    bench = bench_where(lambda a: (a.user, a.host) == ("ann", "a"), gpus=2, queue=queue)
    bench.submit("bob", host="a")
    bench.run(10)
    bench.sweep(30, retries=2)
    bench.run(10)
    assert bench.logged("jobs_kept_away") and not bench.logged("host_set_aside")
    host = bench.host("a")
    assert host.state == "up" and "some jobs are kept from" in host.reason
    assert bench.show(bench.submit("bob")).leases[0].host == "a"
    bench.run()
    assert not bench.failed() and not bench.logged("host_set_aside")


def test_another_users_job_may_try_the_host_at_once_and_clears_it_for_all_but_that_kind():
    bench = bench_where(lambda a: (a.user, a.host) == ("ann", "a"), run_s=3000, queue="fifo")
    bench.sweep(30, retries=2)
    bench.run(10)
    lost = len(bench.lost)
    assert bench.host("a").is_set_aside
    assert bench.show(bench.submit("bob")).leases[0].host == "a"
    bench.run(10)
    assert bench.host("a").state == "up" and len(bench.lost) == lost


def test_nothing_is_set_aside_on_a_cluster_of_one_host():
    bench = bench_where(lambda attempt: attempt.gpus == (0,), hosts="a", gpus=4)
    bench.sweep(30)
    bench.run(10)
    assert len(bench.failed()) == 27 and nothing_was_blamed(bench)


def test_failures_make_no_new_shapes_in_the_queue():
    bench = bench_where(lambda attempt: attempt.host in "ab", gpus=4)
    bench.sweep(100, retries=2)
    bench.run(10)
    assert len(bench.lost) > 10 and len(bench.core.state.queue.shapes) == 1
