"""Alice and Bob share a server, and their homes are private. Each one's jobs run as them."""

import os
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from support.machines import Site
from support.waiting import until

pytestmark = pytest.mark.system

WHO_AND_WHAT = "id -un; cat input; id -un >output"


@contextmanager
def shared_server(owner):
    with Site() as site:
        machine = site.add_machine("server")
        admin = machine.root if owner == "root" else machine.add_account(owner)
        admin.ok("up", "--emulate-gpus", 4)
        alice, bob = machine.add_account("alice"), machine.add_account("bob")
        for user in (alice, bob):
            account = ("--account", user.name) if owner == "root" else ()
            user.ok("join", admin.invite("--user", user.name, *account))
            user.write("input", f"the data of {user.name}\n")
        yield SimpleNamespace(machine=machine, admin=admin, alice=alice, bob=bob)


@pytest.fixture(scope="module")
def with_root():
    with shared_server("root") as server:
        yield server


@pytest.fixture(scope="module")
def without_root():
    with shared_server("carol") as server:
        yield server


@pytest.fixture(params=["with_root", "without_root"])
def server(request):
    server = request.getfixturevalue(request.param)
    yield server
    if unfinished := [job["id"] for job in server.admin.json("jobs")]:
        server.admin.ok("cancel", *unfinished)
        server.admin.wait(*unfinished)


def started(user, name, *options, exit_code=0):
    job_id = user.submit_recording(name, *options, exit_code=exit_code)
    until(lambda: user.machine.record(f"{name}.said") and user.show(job_id)["state"] == "running")
    return job_id


def runner_of(server, user):
    if server.admin.name != "root":
        return user.pid_of("runner")
    # Its keepers are forks of it and look just the same, but only the runner holds this lock.
    (lock,) = server.machine.path("/var/lib/gpubus-jobs").glob(f"*/{user.name}/runner.lock")
    locks = map(str.split, server.machine.sh("cat /proc/locks").splitlines())
    device, inode = lock.stat().st_dev, lock.stat().st_ino
    name = f"{os.major(device):02x}:{os.minor(device):02x}:{inode}"
    (runner,) = [fields[4] for fields in locks if fields[5] == name]
    return runner


def test_a_job_in_place_runs_as_its_owner(server):
    for user, other in ((server.alice, server.bob), (server.bob, server.alice)):
        job_id = user.submit("--shell", "--", WHO_AND_WHAT)
        (job,) = user.wait(job_id)

        assert (job["state"], job["account"]) == ("succeeded", user.name)
        assert user.ok("logs", job_id) == f"{user.name}\nthe data of {user.name}\n"
        assert user.sh("stat -c %U output; rm output") == f"{user.name}\n"
        assert "denied" in user.gpubus("run", "--", "ls", other.home).stderr


def test_a_snapshot_job_runs_as_its_owner_who_fetches_what_it_wrote(server):
    for user in (server.alice, server.bob):
        job_id = user.submit("--snapshot", "--shell", "--", WHO_AND_WHAT)
        (job,) = user.wait(job_id)
        assert not (user.work / "output").exists()
        user.ok("fetch", job_id)

        assert (job["state"], job["account"]) == ("succeeded", user.name)
        assert user.ok("logs", job_id) == f"{user.name}\nthe data of {user.name}\n"
        assert user.sh("cat output; rm output") == f"{user.name}\n"


def test_a_jobs_progress_is_read_in_its_log_under_its_owners_account(server):
    steps = 'for n in $(seq 9999); do echo "step $n/9999"; sleep 0.1; done'
    job_id = server.alice.submit("--shell", "--", steps)

    until(lambda: server.alice.show(job_id)["left_s"])

    assert server.alice.show(job_id)["progress"]["total"] == 9999


SAVE_OR_GO_ON = """
if [ -e ckpt/who ]; then cat ckpt/who mine/x >result; exit; fi
mkdir ckpt; id -un >ckpt/who; echo '{"loss": 0.5}' >>$GPUBUS_METRICS; exit 1
"""


def use_every_kind_of_file(user):
    """Run a job with a data set, metrics and a checkpoint, resume it, and pass its output on."""
    assert user.push("mine", f"the set of {user.name}\n".encode()).returncode == 0
    first = user.submit("--data", "mine", "--checkpoint", "ckpt", "--shell", "--", SAVE_OR_GO_ON)
    assert user.wait(first)[0]["metrics"] == {"loss": 0.5}
    until(lambda: "B), copied" in user.ok("show", first))
    second = int(user.ok("rerun", first, "--resume"))

    said = user.ok("run", "--inputs", second, "--", "cat", "result")

    assert said == f"{user.name}\nthe set of {user.name}\n"
    return second


