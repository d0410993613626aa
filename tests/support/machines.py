"""Machines made of namespaces, with real accounts, on networks that can really lose packets.

All that a machine writes is in memory and all that it runs is under its own init, which ends with
the pipe from this process. So nothing is left behind, even by a test run that is killed.
"""

import json
import os
import shlex
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support.cluster import ROOT
from support.tools import TOOLS
from support.waiting import until

PATIENCE_S = 100
RECORDS = "/tmp/records"  # Where any job, even a confined one, notes what it did.
_SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_SOURCES = ("src", "bus", "messages", "services")
_OWN_FOLDERS = {"/tmp": 1777, "/var/tmp": 1777, "/var/lib": 755, "/home": 755, "/root": 755}
_DISK = ("/etc", "/home", "/var/tmp", RECORDS)  # What a machine still has after a power cut.
_INIT = "echo up; exec env --ignore-signal=CHLD cat"  # Ignoring it reaps the orphans.

_BOOT = """
hostname {name}
ip link set lo up
cp -a /etc /run/etc
mount --bind /run/etc /etc
rm -f /etc/machine-id /etc/hosts /etc/nsswitch.conf /etc/profile
echo {machine_id} >/etc/machine-id
echo '127.0.0.1 localhost' >/etc/hosts
printf '%s: files\\n' passwd group shadow hosts >/etc/nsswitch.conf
echo export PATH={path} >/etc/profile
mkdir -m 1777 {records}
cat /proc/sys/kernel/random/uuid >/run/boot_id
mount --bind /run/boot_id /proc/sys/kernel/random/boot_id
"""

# `sh job.sh NAME CODE` counts aloud until it is released, and then exits with that code.
RECORDING_JOB = f"""\
record={RECORDS}/$1
id -un >>$record.starts
say() {{ echo "$1"; echo "$1" >>$record.said; }}
until [ -e $record.go ]; do say "line $((n += 1))"; sleep 0.3; done
say "the end"
echo "$2" >>$record.ends
exit "$2"
"""


