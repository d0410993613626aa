"""A job whose GPUs stay idle for its `--idle-limit` is warned, and then stopped."""

import pytest

from gpubus.messages.frames import Beacon, JobDone
from gpubus.messages.hosts import GpuUse
from gpubus.messages.outcomes import Outcome, Start
from gpubus.services.host import records
from support.bench import bodies
from support.hostbench import HostBench, grant

LIMIT_S = 100


@pytest.fixture
def host(tmp_path):
    host = HostBench(tmp_path / "ledger.db")
    host.step(grant(1, idle_limit_s=LIMIT_S))
    host.step(records.JobStarted(number=1, start=Start()))
    return host


def gpu_sample(utilization=0.0, used_bytes=2**30):
    footprint = records.Footprint(number=1, gpu=0, used_bytes=used_bytes, utilization=utilization)
    return records.GpusSampled(use=(GpuUse(gpu=0),), footprints=(footprint,))


def timeline(host, seconds, samples_at):
    """Send the samples of each second, and return when the job was warned and first stopped."""
    warned, stopped = [], []
    for second in range(seconds):
        for action in host.step(*samples_at(second), after_s=1).act:
            if isinstance(action, records.AmendJob) and action.notice:
                warned.append(second)
            if isinstance(action, records.StopJob):
                stopped.append(second)
    return warned, min(stopped, default=None)


def warning_in_beacon(host):
    (beacon,) = bodies(host.step(after_s=1), Beacon)
    return beacon.leases[0].usage.warning


def test_an_idle_job_is_warned_and_then_stopped_with_no_retry(host):
    assert timeline(host, 110, lambda second: [gpu_sample()]) == ([75], 100)
    host.restart()  # The reason for the stop is on disk.
    exited = records.JobExited(number=1, outcome=Outcome(cause="cancelled", exit_code=0))
    (done,) = bodies(host.step(exited), JobDone)
    assert done.outcome.cause == "time_limit"
    assert done.outcome.detail == "reached its idle limit of 1m40s"
    assert done.outcome.is_hopeless


@pytest.mark.parametrize("work", [{"utilization": 0.05}, {"used_bytes": 2**31}])
def test_work_after_the_warning_withdraws_it_and_starts_the_count_again(host, work):
    timeline(host, 90, lambda second: [gpu_sample()])
    assert "stopped within 25s" in warning_in_beacon(host)
    host.step(gpu_sample(**work))
    assert warning_in_beacon(host) is None
    assert timeline(host, 70, lambda second: [gpu_sample()]) == ([], None)


def test_a_busy_cpu_does_not_excuse_an_idle_gpu_that_has_a_meter(host):
    def samples(second):
        return [gpu_sample(), records.CpusSampled({1: second})]

    assert timeline(host, 110, samples) == ([75], 100)


@pytest.mark.parametrize("gpu_samples", [[], [gpu_sample(utilization=None)]])
def test_a_gpu_with_no_meter_is_at_work_while_the_jobs_processes_are(host, gpu_samples):
    def samples(second):
        return [*gpu_samples, records.CpusSampled({1: min(second, 200) * 0.5 + second * 0.01})]

    assert timeline(host, 310, samples) == ([275], 300)


def test_a_job_gets_its_whole_warning_after_a_gap_in_the_samples(host):
    host.step(gpu_sample())
    assert timeline(host, 500, lambda second: [records.CpusSampled({1: 0})]) == ([], None)
    assert timeline(host, 30, lambda second: [gpu_sample()]) == ([0], 25)
