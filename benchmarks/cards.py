"""Replays Gavel's traces on unequal GPUs, and prints the mean JCTs beside an independent replay's.

The scheduler is not told the jobs' speeds. The independent replay ignores them, or knows them.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

from prediction import gpubus

MOVES = ("--preemptible", "--restart-cost", "120")


class Reference(NamedTuple):
    """A trace's cluster, and its mean JCTs in the independent replay, under FIFO."""

    gpus_per_host: int
    slowest_first_s: float
    known_speeds_s: float
    known_speeds_and_moves_s: float


REFERENCES = {
    "103959": Reference(2, 88_763, 67_146, 46_550),
    "e13805": Reference(4, 290_984, 115_903, 90_408),
    "11cb48": Reference(8, 168_699, 113_055, 92_170),
    "ed69ec": Reference(16, 472_346, 216_770, 181_543),
}
TITLES = ("Trace", "Jobs", "Slowest GPU first", "gpubus", "Speeds known")
TITLES_WITH_MOVES = ("gpubus, with moves", "Speeds known, with moves")


class Row(NamedTuple):
    jobs: int
    mean_jcts_s: tuple[float, ...]  # In the order of the titles.


def measure(folder: Path, name: str, reference: Reference) -> Row:
    gpus = reference.gpus_per_host
    command = (
        *("simulate", "--trace", folder / f"{name}.csv.xz", "--speeds", folder / "speeds.csv"),
        *("--cluster", f"1x{gpus}:V100:16G,1x{gpus}:P100:16G,2x{gpus}:K80:12G", "--queue", "fifo"),
    )
    staying = gpubus(*command)["jobs"]
    moving = gpubus(*command, *MOVES)["jobs"]
    if not staying["submitted"] == staying["completed"] == moving["completed"]:
        raise SystemExit(f"not all the jobs of {name} completed.")
    mean_jcts_s = (
        reference.slowest_first_s,
        staying["mean_jct_s"],
        reference.known_speeds_s,
        moving["mean_jct_s"],
        reference.known_speeds_and_moves_s,
    )
    return Row(staying["completed"], mean_jcts_s)


def over_all_jobs(rows: list[Row]) -> Row:
    jobs = sum(row.jobs for row in rows)
    totals_s = ([row.jobs * jct_s for jct_s in row.mean_jcts_s] for row in rows)
    return Row(jobs, tuple(sum(column) / jobs for column in zip(*totals_s, strict=True)))


def print_row(title: str, row: Row) -> None:
    cells = (f"{number:,.0f}" for number in (row.jobs, *row.mean_jcts_s))
    print("|", " | ".join([title, *cells]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder with the four traces and speeds.csv")
    folder = parser.parse_args().folder
    print("Mean JCT in seconds.\n|", " | ".join([*TITLES, *TITLES_WITH_MOVES]), "|")
    rows = []
    for name, reference in REFERENCES.items():
        rows.append(measure(folder, name, reference))
        print_row(name, rows[-1])
    print_row("All jobs", over_all_jobs(rows))


if __name__ == "__main__":
    main()
