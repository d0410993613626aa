"""What gpubus adds to an empty job on an idle cluster, beside the machine's own floors.

Overhead is the JCT on the client's clock, from calling submit until wait returns, less the
job's run time. The cluster has its defaults: CURVE, an fsynced journal, and logs kept.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gpubus

EMPTY = ["true"]
GPUBUS = [sys.executable, "-m", "gpubus"]
WARM_UP_JOBS = 10
IDLE_S = 0.02  # Between jobs, so that each finds the cluster idle.


def timed(action: Callable[[], object]) -> float:
    began_s = time.perf_counter()
    action()
    return time.perf_counter() - began_s


def overhead_s(client: gpubus.Client) -> float:
    began_s = time.perf_counter()
    result = client.submit(EMPTY).wait()
    jct_s = time.perf_counter() - began_s
    assert result.state == "succeeded" and result.run_s is not None, result
    return jct_s - result.run_s


def fsync_s(path: Path) -> float:
    with path.open("ab", buffering=0) as file:
        file.write(bytes(4096))
        return timed(lambda: os.fsync(file.fileno()))


def measure(folder: Path, jobs: int, burst: int) -> None:
    samples: dict[str, list[float]] = {"overhead": [], "bare spawn": [], "one fsync": []}
    with gpubus.Client() as client:
        client.wait(client.submit_many([EMPTY] * WARM_UP_JOBS))
        for _ in range(jobs):  # Interleaved, so that all three meet the same noise.
            time.sleep(IDLE_S)
            samples["overhead"].append(overhead_s(client))
            time.sleep(IDLE_S)
            samples["bare spawn"].append(timed(lambda: subprocess.run(EMPTY, check=True)))
            samples["one fsync"].append(fsync_s(folder / "probe"))
        burst_s = timed(lambda: client.wait(client.submit_many([EMPTY] * burst)))

    spawn_s = statistics.median(samples["bare spawn"])
    print(f"{jobs} samples   median      p99   median / bare spawn")
    for name, values in samples.items():
        median_s = statistics.median(values)
        p99_s = statistics.quantiles(values, n=100, method="inclusive")[98]
        print(
            f"{name:<11} {median_s * 1e3:6.2f} ms {p99_s * 1e3:5.2f} ms {median_s / spawn_s:7.1f}"
        )
    print(f"{burst} empty jobs at once on 4 slots: {burst / burst_s:.0f} a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=300, help="samples (default 300)")
    parser.add_argument("--burst", type=int, default=2000, help="jobs at once (default 2000)")
    parser.add_argument("--dir", default="/var/tmp", help="a folder on the disk to measure")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="gpubus-", dir=arguments.dir) as home:
        os.environ["GPUBUS_HOME"] = home
        subprocess.run([*GPUBUS, "up", "--emulate-gpus", "4"], check=True)
        try:
            measure(Path(home), arguments.jobs, arguments.burst)
        finally:
            subprocess.run([*GPUBUS, "down", "--cancel"], check=True)


if __name__ == "__main__":
    main()
