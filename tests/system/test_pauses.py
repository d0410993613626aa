"""On a live cluster, a training is paused for a short job, and goes on from the step it saved."""

import re

import pytest

from support.cluster import ROOT
from support.waiting import until

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def module_config():
    return '[scheduler]\npause_long_jobs = true\n[[host]]\nname = "box"\nemulate_gpus = 1\n'


def test_the_example_is_paused_for_a_short_job_and_resumes_from_its_step(shared):
    def steps(attempt, word):
        log = shared.gpubus("logs", training, "--attempt", attempt).stdout.decode()
        return re.findall(rf"{word} at step (\d+)", log)

    example = (ROOT / "examples/resumable.py", "--steps", 10**9)
    training = shared.submit("--preemptible", "--warm", "--", "python", *example)
    until(lambda: steps(1, "started"))
    # This preemption measures the restart. The guess at it is more cautious, and so takes longer.
    shared.ok("run", "--priority", 1, "--", "true")
    until(lambda: steps(2, "resumed"))

    short = shared.submit("--", "sh", "-c", "until [ -e go ]; do sleep 0.05; done")
    until(lambda: shared.show(short)["state"] == "running", patience_s=300)
    assert shared.show(training)["reason"].startswith(f"paused for job {short}, and first in")
    assert f"paused for job {short}" in shared.ok("jobs").stdout.decode()

    (shared.work / "go").touch()
    assert until(lambda: steps(3, "resumed")) == steps(2, "saved")[-1:]
    assert shared.show(training)["pauses"] == 1
