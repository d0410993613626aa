"""A real Slurm of one node, on loopback, with its own ports, key and folders. It needs root."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from support.waiting import until

GPUS = 4
CONFIG = """\
ClusterName=gpubus-test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:{gpus}
NodeName=far NodeAddr=127.0.0.2 CPUs=1 State=CLOUD
PartitionName=main Nodes={host} MaxTime=1-0 State=UP
PartitionName=far Nodes=far State=UP
"""


class Slurm:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # A socket's path must be short.
        self.env = {"SLURM_CONF": str(self.folder / "slurm.conf")}
        self._daemons = []

    def start(self):
        folder = self.folder
        self._configure()
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._spawn("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        self._until((folder / "munge.socket").exists)
        self._spawn("slurmctld", "-D")
        self._spawn("slurmd", "-D")
        self._until(lambda: self.run("sinfo", "-hp", "main", "-o%t", check=False) == "idle")

    def stop(self):
        try:
            if len(self._daemons) == 3 and self._all_alive():
                self.clear()
        finally:
            for daemon in reversed(self._daemons):
                daemon.kill()
                daemon.wait()
            shutil.rmtree(self.folder)

    def run(self, *argv, check=True):
        env = {**os.environ, **self.env}
        done = subprocess.run(argv, env=env, capture_output=True, text=True, timeout=30)
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout.strip()

    def jobs(self, states="PENDING,RUNNING,COMPLETING"):
        return self.run("squeue", "--noheader", f"--states={states}", "--format=%A").split()

    def clear(self):
        if jobs := self.jobs():
            self.run("scancel", *jobs, check=False)
        until(lambda: not self.jobs())

    def _configure(self):
        folder = self.folder
        for name in ("state", "spool"):
            (folder / name).mkdir()
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        for index in range(GPUS):  # Slurm sets CUDA_VISIBLE_DEVICES only for device files.
            (folder / f"gpu{index}").symlink_to(os.devnull)
        gres = f"Name=gpu File={folder}/gpu[0-{GPUS - 1}] Flags=nvidia_gpu_env\n"
        (folder / "gres.conf").write_text(gres)
        with ExitStack() as held:
            listeners = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in "ab"]
            ports = [listener.getsockname()[1] for listener in listeners]
        host = socket.gethostname().partition(".")[0]
        config = CONFIG.format(host=host, ports=ports, folder=folder, gpus=GPUS)
        (folder / "slurm.conf").write_text(config)

    def _spawn(self, program, *arguments):
        path = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin")
        assert path, "install slurmctld, slurmd, slurm-client and munge"
        with open(self.folder / "daemons.log", "ab") as log:
            env = {**os.environ, **self.env}
            daemon = subprocess.Popen([path, *arguments], env=env, stdout=log, stderr=log)
        self._daemons.append(daemon)

    def _all_alive(self):
        return all(daemon.poll() is None for daemon in self._daemons)

    def _until(self, condition):
        until(lambda: not self._all_alive() or condition())
        assert self._all_alive(), (self.folder / "daemons.log").read_text()
