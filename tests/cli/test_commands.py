import json
import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from gpubus.cli import main as cli
from gpubus.cli.job_output import TerminalFilter
from support.cluster import GPUBUS, held_until_released, in_terminal
from support.waiting import alive, until

HOSTILE = "\x1b[2J\x1b]0;x\x07[bold red]a[/]\r\n\x9b1A\u202e"


def test_each_command_has_a_file_and_a_line_under_one_heading(capsys):
    files = {path.stem for path in (Path(cli.__file__).parent / "commands").glob("[!_]*.py")}
    assert files == {name.replace("-", "_") for name in cli.COMMANDS}
    assert cli.main(["--help"]) == 0
    overview = capsys.readouterr().out
    assert all(overview.count(f"\n  {name:<12}") == 1 for name in cli.COMMANDS)
    assert all(f"\n{heading}:\n" in overview for heading in cli.GROUPS)


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_each_help_has_an_example_that_parses(name, capsys, monkeypatch):
    with pytest.raises(SystemExit):
        cli.main([name, "--help"])
    example = shlex.split(capsys.readouterr().out.partition("example:")[2])
    parse = cli.Parser.parse_args
    monkeypatch.setattr(cli.Parser, "parse_args", lambda *a: parse(*a) and exit(0))
    with pytest.raises(SystemExit, match="0"):
        cli.main(example[1:])
    assert example[:2] == ["gpubus", name]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("sumbit", "Did you mean 'submit'"),
        ("run", "no command"),
        ("run --gpus two -- true", "not a whole number"),
        ("run --gpu 2 -- true", "unrecognized"),
        ("run --time 1:30 -- true", "01:30:00"),
        ("run --shell -- echo hello", "in quotes"),
        ("run --env NOT_SET_ANYWHERE -- true", "not set here"),
        ("run --env-file missing.env -- true", "cannot read missing.env"),
        ("run --env-file /dev/zero -- true", "limit of 1 MiB"),
        ("run --env A=1 B=2 -- true", "its own --env"),
        ("cancel", "no job was named"),
        ("cancel 7 --all", "not both"),
        ("wait 9-3", "not a job id or a range"),
        ("show 99999999999999999999", "not a whole number"),
        ("up --emulate-gpus lots", "4x24G"),
        ("down --drain --cancel", "not allowed with"),
        ("serve client", "--scenario"),
    ],
)
def test_bad_usage_exits_2_and_starts_nothing(blank, line, words):
    result = blank.gpubus(*line.split())
    assert (result.returncode, result.stdout) == (2, b"")
    assert result.stderr.startswith("error: ") and words in result.stderr
    assert not blank.home.settings.exists()


def test_submit_prints_the_id_alone_and_the_reports_have_their_fields(shared):
    (shared.work / "train.py").write_text("")
    result = shared.ok("submit", "python", "train.py", "--gpus", "9")
    assert re.fullmatch(rb"\d+\n", result.stdout) and result.stderr == ""
    job = shared.wait(int(result.stdout))
    assert job == shared.show(job["id"]) == shared.json("jobs", "--all")[-1]
    assert (job["name"], job["argv"]) == ("train", ["python", "train.py", "--gpus", "9"])
    assert (job["state"], job["exit_code"], job["reason"]) == ("succeeded", 0, None)
    assert job["placement"] == [{"host": "box", "vlan": 10, "gpus": [0]}]
    instants = [job[f"{event}_at"] for event in ("submitted", "granted", "started", "finished")]
    assert instants == sorted(instants) and shared.json("jobs") == []

    running = shared.blocker("job", "--gpus", 2)
    (host,) = shared.json("hosts")
    assert [host[key] for key in ("name", "state", "slots", "free_slots")] == ["box", "up", 4, 2]
    assert [gpu["jobs"] for gpu in host["gpus"]] == [[running], [running], [], []]


def test_env_flags_override_the_file_which_overrides_the_shell(shared):
    (shared.work / "vars").write_text("A=file\nB=file\nC=file\n")
    flags = ("--env", "A=flag", "--env-file", "vars", "--env", "C")
    env = dict.fromkeys("ABCD", "shell")
    result = shared.ok("run", *flags, "--shell", "--", "echo $A $B $C $D", env=env)
    assert result.stdout == b"flag file shell shell\n"


@pytest.mark.parametrize("command", ["show", "logs", "wait", "cancel", "rerun"])
def test_an_unknown_id_is_named(shared, command):
    result = shared.gpubus(command, 999_999)
    assert result.returncode == 2 and "there is no job 999999" in result.stderr


