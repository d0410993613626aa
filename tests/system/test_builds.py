"""A long build of an environment holds no GPU. Its package here builds only once it is released."""

import io
import tarfile

import pytest

import gpubus
from gpubus.services.host.keeper import processes
from support.waiting import until
from support.wheels import make_wheel

pytestmark = pytest.mark.system

WITH_FILE = ("--requirements", "r.txt")
SHOW = ("--", "python", "-c", "import slow; print(slow.VERSION)")
BACKEND = """
import os, pathlib, shutil, time

def build_wheel(folder, *_, **__):
    work = pathlib.Path(os.environ["WORK"])
    with open(work / "build.started", "a") as started:
        print(os.getpid(), repr(os.environ["GPUBUS_GPUS"]), file=started)
    while not (work / "build.go").exists():
        time.sleep(0.02)
    if (work / "build.fail").exists():
        raise SystemExit("the compiler is on fire")
    shutil.copy(work / "slow-1-py3-none-any.whl", folder)
    return "slow-1-py3-none-any.whl"

def prepare_metadata_for_build_wheel(folder, *_, **__):
    os.mkdir(f"{folder}/slow-1.dist-info")
    with open(f"{folder}/slow-1.dist-info/METADATA", "w") as file:
        file.write("Metadata-Version: 2.1\\nName: slow\\nVersion: 1\\n")
    return "slow-1.dist-info"
"""
PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


@pytest.fixture
def lab(blank):
    blank.configure('[[host]]\nname = "box"\nemulate_gpus = 1\n')
    blank.up()
    blank.env["WORK"] = str(blank.work)
    make_wheel(blank.work, 1, name="slow")
    (blank.work / "sources").mkdir()
    with tarfile.open(blank.work / "sources/slow-1.tar.gz", "w:gz") as archive:
        for name, text in {"backend.py": BACKEND, "pyproject.toml": PROJECT}.items():
            member = tarfile.TarInfo(f"slow-1/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    (blank.work / "r.txt").write_text("--no-index\n--find-links sources\nslow\n")
    return blank


def test_the_gpu_serves_others_during_a_build_that_outlasts_a_restart(lab):
    told = lab.work.parent / "stderr"
    with told.open("w") as stderr:
        run = lab.spawn("run", *WITH_FILE, "--snapshot", *SHOW, stderr=stderr)
    assert lab.until_file("build.started").endswith(" ''\n")
    until(lambda: "installing the job" in told.read_text())
    assert "job 1 is queued: building its environment on box" in told.read_text()
    assert lab.ok("run", "--", "printenv", "GPUBUS_GPUS").stdout == b"0\n"
    lab.ok("restart")
    assert b"building its environment on box" in lab.ok("jobs").stdout
    assert b"installing the job" in lab.ok("logs", 1, "--stderr").stdout
    lab.release("build")
    assert (run.communicate()[0], run.returncode) == (b"1\n", 0)
    assert told.read_text().count("installing the job") == 1
    assert lab.until_file("build.started").count("\n") == 1
    assert lab.show(1)["attempts"] == 1
    assert b"installing" in lab.ok("logs", 1, "--merge").stdout
    until(lambda: not list(lab.home.hosts.glob("box/work/*/1.*")))


def test_a_cancel_ends_the_build_and_three_failures_fail_a_sweep(lab):
    job = lab.submit(*WITH_FILE, *SHOW)
    pid = int(lab.until_file("build.started").split()[0])
    lab.ok("cancel", job)
    until(lambda: processes.find(pid) is None)

    (lab.work / "build.fail").touch()
    lab.release("build")
    result = lab.gpubus("run", *WITH_FILE, "--array", "0-19", *SHOW)
    assert result.returncode == 1 and "the compiler is on fire" in result.stderr
    assert lab.log_text().count("build_granted") == 4  # The first was the cancelled job's.
    last = lab.show(job + 20)
    assert (last["state"], last["exit_code"], last["attempts"]) == ("failed", 1, 0)
    assert last["reason"] == "its build on box failed: its requirements could not be installed"
    assert b"the compiler is on fire" in lab.ok("logs", job + 20, "--stderr").stdout


def test_a_call_that_waits_for_a_build_is_not_running_and_so_a_shutdown_cancels_it(
    lab, monkeypatch
):
    monkeypatch.chdir(lab.work)
    pool = gpubus.Executor(lab.home.state, requirements="r.txt", env={"WORK": str(lab.work)})
    future = pool.submit(print)
    lab.until_file("build.started")
    until(lambda: not future.running())
    pool.shutdown(cancel_futures=True)
    assert future.cancelled()
