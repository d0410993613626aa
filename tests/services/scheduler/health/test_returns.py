"""Jobs that a host could not start by its own fault, and hosts that report a problem."""

from gpubus.messages.hosts import Health
from gpubus.services.scheduler.health.monitor import MAX_RETURNS
from support.health_bench import RETURNED, HealthBench, success


def bench_where(is_returned, **options):
    return HealthBench(lambda a: RETURNED if is_returned(a) else success(20), **options)


def test_a_returned_job_runs_elsewhere_with_no_retry_and_its_host_is_set_aside():
    bench = bench_where(lambda attempt: attempt.host == "a")
    job_id = bench.submit()
    bench.run()
    job = bench.ended[job_id]
    assert (job.state, job.attempts, job.failures) == ("succeeded", 1, 0)
    assert bench.logged("host_set_aside") == [("a", None)]
    assert "could not start job 1: its work folder is read-only" in bench.host("a").reason


def test_two_broken_hosts_fail_no_job_and_make_no_hot_loop():
    bench = bench_where(lambda attempt: attempt.host in "ab")
    bench.sweep(60)
    bench.run(15)
    assert [bench.host(name).is_set_aside for name in "abc"] == [True, True, False]
    bench.run()
    assert not bench.failed() and len(bench.lost) <= 12


def test_a_host_that_is_mended_is_found_to_be_by_a_trial():
    broken = {"a"}
    bench = bench_where(lambda attempt: attempt.host in broken)
    bench.sweep(20)
    bench.run(1)
    broken.clear()
    bench.run(20)
    assert bench.host("a").state == "up" and len(bench.lost) == 1


def test_a_job_that_no_host_can_start_fails_in_the_end_and_holds_up_nobody():
    bench = bench_where(lambda attempt: attempt.job_id == 1)
    job_id = bench.submit(retries=3)
    bench.run(1)
    assert not any(bench.host(name).is_set_aside for name in "abcde")
    assert all(bench.show(other).state == "running" for other in bench.sweep(5))
    bench.run()
    assert len(bench.lost) == MAX_RETURNS and bench.failed() == [bench.ended[job_id]]
    assert "could not be started in 6 tries, on a, b, c, d, e" in bench.ended[job_id].reason


def test_a_sweep_that_no_host_can_start_fails_and_leaves_the_cluster_serving():
    bench = bench_where(lambda attempt: attempt.user == "ann", gpus=2)
    bench.sweep(40)
    bench.run(1)
    assert sum(bench.host(name).is_set_aside for name in "abcde") <= 1
    bench.run()
    assert len(bench.failed()) == 40 and len(bench.lost) < 100
    assert [bench.host(name).state for name in "abcde"] == ["up"] * 5


def test_the_only_host_is_tried_again_after_pauses():
    broken = {"a"}
    bench = bench_where(lambda attempt: attempt.host in broken, hosts="a")
    job_id = bench.submit()
    bench.run(30)
    assert len(bench.lost) == 2
    assert "its work folder is read-only" in bench.show(job_id).reason
    broken.clear()
    bench.run()
    assert not bench.failed() and bench.host("a").reason is None


def test_a_host_that_reports_a_problem_is_set_aside_for_as_long_as_it_does():
    bench = bench_where(lambda attempt: False, hosts="a")
    bench.health["a"] = Health(disk_free_bytes=0, memory_free_bytes=9, problem="its disk is full")
    bench.run(1)
    job_id = bench.submit()
    bench.resume("a")
    host = bench.host("a")
    assert (host.state, host.is_set_aside, host.reason) == ("draining", True, "its disk is full")
    assert (host.disk_free_bytes, host.memory_free_bytes) == (0, 9)
    assert bench.show(job_id).reason == "waiting for a, which is set aside: its disk is full"
    bench.health["a"] = Health()
    bench.run(1)
    assert bench.show(job_id).state == "running"
    assert bench.logged("host_set_aside") == bench.logged("host_cleared") == [("a", None)]
