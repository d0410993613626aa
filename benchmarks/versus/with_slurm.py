"""Slurm, tuned to schedule at once, with an `srun` for each job: quicker than `sbatch` arrays."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

from .contender import SLOTS, Command, Contender, poll

SRUN = ("srun", "--quiet", "--gres=gpu:1")
POLL_S = 0.05


class Slurm(Contender):
    def __init__(self) -> None:
        for program in ("munged", "slurmctld", "slurmd", "srun"):
            if not shutil.which(program):
                raise RuntimeError(f"{program} is not installed")
        if os.getuid():
            raise RuntimeError("its daemons need root")
        folder = Path.cwd()
        os.environ["SLURM_CONF"] = os.fspath(_configure(folder))
        self.version = _output("srun", "--version").split()[-1]
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._daemons = [subprocess.Popen(["munged", "-Ff", f"--socket={folder}/munge", *files])]
        poll(lambda: self._all_alive() and (folder / "munge").exists(), POLL_S)
        self._daemons += [subprocess.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
        poll(lambda: self._all_alive() and _output("sinfo", "-ho%t") == "idle", POLL_S)

    def run(self, command: Command, copies: int) -> None:
        jobs = [subprocess.Popen([*SRUN, *command]) for _ in range(copies)]
        if failures := [code for job in jobs if (code := job.wait())]:
            raise RuntimeError(f"srun ended with {failures[0]}")

    def stop(self) -> None:
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()

    def _all_alive(self) -> bool:
        for daemon in self._daemons:
            if daemon.poll() is not None:
                raise RuntimeError(f"{daemon.args!r} ended with {daemon.returncode}")
        return True


def _output(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def _configure(folder: Path) -> Path:
    host = socket.gethostname().partition(".")[0]
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    for slot in range(SLOTS):
        (folder / f"card{slot}").symlink_to(os.devnull)
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/card[0-{SLOTS - 1}]\n")
    settings = {
        "ClusterName": "versus",
        "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,sched_interval=1",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "GresTypes": "gpu",
        "ProctrackType": "proctrack/pgid",
        "MailProg": "/bin/true",
        "SlurmUser": "root",
        "AuthInfo": f"socket={folder}/munge",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPidFile": folder / "controller.pid",
        "StateSaveLocation": folder / "controller",
        "SlurmdPidFile": folder / "node.pid",
        "SlurmdSpoolDir": folder / "node",
        "SlurmdParameters": "config_overrides",  # The machine may have fewer cores than slots.
        "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs={SLOTS} Gres=gpu:{SLOTS}",
        "PartitionName": f"all Nodes={host} Default=YES",
    }
    for name in ("controller", "node"):
        (folder / name).mkdir()
    path = folder / "slurm.conf"
    path.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    return path
