"""Checks the simulator against theory, against real runs and against published replays."""

import argparse
import json
import lzma
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from math import factorial
from pathlib import Path
from statistics import fmean
from typing import Any

EXAMPLES = Path(__file__).parents[1] / "examples"
GPUBUS = [sys.executable, "-m", "gpubus"]
CALIBRATION_SEED = 100

# Hosts of 8 GPUs, and the mean JCT under FIFO and SJF from an independent replay.
VENUS = {
    "vc8Gr": (6, 18972.8, 18702.6),
    "vcEwI": (9, 12300.4, 11315.1),
    "vcHvQ": (8, 8833.6, 7534.7),
    "vcKrE": (4, 72144.5, 44198.4),
    "vcLTP": (8, 31843.6, 25826.8),
    "vcWoR": (8, 178600.7, 15651.2),
    "vcefl": (10, 10433.5, 10433.5),
    "vchbv": (9, 13933.1, 13194.3),
    "vcvGl": (20, 417697.8, 46588.3),
    "vcvlY": (8, 19258.8, 19258.8),
}
MMC = """
[[host]]
name = "host0"
slots = 4
beacon = "1h"
[[client]]
name = "client0"
interarrival_mean = {gap}
duration_mean = 3
max_jobs = {jobs}
"""


def gpubus(*arguments: object) -> Any:
    result = subprocess.run([*GPUBUS, *map(str, arguments), "--json"], capture_output=True)
    if not result.stdout:
        sys.exit(result.stderr.decode())
    return json.loads(result.stdout)


def erlang_wait_s(slots: int, load: float, duration_s: float) -> float:
    """The mean wait of an M/M/c queue."""
    offered = slots * load
    busy = offered**slots / factorial(slots) / (1 - load)
    waits = busy / (busy + sum(offered**n / factorial(n) for n in range(slots)))
    return waits * duration_s / (slots - offered)


def queueing_theory(arguments: argparse.Namespace, folder: Path) -> None:
    scenario = folder / "mmc.toml"
    scenario.write_text(MMC.format(gap=3 / (4 * 0.7), jobs=arguments.jobs))
    with ThreadPoolExecutor() as pool:
        rows = pool.map(lambda seed: gpubus("simulate", scenario, "--seeds", seed)[0], (1, 2, 3))
        waits_s = [row["mean_wait_s"] for row in rows]
    expected_s = erlang_wait_s(4, 0.7, 3)
    print(f"mean waits {waits_s}; formula {expected_s:.4f}; {fmean(waits_s) / expected_s - 1:+.2%}")


def parity(arguments: argparse.Namespace, folder: Path) -> None:
    print("scenario     seed  emulated  simulated     gap  wait/JCT  not passed")
    for name in arguments.scenarios:
        scenario, like = EXAMPLES / f"{name}.toml", folder / f"{name}-like"
        gpubus("emulate", scenario, "--seed", CALIBRATION_SEED, "--out", like)
        for seed in range(1, arguments.seeds + 1):
            real, twin = folder / f"{name}-{seed}-real", folder / f"{name}-{seed}-simulated"
            a = gpubus("emulate", scenario, "--seed", seed, "--out", real)["jobs"]
            b = gpubus("simulate", scenario, "--seed", seed, "--like", like, "--out", twin)["jobs"]
            checks = [c for c in gpubus("parity", real, twin) if c["verdict"] != "PASS"]
            others = ", ".join(f"{check['verdict']} {check['check']}" for check in checks)
            print(
                f"{name:<12} {seed:4} {a['mean_jct_s']:8.3f}s {b['mean_jct_s']:9.3f}s "
                f"{b['mean_jct_s'] / a['mean_jct_s'] - 1:+7.2%} "
                f"{a['mean_wait_s'] / a['mean_jct_s']:9.0%}  {others}",
                flush=True,
            )


def venus(arguments: argparse.Namespace, folder: Path) -> None:
    for name, (hosts, *published) in VENUS.items():
        trace = arguments.folder / f"{name}.csv.xz"
        runs = gpubus(
            "simulate", "--trace", trace, "--cluster", f"{hosts}x8", "--queue", "fifo,sjf"
        )
        ours = [runs[order]["jobs"]["mean_jct_s"] for order in ("fifo", "sjf")]
        cells = (f"{a:10.1f} ({a / b - 1:+.3%})" for a, b in zip(ours, published, strict=True))
        print(name, *cells)


def scale(arguments: argparse.Namespace, folder: Path) -> None:
    header, *rows = filter(
        None, lzma.decompress(arguments.trace.read_bytes()).decode().splitlines()
    )
    for copies in (1, 10):  # Each copy is the same jobs, 100 days later.
        trace = folder / "trace.csv"
        with trace.open("w") as file:
            print(header, file=file)
            for copy in range(copies):
                for instant, _, rest in (row.partition(",") for row in rows):
                    later = datetime.fromisoformat(instant) + timedelta(days=100 * copy)
                    print(later, rest, sep=",", file=file)
        command = [*GPUBUS, "simulate", "--trace", str(trace), "--cluster", arguments.cluster]
        began_s = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        assert status == 0
        took_s = time.perf_counter() - began_s
        print(f"{copies * len(rows):,} jobs: {took_s:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    checks = parser.add_subparsers(required=True)
    check = checks.add_parser("theory", help="a 4-slot host at load 0.7 against M/M/c")
    check.add_argument("--jobs", type=int, default=200_000)
    check.set_defaults(run=queueing_theory)
    check = checks.add_parser("parity", help="emulation against simulation; keep the machine idle")
    check.add_argument("scenarios", nargs="*", default=["minimal", "two-vlans", "queue-heavy"])
    check.add_argument("--seeds", type=int, default=5)
    check.set_defaults(run=parity)
    check = checks.add_parser("venus", help="the Venus files of the Helios traces")
    check.add_argument("folder", type=Path)
    check.set_defaults(run=venus)
    check = checks.add_parser(
        "scale", help="time and memory on the Philly trace, once and ten times"
    )
    check.add_argument("trace", type=Path, help="philly.csv.xz")
    check.add_argument("--cluster", default="352x8")
    check.set_defaults(run=scale)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="gpubus-") as folder:
        arguments.run(arguments, Path(folder))


if __name__ == "__main__":
    main()
