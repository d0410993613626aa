"""How long a first build of numpy, pandas and scikit-learn takes, and what a cached one adds.

Every time is that of a whole `gpubus run` of a snapshot job. A first build has a new cluster and
empty caches. Release 0.3 is taken from this clone's history, and takes turns with this tree. What
an environment adds is the difference from the same job without `--requirements`.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import uv

from gpubus.services.host.tools import find_tools
from gpubus.services.host.workshop.launch.packages.conda_prefix import PLATFORM

ROOT = Path(__file__).resolve().parents[1]
RELEASE_0_3 = "668d7f256f7c38cf47b1cb261d143ea9d9402ca2"
PACKAGES = ["numpy", "pandas", "scikit-learn"]
CONDA_PACKAGES = ["python", *PACKAGES]
TARGET_SPEED_UP = 5
TARGET_ADDED_MS = 100
FILES = {
    "requirements.txt": "\n".join(PACKAGES),
    "editable.txt": "-e .",
    "src/study/__init__.py": "",
    "pyproject.toml": f"""\
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"
[project]
name = "study"
version = "1"
requires-python = ">=3.11"
dependencies = {PACKAGES}
""",
    "environment.yml": f"channels: [conda-forge, nodefaults]\ndependencies: {CONDA_PACKAGES}\n",
    "pixi.toml": f"""\
[workspace]
channels = ["conda-forge"]
platforms = ["{PLATFORM}"]
[dependencies]
"""
    + "".join(f'{package} = "*"\n' for package in CONDA_PACKAGES),
}
CACHED_CASES = {
    "a requirements.txt": "requirements.txt",
    "`-e .`, edited before each job": "editable.txt",
    "a uv.lock, edited before each job": "uv.lock",
}
CASES_OF_TOOLS = {"conda": "environment.yml", "pixi": "pixi.toml"}  # If this machine has the tool.


class Cluster:
    """A cluster of the gpubus in `tree`, with a project to submit and caches of its own."""

    def __init__(self, tree: Path, folder: Path) -> None:
        self.home = folder / "home"
        self.work = folder / "work"
        for name, text in FILES.items():
            (self.work / name).parent.mkdir(parents=True, exist_ok=True)
            (self.work / name).write_text(text)
        self._env = os.environ | {
            "GPUBUS_HOME": str(self.home),
            "PYTHONPATH": str(tree / "src"),
            "PYTHONPYCACHEPREFIX": "",
            "PYTHONDONTWRITEBYTECODE": "",
            "PIP_CACHE_DIR": str(folder / "pip-cache"),
        }

    def seconds_for(self, *arguments: str) -> float:
        began_s = time.perf_counter()
        command = [sys.executable, "-m", "gpubus", *arguments]
        done = subprocess.run(command, cwd=self.work, env=self._env, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"gpubus {arguments[0]}: {done.stderr.strip()}")
        return time.perf_counter() - began_s

    def job_seconds(self, requirements: str | None, code: str = "pass") -> float:
        options = ["--requirements", requirements] if requirements else []
        # Without -S, a job with no environment would start up with all of gpubus's packages.
        python = ["python"] if requirements else [sys.executable, "-S"]
        return self.seconds_for("run", "--snapshot", *options, "--", *python, "-c", code)

    def wait_for_bytecode(self) -> None:
        settings = self.home.glob("**/envs/*/*/pyvenv.cfg")  # conda compiles what it installs.
        for environment in [file.parent for file in settings]:
            while not (environment / "compiled").exists():
                time.sleep(0.2)


@contextmanager
def cluster_of(tree: Path) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory(prefix="gpubus-environments-") as folder:
        cluster = Cluster(tree, Path(folder))
        try:
            cluster.seconds_for("up", "--emulate-gpus", "1")
            cluster.job_seconds(None)
            os.sync()  # Otherwise a build would wait for the writes of the one before it.
            yield cluster
        finally:
            cluster.seconds_for("down", "--cancel")


def first_builds(runs: int) -> None:
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", RELEASE_0_3], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        trees = {"release 0.3": Path(old), "this tree": ROOT}
        builds: dict[str, list[float]] = {name: [] for name in trees}
        imports: dict[str, list[float]] = {name: [] for name in trees}
        for _ in range(runs):
            for name, tree in trees.items():
                with cluster_of(tree) as cluster:
                    builds[name].append(cluster.job_seconds("requirements.txt"))
                    code = "import numpy, pandas, sklearn"
                    imports[name].append(cluster.job_seconds("requirements.txt", code))
    for name, times in builds.items():
        print(
            f"First build, {name}: {statistics.median(times):.1f} s "
            f"({min(times):.1f} to {max(times):.1f}). "
            f"A job right after it imports all three in {statistics.median(imports[name]):.1f} s."
        )
    old_s, new_s = map(statistics.median, builds.values())
    verdict = "met" if old_s / new_s >= TARGET_SPEED_UP else "MISSED"
    print(f"{old_s / new_s:.1f} times as fast. The target of {TARGET_SPEED_UP} is {verdict}.")


def cached(jobs: int) -> None:
    tools = find_tools(None)
    cases = CACHED_CASES | {tool: file for tool, file in CASES_OF_TOOLS.items() if tool in tools}
    with cluster_of(ROOT) as cluster:
        subprocess.run([uv.find_uv_bin(), "lock", "--quiet"], cwd=cluster.work, check=True)
        for file in cases.values():
            cluster.job_seconds(file)
        cluster.wait_for_bytecode()
        times: dict[str | None, list[float]] = {x: [] for x in (None, *cases.values())}
        for number in range(jobs):
            for case, found in times.items():
                (cluster.work / "src/study/__init__.py").write_text(f"EDIT = {(number, case)}")
                found.append(cluster.job_seconds(case))
        import_s = cluster.job_seconds("requirements.txt", "import numpy, pandas, sklearn")
    bare_s = statistics.median(times[None])
    print(f"A job with no environment: {bare_s * 1000:.0f} ms. Cached environments add:")
    for name, file in cases.items():
        added_ms = (statistics.median(times[file]) - bare_s) * 1000
        verdict = "met" if added_ms < TARGET_ADDED_MS else "MISSED"
        print(f"  {name}: {added_ms:.0f} ms. The target of {TARGET_ADDED_MS} ms is {verdict}.")
    print(f"Once its bytecode is compiled, a job imports all three in {import_s:.1f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--builds", type=int, default=3, help="first builds by each release")
    parser.add_argument("--jobs", type=int, default=21, help="jobs in each cached environment")
    arguments = parser.parse_args()
    if arguments.builds:
        first_builds(arguments.builds)
    if arguments.jobs:
        cached(arguments.jobs)


if __name__ == "__main__":
    main()
