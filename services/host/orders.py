"""Turns a lease into a keeper's order: the job's folder, command and environment."""

import hashlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from gpubus.messages.frames import LeaseGrant
from gpubus.messages.hosts import Gpu
from gpubus.messages.jobs import Work, unpack_env
from gpubus.messages.records import from_plain
from gpubus.services.host.keeper.folder import LeaseFolder, uptime_s
from gpubus.services.host.keeper.order import TOKEN_LENGTH, TOKEN_VARIABLE, Order
from gpubus.services.host.leases import LeaseRecord

SYNTHETIC_ARGV = (os.fsencode(sys.executable), b"-m", b"gpubus.train.synthetic")
_SYNTHETIC_INHERITS = (b"PATH", b"HOME", b"LD_LIBRARY_PATH", b"PYTHONPATH", b"TMPDIR")


def lease_folder(host_folder: Path, user: str, job_id: int, number: int) -> LeaseFolder:
    """Filed under its owner, so that a request in one user's name reaches no other's."""
    return LeaseFolder(f"{host_folder}/jobs/{user}/{job_id}.{number}")


def synthetic_env() -> dict[bytes, bytes]:
    inherited = {key: os.environb[key] for key in _SYNTHETIC_INHERITS if key in os.environb}
    return {**inherited, b"OMP_NUM_THREADS": b"1", b"PYTHONUNBUFFERED": b"1"}


class Orders:
    def __init__(
        self,
        folder: Path,
        name: str,
        ledger_id: str,
        gpus: Sequence[Gpu],
        log_limit_bytes: int,
        work_share: float,
    ) -> None:
        self.host_folder = folder
        self._name, self._ledger_id, self._log_limit_bytes = name, ledger_id, log_limit_bytes
        self._work_share = work_share
        self._gpus = {gpu.index: gpu for gpu in gpus}

    def folder(self, lease: LeaseRecord) -> LeaseFolder:
        return lease_folder(self.host_folder, lease.user, lease.job_id, lease.number)

    def token(self, lease: LeaseRecord) -> str:
        """Marks the lease's processes, so that they can be found if their keeper dies."""
        digest = hashlib.sha256(f"{self._ledger_id}/{lease.number}".encode())
        return digest.hexdigest()[:TOKEN_LENGTH]

    def order(self, lease: LeaseRecord, grant: LeaseGrant) -> Order:
        spec = grant.spec
        if spec.budget_s is None:
            argv, env = list(spec.argv), unpack_env(grant.env)
        else:
            argv = [*SYNTHETIC_ARGV, b"--budget=%r" % spec.budget_s, b"--since=%r" % uptime_s()]
            argv.append(b"--share=%r" % self._work_share)
            env = synthetic_env()
        # Output is a pipe, where Python would otherwise hold a training's lines for hours.
        env.setdefault(b"PYTHONUNBUFFERED", b"1")
        env.update({k.encode(): v.encode() for k, v in self._variables(lease, grant).items()})
        return Order(
            folder=self.folder(lease).path,
            job_id=lease.job_id,
            argv=argv,
            env=env,
            cwd=spec.cwd,
            umask=spec.umask,
            time_s=spec.time_s,
            grace_s=spec.grace_s,
            log_limit_bytes=self._log_limit_bytes,
        )

    def reported_work(self, lease: LeaseRecord) -> Work | None:
        """A synthetic job's only output is one line of JSON."""
        try:
            with open(f"{self.folder(lease).path}/stdout.0", "rb") as output:
                return from_plain(Work, json.load(output))
        except (OSError, ValueError):
            return None

    def _variables(self, lease: LeaseRecord, grant: LeaseGrant) -> dict[str, str]:
        real = [gpu for index in lease.gpus if not (gpu := self._gpus[index]).emulated]
        return {
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # So that CUDA counts cards as NVML does.
            "CUDA_VISIBLE_DEVICES": ",".join(str(g.uuid if g.mig else g.index) for g in real),
            "GPUBUS_GPUS": ",".join(map(str, lease.gpus)),
            "GPUBUS_JOB_ID": str(lease.job_id),
            "GPUBUS_HOST": self._name,
            "GPUBUS_ATTEMPT": str(grant.attempt),
            TOKEN_VARIABLE: self.token(lease),
        }
