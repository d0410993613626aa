"""`make chaos` in small: one fault of every kind."""

import os
import subprocess
import sys

import pytest

from chaos.nemesis import DECK
from support.cluster import ROOT


@pytest.mark.system
def test_real_jobs_under_every_kind_of_fault(tmp_path):
    options = {"jobs": 150, "faults": len(DECK), "seed": 1, "longest": 1, "under": tmp_path}
    command = [sys.executable, "-m", "chaos", *(f"--{k}={v}" for k, v in options.items())]
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        command, env={**os.environ, "PYTHONPATH": path}, stdout=subprocess.PIPE, text=True
    ) as trial:
        try:
            output, _ = trial.communicate()
        finally:
            trial.terminate()  # On a time-out, so that it ends what it started.
    assert trial.returncode == 0, output
    assert f"150 jobs under {len(DECK)} faults" in output
    assert all(f" {what}" in output for what in ("its folder", "inputs", "data")), output
