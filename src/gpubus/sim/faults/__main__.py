"""Runs many seeds of the fault simulation, on all the machine's processors."""

import argparse
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from gpubus.sim.faults.seeds import KINDS, try_seed


def main() -> None:
    parser = argparse.ArgumentParser(description="Run the fault simulation.")
    parser.add_argument("--seeds", type=int, default=1000, help="how many")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--only", choices=KINDS, help="play this kind of trial with every seed")
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.seeds)
    play = partial(try_seed, only=arguments.only)
    with ProcessPoolExecutor(os.cpu_count()) as pool:
        counts = sum(pool.map(play, seeds, chunksize=20), Counter[str]())
    tally = ", ".join(f"{count:,} {kind}" for kind, count in counts.most_common())
    print(f"{len(seeds):,} seeds passed: {tally}")


if __name__ == "__main__":
    main()
