"""`gpubus shell`, on a real terminal."""

import hashlib
import re
import signal
import sys
from contextlib import closing

import pytest

from gpubus.api.connection.blocking import Session
from gpubus.api.connection.locate import find_cluster
from gpubus.bus.calls import call
from gpubus.messages.calls import ReadResult, Relay, Relayed
from gpubus.model.errors import GpubusError
from support.terminal import Terminal
from support.waiting import until


def test_it_is_a_terminal_on_a_gpu_that_outlives_its_hosts_daemon(cluster):
    with Terminal(cluster, "shell", "--gpus", 2) as shell:
        shell.shows("job 1 is on box, GPU 0,1", "ready>")
        shell.type('echo "on $GPUBUS_GPUS in $PWD"; stty size; secret=hunter2\r')
        shell.shows(f"on 0,1 in {cluster.work}", "30 120")
        shell.type("sh -c 'echo sleep$((1+1)); exec sleep 600'\r")
        shell.shows("sleep2")
        shell.type("\x03")
        shell.resize(20, 90)
        cluster.crash("box")
        shell.type("stty size; seq 30000 | tail -n 29000\r")
        shell.shows("29999\n30000")
        assert b"20 90" in shell.raw and shell.raw.count(b"\r\n") > 29000
        shell.type("echo last$((1+1)); exit 7\r")
        assert shell.exit_code() == 7 and "last2" in shell.text()
    kept = (path.read_bytes() for path in cluster.home.state.rglob("*") if path.is_file())
    assert not any(b"hunter2" in data for data in kept)


def test_a_long_paste_arrives_whole_on_another_machine(laptop):
    paste = "".join(f"{n:07}," for n in range(25_000))
    line = f"stty raw -echo; echo go; head -c {len(paste)} | md5sum"
    with Terminal(laptop, "shell", "--", "sh", "-c", line) as shell:
        shell.shows("is on box", "go")
        shell.type(paste)
        assert shell.exit_code() == 0
        shell.shows(hashlib.md5(paste.encode()).hexdigest())


def test_leaving_gives_the_gpu_back_if_it_still_waits_or_is_not_to_be_kept(shared):
    shared.blocker("all", "--gpus", "4")
    with Terminal(shared, "shell") as waiting:
        waiting.shows("waiting for 1 GPU")
        waiting.type("\x03")
        assert waiting.exit_code() in (130, -signal.SIGINT) and "is cancelled" in waiting.text()
    shared.release("all")
    with Terminal(shared, "shell", "--grace", "1h", "--keep-for", 0) as running:
        running.shows("ready>")
        running.process.send_signal(signal.SIGHUP)
        assert running.exit_code() == 129
    until(lambda: not shared.json("jobs"))


def test_a_kill_cancels_its_job_but_that_of_attach_does_not(shared):
    with Terminal(shared, "shell", "--grace", "1h") as shell:
        job_id = job_of(shell)
        shell.process.terminate()
        assert shell.exit_code() == 143 and "is cancelled" in shell.text()
    assert shared.wait(job_id)["state"] == "cancelled"
    with Terminal(shared, "shell") as shell:
        job_id = job_of(shell)
        shell.type("\x1d")
        assert shell.exit_code() == 0
    with Terminal(shared, "attach", job_id) as shell:
        shell.shows("ready>")
        shell.process.terminate()
        assert shell.exit_code() == 143 and "detached" in shell.text()
    assert shared.json("show", job_id)["state"] == "running"


def test_it_says_why_it_ended_or_cannot_start(shared):
    for arguments, code, said in [
        (("--time", "1s"), 124, "time limit"),
        (("--", "nonesuch"), 127, "cannot run nonesuch"),
        (("--setup", "echo no conda >&2; false"), 1, "no conda"),
        (("--array", "1-2"), 2, "unrecognized arguments"),
        (("--port", "6006"), 2, "unrecognized arguments: --port"),
        (("--job", 1, "--gpus", 0), 2, "--gpus is for a new job"),
    ]:
        with Terminal(shared, "shell", *arguments) as shell:
            assert shell.exit_code() == code and said in shell.text()
    assert "needs a terminal" in shared.gpubus("shell").stderr


def test_not_even_the_admin_may_type_in_anothers_shell(laptop):
    with closing(Session(find_cluster(laptop.lab.head.home, start=False))) as admin:
        for request in (
            Relay(job_id=1, user="ann", number=1, data=b"k"),
            ReadResult(job_id=1, user="ann", number=1, offset=0),
        ):
            with pytest.raises(GpubusError, match="only its owner"):
                admin.run(call(admin.core, "box", request, Relayed))


