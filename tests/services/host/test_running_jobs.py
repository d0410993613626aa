"""Real jobs under real keepers: the faults that other schedulers' users have met."""

import os
import shutil
import signal
import sys
import time

import pytest

from gpubus.services.host.keeper import processes
from support.cluster import held_until_released, peak_memory_bytes
from support.waiting import alive, until

HIDING_CHILD = """
import os, signal, time
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print(os.getpid(), file=open("ready", "w"), flush=True)
        os.execve("/bin/sleep", ["sleep", "600"], {})
    os._exit(0)
time.sleep(600)
"""
WORKER = "import os, time; print(os.getpid(), file=open('ready', 'a'), flush=True); time.sleep(600)"
COMMANDS = {
    "nested shells": ["sh", "-c", "sh -c 'echo $$ > ready; sleep 600; :'; :"],
    "torchrun": [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *(sys.executable, "-c", WORKER),
    ],
    "a detached child that ignores SIGTERM": [sys.executable, "-c", HIDING_CHILD],
}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_cancel_leaves_nothing_alive_when_the_gpu_is_next_used(shared, client, command):
    job = client.submit(COMMANDS[command], gpus=4, grace=0.5)
    shared.until_file("ready")
    pids = [
        each.pid for each in processes.descendants([shared.keeper_of(job.id)], processes.table())
    ]
    assert len(pids) >= 2
    successor = client.submit(" && ".join(f"test ! -e /proc/{pid}" for pid in pids), shell=True)

    job.cancel()

    result = job.wait()
    assert not any(map(alive, pids))
    assert result.state == "cancelled" and result.exit_code != 0
    assert successor.wait().state == "succeeded"


@pytest.mark.parametrize(("last_words", "code"), [("exit 0", 0), ("kill -9 $$", 137)])
def test_workers_that_hold_stdout_end_with_the_main_process(shared, client, last_words, code):
    line = f"trap '' TERM; sleep 600 & echo $!; setsid sleep 600 & echo $!; {last_words}"
    job = client.submit(line, shell=True, grace=600)
    assert job.wait(timeout=30).exit_code == code
    assert [alive(int(pid)) for pid in job.logs().split()] == [False, False]


@pytest.mark.system
def test_a_slow_sigterm_handler_completes_within_its_grace(shared, client):
    handler = "import signal, sys, time\ndef save(*_):\n time.sleep(40); print('saved'); sys.exit()"
    script = f"{handler}\nsignal.signal(15, save); print(file=open('ready', 'w')); time.sleep(600)"
    # Inside a shell, which dies at once: the handler must still get its time.
    job = client.submit(["sh", "-c", '"$0" -c "$1"; :', sys.executable, script], grace=60)
    shared.until_file("ready")
    job.cancel()
    assert job.show().reason.startswith("stopping")
    assert (job.wait().state, job.logs()) == ("cancelled", b"saved\n")


@pytest.mark.parametrize(
    "arguments",
    [[], [b"", b"a b", b"'\"", b"$HOME", b"*", b"--", b"--gpus", b"\n\xff\xfe", "é".encode()]],
    ids=["none", "awkward"],
)
def test_arguments_arrive_exactly(shared, arguments):
    echo = "import os, sys; print([os.fsencode(a) for a in sys.argv[1:]])"
    result = shared.ok("run", "--", "python", "-c", echo, *arguments)
    assert result.stdout.decode() == f"{arguments}\n"
    assert list(map(os.fsencode, shared.json("jobs", "--all")[-1]["argv"][3:])) == arguments


def test_output_arrives_exactly_on_both_streams(shared):
    data = bytes(range(256)) * 20_000 + b"\x1b]0;title\x07no newline"
    (shared.work / "data").write_bytes(data)
    with shared.spawn("run", "--shell", "--", "cat data; cat data > /dev/stderr") as run:
        assert run.communicate() == (data, data)
    job_id = shared.json("jobs", "--all")[-1]["id"]
    assert shared.ok("logs", job_id).stdout == shared.ok("logs", job_id, "--stderr").stdout == data


