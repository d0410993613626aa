"""Notices, warnings, completion and `tap`."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from support.cluster import ROOT, TWO_VLANS
from support.waiting import until

NOTE = 'echo "$GPUBUS_JOB_ID $GPUBUS_JOB_STATE $GPUBUS_EXIT_CODE $GPUBUS_JOB_NAME" >> told'


@pytest.fixture
def webhook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.statuses.pop(0) if server.statuses else 200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.statuses = [], []
        server.url = f"http://127.0.0.1:{server.server_port}/hooks/s3cret"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_command_is_run_once_however_a_job_ends_and_whatever_is_killed(cluster):
    first = cluster.blocker("a", "--notify", NOTE, "--gpus", "4", "--name", "$(touch evil)")
    failing = cluster.shell("exit 3", "--notify", NOTE, "--name", "b", "--retries", "1")
    cluster.shell("true", "--notify", NOTE, "--name", "c", "--after", str(failing))
    cluster.ok("cancel", cluster.shell("true", "--notify", NOTE, "--name", "d"))
    cluster.ok("submit", "--notify", NOTE, "--name", "e", "--array", "1-50", "--", "true")
    cluster.ok("cancel", "--name", "e")
    cluster.release("a")
    cluster.crash("scheduler")
    until(lambda: not cluster.json("jobs"))
    assert sorted((cluster.work / "told").read_text().splitlines()) == [
        f"{first} succeeded 0 $(touch evil)",
        "2 failed 3 b",
        "3 failed  c",
        "4 cancelled  d",
    ]


def test_a_lost_jobs_notice_is_sent_from_elsewhere_and_a_revoked_users_is_not(lab, webhook):
    lab.start('[[host]]\nname = "here"\nemulate_gpus = 1')
    lab.host("box")
    ann, options = lab.user("ann"), ("--notify", webhook.url, "--host", "box")
    ann.shell(lab.held("a"), *options)
    lab.starts("a")
    lab.head.ok("revoke", "box")
    assert until(lambda: webhook.posts)[0]["state"] == "lost"
    last = ann.submit("--notify", webhook.url, "--gpus", "9", "--wait-for-host", "--", "true")
    lab.head.ok("revoke", "ann")
    assert lab.head.json("jobs", "--all")[-1]["id"] == last


def test_a_webhook_is_tried_again_and_its_address_is_never_shown(laptop, webhook):
    webhook.statuses += [503, 200, 404]
    job_id = laptop.submit("--notify", webhook.url, "--", "false")
    assert laptop.wait(job_id) and laptop.wait(job_id + 1)["state"] == "succeeded"
    assert [(post["id"], post["exit_code"]) for post in webhook.posts] == [(job_id, 1)] * 2
    assert webhook.posts[0]["text"].startswith(f"job {job_id} (false) failed after")
    again = int(laptop.ok("rerun", job_id).stdout)
    assert laptop.wait(again) and laptop.wait(again + 1)["state"] == "failed"
    said = laptop.ok("logs", again + 1, "--stderr").stdout.decode()
    assert "answered 404" in said and "s3cret" not in said + str(laptop.json("jobs", "--all"))


@pytest.mark.parametrize(
    "target", ["ann@example.org", "ftp://x/y", "http://", "https://a b", "http://h:x/"]
)
def test_a_target_that_cannot_work_is_refused(blank, target):
    refused = blank.gpubus("submit", "--notify", target, "--", "true")
    assert refused.returncode == 2 and "--notify" in refused.stderr


def test_code_that_changed_while_its_job_waited_draws_a_warning(shared):
    for name in ("train.py", "pkg/__init__.py", "pkg/model.py", "out/copy.py", "data.csv"):
        (shared.work / name).parent.mkdir(exist_ok=True)
        (shared.work / name).touch()
    shared.blocker("all", "--gpus", "4")
    command = ("--", "python", "train.py", "data.csv")
    edited, kept = shared.submit(*command), shared.submit("--snapshot", *command)
    assert shared.show(edited)["state"] == "queued"
    for name in ("pkg/model.py", "out/copy.py", "data.csv"):
        (shared.work / name).write_text("# edited")
    later = shared.submit(*command)
    shared.release("all")
    assert "warning: pkg/model.py changed while it waited" in shared.ok("wait", edited).stderr
    assert shared.wait(kept)["warning"] is shared.wait(later)["warning"] is None


@pytest.mark.system
def test_bash_completes_commands_options_and_their_values(blank):
    (blank.work / "script").write_bytes(blank.ok("completion", "bash").stdout)

    def completions(line):
        ask = f"COMP_WORDS=({line}); COMP_CWORD={line.count(' ')}; _shtab_gpubus"
        command = ["bash", "-c", f'. ./script; {ask}; echo "${{COMPREPLY[@]}}"']
        return subprocess.check_output(command, text=True).split()

    assert completions("gpubus das") == ["dashboard"]
    assert completions("gpubus run --gpu-") == ["--gpu-memory", "--gpu-model"]
    assert completions("gpubus tap --kind job_d") == ["job_done"]
    assert all(
        b"--gpu-memory" in blank.ok("completion", s).stdout.replace(b"-l ", b"--")
        for s in ("zsh", "fish")
    )


def until_it_ends(cluster, process, *options):
    """A subscription misses what passes before it is set up."""
    while process.poll() is None:
        cluster.gpubus("run", *options, "--env", "KEY=s3cret", "--", "false", b"\xff")
    return process.stdout.read().decode()


def test_tap_prints_one_vlans_frames_and_no_secret(blank):
    blank.configure(f'[[host]]\nname = "near"\nemulate_gpus = 1\n{TWO_VLANS}')
    blank.up()
    assert (
        b"vlan 20  beacon       far -> scheduler"
        in blank.ok("tap", "--vlan", 20, "--count", 1).stdout
    )
    with blank.spawn("tap", "--vlan=20", "--kind", "lease_grant", "--count", "1", "--json") as tap:
        frame = json.loads(line := until_it_ends(blank, tap, "--host", "far"))
    assert frame["body"]["spec"]["argv"] == ["false", "\udcff"] and "s3cret" not in line
    assert "This cluster has: 10, 20" in blank.gpubus("tap", "--vlan", 2).stderr


def test_a_client_with_no_gpubus_import_follows_job_done(laptop):
    example = ROOT / "examples/follow_job_done.py"
    assert (
        len(example.read_text().splitlines()) <= 20 and "import gpubus" not in example.read_text()
    )
    line = f"{sys.executable} {example} 10 | (head -n 1; kill 0)"
    options = {"env": laptop.env, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(line, shell=True, **options) as follower:
        assert until_it_ends(laptop, follower).split()[1:] == ["exited", "1"]
