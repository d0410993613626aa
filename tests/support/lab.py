"""Several homes that join one head over loopback, each as if on a machine of its own.

Run by root, such a host runs others' jobs as `nobody`. So jobs and tests meet in `lab.board`,
a folder that any account can write.
"""

import shutil
import tempfile
from pathlib import Path

from support.cluster import Cluster
from support.waiting import until


class Lab:
    def __init__(self, folder):
        self._folder, self.machines = folder, {}
        self._public = Path(tempfile.mkdtemp(prefix="gpubus-lab-"))
        self._public.chmod(0o755)
        self.board = self._public / "board"
        self.board.mkdir()
        self.board.chmod(0o777)
        self.head = self.machine("head")

    def machine(self, name, machine_id=None):
        (self._folder / name).mkdir()
        machine = self.machines[name] = Cluster(self._folder / name)
        machine.env["GPUBUS_MACHINE_ID"] = machine_id or name
        return machine

    def start(self, settings=""):
        """The head has no host, unless the settings give it one."""
        self.head.configure(settings)
        self.head.up()
        return self

    def invite(self, role, name, *options):
        return self.head.ok("invite", f"--{role}", name, *options).stdout.decode().strip()

    def host(self, name, *options, gpus=2, machine_id=None, settings=""):
        machine = self.machine(name, machine_id)
        machine.configure(
            f'joined = true\n[[host]]\nname = "{name}"\nbeacon = "0.2s"\n'
            f'accounts_dir = "{self._public}/accounts"\n{self._board_for_confined_jobs()}'
            f"{settings}"
        )
        machine.ok("join", self.invite("host", name, *options), "--emulate-gpus", gpus)
        return machine

    def _board_for_confined_jobs(self):
        return f'confine_write = ["{self.board}"]\n'

    def user(self, name, *options, machine_id=None):
        machine = self.machine(name, machine_id)
        machine.ok("join", self.invite("user", name, *options))
        return machine

    def router(self, name, *options):
        machine = self.machine(name)
        machine.ok("join", self.invite("router", name, *options))
        return machine

    def held(self, name):
        """A shell line that notes each start, and then runs until `release(name)`."""
        at = self.board / name
        return f"echo $$ >> {at}.started; until [ -e {at}.go ]; do sleep 0.02; done"

    def starts(self, name, at_least=1):
        """The pid of each start."""
        path = self.board / f"{name}.started"
        until(lambda: path.exists() and path.read_text().count("\n") >= at_least)
        return [int(pid) for pid in path.read_text().split()]

    def release(self, name):
        (self.board / f"{name}.go").touch()

    def host_states(self):
        return {host["name"]: host["state"] for host in self.head.json("hosts")}

    def destroy(self):
        for name in {path.stem for path in self.board.glob("*.started")}:
            self.release(name)
        for machine in self.machines.values():
            machine.destroy()
        shutil.rmtree(self._public, ignore_errors=True)