def test_a_job_has_its_submitters_environment_and_none_of_the_daemons(shared):
    output = shared.ok("run", "--", "env", "-0", env={"MINE": "a\nb"}).stdout
    seen = dict(entry.split(b"=", 1) for entry in output.split(b"\0") if entry)
    added = {key.decode() for key in seen} - shared.env.keys() - {"MINE", "LC_CTYPE"}
    assert seen[b"MINE"] == b"a\nb"
    assert {key for key in added if not key.startswith("GPUBUS_")} <= {
        *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "PYTHONUNBUFFERED"),
        *(f"{library}_NUM_THREADS" for library in ("OMP", "MKL", "OPENBLAS", "NUMEXPR")),
    }
    ours = (b"CUDA_VISIBLE_DEVICES", b"GPUBUS_GPUS", b"GPUBUS_HOST", b"GPUBUS_ATTEMPT")
    assert [seen[key] for key in ours] == [b"", b"0", b"box", b"1"]


def test_a_job_starts_clean_under_a_daemon_that_did_not(blank):
    def unclean():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGQUIT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])

    blank.ok("up", "--emulate-gpus", 1, preexec_fn=unclean)
    status = blank.ok(
        "run", "--", "grep", "-E", "Umask|SigBlk|SigIgn", "/proc/self/status", umask=0o27
    )
    umask, blocked, ignored = (int(word, 16) for word in status.stdout.split()[1::2])
    # The C library keeps a few signals to itself, and make leaves one of those ignored.
    usable = sum(1 << number - 1 for number in signal.valid_signals())
    assert (umask, blocked, ignored & usable) == (0x27, 0, 0)
    assert blank.ok("run", "--", "ls", "/proc/self/fd").stdout.split() == [b"0", b"1", b"2", b"3"]
    assert blank.ok("run", "--shell", "--", "cat; pwd").stdout == bytes(blank.work) + b"\n"


def test_carriage_returns_with_no_newline_are_followed_live(shared):
    updates = b"".join(b"\rstep %d" % step for step in range(100_000))
    script = "for step in range(100_000): print(f'\\rstep {step}', end='')"
    line = f'python -c "{script}"; {held_until_released("job")}'
    with shared.spawn("run", "--shell", "--", line) as run:
        assert run.stdout.read(len(updates)) == updates  # While the job still runs.
        assert peak_memory_bytes(run.pid) < 100 * 2**20
        shared.release("job")
    assert run.returncode == 0


@pytest.mark.system
def test_two_gigabytes_of_output_leave_memory_flat_and_the_cut_marked(cluster):
    cluster.ok("run", "--", "echo")
    before = {name: peak_memory_bytes(cluster.pid(name)) for name in ("box", "bus10", "scheduler")}
    flood = (
        f"echo first; yes {'x' * 999} | head -c 2000000000; echo last; {held_until_released('job')}"
    )
    job_id = cluster.shell(flood)
    cluster.until_file("job.started")
    assert peak_memory_bytes(cluster.keeper_of(job_id)) < 40 * 2**20
    cluster.release("job")
    cluster.wait(job_id)

    assert cluster.ok("logs", job_id, "--tail", 2).stdout == b"x" * 999 + b"\nlast\n"
    whole = cluster.ok("logs", job_id).stdout
    assert whole.startswith(b"first\n") and len(whole) < 257 * 2**20
    assert whole.count(b"\n[gpubus: 1.6 GiB of output was cut here]\n") == 1
    for name, peak_bytes in before.items():
        assert peak_memory_bytes(cluster.pid(name)) - peak_bytes < 20 * 2**20
    for log in cluster.home.hosts.rglob("stdout.*"):
        log.unlink()


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["--shell", "--", "exit 7"], 7, "exited with code 7"),
        (["--shell", "--", "ulimit -c 0; kill -SEGV $$"], 139, "killed by SIGSEGV"),
        (["--", "no-such-program"], 127, "command not found: no-such-program"),
        (["--", "echo hello"], 127, "needs --shell"),
        (["--", "/etc/passwd"], 126, "Permission denied"),
        (["--time", "0.2", "--", "sleep", "600"], 124, "time limit of 200ms"),
        (["--time", "1", "--shell", "--", "trap 'exit 0' TERM; sleep 600"], 124, "time limit"),
    ],
)
def test_run_exits_with_the_jobs_code_and_show_says_why(shared, arguments, code, words):
    assert shared.gpubus("run", *arguments).returncode == code
    job = shared.json("jobs", "--all")[-1]
    assert (job["state"], job["exit_code"]) == ("failed", code)
    assert words in shared.ok("show", job["id"]).stdout.decode()


