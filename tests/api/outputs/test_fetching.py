import os

import pytest

from gpubus.api.outputs.write import OutputWriter
from gpubus.home.paths import Home
from gpubus.messages.files import CHUNK_BYTES, Entry, Output
from support.waiting import until


def finished(laptop, line, *options):
    job = laptop.shell(line, *options)
    assert laptop.wait(job)["state"] == "succeeded"
    return job


def test_run_brings_back_what_was_made_or_changed_even_after_a_failure(laptop):
    (laptop.work / "notes").write_text("a\n")
    (laptop.work / "same").write_text("same")
    line = "mkdir -p out/empty; head -c 900000 /dev/urandom > out/model.pt; cksum < out/model.pt"
    line += "; echo b >> notes; ln -s model.pt out/best; : > zero; chmod 755 zero; rm same; exit 3"

    result = laptop.gpubus("run", "--shell", "--", line)

    assert result.returncode == 3 and "fetched " in result.stderr
    assert os.popen("cksum < out/best").read().encode() == result.stdout
    assert ((laptop.work / "notes").read_text(), (laptop.work / "same").read_text()) == (
        "a\nb\n",
        "same",
    )
    assert (laptop.work / "out/empty").is_dir() and os.access("zero", os.X_OK)
    assert not list(laptop.work.rglob(".gpubus-*"))


def test_a_fetch_never_overwrites_a_local_edit_or_another_jobs_result(laptop):
    (laptop.work / "config").write_text("original")
    first, second = (finished(laptop, f"echo {n} > config; echo {n} > result") for n in (1, 2))
    (laptop.work / "config").write_text("my edit")

    assert f"the job's is in config.job{first}" in laptop.ok("fetch", first).stderr
    laptop.ok("fetch", second)

    assert {path.name: path.read_text() for path in laptop.work.iterdir()} == {
        "config": "my edit",
        f"config.job{first}": "1\n",
        f"config.job{second}": "2\n",
        "result": "1\n",
        f"result.job{second}": "2\n",
    }
    assert "here already" in laptop.ok("fetch", second).stderr


def test_a_second_run_replaces_an_ignored_result_of_the_first(laptop):
    (laptop.work / ".gpubusignore").write_text("model*")
    for version in "12":
        laptop.ok("run", "--shell", "--", f"echo {version} > model")
    assert {p.name: p.read_text() for p in laptop.work.glob("model*")} == {"model": "2\n"}


def test_listing_choosing_and_fetching_while_it_runs(laptop):
    held = laptop.lab.held("running")
    job = laptop.shell(f"mkdir ck; echo 1 > ck/a.pt; echo 1 > loss.csv; {held}; echo 2 >> loss.csv")
    laptop.lab.starts("running")
    listing = laptop.json("fetch", job, "--list")
    assert listing == [{"path": "ck/a.pt", "bytes": 2}, {"path": "loss.csv", "bytes": 2}]
    assert laptop.json("fetch", job, "new/dir", "--only", "*.csv") == ["new/dir/loss.csv"]

    laptop.lab.release("running")
    assert laptop.wait(job)["outputs"] == {"files": 2, "bytes": 6, "fetched": False}
    assert sorted(laptop.json("fetch", job, "new/dir")) == ["new/dir/ck/a.pt", "new/dir/loss.csv"]
    assert (laptop.work / "new/dir/loss.csv").read_text() == "1\n2\n"


def test_over_a_gibibyte_run_only_says_how_to_fetch(laptop):
    result = laptop.ok("run", "--", "truncate", "-s", "1025M", "huge")
    assert "Bring it here with: gpubus fetch" in result.stderr and not os.listdir()
    laptop.ok("prune", "--unfetched")


def test_an_output_never_goes_through_a_local_link(laptop, tmp_path):
    job = finished(laptop, "mkdir out; echo x > out/a; echo x > file; echo x > fine")
    (tmp_path / "outside").mkdir()
    (laptop.work / "out").symlink_to(tmp_path / "outside")
    (laptop.work / "file").symlink_to(tmp_path / "outside/file")

    result = laptop.gpubus("fetch", job)

    assert result.returncode == 1 and "out/a: a folder on its way is a link" in result.stderr
    assert (os.listdir(tmp_path / "outside"), os.path.exists("fine")) == ([], True)
    assert laptop.show(job)["outputs"]["fetched"] is False


@pytest.mark.parametrize("path", [b"../x", b"/tmp/x", b"a/../../x", b"", b"a//x", b"link/x"])
def test_no_path_that_a_host_names_lands_outside(tmp_path, path):
    (tmp_path / "in").mkdir()
    writer = OutputWriter(
        Home.locate(tmp_path / "home"), bytes(tmp_path / "in"), (1, 1), over_other_jobs=False
    )
    writer.finish(Output(entry=Entry(path=b"link", kind="link", content=b"..")))
    with pytest.raises(OSError):
        writer.finish(Output(entry=Entry(path=path, kind="file")))
    assert os.listdir(tmp_path) == ["in"]


