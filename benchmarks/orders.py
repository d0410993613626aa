"""Replays public traces under every queue order, and prints the manual's table of them."""

import argparse
import csv
import lzma
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from math import ceil, floor
from pathlib import Path
from typing import Any

from prediction import VENUS, gpubus

ORDERS = "fifo,sjf,backfill,fair,auto"
ROUNDINGS = {"up": ceil, "down": floor}
Replay = tuple[Path, str]  # A trace, and the cluster that it runs on.


def philly_by_virtual_cluster(data: Path, scratch: Path) -> list[Replay]:
    """Split the Philly trace into a file for each of its virtual clusters."""
    with (data / "philly_vc.csv").open() as file:
        hosts = {row["vc"]: row["node num"] for row in csv.DictReader(file)}
    header, *rows = lzma.decompress((data / "philly.csv.xz").read_bytes()).decode().splitlines()
    rows_of = defaultdict(list)
    for row in filter(None, rows):
        rows_of[row.rpartition(",")[2]].append(row)
    for name in hosts:
        (scratch / f"{name}.csv").write_text("\n".join([header, *rows_of[name]]))
    return [(scratch / f"{name}.csv", f"{count}x8") for name, count in hosts.items()]


def september(data: Path) -> list[Replay]:
    """Return the month of Venus that papers report on, as a replay for each virtual cluster."""
    with (data / "hosts.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [(data / f"{row['file']}.csv.xz", f"{row['hosts']}x8") for row in rows]


def two_thirds_of(cluster: str, rounding: str) -> str:
    """Return a cluster such as 9x8 with a third fewer hosts, but at least one."""
    hosts, _, gpus = cluster.partition("x")
    return f"{max(ROUNDINGS[rounding](int(hosts) * 2 / 3), 1)}x{gpus}"


def print_row(title: str, runs: list[dict[str, Any]], orders: list[str]) -> None:
    """Print each order's mean JCT and longest wait, over all the runs together."""
    cells = []
    for order in orders:
        jobs = [run[order]["jobs"] for run in runs]
        total_s = sum(each["mean_jct_s"] * each["completed"] for each in jobs)
        longest_s = max(each["max_wait_s"] for each in jobs)
        cells.append(f"{total_s / sum(each['completed'] for each in jobs):,.1f} ({longest_s:,.0f})")
    print("|", " | ".join([title, *cells]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="a folder with venus/, venus-september/, swf/ and philly/"
    )
    parser.add_argument("--queue", default=ORDERS)
    parser.add_argument("--placement", default="pack")
    parser.add_argument("--only", choices=("Venus", "September", "KTH", "Philly"))
    parser.add_argument(
        "--restart-cost", metavar="T", help="make all jobs preemptible, so that auto pauses them"
    )
    parser.add_argument(
        "--overload",
        choices=ROUNDINGS,
        help="keep two thirds of each cluster's hosts, rounded up or down",
    )
    parser.add_argument("--each", action="store_true", help="a row for each file too")
    arguments = parser.parse_args()
    data, orders = arguments.data, arguments.queue.split(",")

    def replay(job: Replay) -> Any:
        options = ["--queue", arguments.queue, "--placement", arguments.placement]
        if arguments.restart_cost:
            options += ["--preemptible", "--restart-cost", arguments.restart_cost]
        trace, cluster = job
        if arguments.overload:
            cluster = two_thirds_of(cluster, arguments.overload)
        runs = gpubus("simulate", "--trace", trace, "--cluster", cluster, *options)
        return runs if len(orders) > 1 else {orders[0]: runs}

    print("Mean JCT, and the longest wait, in seconds.\n| Trace |", " | ".join(orders), "|")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        traces = {
            "Venus": [
                (data / f"venus/{name}.csv.xz", f"{hosts}x8") for name, (hosts, *_) in VENUS.items()
            ],
            "September": september(data / "venus-september"),
            "KTH": [(data / "swf/KTH-SP2_filtered.swf.xz", "1x100")],
            "Philly": philly_by_virtual_cluster(data / "philly", Path(scratch)),
        }
        for title in [arguments.only] if arguments.only else traces:
            runs = list(pool.map(replay, traces[title]))
            if arguments.each:
                for (path, _), run in zip(traces[title], runs, strict=True):
                    print_row(path.name.partition(".")[0], [run], orders)
            print_row(title, runs, orders)


if __name__ == "__main__":
    main()
