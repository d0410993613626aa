"""What the commands that make or read a run share: its folder and its summary."""

import argparse
from pathlib import Path

from gpubus.cli.arguments import count
from gpubus.cli.tables import print_fields, print_json, print_table
from gpubus.cli.terminal import say
from gpubus.reports import figures
from gpubus.reports.summary import Summary

MOST_ROWS = 12


def add_seed(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=count, metavar="N", help="in place of the scenario's")


def print_summary(summary: Summary, *, as_json: bool, folder: Path | None = None) -> None:
    if as_json:
        print_json(summary)
    else:
        print_fields({"run": figures.title(summary), **figures.headline(summary)})
        for header, rows in figures.tables(summary):
            print()
            print_table([title.upper() for title in header], rows[:MOST_ROWS])
            if len(rows) > MOST_ROWS:
                print(f"and {len(rows) - MOST_ROWS:,} more, which --json has")
    for line in figures.warnings(summary):
        say(line)
    if folder:
        say(f"the run is in {folder}. For its page: gpubus report {folder}")
