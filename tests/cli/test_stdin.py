"""`gpubus run --stdin`, on real clusters."""

import hashlib
import os
import signal
import subprocess
import threading

import pytest

from gpubus.api.forwarding.stdin_sender import WINDOW_BYTES
from support.waiting import until


def piped(cluster, *arguments):
    return cluster.spawn("run", "--stdin", *arguments, stdin=subprocess.PIPE, bufsize=0)


def last_job(cluster):
    return max(job["id"] for job in cluster.json("jobs", "--all"))


def test_a_job_reads_a_large_binary_file_and_then_its_end(shared):
    data = os.urandom(WINDOW_BYTES + 12345)
    (shared.work / "input").write_bytes(data)
    with open(shared.work / "input", "rb") as file:
        result = shared.ok("run", "--stdin", "--", "sha256sum", "/dev/stdin", stdin=file)
    assert result.stdout.split()[0].decode() == hashlib.sha256(data).hexdigest()
    assert result.stderr == ""
    assert "that input was not kept" in shared.gpubus("rerun", last_job(shared)).stderr


def test_a_confined_job_answers_each_line_of_a_terminal_until_ctrl_d(shared):
    ours, theirs = os.openpty()
    with shared.spawn(
        "run", "--stdin", "--env", "GPUBUS_CONFINE=1", "--", "cat", stdin=theirs
    ) as run:
        for line in (b"one\n", b"two\n"):
            os.write(ours, line)
            assert run.stdout.readline() == line
        os.write(ours, b"\x04")
        assert run.wait() == 0
    os.close(ours)
    os.close(theirs)


def test_a_job_may_end_without_reading_an_endless_input(shared):
    with open("/dev/zero", "rb") as zeros:
        assert shared.ok("run", "--stdin", "--", "head", "-c", "3", stdin=zeros).stdout == bytes(3)


@pytest.mark.system
def test_a_run_that_leaves_early_cancels_its_job_which_never_sees_an_end(shared):
    with piped(shared, "--grace", "0.2", "--shell", "--", "trap '' TERM; cat; echo the end") as run:
        run.stdin.write(b"a part\n")
        assert run.stdout.readline() == b"a part\n"
        run.send_signal(signal.SIGHUP)
        assert run.wait() == 128 + signal.SIGHUP
        assert b"is cancelled, since it would lack the rest of its input" in run.stderr.read()
    job = shared.wait(last_job(shared))
    assert (job["state"], job["stdin"]) == ("cancelled", True)
    assert shared.ok("logs", job["id"]).stdout == b"a part\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("submit --stdin", "only `gpubus run` takes --stdin"),
        ("run --stdin --array 1-2", "this is a sweep"),
        ("run --stdin --retries 1", "Give --retries 0"),
        ("run --stdin --preemptible", "Give --no-preemptible"),
    ],
)
@pytest.mark.system
def test_input_is_refused_where_it_could_not_arrive_exactly_once(blank, arguments, words):
    result = blank.gpubus(*arguments.split(), "--", "cat")
    assert result.returncode == 2 and words in result.stderr


@pytest.mark.system
def test_an_input_that_cannot_be_read_fails_the_run(shared):
    with open(shared.work / "only_for_writing", "wb") as file:
        result = shared.gpubus("run", "--stdin", "--shell", "--", "cat; echo the end", stdin=file)
    assert result.returncode != 0 and result.stdout == b""
    assert "its input cannot be read" in result.stderr


@pytest.mark.system
def test_a_warm_job_and_a_gangs_rank_0_get_the_input(shared):
    with piped(shared, "--warm", "--", "python", "-c", "print(input()[::-1])") as run:
        assert run.communicate(b"abc\n")[0] == b"cba\n"
    assert shared.show(last_job(shared))["start"] == "warm"
    with piped(shared, "--ranks", "2", "--shell", "--", "cat > rank$RANK") as run:
        run.communicate(b"abc")
    assert [(shared.work / f"rank{n}").read_bytes() for n in (0, 1)] == [b"abc", b""]


@pytest.mark.system
def test_a_warm_job_that_has_input_loses_none_of_its_unclosed_files(shared):
    code = "files = [open(f'out{n}', 'w') for n in range(40)]; [f.write('x') for f in files]"
    with piped(shared, "--warm", "--", "python", "-c", code) as run:
        run.communicate(b"")
    assert shared.show(last_job(shared))["start"] == "warm"
    assert [(shared.work / f"out{n}").read_text() for n in range(40)] == ["x"] * 40


@pytest.mark.system
def test_no_byte_is_lost_or_doubled_through_crashes_and_a_restart(cluster):
    sent = hashlib.sha256()
    sizes = []
    is_enough = threading.Event()

    def pour(pipe):
        with pipe:
            while not is_enough.is_set():
                sent.update(data := os.urandom(50_001))
                pipe.write(data)
                sizes.append(len(data))

    def until_more_has_arrived():
        before = sum(sizes)
        until(lambda: sum(sizes) > before + 2 * WINDOW_BYTES)

    with cluster.spawn("run", "--stdin", "--", "sha256sum", stdin=subprocess.PIPE) as run:
        threading.Thread(target=pour, args=(run.stdin,), daemon=True).start()
        for service in ("box", "bus10", "box"):
            until_more_has_arrived()
            cluster.crash(service)
        until_more_has_arrived()
        cluster.ok("restart")
        until_more_has_arrived()
        is_enough.set()
        assert run.stdout.read().split()[0].decode() == sent.hexdigest()
    assert run.returncode == 0