def test_it_can_be_left_while_its_host_does_not_answer(cluster):
    with Terminal(cluster, "shell") as shell:
        shell.shows("ready>")
        with cluster.paused("box"):
            shell.shows("no answer from its host")
            shell.type("\x03")
            assert shell.exit_code() in (130, -signal.SIGINT)
    with Terminal(cluster, "attach", 1) as shell:
        shell.shows("ready>")
        shell.type("exit\r")
        assert shell.exit_code() == 0


def job_of(shell):
    return int(re.search(r"job (\d+) is on", shell.shows("is on", "ready>"))[1])


def test_it_outlives_its_key_a_hang_up_and_a_kill_and_a_new_terminal_takes_over(shared):
    with Terminal(shared, "shell") as shell:
        job_id = job_of(shell)
        shell.type("kept=1; (until [ -e go ]; do sleep 0.02; done; seq 200000; : >done) &\r\x1d")
        assert shell.exit_code() == 0
        shell.shows("kept for 1d", f"gpubus attach {job_id}")
    (shared.work / "go").touch()
    until((shared.work / "done").exists)  # With no terminal, its output is not held up.
    for number in (signal.SIGHUP, signal.SIGKILL):
        with Terminal(shared, "attach", job_id) as shell:
            shell.shows("199999\n200000")
            shell.type("kept=$((kept+1)); echo now$kept\r")
            shell.shows("now2" if number == signal.SIGHUP else "now3")
            shell.process.send_signal(number)
            shell.process.wait()
    with Terminal(shared, "attach", job_id) as first:
        first.shows("now3")
        with Terminal(shared, "attach", job_id, rows=20, columns=100) as second:
            assert first.exit_code() == 1 and "another terminal has attached" in first.text()
            second.type("stty size; exit $kept\r")
            assert second.exit_code() == 3 and "20 100" in second.text()
    assert shared.json("show", job_id)["exit_code"] == 3


FULL_SCREEN = """
import curses, os
def main(screen):
    screen.addstr(0, 0, "the title")
    for count in range(30_000):  # Enough to push the title out of the replay.
        screen.addstr(5, 0, f"count {count}")
        screen.refresh()
    os.write(1, b"\\x1b[c")
    while (key := screen.getch()) != ord("q"):
        screen.addstr(7, 0, f"key {key}" if key != curses.KEY_RESIZE else "")
curses.wrapper(main)
"""


def test_a_full_screen_program_is_redrawn_and_each_terminal_gets_the_right_modes(shared):
    job_id = shared.submit("--env", "COLUMNS=80", "--env", "LINES=24", "--", "sleep", 600)
    with Terminal(
        shared, "shell", "--job", job_id, "--", sys.executable, "-c", FULL_SCREEN
    ) as shell:
        until(lambda: shell.drain().endswith(b"\x1b[c"))
        shell.type("\x1d")
        until(lambda: b"detached" in shell.drain())
        assert b"\x1b[?1049l" in shell.raw
    with Terminal(shared, "attach", job_id) as shell:
        shell.shows("the title", "count 29999")
        assert b"\x1b[?1049h" in shell.raw and b"\x1b[c" not in shell.raw
        shell.type("q")
        assert shell.exit_code() == 0
    assert shared.json("show", job_id)["state"] == "running"


def test_shells_in_a_job_have_numbers_and_end_with_it(shared):
    job_id = shared.submit("--grace", "1h", "--", "sleep", 600)
    with Terminal(shared, "attach", job_id) as none:
        assert none.exit_code() == 1
        none.shows("has no shell", f"shell --job {job_id}", f"logs {job_id} --follow")
    for name in ("one", "two"):
        with Terminal(shared, "shell", "--job", job_id) as shell:
            shell.shows("leaves the job running")
            shell.type(f"name={name}\r\x1d")
            assert shell.exit_code() == 0
    with (
        Terminal(shared, "attach", job_id) as last,
        Terminal(shared, "attach", job_id, "--shell", 1) as first,
    ):
        for shell, name in ((last, "two"), (first, "one")):
            shell.shows("It also has")
            shell.type("echo $name of $GPUBUS_JOB_ID\r")
            shell.shows(f"{name} of {job_id}")
        shared.ok("cancel", job_id)
        assert first.exit_code() == 129 and "has ended, and so has this shell" in first.text()
    assert shared.wait(job_id)["state"] == "cancelled"


def test_a_shell_that_nobody_takes_up_gives_its_gpu_back(shared):
    with Terminal(shared, "shell", "--keep-for", "0.1s") as shell:
        job_id = job_of(shell)
        shell.type("\x1d")
        assert shell.exit_code() == 0
    assert "nobody attached to it in time" in shared.wait(job_id)["reason"]
