"""The ordinary keeper, which starts each job as a new program."""

from __future__ import annotations

import subprocess

from .order import Order
from .serve import Keeper


class Spawner:
    warm = False

    def fault(self) -> str | None:
        return None

    def objection(self, order: Order) -> str | None:
        return None

    def launch(self, order: Order, stdout: int, stderr: int) -> int:
        job = subprocess.Popen(
            order.argv,
            env=order.env,
            cwd=order.cwd,
            umask=order.umask,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            process_group=0,  # Still in our session, by which it is found if we are killed.
        )
        job.returncode = 0  # The keeper reaps it; Popen must not try to.
        return job.pid


def main(host_folder: str) -> None:
    Keeper(0, host_folder, Spawner()).serve()
