"""A root host's runner becomes an account that may be unable to read gpubus's code."""

import subprocess
import sys

UNLOADED = """
import pkgutil, sys
import gpubus.services.host.accounts.spawned
from gpubus.services.host import workshop

loaded = set(sys.modules)
modules = pkgutil.walk_packages(workshop.__path__, f"{workshop.__name__}.")
print(*(each.name for each in modules if each.name not in loaded))
"""


def test_a_runner_has_loaded_all_of_its_workshop_before_it_changes_account():
    names = subprocess.check_output([sys.executable, "-c", UNLOADED], text=True).split()

    # The job scripts are read as text, and run by the jobs themselves.
    assert [name for name in names if ".job_scripts." not in name] == []
