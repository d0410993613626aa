"""`simulate`, `report` and `parity`, as a user runs them."""

import csv
import io
import json
from html.parser import HTMLParser

import pytest

from support.runs import example, host, job

TRACE = "submit,duration,gpus,user,name\n0,100,4,ann,a\n1,10,4,bob,b\n1,50,4,ann,c\n"
MARKUP = "<script>alert(1)</script>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.words = set(), set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.words += data


@pytest.fixture
def lab(blank):
    (blank.work / "lab.toml").write_text(
        example("two-vlans").replace('rate = "100Mbps"', "loss = 0.05\njitter = 0.01")
    )
    (blank.work / "trace.csv").write_text(TRACE)
    return blank


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_seed_gives_the_same_bytes_and_the_report_the_same_summary(lab):
    for out, seed, hashes in (("a", 5, "1"), ("b", 5, "2"), ("c", 6, "1")):
        flags = ("--seed", seed, "--out", out, "--json")
        printed = lab.ok("simulate", "lab.toml", *flags, env={"PYTHONHASHSEED": hashes}).stdout
    a, b, c = (files_of(lab.work / name) for name in "abc")
    assert a == b != c and c.keys() == {"events.jsonl", "summary.json", "jobs.csv"}
    assert printed == c["summary.json"] == lab.ok("report", "c", "--json").stdout
    assert c["jobs.csv"].startswith(
        b"id,client,host,gpus,submitted_s,started_s,finished_s,wait_s,jct_s\n"
    )
    page = Page(lab.work / "c/report.html")
    assert not page.attributes & {"src", "href"} and "script" not in page.tags
    for title in (
        "Jobs on GPUs",
        "Queue length",
        "Utilization",
        "histogram",
        "distribution",
        "VLAN 20",
    ):
        assert title in page.words


def test_runs_are_numbered_and_a_users_file_is_never_replaced(lab):
    lab.ok("simulate", "lab.toml"), lab.ok("simulate", "lab.toml")
    assert len(list(lab.work.glob("runs/*/summary.json"))) == 2
    (lab.work / "jobs.csv").write_text("mine")
    assert lab.gpubus("simulate", "lab.toml", "--out", ".").returncode == 2
    assert (lab.work / "jobs.csv").read_text() == "mine"


def test_a_study_is_one_csv(lab):
    (lab.work / "heavy.toml").write_text(example("queue-heavy"))
    flags = ("--set", "host.host1.slots=1,8", "--set", "vlan.delay=0,50ms", "--seeds", "1-3")
    result = lab.ok("simulate", "heavy.toml", *flags, "--out", "study")
    rows = list(csv.DictReader(io.StringIO(result.stdout.decode())))
    assert [(r["host.host1.slots"], r["vlan.delay"], r["seeds"]) for r in rows] == [
        (slots, delay, "3") for slots in "18" for delay in ("0", "50ms")
    ]
    few, few_far, many, many_far = (float(row["mean_jct_s"]) for row in rows)
    assert few_far > few > many_far > many and float(rows[0]["mean_jct_s_ci95"]) > 0
    assert (lab.work / "study/study.csv").read_bytes() == result.stdout


def test_several_orders_are_compared_and_a_runs_own_jobs_replay(lab):
    flags = ("--trace", "trace.csv", "--cluster", "1x4")
    (lab.work / "trace.csv").write_text(TRACE.replace("1,10,", "2,10,"))
    runs = lab.json("simulate", *flags, "--queue", "fifo,sjf", "--out", "runs")
    assert [run["jobs"]["mean_jct_s"] * 3 for run in runs.values()] == pytest.approx([407, 367])
    assert b"mean JCT" in lab.ok("simulate", *flags, "--queue", "fifo,sjf").stdout
    assert (lab.work / "runs/comparison.html").read_text().count("<svg") == 4
    again = lab.json(
        "simulate", "--trace", "runs/sjf/jobs.csv", "--cluster", "1x4", "--queue", "sjf"
    )
    assert (again["jobs"], again["clients"]) == (runs["sjf"]["jobs"], runs["sjf"]["clients"])
    assert lab.json("simulate", "--trace", "trace.csv", "--cluster", "lab.toml")[
        "hosts"
    ].keys() == {"host0", "host1"}


def test_names_from_a_trace_stay_text(lab):
    hostile = (
        TRACE.replace("bob", "=cmd|x").replace("ann", MARKUP).replace(",c\n", f",\x1b[2J{MARKUP}\n")
    )
    (lab.work / "<b>.csv").write_text(hostile)
    shown = lab.ok("simulate", "--trace", "<b>.csv", "--cluster", "1x4", "--out", "run").stdout
    lab.ok("report", "run")
    page = Page(lab.work / "run/report.html")
    assert MARKUP in page.words and not page.tags & {"script", "b"} and b"\x1b" not in shown
    clients = [row["client"] for row in csv.DictReader((lab.work / "run/jobs.csv").open())]
    assert clients == [MARKUP, "'=cmd|x", MARKUP]


