"""`make fuzz`: fuzzes each parser for a while, and keeps an input for each fault that it finds."""

import argparse
import random
import resource
import sys
import tempfile
import time

from fuzz.judge import fault_in
from fuzz.targets import TARGETS

MEMORY_LIMIT_BYTES = 2**31


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--only", action="append", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=120, help="for each parser")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    print(f"Seed {options.seed}.", flush=True)
    found = [_fuzz(name, options.seed, options.seconds) for name in options.only or TARGETS]
    return int(any(found))


def _fuzz(name, seed, seconds):
    target, dice, tried, found = TARGETS[name], random.Random(seed), 0, {}
    deadline_s = time.monotonic() + seconds
    while time.monotonic() < deadline_s:
        data, tried = target.make(dice), tried + 1
        if fault := fault_in(target, data):
            found[fault] = min(found.get(fault, data), data, key=len)
    print(f"{name}: {tried:,} inputs, {len(found)} faults", flush=True)
    for fault, data in found.items():
        with tempfile.NamedTemporaryFile(prefix=f"fuzz-{name}-", delete=False) as file:
            file.write(data)
        print(f"  {fault}, on {file.name}: {data[:200]!r}", flush=True)
    return found


if __name__ == "__main__":
    sys.exit(main())
