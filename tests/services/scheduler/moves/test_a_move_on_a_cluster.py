"""A training that was submitted from a laptop moves between two real hosts, with its folder."""

import re
import shutil
import sys

import pytest

from support.cluster import ROOT
from support.lab import Lab
from support.waiting import until

pytestmark = pytest.mark.system


@pytest.fixture
def machines(tmp_path):
    lab = Lab(tmp_path).start()
    yield lab
    lab.destroy()


def test_the_example_moves_to_the_fast_gpu_and_resumes_at_the_step_that_it_saved(machines):
    pytest.importorskip("torch")
    machines.host("old", gpus="1x12G:K80")
    machines.host("new", gpus="1x16G:V100")
    laptop = machines.user("ann")
    shutil.copy(ROOT / "examples/resumable.py", laptop.work)
    blocker = laptop.shell(machines.held("blocker"))
    machines.starts("blocker")
    job_id = laptop.submit("--preemptible", "--", sys.executable, "resumable.py", "--steps", 10**9)
    until(lambda: laptop.show(job_id)["left_s"])
    assert (laptop.show(blocker)["gpu_models"], laptop.show(job_id)["gpu_models"]) == (
        ["V100"],
        ["K80"],
    )

    def steps(attempt, word):
        log = laptop.gpubus("logs", job_id, "--attempt", attempt).stdout.decode()
        return re.findall(rf"{word} at step (\d+)", log)

    machines.release("blocker")
    assert until(lambda: steps(2, "resumed")) == steps(1, "saved")[-1:]
    job = laptop.show(job_id)
    assert (job["placement"][0]["host"], job["files"], job["attempts"]) == ("new", "snapshot", 2)
    (move,) = job["moves"]
    assert (move["from_model"], move["to_model"], move["failure"]) == ("K80", "V100", None)
    assert b"moved from K80 to V100" in laptop.ok("logs", job_id).stderr
    shown = until(lambda: re.search(rb"last restart.*step.*", laptop.ok("show", job_id).stdout))
    assert b"to copy its folder" in shown[0]
    assert b"step 0" not in shown[0]
    laptop.ok("cancel", job_id)
