"""Real processes and real torch work. These assert what happened, never how fast."""

import json
import signal

import pytest

from gpubus.model.overruns import OVERRUN, OVERRUN_SEEN
from gpubus.reports.folder import read_run
from gpubus.services.host.keeper import processes
from support.runs import example, host, job, table
from support.waiting import alive, until

pytestmark = pytest.mark.system

ROUTED = host(slots=2, vlan=20) + table("router", name="router0", vlans=[10, 20])


def emulated(cluster, text, out="real"):
    (cluster.work / "s.toml").write_text(text)
    summary = cluster.json("emulate", "s.toml", "--out", out)
    return summary, read_run(cluster.work / out)


def test_a_run_calibrates_the_simulation_and_the_two_make_the_same_decisions(blank):
    links = table("vlan", id=10, delay=0.1) + table("vlan", id=20, flood=True)
    summary, real = emulated(blank, ROUTED + links + job(1.5, 1) + job(1.6, 3) + job(1.7, 1))

    assert (summary["mode"], summary["jobs"]["completed"], summary["interrupted"]) == (
        "emulated",
        3,
        False,
    )
    assert all(story.jct_s > story.budget_s + 0.4 for story in real.jobs.values())
    assert all(0 < story.startup_s < story.compute_s for story in real.jobs.values())
    assert summary["routers"]["router0"]["forwarded"].keys() == {"10->20", "20->10"}
    assert summary["hosts"]["host0"]["beacons"] > 0

    like = blank.ok("simulate", "s.toml", "--like", "real", "--out", "twin")
    assert "a job starts in" in like.stderr
    twin = read_run(blank.work / "twin")
    assert twin.jobs[1].startup_s == pytest.approx(
        sorted(s.startup_s for s in real.jobs.values())[1]
    )
    checks = {
        c["check"]: c["verdict"]
        for c in json.loads(blank.gpubus("parity", "real", "twin", "--json").stdout)
    }
    assert [checks[name] for name in ("selection", "order", "participation", "clock")] == [
        "PASS"
    ] * 4


def test_sizes_shares_and_speeds_hold_and_both_worlds_learn_the_same(blank):
    hosts = table("host", name="new", emulate_gpus="1x32G:V100")
    hosts += table("host", name="old", emulate_gpus="1x16G:P100")
    speeds = "speeds = { V100 = 1, P100 = 4 }\n"
    jobs = job(0.5, 2) + speeds + job(0.7, 2) + speeds + job(4, 2) + speeds
    jobs += job(4.2, 2, "sharer", gpu_memory="10G", min_gpu_memory="24G") * 2
    _, real = emulated(blank, hosts + jobs)
    blank.ok("simulate", "s.toml", "--like", "real", "--out", "twin")
    for run in (real, read_run(blank.work / "twin")):
        found = [(each.places[0][0], each.budget_s, each.share) for each in run.jobs.values()]
        assert found == [("new", 2, 1), *[("old", 0.5, 1)] * 2, *[("new", 2, 10 / 32)] * 2]


def test_nodes_stop_and_start_and_frames_are_lost_and_each_job_runs_once(blank):
    outages = {"router0": 2, "host0": 2.5, "scheduler": 3, "bus10": 3.5, "client0": 4}
    events = "".join(
        table("event", at=at, stop=n) + table("event", at=at + 2, start=n)
        for n, at in outages.items()
    )
    links = table("vlan", id=10) + table("vlan", id=20, loss=0.2)
    summary, real = emulated(blank, ROUTED + links + job(0.5, 2) * 3 + events)
    assert (summary["jobs"]["completed"], summary["vlans"]["10"]["lost"]) == (3, 0)
    assert summary["vlans"]["20"]["lost"] > 0
    assert all(story.finished_s > 6 for story in real.jobs.values())


def test_an_overrun_raises_both_warnings_and_fails_contention(blank):
    summary, real = emulated(blank, "[work]\nshare = 1\n" + host(slots=8) + job(0.5, 1) * 8, "real")
    assert real.overruns[OVERRUN] == summary["overruns"]["worker"] >= 3
    assert real.overruns[OVERRUN_SEEN] or real.about["devices"] >= 8
    assert b"FAIL  9 contention" in blank.gpubus("parity", "real", "real").stdout


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_process_and_keeps_what_happened(blank, tmp_path, how):
    (blank.work / "s.toml").write_text(example("minimal") + job(0, "10m"))
    (scratch := tmp_path / "scratch").mkdir()
    with blank.spawn("emulate", "s.toml", env={"TMPDIR": str(scratch)}) as emulation:
        until(lambda: list(scratch.glob("*/scenarios/*/hosts/*/jobs/*/*/claim")))
        everyone = processes.descendants([emulation.pid], processes.table())
        emulation.send_signal(how)
        emulation.communicate()
    until(lambda: not any(alive(each.pid) for each in everyone))
    (summary,) = [json.loads(path.read_text()) for path in blank.work.glob("runs/*/summary.json")]
    assert summary["interrupted"] and summary["jobs"]["submitted"] >= 1
    if how == signal.SIGINT:
        assert (emulation.returncode, list(scratch.glob("gpubus-*"))) == (130, [])
