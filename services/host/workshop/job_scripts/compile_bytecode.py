"""Compiles the Python files of a shared environment, on idle cores: `python -c THIS SHARED`.

It goes on where an earlier run stopped, and stops if the environment is pruned.
"""

import compileall
import os
import sys
import warnings


def main(shared: str) -> None:
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    warnings.simplefilter("ignore")
    os.chdir(shared)  # Through relative paths, no write can bring a pruned folder back.
    for folder, subfolders, files in os.walk("."):
        subfolders[:] = [name for name in subfolders if name != "tests"]
        for name in files if "site-packages" in folder else ():
            if not os.path.exists(os.path.join(shared, "ready")):
                return
            compileall.compile_file(
                os.path.join(folder, name), os.path.join(shared, folder), quiet=2
            )
    with open("compiled", "w"):
        pass


if __name__ == "__main__":
    main(sys.argv[1])
