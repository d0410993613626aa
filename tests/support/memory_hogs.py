"""Commands for jobs that hold memory in known ways. Sizes are in MiB."""

import sys

MIB = 2**20
_PRELUDE = """
import mmap, os, time
def take(mib): return b"x" * (mib << 20)
def hold(name):
    with open(f"{name}.started", "w") as file: print(os.getpid(), file=file)
    while not os.path.exists(f"{name}.go"): time.sleep(0.02)
"""


def python(code):
    """Return the arguments of `submit` that run the code, which may call `take` and `hold`."""
    return "--gpus", "0", "--", sys.executable, "-S", "-c", _PRELUDE + code


def holding(name, mib):
    """The job takes its memory, and keeps it until `release(name)`."""
    return python(f"kept = take({mib}); hold({name!r})")


def growing(step_mib, pause_s, most_mib):
    """The job takes more and more. If nothing stops it, it fails with the exit code 3."""
    return python(
        f"kept = []\n"
        f"for _ in range({most_mib // step_mib}):\n"
        f"    kept += [take({step_mib})]; time.sleep({pause_s})\n"
        f"raise SystemExit(3)"
    )


def with_workers(name, shared_mib, workers, own_mib):
    """The job forks workers, as a DataLoader does. Each shares its pages and takes some more."""
    return python(
        f"shared = take({shared_mib})\n"
        f"for _ in range({workers}):\n"
        f"    if not os.fork(): own = take({own_mib}); hold({name!r}); os._exit(0)\n"
        f"for _ in range({workers}):\n"
        f"    if os.wait()[1]: raise SystemExit(1)"
    )
