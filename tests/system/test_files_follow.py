"""Data, inputs and checkpoints follow jobs between machines that share no file and no route."""

import re
import shlex
import shutil

import pytest

from gpubus.messages.records import unpack
from gpubus.services.host.workshop.files.checkpoints.copier import CopierState
from support.cluster import ROOT
from support.five_machines import BOTH_UP, five_machines
from support.machines import RECORDS
from support.waiting import until

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]

STEPS = 300
SAVE_STEPS = 4
TORN_STEP = 12
SLOW_START_S = 150  # Importing transformers can take long on a busy machine.

# This runs the example as it is, but records each step, and slows all but the last attempt to about
# one save a second. The first attempt hangs inside a save, and dies there when it is stopped.
WATCHED = f"""
import os, runpy, signal, time
from transformers import Trainer

attempt = int(os.environ["GPUBUS_ATTEMPT"])
train, save = Trainer.training_step, Trainer._save_optimizer_and_scheduler

def note(record, *words):
    with open(f"{RECORDS}/{{record}}", "a") as file:
        print(*words, file=file)

def training_step(self, *arguments, **options):
    loss = train(self, *arguments, **options)
    note(f"steps{{attempt}}", self.state.global_step + 1, float(loss))
    time.sleep(0.25 if attempt < 4 else 0)
    return loss

def save_or_hang(self, folder):
    if attempt == 1 and self.state.global_step == {TORN_STEP}:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        note("hangs", folder)
        time.sleep(600)
    save(self, folder)

Trainer.training_step, Trainer._save_optimizer_and_scheduler = training_step, save_or_hang
runpy.run_path("hugging_face.py", run_name="__main__")
"""


@pytest.fixture
def lab():
    with five_machines(failover_term="12s") as lab:
        yield lab


def test_the_example_pipeline_runs_from_a_laptop_and_results_names_its_best_job(lab):
    ada = lab.ada
    shutil.copytree(ROOT / "examples/pipeline", ada.work, dirs_exist_ok=True)
    lab.laptop.sh(f"chown -R ada {ada.home}")
    (script,) = re.findall(r"```sh\n(.*?)```", (ada.work / "README.md").read_text(), re.S)
    # Each step runs on another host than the one before.
    for program, host in {"prepare": "gpu1", "train": "gpu2", "plot": "gpu1"}.items():
        script = script.replace(f"-- python {program}", f"--host {host} -- python {program}")
    gpubus = f'gpubus() {{ {shlex.quote(lab.laptop.python)} -m gpubus "$@"; }}'

    result = ada.run("sh", "-ec", f"{gpubus}\n{script}")

    assert result.returncode == 0 and "plotted 6 curves" in result.stdout, result.stderr
    jobs = ada.json("jobs", "1-8")
    assert [job["placement"][0]["host"] for job in jobs] == ["gpu1", *["gpu2"] * 6, "gpu1"]
    best = min(jobs[1:7], key=lambda job: job["metrics"]["loss"])
    assert f"the best is job {best['id']} (lr=0.1 momentum=0.5)" in result.stderr
    assert (ada.work / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert not (ada.work / "points.json").exists() and not (ada.work / "runs").exists()


def losses(host, attempt):
    """The loss of each step that an attempt has taken on that host, by step."""
    rows = map(str.split, host.record(f"steps{attempt}"))
    return {int(step): float(loss) for step, loss in rows}


def stop_by_time_limit(lab, job_id, then_on):
    """End the running attempt, and let the next start on that host, with time enough again."""
    attempts = lab.ada.show(job_id)["attempts"]
    for host in lab.hosts:
        lab.admin.ok("drain", host.name)
    lab.ada.ok("update", job_id, "--time", "1s")
    until(lambda: lab.ada.show(job_id)["state"] == "queued")
    assert "time limit" in lab.ada.ok("show", job_id)
    assert lab.ada.show(job_id)["attempts"] == attempts
    lab.ada.ok("update", job_id, "--time", "1h")
    lab.admin.ok("resume", then_on.name)


def last_copied_step(host, job_id, attempt):
    """The newest save that the host knows to be committed, or None."""
    files = host.path("/var/lib/gpubus-jobs").glob(f"*/*/checkpoints/ada/{job_id}.{attempt}/state")
    states = [unpack(CopierState, file.read_bytes()) for file in files]
    paths = b" ".join(each.entry.path for state in states for each in state.files)
    return max(map(int, re.findall(rb"checkpoint-(\d+)/trainer_state", paths)), default=None)


def test_a_trainer_outlasts_two_time_limits_and_the_loss_of_its_host(lab):
    ada, gpu1, gpu2 = lab.ada, lab.gpu1, lab.gpu2
    shutil.copy(ROOT / "examples/hugging_face.py", ada.work)
    ada.write("watched.py", WATCHED)
    lab.admin.ok("drain", "gpu2")
    job_id = ada.submit(
        *("--time", "1h", "--retries", 2, "--failover", "--grace", "10s"),
        *("--checkpoint", "out", "--checkpoint-every", "1s", "--env", "HF_HUB_OFFLINE=1", "--"),
        *("python", "watched.py", "--steps", STEPS, "--save-steps", SAVE_STEPS),
    )

    until(lambda: gpu1.record("hangs"), SLOW_START_S)
    stop_by_time_limit(lab, job_id, then_on=gpu2)
    until(lambda: len(losses(gpu2, 2)) > 2 * SAVE_STEPS, SLOW_START_S)
    stop_by_time_limit(lab, job_id, then_on=gpu1)
    copied_step = until(lambda: last_copied_step(gpu1, job_id, 3), SLOW_START_S)
    with lab.site.cut(lab.gateway, gpu1):
        lab.admin.ok("resume", "gpu2")
        until(lambda: losses(gpu2, 4), SLOW_START_S)
        (job,) = ada.wait(job_id)
    until(lambda: ada.host_states() == BOTH_UP)

    assert (job["state"], job["attempts"]) == ("succeeded", 4), ada.ok("logs", job_id, "--stderr")
    first, second, third, last = losses(gpu1, 1), losses(gpu2, 2), losses(gpu1, 3), losses(gpu2, 4)
    assert min(second) == TORN_STEP - SAVE_STEPS + 1  # Only the torn save's steps are repeated.
    assert min(third) == max(second) + 1  # It saved as it was stopped.
    assert max(second) < copied_step < min(last) <= max(third) + 1 and max(last) == STEPS
    for earlier, later in ((first, second), (third, last)):  # The optimizer came along too.
        for step in earlier.keys() & later.keys():
            assert later[step] == pytest.approx(earlier[step], rel=1e-4)
    ada.ok("fetch", job_id)
    saves = {path.name for path in ada.work.glob("out/checkpoint-*")}
    assert saves == {f"checkpoint-{STEPS - SAVE_STEPS}", f"checkpoint-{STEPS}"}
    assert (ada.work / "out/train.log").read_text().count("starting from") == 4
    assert (ada.work / "model/model.safetensors").exists()