@pytest.mark.system
def test_parity_exits_by_its_verdicts_and_draws(lab):
    (lab.work / "heavy.toml").write_text(example("queue-heavy"))
    (lab.work / "idle.toml").write_text("duration = 1\n" + host() + job(5, 1))
    for out, flags in (
        ("a", ["heavy.toml"]),
        ("b", ["heavy.toml", "--seed", 2]),
        ("idle", ["idle.toml"]),
    ):
        lab.ok("simulate", *flags, "--out", out)
    same = lab.ok("parity", "a", "a", "--plot-out", "plot.png")
    assert [line.split()[0] for line in same.stdout.splitlines()] == [b"PASS"] * 9
    assert (lab.work / "plot.png").read_bytes().startswith(b"\x89PNG")
    codes = [lab.gpubus("parity", "a", other).returncode for other in ("b", "idle", "missing")]
    assert codes == [1, 2, 2]
    lab.ok("report", "idle")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("simulate", "either a scenario or --trace"),
        ("simulate --trace trace.csv", "needs a cluster"),
        ("simulate --trace trace.csv --cluster 0x8", "HOSTSxGPUS"),
        ("simulate --trace trace.csv --cluster 99999999x8", "10,000 hosts"),
        ("simulate --trace trace.csv --cluster 1x8 --seed 2", "only with a scenario"),
        ("simulate lab.toml --cluster 1x8", "only with --trace"),
        ("simulate lab.toml --queue fifo,sfj", "Did you mean 'sjf'"),
        ("simulate lab.toml --set hosts.slots=1", "Did you mean 'host'"),
        ("simulate lab.toml --set host.slot=1,2", "Did you mean 'slots'"),
        ("simulate lab.toml --set host=1", "names a table"),
        ("simulate lab.toml --seed 3 --set seed=5", "both set seed"),
        ("simulate lab.toml --set host.slots=1 --set host.slots=2", "both set host.slots"),
        ("simulate lab.toml --like real --out real", "would replace real"),
        ("simulate --trace run/jobs.csv --cluster 1x1 --out run", "would replace"),
        ("simulate lab.toml --seeds 9-1", "1-10"),
        ("simulate lab.toml --like .", "not a run folder"),
        ("emulate missing.toml", "cannot read"),
    ],
)
def test_bad_usage(lab, line, words):
    result = lab.gpubus(*line.split())
    assert result.returncode == 2 and words in result.stderr


def test_a_run_of_one_instant_has_a_page(lab):
    for seconds in ("0", "1e-6"):
        (lab.work / "trace.csv").write_text(f"submit,duration,gpus\n0,{seconds},1\n")
        lab.ok("simulate", "--trace", "trace.csv", "--cluster", "1x1", "--out", "run")
        assert lab.json("report", "run")["jobs"]["completed"] == 1


def test_a_damaged_or_newer_run_is_named(lab):
    lab.ok("simulate", "lab.toml", "--out", "run")
    events = lab.work / "run/events.jsonl"
    lines = events.read_text().splitlines(keepends=True)
    events.write_text("".join(lines[:5]) + lines[5][:20])
    assert "line 6" in lab.gpubus("report", "run").stderr
    events.write_text("".join(lines).replace('"format": 1', '"format": 2'))
    assert "format 2" in lab.gpubus("report", "run").stderr


def test_a_live_cluster_is_reported_and_replayed_on_more_gpus(cluster):
    assert cluster.json("report")["jobs"]["submitted"] == 0
    first = cluster.blocker("job", "--gpus", 4, "--name", MARKUP)
    queued, failing = cluster.submit("--gpus", 4, "--", "true"), cluster.shell("false")
    cluster.release("job")
    cluster.gpubus("wait", "--all")
    jcts_s = [cluster.show(job_id)["jct_s"] for job_id in (first, queued)]

    summary = cluster.json("report")

    assert [summary["jobs"][key] for key in ("submitted", "completed", "failed")] == [failing, 2, 1]
    assert summary["jobs"]["mean_jct_s"] == pytest.approx(sum(jcts_s) / 2, abs=1e-5)
    assert (
        summary["mode"],
        summary["scheduler"]["max_queue"],
        summary["scheduler"]["mean_hosts"],
    ) == ("live", 2, 1)
    assert (
        summary["vlans"]["10"]["kinds"]["job_done"] == 3
        and summary["hosts"]["box"]["utilization"] > 0
    )
    assert "script" not in Page(cluster.work / "gpubus-report.html").tags
    clusters = ("--cluster", "live", "--cluster", "live,2x4")
    today, bigger = cluster.json("simulate", "--trace", "live", *clusters).values()
    assert bigger["comparison"]["gpus"] == "today's GPUs + 8 GPUs"
    assert today["jobs"]["mean_wait_s"] > bigger["jobs"]["mean_wait_s"] == 0
    logged = json.loads((cluster.home.logs / "scheduler.jsonl").read_text().splitlines()[-1])
    assert logged.keys() >= {"t", "node", "event"}


def test_a_live_cluster_runs_the_shortest_estimate_first(blank):
    blank.up("--emulate-gpus", 1, "--queue", "sjf", "--placement", "best-fit")
    blank.blocker("job")
    for name, flags in (("none", []), ("hour", ["--time", "1h"]), ("minute", ["--estimate", "1m"])):
        blank.shell(f"echo {name} >> order", *flags)
    blank.release("job")
    blank.ok("wait", "--all")
    assert (blank.work / "order").read_text().split() == ["minute", "hour", "none"]


def test_a_mixed_runs_own_list_of_jobs_replays_as_the_run_did(lab):
    trace = "submit,duration,gpus,name\n0,100,0.5,a\n0,100,0.5,a\n1,100,1,b\n2,50,1,b\n"
    (lab.work / "trace.csv").write_text(trace)
    (lab.work / "speeds.csv").write_text("name,model,speed\n*,V100,1\na,K80,0.5\nb,K80,0.25\n")
    options = ("--cluster", "1x1:V100:16G,1x1:K80:16G", "--speeds", "speeds.csv")

    first = lab.json("simulate", "--trace", "trace.csv", *options, "--out", "run")
    again = lab.json("simulate", "--trace", "run/jobs.csv", *options)

    assert first["jobs"]["mean_jct_s"] == (100 + 100 + 400 + 148) / 4
    assert again["jobs"] == first["jobs"]
