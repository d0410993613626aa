"""Accounts on a namespace machine that run release 0.3, and are then upgraded."""

import shlex

from support.cluster import ROOT
from support.installations import RELEASE_0_3, copy_commit

OLD_SOURCE = "/var/lib/gpubus-0.3"


def with_0_3(account):
    machine = account.machine
    if not machine.path(OLD_SOURCE).exists():
        copy_commit(RELEASE_0_3, machine.path(OLD_SOURCE))
        machine.sh(f"chmod -R a+rX {OLD_SOURCE}")
    account.env["PYTHONPATH"] = f"{OLD_SOURCE}/src"
    assert account.ok("--version") == "gpubus 0.3.0\n"
    return account


def install_this_release(machine):
    """Put this release where 0.3 was installed."""
    machine.sh(f"rm -r {OLD_SOURCE}; ln -s {shlex.quote(str(ROOT))} {OLD_SOURCE}")
