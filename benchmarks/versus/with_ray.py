"""Ray: a GPU task that spawns the command, with its workers reused."""

import os
import subprocess
from pathlib import Path

import ray

from .contender import SLOTS, Command, Contender


class Ray(Contender):
    version = ray.__version__

    def __init__(self) -> None:
        if Path("/proc/net/route").read_text().count("\n") > 1:
            raise RuntimeError("Ray probes outside addresses, so it runs only where none is routed")
        ray.init(
            address="local",
            num_cpus=SLOTS,
            num_gpus=SLOTS,
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=100 * 2**20,
            _node_ip_address="127.0.0.2",  # Given 127.0.0.1, it looks for a public address.
            _temp_dir=os.getcwd(),
        )

        def spawn(command: Command) -> None:
            subprocess.run(command, check=True)

        # By default each GPU task gets a new worker, which takes most of a second.
        self._task = ray.remote(num_gpus=1, max_calls=0)(spawn)

    def run(self, command: Command, copies: int) -> None:
        ray.get([self._task.remote(command) for _ in range(copies)])

    def stop(self) -> None:
        ray.shutdown()
