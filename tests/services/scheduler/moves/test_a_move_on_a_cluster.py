"""A job moves between two real hosts with its folder, and goes on from the step that it saved."""

import re
import shutil

import pytest

from support.cluster import ROOT
from support.lab import Lab
from support.waiting import until

pytestmark = pytest.mark.system

TWO_HOSTS = """
[[host]]
name = "old"
emulate_gpus = "1x12G:K80"
[[host]]
name = "new"
emulate_gpus = "1x16G:V100"
"""
# It does as examples/resumable.py does, for an account that may be unable to run this Python.
RESUMABLE_IN_SH = """
step=0
test -e saved && step=$(cat saved) && echo "resumed at step $step"
trap 'echo $step >saved; echo "saved at step $step"; exit' TERM
while :; do
  step=$((step + 1))
  echo "{\\"step\\": $step, \\"total\\": 1000000}" >>"$GPUBUS_METRICS"
  sleep 0.05
done
"""


@pytest.fixture
def machines(tmp_path):
    lab = Lab(tmp_path).start()
    yield lab
    lab.destroy()


def check_that_it_moves(client, job_id, free_the_fast_gpu):
    def steps(attempt, word):
        log = client.gpubus("logs", job_id, "--attempt", attempt).stdout.decode()
        return re.findall(rf"{word} at step (\d+)", log)

    until(lambda: client.show(job_id)["left_s"])
    assert client.show(job_id)["gpu_models"] == ["K80"]
    free_the_fast_gpu()
    assert until(lambda: steps(2, "resumed")) == steps(1, "saved")[-1:]

    job = client.show(job_id)
    assert (job["placement"][0]["host"], job["files"], job["attempts"]) == ("new", "snapshot", 2)
    (move,) = job["moves"]
    assert (move["from_model"], move["to_model"], move["failure"]) == ("K80", "V100", None)
    assert "moved from K80 to V100" in client.ok("logs", job_id).stderr
    shown = until(lambda: re.search(rb"last restart.*step.*", client.ok("show", job_id).stdout))
    assert b"to copy its folder" in shown[0]
    assert b"does not seem to resume" not in shown[0]
    assert b"setback" not in shown.string
    client.ok("cancel", job_id)


def test_the_example_moves_to_the_fast_gpu(blank):
    blank.configure(TWO_HOSTS)
    blank.up()
    shutil.copy(ROOT / "examples/resumable.py", blank.work)
    blank.blocker("first")
    example = ("python", "resumable.py", "--steps", 10**9)
    job_id = blank.submit("--preemptible", "--snapshot", "--", *example)
    check_that_it_moves(blank, job_id, lambda: blank.release("first"))


def test_a_job_from_a_laptop_moves_between_two_machines_and_run_says_so(machines):
    machines.host("old", gpus="1x12G:K80")
    machines.host("new", gpus="1x16G:V100")
    laptop = machines.user("ann")
    first = laptop.shell(machines.held("first"))
    machines.starts("first")
    with laptop.spawn("run", "--preemptible", "--", "sh", "-c", RESUMABLE_IN_SH) as run:
        try:
            until(lambda: len(laptop.json("jobs")) == 2)
            check_that_it_moves(laptop, first + 1, lambda: machines.release("first"))
            _, said = run.communicate()
        finally:
            run.kill()
    assert b"is over: moving from K80 to V100, which is about" in said
    assert b"starts again, on new: attempt 2" in said
