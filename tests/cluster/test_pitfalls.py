"""Faults of restarts and networks that other schedulers' users have met."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest

import gpubus
from gpubus.cluster.local import control
from support.waiting import alive, until
from support.wire import next_frame, published_until

# Moves the wall clock of every Python process that is given it, by the seconds in a file.
SKEW = """
import os, time
true_time = time.time
time.time = lambda: true_time() + float(open(os.path.dirname(__file__) + "/skew").read() or 0)
"""


@pytest.mark.system
def test_old_jobs_go_by_a_setting_and_an_idle_cluster_writes_next_to_nothing(blank, wire_to):
    blank.configure('[[host]]\nname = "box"\nemulate_gpus = 4\nbeacon = "0.05s"\n')
    blank.up()
    with gpubus.Client(blank.home.state) as client:
        client.wait(client.submit_many([["echo", os.urandom(4000).hex()] for _ in range(200)]))

    def sizes(pattern):
        return {
            p: (p.stat().st_size, p.stat().st_mtime_ns) for p in blank.home.state.rglob(pattern)
        }

    until(lambda: not list(blank.home.hosts.glob("box/uncopied/*")))
    subscriber = wire_to(blank).subscriber("vlan.10.beacon.")

    def let_beacons_pass(count):
        beacons = iter(range(count))
        published_until(subscriber, lambda _: next(beacons, None) is None)

    def is_quiet():
        databases, logs = sizes("*.db*"), sizes("*.jsonl")
        let_beacons_pass(40)
        logged = sum(size - logs[path][0] for path, (size, _) in sizes("*.jsonl").items())
        return sizes("*.db*") == databases and logged < 2000

    until(is_quiet)  # The host saves the scheduler's last mark a few seconds after the last job.

    before = sum(size for size, _ in sizes("*.db*").values())
    blank.configure(
        '[scheduler]\nkeep_jobs = "1s"\n[store]\nkeep_logs = "1s"\n'
        '[[host]]\nname = "box"\nemulate_gpus = 4\nkeep_logs = "1s"\n'
    )
    blank.ok("restart")
    until(lambda: not list(blank.home.hosts.glob("box/jobs/*/*")))
    until(lambda: sum(size for size, _ in sizes("*.db*").values()) < before / 4)
    assert (blank.json("jobs", "--all"), blank.submit("--", "true")) == ([], 201)


def test_a_thousand_submits_from_twenty_clients_and_then_cancel_all(cluster):
    def submit_fifty(_):
        with gpubus.Client(cluster.home.state) as client:
            return [client.submit(["sleep", "600"]).id for _ in range(50)]

    with ThreadPoolExecutor(20) as pool:
        batches = pool.map(submit_fifty, range(20))
        assert len(cluster.json("jobs")) <= 1000
        assert sorted(job_id for batch in batches for job_id in batch) == list(range(1, 1001))
    cluster.ok("cancel", "--all")
    cluster.gpubus("wait", "--all")
    assert {job["state"] for job in cluster.json("jobs", "--all")} == {"cancelled"}


@pytest.mark.system
def test_a_host_and_its_job_that_die_while_the_scheduler_is_down_never_succeed(lab):
    box = lab.start().host("box", machine_id="head")
    job = lab.head.shell(lab.held("job"))
    (pid,) = lab.starts("job")
    keeper = box.keeper_of(job)
    lab.head.stop_services(), box.stop_services()
    for victim in (keeper, pid):
        os.kill(victim, signal.SIGKILL)

    lab.head.up(), box.up()

    assert (lab.head.wait(job)["state"], len(lab.starts("job"))) == ("failed", 1)


@pytest.mark.system
def test_a_job_that_ends_in_twenty_seconds_with_no_bus_keeps_its_code_and_its_log(lab):
    lab.start().host("box")
    ann = lab.user("ann")
    run = ann.spawn("run", "--shell", "--", f"echo before; {lab.held('job')}; seq 50000; exit 7")
    (pid,) = lab.starts("job")
    with lab.head.paused("supervisor"):
        os.kill(lab.head.pid("bus10"), signal.SIGKILL)
        back_at_s = time.monotonic() + 20
        lab.release("job")
        until(lambda: not alive(pid) and time.monotonic() > back_at_s)
    stdout, _ = run.communicate()
    assert (run.returncode, len(lab.starts("job"))) == (7, 1)
    assert stdout.split() == [b"before", *(b"%d" % n for n in range(1, 50001))]


@pytest.mark.system
def test_a_laptop_that_sleeps_while_following_says_so_and_resumes_with_no_gap_or_repeat(lab):
    lab.start().host("box")
    gateway = lab.router("wifi")
    gateway.ok("vlan", "add", 20)
    ann = lab.user("ann", "--vlan", 20)
    job = ann.shell(f"seq 1 3; {lab.held('one')}; seq 4 6; {lab.held('two')}; seq 7 9")
    follower = ann.spawn("logs", "--follow", str(job))
    assert follower.stdout.readline() == b"1\n"

    follower.send_signal(signal.SIGSTOP)
    control.stop(gateway.home)  # Its connection does not outlive a sleep.
    lab.release("one"), lab.starts("two")
    follower.send_signal(signal.SIGCONT)
    assert b"still trying" in follower.stderr.readline()
    gateway.up(), lab.release("two")

    assert follower.stdout.read().split() == [b"%d" % n for n in range(2, 10)]
    assert follower.wait() == 0 and b"is back" in follower.stderr.read()


@pytest.mark.system
def test_a_hosts_clock_that_is_an_hour_off_and_then_steps_harms_no_job(lab, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SKEW)
    (tmp_path / "skew").write_text("-3600")
    box = lab.start().host("box", machine_id="head")
    box.ok("down")
    box.up(env={"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"})
    began_s = time.monotonic()
    job = lab.head.shell(lab.held("job"), "--time", "30m", "--failover")
    lab.starts("job")

    (tmp_path / "skew").write_text("3600")
    box.crash("box")
    lab.release("job")

    result = lab.head.wait(job)
    assert (result["state"], result["attempts"]) == ("succeeded", 1)
    assert (
        result["wait_s"] >= 0
        and 0 < result["run_s"] <= result["jct_s"] < time.monotonic() - began_s
    )


def test_a_peer_of_another_protocol_is_told_both_versions(shared, wire_to):
    dealer = wire_to(shared).dealer()
    dealer.send(msgpack.packb({"v": 2, "kind": "hello"}))
    assert "protocol 2 reached a node of protocol 1" in next_frame(dealer)["body"]["message"]
