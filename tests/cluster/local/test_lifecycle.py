"""`up`, `down`, `restart` and `status`."""

import os
import signal
import socket
import subprocess

import pytest

import gpubus
from gpubus.cluster.doctor.logout import logout_warning
from support.cluster import Cluster
from support.waiting import alive, until


def pids(cluster):
    return {
        s["role"]: s["pid"] for s in cluster.json("status")["services"] if s["role"] != "keeper"
    }


def test_first_use_from_several_shells_at_once_starts_one_cluster(blank):
    runs = [blank.spawn("run", "--", "echo", str(number)) for number in range(4)]
    outputs = [run.communicate() for run in runs]
    assert [stdout for stdout, _ in outputs] == [b"0\n", b"1\n", b"2\n", b"3\n"]
    assert any(b"started a local cluster" in stderr for _, stderr in outputs)
    assert list(pids(blank)) == ["supervisor", "bus", "scheduler", "store", "host"]


def test_reports_do_not_start_a_cluster(blank):
    for command in (["jobs"], ["hosts"], ["show", 1], ["status"], ["restart"]):
        result = blank.gpubus(*command)
        assert result.returncode == 1 and "gpubus up" in result.stderr
    assert "not running" in blank.ok("down").stderr
    assert not blank.home.state.exists()


def test_down_leaves_no_process_and_up_keeps_history_and_ports(cluster):
    cluster.ok("run", "--", "echo", "kept")
    before = cluster.json("status")
    cluster.ok("down")
    assert not any(alive(service["pid"]) for service in before["services"])
    cluster.up()
    assert cluster.json("status")["buses"][0]["endpoint"] == before["buses"][0]["endpoint"]
    assert (cluster.ok("logs", 1).stdout, cluster.submit("--", "true")) == (b"kept\n", 2)


def test_down_refuses_while_a_job_runs_and_the_queue_moves_on(cluster):
    cluster.blocker("job")
    refusal = cluster.gpubus("down")
    assert refusal.returncode == 1 and "--drain" in refusal.stderr
    cluster.ok("run", "--", "true")


def test_down_drain_waits_and_keeps_the_queue(cluster):
    running, queued = cluster.blocker("job", "--gpus", 4), cluster.shell("touch ran")
    with cluster.spawn("down", "--drain") as down:
        until(lambda: cluster.json("hosts")[0]["state"] == "draining")
        cluster.release("job")
        assert b"keeps 1 queued job" in down.stderr.read()
    assert not (cluster.work / "ran").exists()
    cluster.up()
    cluster.ok("wait", running, queued)


def test_ctrl_c_during_a_drain_resumes_the_host(cluster):
    cluster.blocker("job")
    with cluster.spawn("down", "--drain") as down:
        down.stderr.readline()
        down.send_signal(signal.SIGINT)
    assert cluster.json("hosts")[0]["state"] == "up"


@pytest.mark.parametrize(
    "killed", [[], ["supervisor"], ["supervisor", "bus10", "box", "scheduler"]]
)
def test_down_cancel_ends_jobs_whatever_has_died(cluster, killed):
    job_id = cluster.blocker("job")
    services = pids(cluster).values()
    for name in killed:
        os.kill(pid := cluster.pid(name), signal.SIGKILL)
        until(lambda pid=pid: not alive(pid))
    assert cluster.gpubus("down").returncode == 1
    cluster.ok("down", "--cancel")
    assert not any(map(alive, [int(cluster.until_file("job.started")), *services]))
    cluster.up()
    assert cluster.show(job_id)["state"] == "cancelled"


@pytest.mark.system
def test_restart_replaces_the_services_under_a_running_job(cluster):
    job_id, before = cluster.blocker("job"), pids(cluster)
    cluster.ok("restart")
    assert all(pids(cluster)[role] != before[role] for role in ("bus", "scheduler", "host"))
    keepers = [s for s in cluster.json("status")["services"] if s["role"] == "keeper"]
    assert job_id in [keeper["job"] for keeper in keepers]
    cluster.release("job")
    assert cluster.wait(job_id)["state"] == "succeeded"


def test_a_mistake_in_the_settings_stops_nothing(cluster):
    before = pids(cluster)
    cluster.configure('[[host]]\nname = "box"\nemulate_gpu = 4\n')
    refusal = cluster.gpubus("restart")
    assert refusal.returncode == 2 and "Did you mean 'emulate_gpus'" in refusal.stderr
    assert pids(cluster) == before


def test_an_early_supervisor_starts_nothing_without_its_cue(blank):
    blank.configure('[[host]]\nname = "box"\nemulate_gpus = 1\n')
    blank.ok("serve", "supervisor", "--wait-for-cue", stdin=subprocess.DEVNULL)
    assert not list(blank.home.run.glob("*.pid"))


def test_the_services_get_settings_that_were_saved_as_utf_16(blank):
    blank.configure("")
    blank.home.settings.write_text('# Zoë\n[[host]]\nname = "box"\nemulate_gpus = 3\n', "utf-16")
    blank.up()
    assert [host["slots"] for host in blank.json("hosts")] == [3]
    assert "has changed" not in blank.ok("status").stderr


def test_a_service_that_died_comes_back_with_the_settings_as_they_are_by_then(blank):
    blank.configure('[[host]]\nname = "box"\nemulate_gpus = 1\n')
    blank.up()
    blank.configure('[[host]]\nname = "box"\nemulate_gpus = 3\n')
    blank.crash("box")
    until(lambda: [host["slots"] for host in blank.json("hosts")] == [3])


