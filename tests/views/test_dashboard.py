"""`gpubus dashboard`, over HTTP. `tests/system/test_browser.py` has it in a browser."""

import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gpubus.views.dashboard.curves import curves_in
from support.cluster import ROOT, TWO_VLANS, held_until_released
from support.dashboard import HOSTILE, Dashboard
from support.waiting import until


def test_it_needs_its_token_its_own_name_and_its_own_page(shared):
    job_id = shared.blocker("a")
    with Dashboard(shared) as board:
        for method, path in [
            *(("GET", p) for p in ("/", "/live", "/metrics")),
            ("POST", "/cancel"),
        ]:
            path += f"?job={job_id}"
            for token in ("", "Bearer wrong", "Bearer \xff"):
                assert board.ask(path, method, Authorization=token)[0] == 401
            assert board.ask(path, method, Host=f"localhost.example.org:{board.port}")[0] == 403
            for origin in ("http://example.org", "null", "http://127.0.0.1:1"):
                assert board.ask(path, method, Origin=origin)[0] == 403
        assert board.ask(f"/cancel?job={job_id}")[0] == 404
        assert shared.show(job_id)["state"] == "running"

        status, page = board.ask(f"/?token={board.token}", Authorization="", Host="localhost:9")
        assert status == 200 and not re.search(r"https?://", page)
        assert board.ask("/cancel?job=x", "POST") == (400, "'x' is not a job id.")
        assert board.ask(f"/cancel?job={job_id}", "POST") == (200, "1")
        assert "there is no job" in board.parts(job=10**9)["job"]
        taken = shared.gpubus("dashboard", "--port", board.port)
        assert taken.returncode == 1 and "Choose another" in taken.stderr
    kept = shared.home.state / "dashboard.json"
    scraper = {"Authorization": f"Bearer {json.loads(kept.read_text())['metrics_token']}"}
    with Dashboard(shared) as again:
        assert again.port == board.port and board.ask("/")[0] == 401
        assert [again.ask(path, **scraper)[0] for path in ("/metrics", "/live")] == [200, 401]
    assert not kept.stat().st_mode & 0o077


@pytest.mark.system
def test_it_shows_jobs_logs_curves_vlans_and_metrics(blank):
    blank.configure(f'[[host]]\nname = "near"\nemulate_gpus = "1x8G"\n{TWO_VLANS}')
    blank.up()
    with Dashboard(blank) as board:
        assert "Nothing is running" in board.parts()["queue"]
        line = 'for n in 1 2 3; do echo "epoch $n loss 0.$n"; done; echo "$TEXT" >&2'
        done = blank.shell(line, "--name", HOSTILE, "--env", f"TEXT={HOSTILE}")
        blank.blocker("a", "--host", "far", "--name", HOSTILE)
        until(lambda: "succeeded" in (p := board.parts())["ended"] and "running" in p["queue"])
        # The hosts and the jobs are asked for one after the other, so either may be a look behind.
        until(lambda: all("&lt;img" in board.parts()[name] for name in ("gpus", "timeline")))
        parts = board.parts(job=done, search="")
        assert "<img" not in json.dumps(parts) + board.ask("/")[1]
        assert all(
            "&lt;img" in parts[name] for name in ("job", "gpus", "queue", "ended", "timeline")
        )
        assert "loss, by epoch" in parts["job"] and "No match" in board.parts(search="zz")["ended"]
        until(lambda: re.search(r"VLAN 20: [1-9].* frames?/s.*router0", board.parts()["network"]))

        families = text_string_to_metric_families(board.ask("/metrics")[1])
        values = {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}
        user = blank.show(done)["user"]
        assert values["gpubus_up",] == values["gpubus_jobs", "running", user] == 1
        assert values["gpubus_jobs_ended_total", "succeeded"] == 1
        assert values["gpubus_gpu_memory_bytes", "0", "near"] == 8 * 2**30
        assert values["gpubus_vlan_bytes_total", "20"] > 0

        with blank.paused("scheduler"):
            until(lambda: "out of date" in board.parts()["trouble"])
            assert "gpubus_up 0" in board.ask("/metrics")[1]
        until(lambda: not board.parts()["trouble"])


def test_ended_jobs_past_one_page_are_each_counted_once(cluster):
    cluster.blocker("all", "--gpus", "4")
    cluster.ok("submit", "--array", "1-2500", "--", "true")
    with Dashboard(cluster) as board:
        assert 'data-job="1234"' in board.parts(search="1234")["queue"]
        cluster.ok("cancel", "--sweep", 2)
        until(lambda: "the first 200 of 2,500" in board.parts()["ended"])
        assert 'ended_total{state="cancelled"} 2500.0' in board.ask("/metrics")[1]


def test_a_job_that_waits_to_run_again_shows_its_last_log(shared):
    job_id = shared.shell(f"echo once; {held_until_released('a')}", "--gpus", "4", "--preemptible")
    shared.until_file("a.started")
    shared.blocker("b", "--priority", "9")
    with Dashboard(shared) as board:
        assert all(word in board.parts(job=job_id)["job"] for word in (">queued<", ">once<"))


def test_it_draws_training_runs(shared):
    kept = ROOT / "tests/released/0.3"
    with Dashboard(shared, kept, kept / "cadence/record.jsonl") as board:
        titles = re.findall("<h2>(.*?)</h2>", board.parts()["runs"])
    assert {"federated: Accuracy over time", "record.jsonl: loss, by epoch"} <= {*titles}


@pytest.mark.parametrize(
    ("log", "titles"),
    [
        (
            "step=1 loss=2.5 tokens=9\nstep=2 loss=1e-3 tokens=8",
            ["loss, by step", "tokens, by step"],
        ),
        ('{"epoch": 1, "val_acc": 0.5}\n{"epoch": 2, "val_acc": 0.7}', ["val_acc, by epoch"]),
        ("Epoch 1: 5/9 [00:01, loss=0.9]\rEpoch 1: 6/9 [00:02, loss=0.8]", ["loss, by line"]),
        (
            "step 0: train loss 2, val loss 3\nstep 250: train loss 1.61, val loss 1.25",
            ["train_loss, by step", "val_loss, by step"],
        ),
        ("Epoch 1/2\n9/9 - 2s - loss: 0.9\nEpoch 2/2\n9/9 - 2s - loss: 0.8", ["loss, by epoch"]),
        ("saved 3 files at 12:30:01\nsaved 4 files at 12:30:02\nloss 0.5\nloss nan", []),
        ("loss 1\nloss 1", ["loss, by line"]),
    ],
)
def test_curves_come_from_what_a_job_prints(log, titles):
    assert [panel.title for panel in curves_in(log)] == titles


def test_steps_that_start_again_in_each_epoch_are_counted_on(monkeypatch):
    monkeypatch.setattr("gpubus.views.dashboard.curves._panel", lambda *drawn: drawn)
    steps = [(2, 300), (2, 600), (3, 300), (3, 300), (3, 600)]
    log = "\n".join(
        f"Epoch [{epoch}/5], Step [{step}/600], Loss: {n}" for n, (epoch, step) in enumerate(steps)
    )
    ((title, lines),) = curves_in(log)
    assert (title, list(lines[""])) == (
        "loss, by step",
        [(900, 0), (1200, 1), (1500, 3), (1800, 4)],
    )
