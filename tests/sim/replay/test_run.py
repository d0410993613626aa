import os
from pathlib import Path

import pytest

from gpubus.reports.summary import summarize
from gpubus.services.scheduler.core import SchedulerCore
from gpubus.sim.replay.cluster import Cluster, parse_hosts
from gpubus.sim.replay.run import replay
from gpubus.sim.traces.files import read_trace
from gpubus.sim.traces.trace import LeftOut, Trace, TraceJob
from support.cluster import ROOT
from support.runs import events_of, history_of

VENUS = Path(os.environ.get("GPUBUS_TRACES", ROOT.parent / "shared/data")) / "venus"


def replayed(jobs, hosts, queue="fifo"):
    trace = (
        jobs if isinstance(jobs, Trace) else Trace.of("t", [TraceJob(*j) for j in jobs], LeftOut())
    )
    cluster = Cluster(parse_hosts(hosts.split(","))).under(queue)
    return history_of(events_of(lambda sink: replay(trace, cluster, sink)))


def starts(history):
    return [story.started_s for story in history.jobs.values()]


def test_the_head_blocks_under_fifo_and_under_sjf():
    jobs = [(0, 10, 1), (1, 5, 2), (2, 6, 1), (3, 1, 1)]
    assert starts(replayed(jobs, "1x2")) == [0, 10, 15, 15]
    assert starts(replayed(jobs, "1x2", "sjf")) == [0, 10, 15, 3]


def test_sjf_goes_by_estimates_where_a_trace_has_any():
    jobs = [(0, 10, 1, 10), (1, 1, 1, None), (2, 2, 1, 50), (3, 30, 1, 5)]
    assert starts(replayed(jobs, "1x1", "sjf")) == [0, 42, 40, 10]


def test_an_instant_is_one_batch_with_ends_first():
    assert starts(replayed([(0, 10, 1), (1, 9, 1), (10, 1, 1)], "1x1", "sjf")) == [0, 11, 10]


def test_a_large_job_takes_whole_hosts_and_an_impossible_one_is_counted():
    history = replayed([(0, 5, 1), (0, 5, 12), (1, 5, 16), (2, 5, 99)], "3x8")
    assert [[len(gpus) for _, gpus in s.places] for s in history.jobs.values()] == [
        [1],
        [8, 8],
        [8, 8],
    ]
    summary = summarize(history)
    assert (starts(history), summary["jobs"]["left_out"]) == ([0, 0, 5], 1)
    assert "more GPUs" in summary["left_out"][0]["reason"]


@pytest.mark.skipif(not VENUS.exists(), reason="GPUBUS_TRACES names no folder with venus/ in it")
@pytest.mark.parametrize(("queue", "published_s"), [("fifo", 18972.8), ("sjf", 18702.6)])
def test_a_venus_file_gives_the_independent_replays_result(queue, published_s):
    history = replayed(read_trace(VENUS / "vc8Gr.csv.xz"), "6x8", queue)
    assert summarize(history)["jobs"]["mean_jct_s"] == pytest.approx(published_s, abs=0.1)


def test_auto_and_fair_never_read_a_waiting_jobs_duration():
    def first_to_start(queue, durations_s):
        jobs = [TraceJob(0, 10, 1), *(TraceJob(1, each_s, 1) for each_s in durations_s)]
        waiting = list(replayed(Trace.of("t", jobs, LeftOut()), "1x1", queue).jobs.values())[1:]
        return min(waiting, key=lambda job: job.started_s).id

    for queue in ("auto", "fair"):
        assert first_to_start(queue, (1000, 1)) == first_to_start(queue, (1, 1000))
    assert first_to_start("sjf", (1000, 1)) != first_to_start("sjf", (1, 1000))


def test_the_scheduler_is_not_stepped_while_nothing_happens(monkeypatch):
    instants_s = []
    step = SchedulerCore.step

    def counted(core, events, now_s):
        instants_s.append(round(now_s))
        return step(core, events, now_s)

    monkeypatch.setattr(SchedulerCore, "step", counted)
    replayed([(0, 10**6, 1), (10**7, 1, 1)], "1x1", "auto")
    assert instants_s[1:] == [0, 10**6, 10**7, 10**7 + 1]