def test_each_user_has_data_sets_inputs_metrics_and_checkpoints_of_their_own(server):
    alices, _ = map(use_every_kind_of_file, (server.alice, server.bob))

    theft = server.bob.gpubus("submit", "--inputs", alices, "--", "cat", "result")

    assert theft.returncode and not theft.stdout and "alice" in theft.stderr


def test_another_users_job_reads_a_shared_set_and_not_a_private_one(server):
    alice, bob = server.alice, server.bob
    alice.push("open", b"for all\n", "--share")
    alice.push("closed", b"for alice\n")
    hers = alice.ok("run", "--data", "closed", "--", "realpath", "closed/x").strip()

    his = bob.ok("run", "--data", "open", "--", "realpath", "open/x").strip()
    assert bob.ok("run", "--data", "alice/open", "--", "cat", "open/x") == "for all\n"
    assert "denied" in bob.gpubus("run", "--data", "open", "--", "tee", "open/x").stderr
    refusal = bob.gpubus("submit", "--data", "alice/closed", "--", "true")
    assert refusal.returncode and not refusal.stdout and "closed" in refusal.stderr
    assert "denied" in bob.gpubus("run", "--", "cat", hers).stderr

    def prune_frees_his_copy():
        bob.ok("prune")
        return not server.machine.path(his).exists()

    until(prune_frees_his_copy)
    assert server.machine.path(hers).exists()


@pytest.mark.parametrize("files", ["--in-place", "--snapshot"])
def test_only_its_owner_reads_or_cancels_a_job(server, files):
    alice, bob, name = server.alice, server.bob, f"private{files}"
    job_id = started(alice, name, files)

    assert "not yours" in bob.refused("logs", job_id)
    if files == "--snapshot":
        assert "not yours" in bob.refused("fetch", job_id)
    assert "belongs to alice" in bob.refused("cancel", job_id)
    bob.gpubus("cancel", "--all")
    assert alice.show(job_id)["state"] == "running"
    alice.ok("cancel", job_id)

    assert alice.wait(job_id)[0]["state"] == "cancelled"
    assert server.machine.record(f"{name}.starts") == ["alice"]
    assert not server.machine.record(f"{name}.ends")


def test_no_file_gives_away_another_users_logs_or_outputs(server):
    alice, bob = server.alice, server.bob
    alice.wait(alice.submit("--snapshot", "--shell", "--", "echo a-secret-$((6 * 7)) | tee output"))

    found = server.machine.sh("grep -rl a-secret-42 /home /root/.local /var/lib /tmp || :").split()

    assert any(path.endswith("/output") for path in found)
    assert any("/stdout" in path for path in found)
    for path in found:
        assert "Permission denied" in bob.run("cat", path).stderr


@pytest.mark.parametrize("victims", ["runner", "host", "runner+host"])
def test_a_job_keeps_its_exit_code_and_log_when_services_are_killed(server, victims):
    alice, machine = server.alice, server.machine
    job_id = started(alice, victims, exit_code=7)
    pids = {"runner": runner_of(server, alice), "host": server.admin.pid_of("host")}

    machine.sh("kill -9 " + " ".join(str(pids[victim]) for victim in victims.split("+")))
    lines = len(machine.record(f"{victims}.said"))
    until(lambda: len(machine.record(f"{victims}.said")) > lines)
    machine.release(victims)
    (job,) = alice.wait(job_id)

    assert (job["exit_code"], job["attempts"], job["account"]) == (7, 1, "alice")
    assert machine.record(f"{victims}.starts") == ["alice"]
    assert alice.ok("logs", job_id).splitlines() == machine.record(f"{victims}.said")


def test_a_job_waits_for_its_owners_runner_and_holds_up_nobody(without_root):
    alice, bob = without_root.alice, without_root.bob
    alice.ok("down")

    job_id = alice.submit("--gpus", 4, "--", "id", "-un")
    until(lambda: "runner" in (alice.show(job_id)["reason"] or ""))
    assert bob.ok("run", "--", "id", "-un") == "bob\n"
    job = alice.show(job_id)
    assert job["state"] == "queued" and "gpubus up" in job["reason"]
    alice.ok("up")

    assert alice.wait(job_id)[0]["state"] == "succeeded"
    assert alice.ok("logs", job_id) == "alice\n"


