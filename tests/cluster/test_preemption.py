"""A preempted job comes back to its working directory, and goes on from its checkpoint."""

import re

import pytest

from support.cluster import ROOT
from support.waiting import until


@pytest.fixture(scope="module")
def module_config():
    return '[[host]]\nname = "box"\nemulate_gpus = 1\ncpus = 1\n'


def test_the_example_resumes_from_the_step_at_which_it_was_preempted(shared):
    def steps(attempt, word):
        log = shared.gpubus("logs", job_id, "--attempt", attempt).stdout.decode()
        return re.findall(rf"{word} at step (\d+)", log)

    example = (ROOT / "examples/resumable.py", "--steps", 10**9)
    job_id = shared.submit("--preemptible", "--warm", "--", "python", *example)
    until(lambda: steps(1, "started"))
    shared.ok("run", "--priority", 1, "--", "true")
    assert until(lambda: steps(2, "resumed")) == steps(1, "saved")[-1:]


def test_a_snapshot_job_goes_on_in_its_folder_which_is_fetched_and_never_pruned(shared, tmp_path):
    saves = "trap 'echo first >>state; exit 0' TERM; echo ready; while :; do sleep 0.02; done"
    resumes = "test ! -e todo && cat code && echo second >>state"
    (shared.work / "todo").touch()
    (shared.work / "code").write_text("kept\n")
    line = f"pwd; if [ -e state ]; then {resumes}; else rm todo; {saves}; fi"
    job_id = shared.shell(line, "--preemptible", "--snapshot")
    until(lambda: b"ready" in shared.gpubus("logs", job_id).stdout)
    shared.blocker("urgent", "--priority", 1)

    shared.ok("fetch", job_id, "out")
    assert (tmp_path / "out/state").read_text() == "first\n"
    shared.ok("prune", "--unfetched")
    shared.release("urgent")
    job = shared.wait(job_id)
    assert (job["state"], job["attempts"], job["outputs"]["files"]) == ("succeeded", 2, 1)
    first, second = (shared.ok("logs", job_id, "--attempt", n).stdout.split() for n in (1, 2))
    assert second == [first[0], b"kept"]

    shared.ok("fetch", job_id, "out")
    assert (tmp_path / "out/state").read_text() == "first\nsecond\n"
    assert shared.show(job_id)["outputs"]["fetched"]
    shared.ok("prune")
    assert not list(shared.home.hosts.glob("box/work/*/*"))