def test_wait_exits_by_what_became_of_the_jobs(cluster):
    assert cluster.gpubus("wait", "--all").returncode == 0
    good, bad, slow = (
        cluster.shell("true", "--name", "a"),
        cluster.shell("false"),
        cluster.blocker("x"),
    )
    codes = {
        (good,): 0,
        ("--name", "a"): 0,
        (f"{good}-{bad}",): 1,
        ("--name", "nobody"): 2,
        (good, 99): 2,
        (slow, "--timeout", 0): 124,
        ("--all", "--timeout", "0.1s"): 124,
    }
    assert {key: cluster.gpubus("wait", *key).returncode for key in codes} == codes
    cluster.release("x")
    assert "2 succeeded, 1 failed" in cluster.gpubus("wait", "--all").stderr


def test_cancel_by_name_starts_none_of_the_queued_ones(shared, client):
    jobs = client.submit_many([["sleep", "600"]] * 50, name="sweep")
    other = client.submit(["true"], name="other")
    assert "cancelled 50 jobs" in shared.ok("cancel", "--name", "sweep").stderr
    results = client.wait(jobs)
    assert {result.state for result in results} == {"cancelled"}
    assert (sum(result.attempts for result in results), other.wait().state) == (4, "succeeded")
    assert "nothing to cancel" in shared.ok("cancel", jobs[0].id).stderr


def test_rerun_repeats_the_command_folder_and_environment(shared):
    good = shared.shell("true")
    bad = shared.shell("echo $X >> tries; test -e fixed", "--env", "X=kept", "--name", "flaky")
    shared.gpubus("wait", good, bad)
    (shared.work / "fixed").touch()
    again = int(shared.ok("rerun", f"{good}-{bad}", "--failed", cwd="/").stdout)
    assert (shared.wait(again)["state"], shared.show(again)["name"]) == ("succeeded", "flaky")
    assert (shared.work / "tries").read_text() == "kept\nkept\n"
    refusal = shared.gpubus("rerun", good, shared.blocker("job"))
    assert (refusal.returncode, refusal.stdout) == (1, b"")


def test_logs_follow_waits_for_a_queued_job_and_ends_with_it(shared):
    shared.blocker("all", "--gpus", 4)
    job_id = shared.shell(f"seq 3; {held_until_released('job')}; echo 4")
    assert (shared.ok("logs", job_id).stdout) == b""
    with shared.spawn("logs", str(job_id), "--follow") as follow:
        assert b"is queued: waiting for 1 GPU" in follow.stderr.readline()
        shared.release("all")
        assert follow.stdout.read(6) == b"1\n2\n3\n"
        assert shared.ok("logs", job_id, "--tail", 1, "--attempt", 1).stdout == b"3\n"
        with shared.spawn("logs", str(job_id), "-f", "--tail", "1") as tail:
            assert tail.stdout.readline() == b"3\n"
            shared.release("job")
            assert tail.stdout.read() == follow.stdout.read() == b"4\n"
    assert follow.returncode == 0
    assert shared.gpubus("logs", job_id, "--attempt", 2).returncode == 2


def test_ctrl_c_cancels_a_run_and_shows_its_last_words(shared):
    line = f"trap 'echo saved; exit' TERM; {held_until_released('job')}"
    with shared.spawn("run", "--shell", "--", line) as run:
        pid = int(shared.until_file("job.started"))
        run.send_signal(signal.SIGINT)
        assert run.stdout.read() == b"saved\n"
    assert (run.returncode, alive(pid)) == (130, False)
    assert shared.json("jobs", "--all")[-1]["state"] == "cancelled"


def test_ctrl_c_takes_a_waiting_run_off_the_queue(shared):
    shared.blocker("all", "--gpus", 4)
    with shared.spawn("run", "--", "true") as run:
        assert b"is queued" in run.stderr.readline()
        run.send_signal(signal.SIGINT)
    assert (run.returncode, len(shared.json("jobs"))) == (130, 1)


