from statistics import fmean

import pytest

from gpubus.model.errors import GpubusError
from gpubus.model.overruns import OVERRUN, OVERRUN_SEEN
from gpubus.reports.summary import summarize
from gpubus.sim.replay.cluster import Cluster, parse_hosts
from gpubus.sim.replay.run import replay
from gpubus.sim.traces.trace import LeftOut, Trace, TraceJob
from support.runs import (
    events_of,
    example,
    history_of,
    host,
    job,
    play,
    scenario,
    simulated,
    table,
)

LIFECYCLE = ("beacon", "job_request", "lease_grant", "job_start", "job_done")
ONE_JOB = host() + job(1, 2)
FAR_HOST = host(vlan=20) + table("router", name="router0", vlans=[10, 20])
POISSON = host(slots=4, beacon="1h") + table(
    "client", name="c", interarrival_mean=3 / 2.8, duration_mean=3, max_jobs=2000
)


def jcts(history):
    return [story.jct_s for story in history.jobs.values()]


def test_the_worked_example():
    hosts = host("host0", 2, start=1) + host("host1", 4, start=1, beacon=1.5)
    history = simulated(hosts + job(0.2, 2.8) + job(0.2, 3.5, "client1"))
    assert jcts(history) == pytest.approx([3.6, 4.3], abs=0.02)
    assert [story.places[0][0] for story in history.jobs.values()] == ["host1", "host1"]
    assert history.queue.peak() == 2


def test_the_minimal_scenario_gives_the_reference_figures():
    history = simulated(example("minimal"))
    summary = summarize(history)
    beacons = [figures["beacons"] for figures in summary["hosts"].values()]
    assert beacons == pytest.approx([30, 20], abs=2)
    assert summary["scheduler"]["mean_hosts"] == pytest.approx(2, abs=0.01)
    assert (summary["scheduler"]["leases"], summary["scheduler"]["max_queue"]) == (10, 0)
    assert sum(summary["vlans"]["10"]["kinds"][k] for k in LIFECYCLE) == pytest.approx(100, abs=5)
    budgets_s = [story.budget_s for story in history.jobs.values()]
    assert 0 < summary["jobs"]["mean_jct_s"] - fmean(budgets_s) < 0.01
    busy_s = sum(h["utilization"] * h["slots"] * 30 for h in summary["hosts"].values())
    assert busy_s == pytest.approx(sum(budgets_s), rel=0.001)


def test_waits_are_those_of_a_plain_multi_server_queue_and_of_a_replay():
    arrivals = list(scenario(POISSON).arrivals("c"))
    free_s, waits_s = [0.0] * 4, []
    for at_s, budget_s, *_ in arrivals:
        start_s = max(at_s, min(free_s))
        free_s[free_s.index(min(free_s))] = start_s + budget_s
        waits_s.append(start_s - at_s)
    trace = Trace.of(
        "poisson", [TraceJob(each.at_s, each.budget_s, each.gpus) for each in arrivals], LeftOut()
    )
    replayed = history_of(
        events_of(lambda sink: replay(trace, Cluster(parse_hosts(["1x4"])), sink))
    )
    assert [story.wait_s for story in replayed.jobs.values()] == pytest.approx(waits_s, abs=1e-4)
    waits = [story.wait_s for story in simulated(POISSON).jobs.values()]
    assert waits == pytest.approx(waits_s, abs=0.01)
    assert fmean(waits) == pytest.approx(1.07, rel=0.35)  # Erlang's formula, roughly: 2,000 jobs.


@pytest.mark.parametrize(
    ("link", "added_s"),
    [({"delay": 0.05}, 0.2), ({"delay": 0.05, "jitter": 0.01}, 0.2), ({"rate": "100kbps"}, 0.2)],
)
def test_a_link_adds_to_jct_and_raises_no_warning(link, added_s):
    history = simulated(ONE_JOB + table("vlan", id=10, **link))
    assert jcts(history)[0] - 2 == pytest.approx(added_s, abs=0.07)
    assert not history.overruns