def test_a_cancelled_job_never_reports_zero(shared):
    line = f"trap 'exit 0' TERM; {held_until_released('job')}"
    with shared.spawn("run", "--shell", "--", line) as run:
        shared.until_file("job.started")
        shared.ok("cancel", "--all")
        run.communicate()  # The shell may yet print "Terminated", which needs a reader.
    assert run.returncode == shared.json("jobs", "--all")[-1]["exit_code"] == 143


def test_more_gpus_than_any_host_has_is_refused_at_submit(shared):
    before = shared.json("jobs", "--all")
    result = shared.gpubus("submit", "--gpus", 6, "--", "true")
    assert (result.returncode, result.stdout) == (2, b"")
    assert "The largest has 4 GPUs (box)" in result.stderr
    assert shared.json("jobs", "--all") == before
    waiting = shared.submit("--gpus", 6, "--wait-for-host", "--", "true")
    assert shared.show(waiting)["reason"] == "waiting for a host with 6 GPUs"


def test_a_job_with_no_gpu_passes_a_full_queue(shared):
    shared.blocker("all", "--gpus", 4)
    queued = shared.submit("--", "true")
    assert shared.ok("run", "--gpus", 0, "--shell", "--", "echo [$GPUBUS_GPUS]").stdout == b"[]\n"
    assert shared.show(queued)["state"] == "queued"


def test_a_working_directory_that_went_away_fails_the_job_clearly(shared):
    shared.blocker("all", "--gpus", 4)
    (shared.work / "gone").mkdir()
    job_id = shared.submit("--", "true", cwd=shared.work / "gone")
    (shared.work / "gone").rmdir()
    shared.release("all")
    assert "cannot enter" in shared.wait(job_id)["reason"]


def test_forty_jobs_on_four_slots_never_share_a_gpu_and_no_slot_idles(shared, client):
    def held(number):
        hold = held_until_released(number)
        return f"mkdir gpu$GPUBUS_GPUS && {{ {hold}; }} && rmdir gpu$GPUBUS_GPUS"

    jobs = client.submit_many(map(held, range(40)), shell=True)
    for number, job in enumerate(jobs):
        window = jobs[number : number + 4]
        # The commit that ends one job grants its slot, so there is no moment to catch it free.
        assert [each.show().state for each in window] == ["running"] * len(window)
        until((shared.work / f"{number}.started").exists)
        shared.release(number)
        assert job.wait().state == "succeeded"
    results = client.wait(jobs)
    assert {result.placement[0]["gpus"][0] for result in results} == {0, 1, 2, 3}
    assert all(result.submitted_at <= result.started_at <= time.time() for result in results)


def test_a_cancel_needs_nothing_on_disk(cluster):
    job_id = cluster.blocker("job")
    shutil.rmtree(cluster.home.hosts / "box" / "jobs")
    cluster.ok("cancel", job_id)
    assert cluster.wait(job_id)["state"] == "cancelled"


@pytest.mark.parametrize(("program", "words"), [("./job.sh", "Windows"), ("job.sh", "./ before")])
def test_a_script_that_exists_and_is_not_found_gets_a_hint(shared, program, words):
    (shared.work / "job.sh").write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    (shared.work / "job.sh").chmod(0o755)
    assert words in shared.gpubus("run", "--", program).stderr