@pytest.mark.parametrize("how", ["SIGHUP", "SIGTERM", "SIGKILL", "a closed pipe"])
def test_anything_else_detaches_from_a_run(shared, how):
    with shared.spawn("run", "--shell", "--", "until [ -e go ]; do echo; sleep 0.02; done") as run:
        run.stdout.readline()
        run.send_signal(signal.Signals[how]) if how.startswith("SIG") else run.stdout.close()
        assert b"detached from job" in run.stderr.read() or how == "SIGKILL"
    (job,) = until(lambda: shared.json("jobs"))
    (shared.work / "go").touch()
    assert shared.wait(job["id"])["state"] == "succeeded"


def test_a_name_cannot_move_the_cursor_or_add_markup(shared):
    job_id = shared.submit("--name", HOSTILE, "--", HOSTILE)
    assert shared.wait(job_id)["name"] == HOSTILE
    for command in (["jobs", "--all"], ["show", str(job_id)], ["wait", str(job_id)]):
        shown = in_terminal(shared, *command, env={"NO_COLOR": "1"}).decode()
        assert "\\x1b[2J" in shown and ("[bold red]" in shown or command[0] == "jobs")
        assert all(line.isprintable() for line in shown.split("\r\n"))
    assert b"\x1b[31mfailed" in in_terminal(shared, "jobs", "--all", env={"NO_COLOR": ""})
    assert b"\x1b" not in shared.ok("jobs", "--all").stdout


def test_a_name_that_is_not_utf_8_is_spelled_out_and_still_selects(shared):
    shared.submit("--name", b"caf\xe9", "--", "true")
    assert (
        json.loads(shared.ok("wait", "--name", b"caf\xe9", "--json").stdout)[0]["name"]
        == r"caf\xe9"
    )


def test_output_on_a_terminal_keeps_colours_and_progress_bars_and_nothing_else(shared):
    shown = in_terminal(shared, "run", "--", "printf", r"\033[31mred\r\033[K\033]52;c;x\007\033[2J")
    assert shown == b"\x1b[31mred\r\x1b[K" + rb"\x1b]52;c;x\x07\x1b[2J" + b"\x1b[0m"


def test_the_terminal_filter_does_not_care_where_chunks_end():
    data = "\x1b[1;32mé\x1b]0;t\x07\x1b[".encode()
    whole, piecewise = TerminalFilter(), TerminalFilter()
    pieces = b"".join(piecewise.feed(bytes([byte])) for byte in data)
    assert pieces + piecewise.feed(b"", last=True) == whole.feed(data, last=True)


def test_harmless_terminal_codes_leave_no_junk():
    assert TerminalFilter().feed(b"\x1b[?25lbar\x1b[?25h\x1b(B\x1b[m\x0f") == b"bar\x1b[m"


def test_ctrl_c_on_a_terminal_stops_a_shell_loop(shared):
    run = shlex.join([*GPUBUS, "run", "--shell", "--", held_until_released("job")])
    ours, theirs = os.openpty()
    loop = ["bash", "-c", f"for n in 1 2; do {run}; touch went-on job.go; done"]
    with subprocess.Popen(loop, env=shared.env, stderr=theirs, process_group=0) as shell:
        shared.until_file("job.started")
        os.killpg(shell.pid, signal.SIGINT)
    os.close(ours), os.close(theirs)
    assert not (shared.work / "went-on").exists() and shared.json("jobs") == []


def test_env_files_add_up(shared):
    (shared.work / "a").write_text("A=1\nB=1"), (shared.work / "b").write_text("B=2")
    flags = ("--env-file", "a", "--env-file", "b")
    assert shared.ok("run", *flags, "--", "printenv", "A", "B").stdout == b"1\n2\n"


def test_rerunning_a_names_failures_does_not_multiply_them(shared):
    shared.shell("false", "--name", "doomed")
    for _ in range(3):
        shared.gpubus("wait", "--name", "doomed")
        assert len(shared.ok("rerun", "--name", "doomed", "--failed").stdout.split()) == 1


def test_a_closed_stdout_is_no_fault(shared):
    assert shared.gpubus("run", "--", "echo", preexec_fn=lambda: os.close(1)).returncode == 0


def test_a_long_name_keeps_its_end_on_a_terminal_and_is_whole_in_a_pipe(shared):
    name = "resnet50-imagenet-lr0.1-wd1e-4-bs256-warmup5-cosine-seed3"
    shared.submit("--name", name, "--gpus", 9, "--wait-for-host", "--", "true")
    lines = in_terminal(shared, "jobs", env={"NO_COLOR": "1"}).decode().splitlines()
    assert max(map(len, lines)) <= 80 and "seed3" in lines[1]
    assert name.encode() in shared.ok("jobs").stdout
