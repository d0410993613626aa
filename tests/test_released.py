"""What release 0.3 stored, kept in `released/`. Later releases must open it as it is.

The home's keys were made for it alone, and open nothing else.
"""

import json
import runpy
import shutil
import tarfile
from pathlib import Path

import pytest
import torch

from gpubus.train import Cadence
from support.cluster import ROOT
from support.dashboard import Dashboard
from support.learning import in_process, summary


@pytest.fixture
def kept(blank):
    shutil.copytree(ROOT / "tests/released/0.3", blank.work, dirs_exist_ok=True)
    return blank


def test_its_home_has_its_jobs_logs_outputs_and_members_and_runs_what_waited(kept):
    with tarfile.open("home.tar.gz") as archive:
        archive.extractall(kept.home.state.parent, filter="tar")
    kept.env["GPUBUS_MACHINE_ID"] = "lab"
    token = json.loads((kept.home.state / "dashboard.json").read_text())["metrics_token"]
    kept.up()
    assert [(job["name"], job["state"], job["attempts"]) for job in kept.json("jobs", "--all")] == [
        ("first", "succeeded", 1),
        ("writer", "succeeded", 1),
        ("sweep", "succeeded", 1),
        ("sweep", "failed", 2),
        ("blocker", "cancelled", 1),
        ("waiting", "queued", 0),
    ]
    assert kept.ok("logs", 1).stdout == b"hello\n"
    kept.ok("fetch", 2)
    assert Path("out.txt").read_text() == "result\n"
    assert ("bob", "invited") in [(each["name"], each["state"]) for each in kept.json("members")]
    kept.ok("release", 6)
    assert kept.ok("logs", 6, "--follow").stdout == b"kept from the snapshot\n"
    assert kept.submit("--", "true") == 7
    with Dashboard(kept) as board:
        assert board.ask("/metrics", Authorization=f"Bearer {token}")[0] == 200


@pytest.mark.parametrize("run", ["simulated", "federated", "split"])
def test_its_run_folders_give_the_figures_that_they_gave(kept, run):
    def holds(new, old):
        return all(holds(new[key], old[key]) for key in old) if type(old) is dict else new == old

    assert holds(kept.json("report", run), summary(run))


@pytest.mark.system
@pytest.mark.parametrize(("command", "run"), [("federate", "federated"), ("split", "split")])
def test_its_federated_and_split_runs_go_on(kept, command, run):
    config, before = Path(f"{run}.toml"), summary(run)
    config.write_text(config.read_text().replace("s = 2", "s = 3"))
    assert in_process(command, config, "--local", "--resume", run) == 0
    assert (summary(run)["rounds"], summary(run)["resumes"]) == (3, 1)
    assert summary(run)["loss"] < before["loss"]


def test_its_cadence_checkpoint_goes_on(kept):
    parts = runpy.run_path("parts.py")
    model, (saved,) = parts["model"](), Path("cadence").glob("*/weights.pt")
    optimizer, settings = parts["optimizer"](model.parameters()), {"batch_size": 4, "epochs": 3}
    with Cadence(model, optimizer, parts["data"](), resume_from="cadence", **settings) as run:
        assert (run.epoch, len(list(run))) == (2, 2)
    torch.testing.assert_close(dict(model.state_dict()), dict(torch.load(saved)["model"]))