def test_with_loss_every_job_still_runs_once():
    text = example("queue-heavy") + table("vlan", id=10, loss=0.3)
    summary = summarize(simulated(text))
    assert summary["jobs"]["completed"] == summary["scheduler"]["leases"] == 40
    assert summary["vlans"]["10"]["lost"] / summary["vlans"]["10"]["frames"] == pytest.approx(
        0.3, abs=0.06
    )


def test_a_flooding_bus_is_a_hub_and_changes_no_outcome():
    switched = simulated(example("two-vlans"))
    flooded = simulated(example("two-vlans").replace('rate = "100Mbps"', "flood = true"))
    vlans = summarize(flooded)["vlans"]
    assert [vlans[v]["deliveries"] / vlans[v]["frames"] for v in ("10", "20")] == [3, 2]
    assert jcts(flooded) == jcts(switched)


def test_with_the_router_stopped_what_ran_is_reported_when_it_is_back():
    events = table("event", at=2, stop="router0") + table("event", at=20, start="router0")
    history = simulated(FAR_HOST + job(1, 2) + job(5, 1) + events)
    first, second = history.jobs.values()
    assert first.ended_s == pytest.approx(3, abs=0.01) and 20 < first.finished_s < 21.1
    assert second.started_s > 20 and second.completed
    assert [level for _, level in history.live_hosts.points] == [0, 1, 0, 1]


@pytest.mark.parametrize("node", ["bus10", "bus20", "scheduler", "host0", "client0"])
def test_any_node_can_be_stopped_and_started(node):
    events = table("event", at=2, stop=node) + table("event", at=6, start=node)
    (story,) = simulated(FAR_HOST + job(1, 2) + events).jobs.values()
    assert story.completed and 6 <= story.finished_s < 7.1
    assert story.ended_s - story.started_s == pytest.approx(2, abs=0.01)


def test_a_run_stops_at_its_duration():
    summary = summarize(simulated("duration = 2\n" + ONE_JOB + job(5, 1)))
    assert (summary["duration_s"], summary["jobs"]["submitted"], summary["jobs"]["completed"]) == (
        2,
        1,
        0,
    )
    assert summary["hosts"]["host0"]["utilization"] == pytest.approx(0.5, abs=0.001)


@pytest.mark.parametrize(
    ("work", "jct_s", "warnings"),
    [
        ({"startup": 1.5, "share": 0.1}, 2.0, set()),
        ({"startup": 1.5, "share": 0.5}, 2.5, {OVERRUN, OVERRUN_SEEN}),
        ({"overhead": 0.05}, 2.05, set()),
    ],
)
def test_a_job_lasts_its_budget_or_its_compute(work, jct_s, warnings):
    history = simulated(ONE_JOB, work=work)
    assert (jcts(history), set(history.overruns)) == ([pytest.approx(jct_s, abs=0.002)], warnings)


def test_jobs_that_share_a_device_slow_each_other():
    text = host(slots=4) + job(1, 2) * 4
    events = events_of(play(text, work={"share": 0.5, "devices": 1}))
    assert jcts(history_of(events)) == pytest.approx([4] * 4, abs=0.01)
    warning = next(event for event in events if event["event"] == OVERRUN)
    assert (warning["node"], warning["training_budget_s"]) == ("host0", 2)
    assert warning["compute_s"] == pytest.approx(4, abs=0.01) and "add GPUs" in warning["advice"]


@pytest.mark.system
def test_a_wire_carries_no_more_than_its_rate_and_a_hopeless_one_ends_the_run():
    summary = summarize(
        simulated("duration = 500\n" + ONE_JOB + table("vlan", id=10, rate="1kbps"))
    )
    assert summary["vlans"]["10"]["throughput_bps"] == pytest.approx(1000, rel=0.03)
    with pytest.raises(GpubusError, match="stuck"):
        simulated(ONE_JOB + table("vlan", id=10, rate="1bps"))
    assert jcts(simulated(host() + job("3h", "5h"))) == [pytest.approx(18000, abs=1)]