def test_flags_are_saved_and_applied_and_comments_kept(cluster):
    cluster.configure("# Ask before changing this.\n" + cluster.home.settings.read_text())
    before = pids(cluster)
    cluster.up()
    assert pids(cluster) == before
    cluster.up("--emulate-gpus", "3x24G", "--placement", "first-fit", "--queue", "fifo")
    cluster.ok("down")
    cluster.up()
    (host,) = cluster.json("hosts")
    assert (host["slots"], host["gpus"][0]["memory_bytes"]) == (3, 24 * 2**30)
    saved = cluster.home.settings.read_text()
    assert "# Ask before" in saved and 'placement = "first-fit"' in saved


def test_with_no_host_a_job_can_wait_for_one(blank):
    blank.up("--no-host")
    assert blank.json("hosts") == []
    assert "--wait-for-host" in blank.gpubus("submit", "--", "true").stderr
    job_id = blank.submit("--wait-for-host", "--", "true")
    blank.up("--emulate-gpus", 1)
    blank.ok("wait", job_id)
    blank.blocker("job")
    assert "running 1 job" in blank.gpubus("up", "--no-host").stderr


def test_foreground_logs_to_the_terminal_and_stops_on_ctrl_c(blank):
    with blank.spawn("up", "--foreground", "--emulate-gpus", "1") as up:
        assert blank.pid("supervisor") == up.pid
        blank.ok("run", "--", "true")
        blank.ok("restart")
        services = pids(blank)
        assert services["supervisor"] == up.pid
        up.send_signal(signal.SIGINT)
        assert b"job_ended" in up.stderr.read()
    assert up.returncode == 0 and not any(map(alive, services.values()))


def test_two_homes_are_two_clusters(cluster, tmp_path_factory):
    other = Cluster(tmp_path_factory.mktemp("other"))
    try:
        other.up("--emulate-gpus", 1)
        assert cluster.submit("--", "true") == other.submit("--", "true") == 1
    finally:
        other.destroy()


def test_a_port_that_was_taken_meanwhile_is_named(cluster):
    port = int(cluster.json("status")["buses"][0]["endpoint"].rpartition(":")[2])
    cluster.ok("down")
    with socket.create_server(("127.0.0.1", port)):
        refusal = cluster.gpubus("up")
    assert refusal.returncode == 1 and f"{port}: Address already in use" in refusal.stderr


def test_a_service_runs_once_in_a_home(cluster):
    assert "already running" in cluster.gpubus("serve", "scheduler").stderr


def test_status_flags_a_daemon_from_another_build(cluster):
    assert not any(service.get("stale") for service in cluster.json("status")["services"])
    record = cluster.home.run / "scheduler.pid"
    record.write_text(record.read_text().replace(gpubus.__version__, "0.0.1"))
    status = cluster.ok("status")
    assert b"0.0.1 (stale)" in status.stdout and "gpubus restart" in status.stderr


def test_nothing_in_a_home_is_open_to_other_users(blank):
    blank.home.state.mkdir(mode=0o755)
    blank.ok("run", "--", "echo")
    assert [path for path in blank.home.state.iterdir() if path.stat().st_mode & 0o077] == []


def test_the_default_home_keeps_identity_and_machine_state_apart(blank, tmp_path):
    env = {"GPUBUS_HOME": "", "HOME": str(tmp_path), "XDG_STATE_HOME": "", "XDG_CONFIG_HOME": ""}
    try:
        assert blank.ok("run", "--", "echo", env=env).stdout == b"\n"
    finally:
        blank.ok("down", "--cancel", env=env)
    assert [path.name for path in (tmp_path / ".config/gpubus").iterdir()] == ["user.key"]
    assert (tmp_path / ".local/state/gpubus/scheduler/journal.db").exists()


@pytest.mark.parametrize(
    ("conf", "warned"),
    [
        ("#KillUserProcesses=yes", False),
        ("KillUserProcesses = yes", True),
        ("KillUserProcesses=yes\nKillExcludeUsers=ann", False),
        ("KillOnlyUsers=bob ann", True),
    ],
)
def test_a_warning_where_logging_out_kills(tmp_path, monkeypatch, conf, warned):
    monkeypatch.setenv("XDG_SESSION_ID", "3")
    monkeypatch.setenv("LOGNAME", "ann")
    (tmp_path / "etc/systemd/logind.conf.d").mkdir(parents=True)
    (tmp_path / "etc/systemd/logind.conf.d/lab.conf").write_text(f"[Login]\n{conf}\n")
    assert (logout_warning(tmp_path) is not None) == warned


def test_up_applies_an_edit_and_a_host_that_was_removed_is_forgotten(cluster):
    cluster.configure('[[host]]\nname = "renamed"\nemulate_gpus = 1\n')
    assert "gpubus.toml has changed" in cluster.ok("status").stderr
    cluster.up()
    assert [host["name"] for host in cluster.json("hosts")] == ["renamed"]
    cluster.up("--no-host")
    assert "no host" in cluster.gpubus("run", "--", "true").stderr


def test_a_waiting_command_says_that_the_cluster_is_down_and_then_goes_on(cluster):
    cluster.blocker("all", "--gpus", 4)
    with cluster.spawn("run", "--", "echo", "done") as run:
        assert b"is queued" in run.stderr.readline()
        cluster.ok("down", "--cancel")
        assert b"the cluster is down" in run.stderr.readline()
        cluster.up()
        assert run.stdout.read() == b"done\n"
