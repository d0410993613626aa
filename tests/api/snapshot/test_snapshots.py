import os
import re
import subprocess

import pytest

import gpubus
from support.cluster import in_terminal

LISTING = "find . -mindepth 1 -printf '%y %m %p %l %s %T@\\0' | grep -zv '^[dl]' | sort -z; "
LISTING += "find . -mindepth 1 ! -type f -printf '%y %m %p %l\\0' | sort -z"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def seen(laptop, *options):
    result = laptop.ok("run", *options, "--", "find", ".", "-type", "f")
    return {line[2:] for line in result.stdout.decode().split()}, result.stderr


def sent_bytes(result):
    size = re.search(r"sent ([\d.]+) (B|KiB|MiB)", result.stderr)
    return float(size[1]) * {"B": 1, "KiB": 2**10, "MiB": 2**20}[size[2]] if size else 0


def test_the_job_sees_the_tree_as_it_was_with_odd_names_modes_and_links(laptop):
    names = ["a b", "-x", "new\nline", "é*?[", "back\\slash", os.fsdecode(b"\xff"), "x" * 255, ".h"]
    write(
        laptop.work, dict.fromkeys(names, "text") | {"empty": "", "locked/in": "1", "run.sh": "x"}
    )
    (laptop.work / "large").write_bytes(os.urandom(700_000))
    (laptop.work / "hollow").mkdir()
    for link, target in {"loop": "loop", "dangling": "no", "data": "/usr", "up": ".."}.items():
        (laptop.work / link).symlink_to(target)
    for name, mode in {"run.sh": 0o751, "a b": 0o400, "locked": 0o555}.items():
        (laptop.work / name).chmod(mode)
    line = f"export LC_ALL=C; {LISTING}; cksum large"

    result = laptop.ok("run", "--shell", "--", line)

    assert result.stdout == subprocess.check_output(line, shell=True, cwd=laptop.work)
    assert "sent as links, not what they point to: data, up" in result.stderr
    assert "fetched" not in result.stderr


def test_what_git_ignores_is_left_out_and_named_and_include_brings_it(laptop):
    files = ["train.py", "tracked.log", "x.log", "data/a.csv", "data/deep/b.csv", "data/c.bin"]
    write(laptop.work, dict.fromkeys([*files, "env/pyvenv.cfg", "env/lib/d.csv"], "1"))
    write(laptop.work, {".gitignore": "*.log\ndata/\n"})
    for command in (["init", "-q"], ["add", "-f", "tracked.log"]):
        subprocess.run(["git", *command], check=True)
    kept = {".gitignore", "train.py", "tracked.log"}

    found, said = seen(laptop)
    assert found == kept and "left out: data/, env/, x.log" in said
    assert seen(laptop, "--include", "*.csv")[0] == kept | {"data/a.csv", "data/deep/b.csv"}
    assert seen(laptop, "--include", "./data/deep")[0] == kept | {"data/deep/b.csv"}
    write(laptop.work, {".gpubusignore": "!data/deep/*.csv\n.gpubusignore"})
    assert seen(laptop)[0] == kept | {"data/deep/b.csv"}
    assert "matches nothing" in laptop.gpubus("run", "--include", "dtaa", "--", "true").stderr


def test_ignore_files_hold_with_no_git_and_as_windows_saves_them(laptop):
    write(laptop.work, dict.fromkeys(["a.py", "b.tmp", "keep.tmp", "sub/c.py", "sub/d.txt"], "1"))
    (laptop.work / ".gitignore").write_text("*.tmp\n")
    (laptop.work / ".gpubusignore").write_bytes(b"\xef\xbb\xbf!keep.tmp\r\n.g*\r\n")
    (laptop.work / "sub/.gpubusignore").write_text("/d.txt\n", encoding="utf-16")
    assert seen(laptop)[0] == {"a.py", "keep.tmp", "sub/c.py"}


def test_too_large_a_folder_is_refused_before_sending_with_the_largest_named(laptop):
    write(laptop.work, {"train.py": "print()", "data/set": ""})
    os.truncate(laptop.work / "data/set", 2**40)
    result = laptop.gpubus("submit", "--", "true")
    assert (result.returncode, result.stdout) == (2, b"")
    assert "the limit is 64 MiB. Nothing was sent" in result.stderr
    assert "The largest: data/ (1 TiB), train.py" in result.stderr


def test_a_sweep_uploads_once_and_an_edit_sends_only_that_file(laptop):
    (laptop.work / "weights").write_bytes(os.urandom(3 * 2**20))
    (laptop.work / "train.sh").write_text("echo first")
    blockers = laptop.shell(laptop.lab.held("sweep"), "--gpus", 2)
    queued = laptop.ok("submit", "--", "sh", "train.sh")
    assert sent_bytes(queued) == 0 and "the Store had it already" in queued.stderr

    (laptop.work / "train.sh").write_text("echo second")
    edited = laptop.ok("submit", "--", "sh", "train.sh")
    laptop.lab.release("sweep")

    assert 0 < sent_bytes(edited) < 2000
    ids = [blockers, int(queued.stdout), int(edited.stdout)]
    laptop.ok("wait", *ids)
    assert [laptop.ok("logs", n).stdout for n in ids[1:]] == [b"first\n", b"second\n"]
    again = int(laptop.ok("rerun", ids[1]).stdout)
    assert (laptop.wait(again)["files"], laptop.ok("logs", again).stdout) == (
        "snapshot",
        b"first\n",
    )