def test_an_interrupted_fetch_goes_on_from_where_it_was(laptop):
    job = finished(laptop, "head -c 120M /dev/urandom > model; cksum < model")
    with laptop.spawn("fetch", str(job)) as first:
        (partial,) = until(lambda: list(laptop.work.glob(".gpubus-partial-*")))
        while partial.stat().st_size < 4 * CHUNK_BYTES:
            assert first.poll() is None
        first.kill()
    inode = partial.stat().st_ino
    laptop.ok("fetch", job)
    assert (os.listdir(), os.stat("model").st_ino) == (["model"], inode)
    assert os.popen("cksum < model").read().encode() == laptop.ok("logs", job).stdout


def test_only_the_owner_or_the_admin_reads_logs_or_files_or_cancels(laptop):
    lab = laptop.lab
    bob, job = lab.user("bob"), laptop.shell(f"echo secret | tee out; {lab.held('hers')}")
    lab.starts("hers")
    for command in ("logs", "fetch", "cancel"):
        result = bob.gpubus(command, job)
        assert (result.returncode, result.stdout, "the admin may" in result.stderr) == (
            1,
            b"",
            True,
        )
    assert "only the admin may" in bob.gpubus("prune", "--everyone").stderr
    assert lab.head.ok("logs", job).stdout == b"secret\n"
    lab.head.ok("cancel", job)
    assert laptop.wait(job)["state"] == "cancelled"


@pytest.mark.system
def test_prune_frees_the_disk_and_spares_what_is_unfetched_or_queued(lab):
    lab.start('[store]\nquota = "6M"').host("box", gpus=1)
    ann = lab.user("ann")
    (ann.work / "data").write_bytes(os.urandom(4 * 2**20))
    fetched, unfetched = finished(ann, "echo 1 | tee a"), finished(ann, "echo 2 | tee b")
    ann.ok("fetch", fetched, "../results")
    (ann.work / "data").write_bytes(os.urandom(3 * 2**20))
    assert "gpubus prune" in ann.gpubus("submit", "--", "true").stderr

    pruned = ann.json("prune", "--history")

    assert (pruned["jobs"], pruned["unfetched"]) == (1, [unfetched])
    assert pruned["freed_bytes"] > 8 * 2**20 and lab.head.store_bytes() < 2 * 2**20
    assert "pruned" in ann.gpubus("show", fetched).stderr
    assert "pruned from the Store" in ann.gpubus("rerun", unfetched).stderr
    assert ann.json("fetch", unfetched, "../results") == ["../results/b"]
    lab.head.ok("drain", "box")
    queued = ann.submit("--", "test", "-s", "data")
    ann.ok("prune", "--history", "--unfetched")
    lab.head.ok("resume", "box")
    assert (queued, ann.wait(queued)["state"]) == (unfetched + 1, "succeeded")


@pytest.mark.system
def test_logs_outlive_their_host(lab):
    settings = '[scheduler]\nsilent_after = "1s"\n[store]\nlog_limit = "1M"'
    box, head = lab.start(settings).host("box"), lab.head
    short, flood = finished(head, "echo out; echo err >&2"), finished(head, "seq 1000000")
    bar = finished(head, "seq -f '\rloss=%g' 20000 | tr -d '\n' >&2; echo acc=1")
    running = head.shell(f"echo so far; {lab.held('job')}")
    until(lambda: any(b"so far" in path.read_bytes() for path in head.store_files()))

    box.stop_services()

    assert (head.ok("logs", short).stdout, head.ok("logs", short, "--stderr").stdout) == (
        b"out\n",
        b"err\n",
    )
    assert head.ok("logs", flood, "--tail", 2).stdout == b"999999\n1000000\n"
    assert head.ok("logs", bar, "--stderr", "--tail", 1).stdout == b"loss=20000"
    assert head.json("results", bar)[0]["metrics"] == {"loss": 20000, "acc": 1}
    whole = head.ok("logs", flood).stdout
    assert (
        whole.startswith(b"1\n2\n") and whole.endswith(b"\n1000000\n") and b"was cut here" in whole
    )
    partial = head.ok("logs", running)
    assert partial.stdout == b"so far\n" and "may have more" in partial.stderr
    assert "box is silent" in head.gpubus("fetch", running).stderr
    head.ok("forget", "box")
    assert "which has left the cluster" in head.gpubus("fetch", running).stderr


def test_an_earlier_attempts_file_goes_beside_the_later_ones(tmp_path):
    for attempt, text in ((2, b"final"), (1, b"old")):
        writer = OutputWriter(
            Home.locate(tmp_path / "home"), bytes(tmp_path), (7, attempt), over_other_jobs=False
        )
        entry = Entry(path=b"model", kind="file", size=len(text))
        writer.write(entry, 0, text), writer.finish(Output(entry=entry)), writer.close()
    assert [(tmp_path / name).read_bytes() for name in ("model", "model.job7")] == [
        b"final",
        b"old",
    ]