def _run(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class _Namespaces:
    def __init__(self, *kinds, script=""):
        self._holder = subprocess.Popen(
            ["unshare", *kinds, "sh", "-ec", f"{script}\n{_INIT}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": _SYSTEM_PATH},
            umask=0o022,
            cwd="/",
        )
        self.pid = self._holder.pid
        assert self._holder.stdout.readline() == b"up\n", "these tests need a real root"

    def close(self):
        self._holder.communicate(timeout=PATIENCE_S)


def _mounts(places, covers):
    """A script that hides each of `covers` under an empty folder, and shows each of `places`."""
    lines = ["mount -t tmpfs -o mode=755 run /run"]
    for n, real in enumerate(places):
        lines.append(f"mount --rbind -o X-mount.mkdir {shlex.quote(str(real))} /run/{n}")
    for folder, mode in sorted(covers.items()):
        lines.append(f"mount -t tmpfs -o X-mount.mkdir,mode={mode} own {shlex.quote(folder)}")
    for n, shown in enumerate(places.values()):
        lines.append(f"mount --move -o X-mount.mkdir /run/{n} {shlex.quote(str(shown))}")
    return "\n".join(lines)


class Machine:
    """Every account can run gpubus, unless `sealed`: then it is in root's private home."""

    def __init__(self, name, *, sealed=False):
        self.name, self.addresses = name, {}
        venv, tree = (Path("/root/venv"), Path("/root/tree")) if sealed else (sys.prefix, ROOT)
        places = {Path(sys.base_prefix): sys.base_prefix, Path(sys.prefix): venv}
        places |= {ROOT / each: tree / each for each in _SOURCES}
        places |= {TOOLS: TOOLS} if TOOLS.exists() else {}
        closed = {up for path in places for up in path.parents if not up.stat().st_mode & 0o001}
        covers = dict.fromkeys(map(str, closed), 755) | _OWN_FOLDERS
        covers |= {"/root": 700} if sealed else {}
        self.python = f"{venv}/bin/python"
        self.env = {
            "PATH": _SYSTEM_PATH if sealed else f"{venv}/bin:{_SYSTEM_PATH}",
            "PYTHONPATH": f"{tree}/src",
            "LANG": "C.UTF-8",
        }
        boot = _BOOT.format(
            name=name,
            machine_id=uuid.uuid4().hex,
            path=shlex.quote(self.env["PATH"]),
            records=RECORDS,
        )
        self._boot_script = _mounts(places, covers) + boot
        self._commands = []
        self._disk = {}  # While the machine is off: an open descriptor for each folder.
        self._boot()
        self.root = Account(self, "root", "/root")

    def _boot(self):
        self._namespaces = _Namespaces(
            *("--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"),
            script=self._boot_script,
        )
        self.pid = self._namespaces.pid

    def close(self):
        if not self._disk:
            self._namespaces.close()
        while self._disk:
            os.close(self._disk.popitem()[1])
        for command in self._commands:
            command.__exit__(None, None, None)

    def power_off(self):
        """End the namespaces, and so every process at once. `Site.power_off` unplugs it too."""
        self._disk = {folder: os.open(self.path(folder), os.O_RDONLY) for folder in _DISK}
        self._namespaces.close()

    def power_on(self):
        """Boot with a new boot id, the files that the machine had, and no gpubus running."""
        self._boot()
        self.path("/root/work").mkdir()
        while self._disk:
            folder, fd = self._disk.popitem()
            source = f"/proc/{os.getpid()}/fd/{fd}/."
            _run("cp", "--archive", "--remove-destination", source, f"{self.path(folder)}/")
            os.close(fd)

    def path(self, inside):
        """The machine's file of that name, as this process can reach it."""
        return Path(f"/proc/{self.pid}/root{inside}")

    def command(self, *command):
        """The words that run the command on this machine."""
        enter = ["nsenter", f"--target={self.pid}", "--mount", "--net", "--uts"]
        return [*enter, f"--pid=/proc/{self.pid}/ns/pid_for_children", *map(str, command)]

    def spawn(self, *command):
        process = subprocess.Popen(
            self.command(*command),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            umask=0o022,
        )
        self._commands.append(process)
        return process

    def sh(self, line):
        return self.root.sh(line)

    def add_account(self, name):
        self.sh(f"useradd --no-log-init --no-create-home --user-group --shell /bin/sh {name}")
        self.sh(f"install -d -m 700 -o {name} -g {name} /home/{name}")
        return Account(self, name, f"/home/{name}")

    def is_running(self, pid):
        return self.path(f"/proc/{pid}").exists()

    def record(self, name):
        """The lines that jobs here have added to that record."""
        path = self.path(f"{RECORDS}/{name}")
        return path.read_text().splitlines() if path.exists() else []

    def release(self, name):
        self.path(f"{RECORDS}/{name}.go").touch()

    @contextmanager
    def dropping(self, match):
        """On the way in, so that the sender is told nothing. Gives a count of what was dropped."""
        table = f"inet t{uuid.uuid4().hex}"
        chain = f"chain in {{ type filter hook input priority 0; {match} counter drop; }}"
        self.sh(f"nft 'table {table} {{ {chain}; }}'")
        try:
            yield lambda: int(self.sh(f"nft list table {table}").split("packets")[1].split()[0])
        finally:
            self.sh(f"nft delete table {table}")

    def service_logs(self):
        if self._disk:
            return {}
        homes = [self.path("/root"), *self.path("/home").iterdir()]
        logs = [log for home in homes for log in home.glob(".local/state/gpubus/logs/*")]
        logs += [log for home in homes for log in home.glob(".local/state/gpubus/hosts/*/*.log")]
        return {f"{self.name}: {log.name}": log.read_text(errors="replace") for log in logs}


class Account:
    """Someone at a machine's prompt, in their folder `work`, with gpubus's default home."""

    def __init__(self, machine, name, home):
        self.machine, self.name, self.home = machine, name, home
        self.state = f"{home}/.local/state/gpubus"
        self.env = dict(machine.env)
        self._folder = home
        self.sh("mkdir work")
        self._folder = f"{home}/work"
        self.write("job.sh", RECORDING_JOB)

    @property
    def work(self):
        return self.machine.path(f"{self.home}/work")

    def spawn(self, *command):
        return self.machine.spawn(*self.as_them(*command))

    def as_them(self, *command):
        """The words with which the machine's root runs the command as this account."""
        env = {**self.env, "HOME": self.home, "USER": self.name, "LOGNAME": self.name}
        return (
            *("setpriv", f"--reuid={self.name}", f"--regid={self.name}", "--init-groups"),
            *("env", "-i", f"--chdir={self._folder}", *(f"{k}={v}" for k, v in env.items())),
            *command,
        )

    def run(self, *command):
        return finish(self.spawn(*command))

    def sh(self, line):
        result = self.run("sh", "-ec", line)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def write(self, name, text):
        self.sh(f"printf %s {shlex.quote(text)} >{name}")

    def configure(self, text):
        self.sh(f"mkdir -p {self.state}")
        self.write(f"{self.state}/gpubus.toml", text)

    def start(self, *arguments):
        return self.spawn(self.machine.python, "-m", "gpubus", *arguments)

    def gpubus(self, *arguments):
        result = finish(self.start(*arguments))
        # What a rank prints comes after its name, and torchrun can lose a race as it exits.
        assert "\nTraceback" not in f"\n{result.stderr}", result.stderr
        return result

    def ok(self, *arguments):
        result = self.gpubus(*arguments)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def refused(self, *arguments):
        """What a command says when it fails, as it must."""
        result = self.gpubus(*arguments)
        assert (result.returncode, result.stdout) == (1, ""), result.stderr
        return result.stderr

    def json(self, *arguments):
        return json.loads(self.ok(*arguments, "--json"))

    def invite(self, *arguments):
        return self.ok("invite", *arguments).strip()

    def submit(self, *arguments):
        return int(self.ok("submit", *arguments))

    def submit_recording(self, name, *options, exit_code=0):
        return self.submit("--name", name, *options, "--", "sh", "job.sh", name, exit_code)

    def show(self, job_id):
        return self.json("show", job_id)

    def wait(self, *job_ids):
        result = self.gpubus("wait", *job_ids, "--json", "--timeout", 90)
        assert result.returncode in (0, 1) and result.stdout, result.stderr
        return json.loads(result.stdout)

    def until_reason(self, job_id, words):
        """Waits until the job's reason has those words, and gives that reason."""
        return until(lambda: words in (reason := self.show(job_id)["reason"] or "") and reason)

    def push(self, name, contents, *options):
        """Pushes a data set of one file, `x`, from a folder that no snapshot takes."""
        self.sh(f"mkdir -p ../{name}")
        (self.work.parent / name / "x").write_bytes(contents)
        return self.gpubus("data", "push", f"../{name}", "--name", name, *options)

    def host_states(self):
        return {host["name"]: host["state"] for host in self.json("hosts")}

    def pid_of(self, role):
        def find():
            services = json.loads(self.gpubus("status", "--json").stdout)["services"]
            return next((each["pid"] for each in services if each["role"] == role), None)

        return until(find)


def on_a_small_disk(machine, size_bytes):
    """Return the new account `lab`, whose gpubus keeps its state on a disk of that size."""
    owner = machine.add_account("lab")
    owner.sh(f"mkdir -p {owner.state}")
    machine.sh(f"mount -t tmpfs -o size={size_bytes},mode=700,uid=lab disk {owner.state}")
    return owner


def finish(process):
    stdout, stderr = process.communicate(timeout=PATIENCE_S)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


class Site(ExitStack):
    """Machines, and a switch for each subnet. Nothing routes between the subnets."""

    def __init__(self):
        super().__init__()
        self._machines, self._subnets = [], set()
        self._switches = _Namespaces("--net")
        self.callback(self._switches.close)

    def add_machine(self, name, *subnets, sealed=False):
        """On subnet N, its interface is ethN and its address is in 10.N.0.0/24."""
        machine = Machine(name, sealed=sealed)
        self.callback(machine.close)
        self.callback(_show_troubles, machine)
        self._machines.append(machine)
        for subnet in subnets:
            if subnet not in self._subnets:
                self._subnets.add(subnet)
                self._at_the_switches(f"ip link add name net{subnet} up type bridge")
            machine.addresses[subnet] = f"10.{subnet}.0.{len(self._machines)}"
        self._plug_in(machine)
        return machine

    def power_off(self, machine):
        """Its cables go first, so that no other machine sees a connection close."""
        for subnet in machine.addresses:
            self._at_the_switches(f"ip link delete {machine.name}-{subnet}")
        machine.power_off()

    def power_on(self, machine):
        machine.power_on()
        self._plug_in(machine)

    def _plug_in(self, machine):
        for subnet, address in machine.addresses.items():
            port, own = f"{machine.name}-{subnet}", f"eth{subnet}"
            self._at_the_switches(
                f"ip link add name {port} up master net{subnet} type veth "
                f"peer name {own} netns {machine.pid}"
            )
            machine.sh(f"ip address add {address}/24 dev {own}; ip link set {own} up")

    @contextmanager
    def cut(self, one, other):
        """Drops every packet between two machines. Gives a count of them."""
        (subnet,) = one.addresses.keys() & other.addresses.keys()
        with (
            one.dropping(f"ip saddr {other.addresses[subnet]}") as here,
            other.dropping(f"ip saddr {one.addresses[subnet]}") as there,
        ):
            yield lambda: here() + there()

    @contextmanager
    def slowed(self, machine, subnet, rate):
        """Limits both directions of a machine's link."""
        ends = {machine.sh: f"eth{subnet}", self._at_the_switches: f"{machine.name}-{subnet}"}
        with ExitStack() as undo:
            for sh, device in ends.items():
                sh(f"tc qdisc add dev {device} root tbf rate {rate} burst 16kb latency 200ms")
                undo.callback(sh, f"tc qdisc delete dev {device} root")
            yield

    def _at_the_switches(self, line):
        _run("nsenter", f"--target={self._switches.pid}", "--net", "sh", "-ec", line)


def _show_troubles(machine):
    """The logs go with the machine, and pytest shows this only for a test that failed."""
    for name, text in machine.service_logs().items():
        if lines := [line for line in text.splitlines() if '"level": "debug"' not in line]:
            print(f"--- {name}", *lines[-15:], sep="\n")
