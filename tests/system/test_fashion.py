"""The cadence example and benchmark, on Debian's copy of the data. Nothing asserts a timing."""

import subprocess
import sys

import pytest

from support.cluster import ROOT

pytestmark = pytest.mark.system


def test_the_example_learns_as_an_elastic_gang_and_resumes_alone(cluster):
    example = ("python", ROOT / "examples/fashion.py", "--save", "saved", "--dashboard", "run.html")
    first = cluster.ok("run", "--ranks", "1:2", "--", *example, "--epochs", 1).stdout
    second = cluster.ok("run", "--", *example, "--epochs", 2, "--resume", "saved").stdout
    assert b"epoch 1 accuracy 0.8" in first and second.startswith(b"epoch 2 accuracy")
    assert float(second.split()[-1]) > 0.85
    assert "Evaluation: accuracy" in (cluster.work / "run.html").read_text()


def test_the_benchmark_measures_each_method_on_both_networks():
    steps = ("--budgets", "1", "2", "--link-budgets", "1", "2")
    options = (*steps, "--rates=0.05", "--epochs=1", "--seeds=1", "--samples=640")
    command = [sys.executable, "-m", "benchmarks.cadence", *options]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    assert output.count("| Cadence") == 3 and output.count("| DistributedDataParallel") == 2
