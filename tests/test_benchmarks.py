"""`make bench` runs with no peer installed. Nothing here asserts a timing."""

import subprocess
import sys

import pytest

from support.cluster import ROOT


@pytest.mark.system
def test_the_benchmark_skips_a_missing_peer_and_leaves_nothing_behind(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    output = subprocess.check_output(
        [
            *(sys.executable, "-m", "benchmarks.versus", "--measures", "latency", "burst", "gap"),
            *("--samples=2", "--burst=8", "--rounds=1", "--peers=HyperQueue"),
            *(f"--peers-venv={tmp_path}/none", f"--dir={scratch}", f"--plot={tmp_path}/plot.svg"),
        ],
        cwd=ROOT,
        text=True,
    )
    (row,) = [line for line in output.splitlines() if line.startswith("| empty jobs a second")]
    assert "x floor" in row and "no peer" in row
    assert "Skipped HyperQueue" in output
    assert "idle gap" in (tmp_path / "plot.svg").read_text()
    assert not any(scratch.iterdir())
