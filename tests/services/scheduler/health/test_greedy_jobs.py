"""Jobs that fail for taking too much memory."""

from gpubus.messages.outcomes import Outcome, Usage
from support.health_bench import HealthBench, success

STOPPED = Outcome(
    cause="fault",
    detail="stopped because its host ran short of memory",
    run_s=1.0,
    usage=Usage(peak_memory_bytes=900),
    took_too_much_memory=True,
)


def bench_with_a_small_host():
    well = success(20)._replace(usage=Usage(peak_memory_bytes=700))
    return HealthBench(lambda attempt: STOPPED if attempt.host == "a" else well)


def test_such_failures_do_not_count_against_their_host():
    bench = bench_with_a_small_host()
    bench.sweep(40)
    bench.run()
    assert len(bench.failed()) > 10
    assert not bench.logged("host_set_aside") and not bench.logged("jobs_kept_away")


def test_a_retry_goes_to_another_host_and_the_job_keeps_its_highest_peak():
    bench = bench_with_a_small_host()
    job_id = bench.submit(retries=1)
    bench.run()
    job = bench.ended[job_id]
    assert (job.state, job.failures, job.usage.peak_memory_bytes) == ("succeeded", 1, 900)


def test_a_gang_has_the_peak_of_its_largest_rank_whichever_used_its_gpu_most():
    first = Usage(peak_gpu_memory_bytes=5, mean_utilization=0.5, peak_memory_bytes=1)
    second = Usage(peak_memory_bytes=9)
    assert first.merged(second) == second.merged(first) == first._replace(peak_memory_bytes=9)