def test_a_prune_that_is_sent_again_waits_for_a_slow_runner(without_root):
    alice, machine = without_root.alice, without_root.machine
    job_id = alice.submit("--snapshot", "--shell", "--", "echo kept > result")
    alice.wait(job_id)
    runner = alice.pid_of("runner")
    # The delay is the fault: the client sends its request again after each second of it.
    machine.sh(f"kill -STOP {runner}; (sleep 4; kill -CONT {runner}) >/dev/null 2>&1 &")

    assert job_id in alice.json("prune")["unfetched"]


def test_a_job_that_ends_while_its_runner_is_dead_keeps_its_exit_code(without_root):
    alice, machine = without_root.alice, without_root.machine
    job_id = started(alice, "unseen", exit_code=9)

    machine.sh(f"kill -9 {alice.pid_of('supervisor')} {alice.pid_of('runner')}")
    machine.release("unseen")
    until(lambda: machine.record("unseen.ends"))
    alice.ok("up")

    (job,) = alice.wait(job_id)
    assert (job["exit_code"], job["attempts"]) == (9, 1)


def test_a_root_host_gives_nobody_to_a_user_with_no_account_and_root_only_to_root(with_root):
    guest = with_root.machine.add_account("guest")
    guest.ok("join", with_root.admin.invite("--user", "guest"))

    assert guest.ok("run", "--snapshot", "--", "id", "-un") == "nobody\n"
    assert with_root.admin.ok("run", "--", "id", "-un") == "root\n"
    (job,) = guest.wait(guest.submit("--in-place", "--", "true"))  # Her home is closed to nobody.
    assert job["state"] == "failed" and "Permission denied" in job["reason"]


def test_a_root_host_serves_accounts_that_cannot_read_gpubus():
    with Site() as site:
        server, laptop = site.add_machine("server", 1, sealed=True), site.add_machine("laptop", 1)
        alice_there, alice = server.add_account("alice"), laptop.add_account("alice")
        server.root.ok("up", "--emulate-gpus", 2, "--listen", server.addresses[1])
        alice.ok("join", server.root.invite("--user", "alice", "--account", "alice"))
        laptop.root.ok("join", server.root.invite("--user", "visitor"))
        assert "Permission denied" in alice_there.run(server.python, "-V").stderr
        alice.write("input", "her data\n")

        assert alice.ok("run", "--shell", "--", WHO_AND_WHAT) == "alice\nher data\n"
        assert (alice.work / "output").read_text() == "alice\n"
        assert alice.ok("run", "--setup", "export A=é", "--", "printenv", "A") == "é\n"
        assert alice.ok("run", "--ranks", 2, "--", "id", "-un").count("alice") == 2
        assert alice.ok("run", "--warm", "--", "python3", "-c", "print(1)") == "1\n"
        assert alice.gpubus("run", "--", "no-such-program").returncode == 127
        assert alice.gpubus("run", "--time", "0.2s", "--", "sleep", 60).returncode == 124
        assert laptop.root.ok("run", "--", "id", "-un") == "nobody\n"  # Root, but not of here.

        use_every_kind_of_file(alice)

        job_id = alice.submit_recording("sealed", exit_code=7)
        until(lambda: server.record("sealed.said"))
        server.sh(f"kill -9 {server.root.pid_of('host')}")
        server.release("sealed")
        assert alice.wait(job_id)[0]["exit_code"] == 7
        alice.ok("prune")
        assert not server.service_logs()["server: runners.log"]


def test_a_job_under_its_owners_account_is_measured_warned_and_scored(server):
    line = "x=$(head -c 60000000 /dev/zero | tr '\\0' x); sleep 1; cat /proc/$$/oom_score_adj"
    job_id = server.alice.submit("--memory", "40M", "--shell", "--", line)
    server.alice.wait(job_id)
    job = server.alice.show(job_id)
    assert job["peak_memory_bytes"] > 50 * 2**20 and "over the 40 MiB" in job["warning"]
    assert int(server.alice.ok("logs", job_id)) >= 100
    job_id = server.alice.submit("--memory", "1M", "--", "true")
    server.alice.wait(job_id)
    assert server.alice.show(job_id)["warning"] is None  # Its keeper's size is not held against it.