def test_python_sweeps_and_fetches(laptop, monkeypatch):
    monkeypatch.setenv("GPUBUS_MACHINE_ID", "ann")
    write(laptop.work, {"in": "x"})
    with gpubus.Client(laptop.home.state) as client:
        lines = [f"cat in > out; echo {n} >> out" for n in range(100)]
        jobs = client.submit_many(lines, shell=True, gpus=0)
        results = client.wait(jobs)
        assert {(r.state, r.snapshot) for r in results} == {("succeeded", results[0].snapshot)}
        assert jobs[7].fetch("seven") == ["seven/out"]
        assert jobs[7].show().outputs == {"files": 1, "bytes": 3, "fetched": True}
    assert (laptop.work / "seven/out").read_text() == "x7\n"


async def test_the_async_client_does_too(laptop):
    async with gpubus.AsyncClient(laptop.home.state) as client:
        job = await client.submit("echo hi > out", shell=True)
        await job.wait()
        assert await job.fetch(only="o*") == ["./out"]


def test_elsewhere_a_job_has_its_login_environment_and_only_what_was_given(laptop):
    result = laptop.ok("run", "--env", "GIVEN=1", "--", "env", env={"PRIVATE": "secret"})
    env = dict(line.split("=", 1) for line in result.stdout.decode().splitlines() if "=" in line)
    assert (env["GIVEN"], "PRIVATE" in env, "GPUBUS_HOME" in env) == ("1", False, False)
    assert env["PWD"].endswith("/files") and {"HOME", "USER", "PATH"} <= env.keys()


def test_on_its_own_machine_a_snapshot_keeps_the_submitters_environment(shared):
    result = shared.ok("run", "--snapshot", "--shell", "--", "echo $MINE; pwd", env={"MINE": "1"})
    mine, folder = result.stdout.decode().split()
    assert (mine, folder != str(shared.work)) == ("1", True)


@pytest.mark.system
def test_a_transfer_shows_progress_on_a_terminal_and_resumes(laptop):
    (laptop.work / "weights").write_bytes(os.urandom(60 * 2**20))
    head = laptop.lab.head
    laptop.ok("prune")
    before = head.store_bytes()
    with laptop.spawn("submit", "--", "true") as first:
        while head.store_bytes() < before + 8 * 2**20:
            assert first.poll() is None
        first.kill()
    assert 0 < sent_bytes(laptop.ok("submit", "--", "true")) < 58 * 2**20
    (laptop.work / "weights").write_bytes(os.urandom(60 * 2**20))
    assert re.search(rb"sending \[#*\.*\] \d+% of 60 MiB", in_terminal(laptop, "run", "--", "true"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--in-place"], "Send the folder to them with --snapshot"),
        (["--in-place", "--snapshot"], "takes no snapshot"),
        (["--host", "nowhere"], "there is no host named nowhere"),
        (["--vlan", "30"], "there is no host on VLAN 30"),
        (["--needs", "/no/such/data"], "box lacks /no/such/data"),
        (["--gpus", "3"], "The largest has 2 GPUs"),
    ],
)
def test_a_job_with_no_place_is_refused_before_anything_is_sent(laptop, options, words):
    result = laptop.gpubus("submit", *options, "--", "true")
    assert (result.returncode, result.stdout, words in result.stderr) == (2, b"", True), result
    assert "snapshot of" not in result.stderr


def test_a_job_waits_for_the_path_that_it_needs(laptop):
    data = laptop.lab.board / "dataset"
    job = laptop.submit("--needs", str(data), "--wait-for-host", "--", "true")
    assert laptop.show(job)["reason"] == f"waiting for a host with 1 GPU, that has {data}"
    data.mkdir()
    assert laptop.wait(job)["state"] == "succeeded"


@pytest.mark.system
def test_in_place_stays_on_its_machine_unless_the_path_is_shared(lab):
    lab.start('[[host]]\nname = "here"\nemulate_gpus = 1').host("far")
    head = lab.head
    head.work = lab.board
    alone = head.ok("run", "--shell", "--", "echo $GPUBUS_HOST")
    assert alone.stdout == b"here\n" and "leaves out far" in alone.stderr

    head.up("--shared-path", str(lab.board))
    line = "echo $GPUBUS_HOST $MINE > out"
    assert not head.ok("run", "--host", "far", "--shell", "--", line, env={"MINE": "1"}).stderr
    assert (lab.board / "out").read_text() == "far 1\n"
    assert (head.show(2)["files"], head.show(2)["shared_path"]) == ("in_place", str(lab.board))


def test_a_cache_that_a_power_cut_emptied_is_filled_again(shared):
    (shared.work / "weights").write_bytes(os.urandom(2**21))
    first = shared.ok("run", "--snapshot", "--", "cksum", "weights").stdout
    for chunk in shared.home.hosts.glob("box/cache/*/*"):
        chunk.write_bytes(b"")
    assert shared.ok("run", "--snapshot", "--", "cksum", "weights").stdout == first
