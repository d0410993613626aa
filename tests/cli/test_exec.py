"""`gpubus exec`, against real jobs."""

import json
import os
import random
import signal
import subprocess
import sys

import pytest

from gpubus.api.connection.job_command import KEEP_COMMAND_S
from gpubus.services.host.keeper import landlock, processes
from support.cluster import GPUBUS
from support.waiting import alive, until

DUMP = "import json, os; print(json.dumps([os.getcwd(), dict(os.environ), os.umask(0)]))"


def sleeper(cluster, *options):
    """Return the id of a job that runs until the file `stop` is in its folder."""
    line = "echo $$ >pid; until [ -e stop ]; do sleep 0.02; done"
    job_id = cluster.submit(*options, "--", "sh", "-c", line)
    until(lambda: cluster.json("show", job_id)["state"] == "running")
    return job_id


def start(cluster, job_id, line, **pipes):
    """Start `gpubus exec` with a shell line, and return once the line has printed its pid."""
    process = subprocess.Popen(
        [*GPUBUS, "exec", str(job_id), "--", "sh", "-c", f"echo $$; {line}"],
        env=cluster.env,
        **{"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        | pipes,
    )
    return process, int(process.stdout.readline())


@pytest.mark.parametrize(
    "setup", [[], ["--setup", "mkdir in; cd in; export SET='a\nb' PATH=/none"]]
)
def test_it_gets_what_the_jobs_command_got_and_leaves_the_job_alone(shared, setup):
    waits = f"{DUMP}\nimport time\nwhile not os.path.exists('stop'): time.sleep(0.02)"
    job_id = shared.submit("--gpus", 2, *setup, "--", sys.executable, "-c", waits)
    jobs_own = json.loads(until(lambda: shared.ok("logs", job_id).stdout))
    got = json.loads(shared.ok("exec", job_id, "--", sys.executable, "-c", DUMP).stdout)
    for variables in (got[1], jobs_own[1]):
        variables.update(_="", SHLVL="")  # A shell sets these anew for each command.
    assert got == jobs_own and got[1]["GPUBUS_GPUS"] == "0,1"
    assert not list(shared.home.state.rglob("surroundings"))
    done = shared.gpubus("exec", job_id, "/bin/sh", "-c", "echo out; echo err >&2; : >stop; exit 9")
    assert (done.returncode, done.stdout) == (9, b"out\n") and done.stderr.startswith("err\n")
    assert shared.wait(job_id)["state"] == "succeeded"
    assert shared.ok("logs", job_id, "--merge").stdout.count(b"\n") == 1


def test_any_bytes_pass_both_ways_and_failures_have_a_shells_codes(shared):
    job_id = sleeper(shared)
    data = random.Random(0).randbytes(12 * 2**20)
    command = [*GPUBUS, "exec", str(job_id), "--"]
    done = subprocess.run([*command, "cat"], input=data, capture_output=True, env=shared.env)
    assert done.returncode == 0 and done.stdout == data
    done = subprocess.run(
        [*command, "head", "-c3"], input=data, capture_output=True, env=shared.env
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, data[:3], b"")
    for argv, code, said in [
        (["nonesuch"], 127, "cannot run nonesuch"),
        (["./pid"], 126, "Permission denied"),
        (["sh", "-c", "kill -9 $$"], 137, ""),
    ]:
        done = shared.gpubus("exec", job_id, "--", *argv)
        assert done.returncode == code and said in done.stderr


def test_an_input_that_cannot_be_read_does_not_pass_for_an_empty_one(shared):
    job_id = sleeper(shared)
    with open("/proc/self/mem", "rb") as unreadable:  # Reading its first page gives EIO.
        done = shared.gpubus("exec", job_id, "--", "sh", "-c", "cat; echo end", stdin=unreadable)
    assert (done.returncode, done.stdout) == (1, b"") and "cannot be read" in done.stderr
    with open(os.devnull, "wb") as left_by_nohup:
        assert shared.ok("exec", job_id, "--", "cat", stdin=left_by_nohup).stdout == b""


@pytest.mark.system
def test_its_command_gets_ctrl_c_and_ends_with_the_client_and_with_the_job(shared):
    job_id = sleeper(shared)
    client, _ = start(shared, job_id, "trap 'exit 5' INT; echo; while :; do sleep 0.02; done")
    client.stdout.readline()
    client.send_signal(signal.SIGINT)
    assert client.wait() == 5
    client, pid = start(shared, job_id, "exec sleep 600")
    client.terminate()
    assert client.wait() == 143
    until(lambda: not alive(pid), KEEP_COMMAND_S / 2)
    client, pid = start(shared, job_id, "exec yes")
    client.stdout.close()
    assert client.wait() == 141
    until(lambda: not alive(pid), KEEP_COMMAND_S / 2)
    client, pid = start(shared, job_id, "exec sleep 600")
    keeper = processes.find(int((shared.work / "pid").read_text())).parent
    assert pid in [each.pid for each in processes.descendants([keeper], processes.table())]
    (shared.work / "stop").touch()
    assert shared.wait(job_id)["state"] == "succeeded" and not alive(pid)
    assert client.wait() == 143 and b"has ended, and so has the command" in client.stderr.read()


@pytest.mark.system
def test_it_says_why_a_job_cannot_be_entered(shared):
    gang = sleeper(shared, "--ranks", 4)
    assert shared.ok("exec", gang, "--rank", 2, "--", "printenv", "RANK").stdout == b"2\n"
    queued = shared.submit("--", "true")
    for arguments, code, said in [
        ((gang, "--rank", 4, "--", "true"), 2, "ranks 0 to 3"),
        ((gang,), 2, "no command"),
        ((gang, "--gpus", 1, "--", "true"), 2, "unrecognized arguments"),
        ((queued, "--", "true"), 1, "is queued"),
    ]:
        done = shared.gpubus("exec", *arguments)
        assert done.returncode == code and said in done.stderr
    (shared.work / "stop").touch()
    shared.wait(gang)
    assert "has ended (succeeded)" in shared.gpubus("exec", gang, "--", "true").stderr


@pytest.mark.skipif(landlock.kernel_version() < landlock.SIGNALS_VERSION, reason="old Landlock")
@pytest.mark.system
def test_in_a_confined_job_it_shares_the_jobs_confinement(shared):
    job_id = sleeper(shared, "--snapshot", "--env", "GPUBUS_CONFINE=1")
    denied = shared.gpubus("exec", job_id, "--", "ls", shared.home.state)
    assert denied.returncode and "Permission denied" in denied.stderr
    assert shared.gpubus("exec", job_id, "--", "kill", "-0", os.getpid()).returncode
    shared.ok("exec", job_id, "--", "sh", "-c", "until [ -s pid ]; do :; done; kill -0 $(cat pid)")


@pytest.mark.system
def test_no_byte_is_lost_in_a_restart_and_a_killed_clients_command_is_ended(cluster):
    job_id = sleeper(cluster)
    killed, orphan = start(cluster, job_id, "exec sleep 600")
    killed.kill()
    client, _ = start(cluster, job_id, "exec cat", stdin=subprocess.PIPE)
    data = random.Random(0).randbytes(2**20)
    client.stdin.write(data)
    cluster.ok("restart")
    assert client.communicate(data)[0] == data * 2 and client.returncode == 0
    until(lambda: not alive(orphan))
    assert cluster.json("show", job_id)["state"] == "running"


@pytest.mark.system
def test_it_waits_for_the_jobs_setup_even_through_a_restart(cluster):
    setup = "until [ -e go ]; do sleep 0.02; done; export WORD=late"
    job_id = sleeper(cluster, "--setup", setup)
    client = cluster.spawn("exec", str(job_id), "--", "printenv", "WORD")
    assert b"waiting for job" in client.stderr.readline()
    cluster.ok("restart")
    (cluster.work / "go").touch()
    assert client.communicate()[0] == b"late\n"
