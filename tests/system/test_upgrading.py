"""The two promises of a release, checked against release 0.3 as git history has it.

1. A program written against 0.3 keeps working: its commands, flags, exports, keywords and JSON
   fields are all still there.
2. All that 0.3 stored still opens, and its clients, hosts and routers work beside newer ones.

These tests drive each release only as a user can, so that no change to the package's own modules
calls for a change here. They need git's whole history and a package index.
"""

import json
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import NamedTuple

import pytest

import gpubus
from support.cluster import ROOT
from support.installations import (
    RELEASE_0_3,
    InstalledLab,
    build_wheels,
    copy_commit,
    copy_working_tree,
    run,
)
from support.waiting import PATIENCE_S, until

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]


class Release(NamedTuple):
    version: str
    wheels: Path


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    source = copy_commit(RELEASE_0_3, folder / "source")
    return Release(version="0.3.0", wheels=build_wheels(source, folder / "wheels"))


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new")
    source = copy_working_tree(folder / "source")
    return Release(version=gpubus.__version__, wheels=build_wheels(source, folder / "wheels"))


def python_on(machine, *arguments):
    return run(machine.installation.python, *arguments, env=machine.env, cwd=machine.work)


# The upgrade of a lab that is in use.

# Each program is given a file, to which every job adds its id as it starts, and a host's name.
USE_THE_PYTHON_API = """
import asyncio, os, pathlib, sys
import gpubus

starts, host = sys.argv[1:]
note = f"echo $GPUBUS_JOB_ID >> {starts}"

with gpubus.Client() as client:
    line = f"{note}; echo $WORD | tee api.txt"
    job = client.submit(line, shell=True, host=host, env={"WORD": "hi"})
    assert job.wait().state == "succeeded", job.show()
    assert client.job(job.id).logs() == b"hi\\n"
    job.fetch(f"api-{job.id}")
    assert pathlib.Path(f"api-{job.id}/api.txt").read_text() == "hi\\n"
    many = client.submit_many([f"{note}; echo {n}" for n in "ab"], shell=True, host=host, after=job)
    assert [result.exit_code for result in client.wait(many)] == [0, 0]
    assert [each.logs() for each in many] == [b"a\\n", b"b\\n"]


async def submit_an_array():
    async with gpubus.AsyncClient() as client:
        jobs = await client.submit(note + "; echo {index}", shell=True, host=host, array=range(2))
        await client.wait(jobs)
        return [await job.logs() for job in jobs]

assert asyncio.run(submit_an_array()) == [b"0\\n", b"1\\n"]


def measure(data):
    os.system(note)
    return len(data)

with gpubus.Executor(host=host) as pool:  # A call of over 64 KiB travels another way.
    assert list(pool.map(measure, [b"small", bytes(100_000)])) == [5, 100_000]
"""
WAIT_FOR_A_CALL = """
import subprocess, sys
import gpubus

with gpubus.Executor(host="box", gpus=0) as pool:
    print(pool.submit(subprocess.check_output, sys.argv[1], shell=True, text=True).result(), end="")
"""


class BusyLab:
    """A lab that starts on release 0.3, and keeps its own count of every start of a job.

    The head has the host `desk`. The host `box` and the user Ann have joined it, and the host
    `far` is behind the router `gate`.
    """

    def __init__(self, lab):
        self.lab, self.head = lab, lab.head
        self.starts = lab.board / "starts"
        self.starts.touch()
        self.starts.chmod(0o666)
        self.note = f"echo $GPUBUS_JOB_ID >> {self.starts}"
        self.gangs = []  # Both ranks of each of these jobs note a start.

    def start(self):
        self.lab.start(
            '[[host]]\nname = "desk"\nemulate_gpus = 2\n'
            f'accounts_dir = "{self.lab.board.parent}/accounts"\n'
        )
        self.box = self.lab.host("box", gpus=4, machine_id="server")
        self.gate = self.lab.router("gate")
        self.gate.ok("vlan", "add", 20, "--listen", "127.0.0.1")
        self.far = self.lab.host("far", "--vlan", 20)
        self.ann = self.lab.user("ann")

    def submit(self, machine, line, *options):
        """Submit a shell line that first notes its start, and return the ids of its jobs."""
        ids = machine.ok("submit", *options, "--shell", "--", f"{self.note}; {line}").stdout
        return [int(each) for each in ids.split()]

    def submit_held(self, machine, name, *options):
        """Start a job that prints before and after it waits for `lab.release(name)`."""
        line = f"echo before; {self.lab.held(name)}; echo after | tee {name}.txt"
        (job_id,) = self.submit(machine, line, *options)
        self.lab.starts(name)
        return job_id

    def finish_held(self, machine, name, job_id):
        """Release a job of `submit_held`, and check that its output and its file are whole."""
        assert machine.show(job_id)["state"] == "running"
        self.lab.release(name)
        machine.ok("wait", job_id, "--timeout", PATIENCE_S)
        assert machine.ok("logs", job_id).stdout == b"before\nafter\n"
        if machine.show(job_id)["files"] == "snapshot":
            machine.ok("fetch", job_id)
        assert (machine.work / f"{name}.txt").read_text() == "after\n"

    def use(self, laptop, *hosts):
        """Do a day's work from `laptop` on each host, by the command line and from Python."""
        for host in hosts:
            self._use_the_command_line(laptop, host)
            python_on(laptop, "-c", USE_THE_PYTHON_API, self.starts, host)
        for listing in ("jobs", "hosts", "usage", "members", "status"):
            laptop.ok(listing)
            assert laptop.json(listing) is not None

    def _use_the_command_line(self, laptop, host):
        word = f"word{len(self.starts.read_text().split())}"
        (laptop.work / "input.txt").write_text(word)
        line = f"{self.note}; cat input.txt; echo $GPUBUS_HOST > {word}.txt; exit 3"
        ran = laptop.gpubus("run", "--host", host, "--shell", "--", line)
        assert (ran.returncode, ran.stdout.decode()) == (3, word), ran.stderr
        assert (laptop.work / f"{word}.txt").read_text() == f"{host}\n"

        blocker = self.submit_held(laptop, word, "--host", host)
        (waiting,) = self.submit(laptop, "echo done", "--host", host, "--after-any", blocker)
        laptop.ok("hold", waiting)
        laptop.ok("update", waiting, "--priority", 2)
        laptop.ok("cancel", blocker)
        assert laptop.wait(blocker)["state"] == "cancelled"
        assert (laptop.show(waiting)["held"], laptop.show(waiting)["priority"]) == (True, 2)
        laptop.ok("release", waiting)
        assert laptop.ok("logs", waiting, "--follow").stdout == b"done\n"
        again = int(laptop.ok("rerun", waiting).stdout)
        laptop.ok("wait", again)

    def run_a_gang(self, laptop):
        """Run one job on `box` and `fresh` together, whichever releases they have."""
        line = f"{self.note}; echo $RANK of $WORLD_SIZE"
        job_id = laptop.submit("--nodes", 2, "--shell", "--", line)
        laptop.ok("wait", job_id, "--timeout", PATIENCE_S)
        assert {each["host"] for each in laptop.show(job_id)["placement"]} == {"box", "fresh"}
        for rank in (0, 1):
            assert laptop.ok("logs", job_id, "--rank", rank).stdout.decode() == f"{rank} of 2\n"
        self.gangs.append(job_id)

    def upgrade(self, machine, release):
        """Do as the manual says: install the new version, and restart the home's services."""
        machine.installation.install(release.wheels)
        if versions_of_services(machine):
            machine.ok("restart")
            assert versions_of_services(machine) == {release.version}
        assert machine.ok("--version").stdout.decode() == f"gpubus {release.version}\n"
        until(lambda: set(self.lab.host_states().values()) == {"up"})

    def check_that_no_job_was_lost_or_run_twice(self):
        jobs = self.head.json("jobs", "--all")
        assert [job["id"] for job in jobs] == list(range(1, len(jobs) + 1))
        assert {job["state"] for job in jobs} <= {"succeeded", "failed", "cancelled"}
        assert {job["attempts"] for job in jobs} == {1}
        expected = [job["id"] for job in jobs] + self.gangs
        assert sorted(map(int, self.starts.read_text().split())) == sorted(expected)


def versions_of_services(machine):
    status = json.loads(machine.gpubus("status", "--json").stdout)
    return {each["version"] for each in status["services"] if each["role"] != "keeper"}


@pytest.fixture
def busy(old, tmp_path):
    lab = InstalledLab(tmp_path, old.wheels)
    yield BusyLab(lab)
    lab.destroy()


@pytest.fixture
def background():
    """A list of processes, each of which is killed at the end of the test."""
    processes = []
    yield processes
    for process in processes:
        process.kill()
        process.wait()


def test_a_busy_lab_is_upgraded_head_first_and_loses_and_repeats_nothing(
    busy, background, old, new
):
    assert old.version != new.version
    busy.start()
    lab, head, ann = busy.lab, busy.head, busy.ann

    # Release 0.3 fills the homes. First come jobs that end, and leave outputs to fetch later.
    (ann.work / "code.txt").write_text("as submitted\n")
    unfetched = busy.submit(
        ann, "cp code.txt copy{index}.txt; echo wrote", "--host", "box", "--array", "1-3"
    )
    (failed,) = busy.submit(ann, "cat code.txt; exit 3", "--host", "far")
    assert ann.gpubus("wait", *unfetched, failed).returncode == 1
    ended_on_0_3 = ann.json("jobs", *unfetched, failed)
    invitation = lab.invite("user", "carol")

    # These run through the upgrade of the head, and those named `long` through every upgrade.
    short_in_place = busy.submit_held(head, "short-in-place", "--gpus", 0)
    short_on_box = busy.submit_held(ann, "short-on-box", "--host", "box")
    long_in_place = busy.submit_held(head, "long-in-place")
    long_on_far = busy.submit_held(ann, "long-on-far", "--host", "far")
    sweep_options = ("--host", "box", "--array", "1-4", "--max-parallel", 1, "--name", "sweep")
    sweep = busy.submit(ann, f"{lab.held('sweep{index}')}; cat code.txt", *sweep_options)
    lab.starts("sweep1")
    (after_sweep,) = busy.submit(
        ann, "cat code.txt; echo $SECRET", "--after", f"{sweep[0]}-{sweep[-1]}", "--env", "SECRET=s"
    )
    (needs_two_gpus,) = busy.submit(head, "echo $GPUBUS_GPUS", "--gpus", 2)

    # Two programs of 0.3 stay connected from the first upgrade to the last of the services.
    streamed = f"{busy.note}; echo before; {lab.held('streamed')}; echo after"
    streaming = ann.spawn("run", "--host", "box", "--gpus", "0", "--shell", "--", streamed)
    called = f"{busy.note}; {lab.held('called')}; echo returned"
    calling = subprocess.Popen(
        [ann.installation.python, "-c", WAIT_FOR_A_CALL, called],
        env=ann.env,
        cwd=ann.work,
        stdout=subprocess.PIPE,
    )
    background += [streaming, calling]
    lab.starts("streamed")
    lab.starts("called")
    (ann.work / "code.txt").write_text("edited since\n")

    # A newer user and a newer host join the old head, and work with its old hosts and users.
    lab.wheels = new.wheels
    bob = lab.user("bob")
    lab.host("fresh", machine_id="server")  # Over loopback, a gang keeps to one machine.
    assert versions_of_services(head) == {old.version}
    busy.use(bob, "box", "far", "fresh")
    busy.use(ann, "fresh")
    busy.run_a_gang(bob)
    members = head.json("members")

    # The head alone is upgraded.
    busy.upgrade(head, new)
    for machine in (busy.box, busy.gate, busy.far):
        assert versions_of_services(machine) == {old.version}
    assert head.json("members") == members
    assert ann.json("jobs", *unfetched, failed) == ended_on_0_3
    busy.finish_held(head, "short-in-place", short_in_place)
    busy.finish_held(ann, "short-on-box", short_on_box)
    lab.release("sweep1")
    lab.starts("sweep2")
    assert [job["state"] for job in ann.json("jobs", "--sweep", sweep[0])] == [
        "succeeded",
        "running",
        "queued",
        "queued",
    ]
    ann.ok("fetch", unfetched[0])
    busy.use(ann, "desk", "box", "far")
    busy.use(bob, "box")
    busy.run_a_gang(ann)

    # An invitation of the old head still lets in a user, who has 0.3.
    lab.wheels = old.wheels
    carol = lab.machine("carol")
    carol.ok("join", invitation)

    # The hosts and the router are upgraded. The clients of 0.3 go on working.
    for machine in (busy.box, busy.gate, busy.far):
        busy.upgrade(machine, new)
    ann.ok("fetch", unfetched[1])
    busy.use(carol, "box", "far")
    lab.release("streamed")
    lab.release("called")
    assert streaming.communicate(timeout=PATIENCE_S)[0] == b"before\nafter\n"
    assert calling.communicate(timeout=PATIENCE_S)[0] == b"returned\n"
    assert (streaming.returncode, calling.returncode) == (0, 0)

    # Ann upgrades last, and finds all that she left.
    busy.upgrade(ann, new)
    ann.ok("fetch", unfetched[2])
    for index, job_id in enumerate(unfetched, start=1):
        assert (ann.work / f"copy{index}.txt").read_text() == "as submitted\n"
        assert ann.ok("logs", job_id).stdout == b"wrote\n"
    busy.finish_held(head, "long-in-place", long_in_place)
    busy.finish_held(ann, "long-on-far", long_on_far)
    for index in (2, 3, 4):
        lab.release(f"sweep{index}")
    head.ok("wait", *sweep, after_sweep, needs_two_gpus, "--timeout", PATIENCE_S)
    assert {ann.ok("logs", job_id).stdout for job_id in sweep} == {b"as submitted\n"}
    assert ann.ok("logs", after_sweep).stdout == b"as submitted\ns\n"
    assert head.ok("logs", needs_two_gpus).stdout == b"0,1\n"
    redone = int(ann.ok("rerun", failed).stdout)
    assert ann.wait(redone)["exit_code"] == 3
    assert ann.ok("logs", redone).stdout == b"as submitted\n"
    busy.use(ann, "box")
    busy.check_that_no_job_was_lost_or_run_twice()


# What programs are written against.

# This is the only use of a private name, and it runs only on 0.3, which cannot change.
PRINT_CADENCE_DEFAULTS_OF_0_3 = """
from gpubus.train.cadence.settings import Settings
print(vars(Settings(batch_size=4, epochs=1)))
"""
PASS_CADENCE_KEYWORDS = """
import ast, sys, torch
from gpubus.train import Cadence

model, data = torch.nn.Linear(1, 1), torch.utils.data.TensorDataset(torch.ones(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with Cadence(model, optimizer, data, **ast.literal_eval(sys.argv[1])) as run:
    print(len(list(run)), run.device)
"""
SCENARIO = """
[[host]]
name = "host0"
slots = 1

[[client]]
name = "client0"
interarrival_mean = "0.1s"
duration_mean = "0.1s"
max_jobs = 3
start = "0s"
"""
# ssh runs `false` in place of connecting, so the deployment reaches nothing and reports a failure.
INVENTORY = """
[head]
ssh = "nowhere"
listen = "127.0.0.1"
ssh_options = ["-o", "ProxyCommand=false"]
"""


@pytest.fixture(scope="module")
def both(old, new, tmp_path_factory):
    """A machine with release 0.3 and a machine with this release. Both can import torch."""
    labs = [InstalledLab(tmp_path_factory.mktemp("alone"), each.wheels) for each in (old, new)]
    for lab, release in zip(labs, (old, new), strict=True):
        # This folder comes after the installation's own, so it supplies only what is missing.
        borrowed = lab.head.installation.site_packages / "torch.pth"
        borrowed.write_text(sysconfig.get_path("purelib"))
        assert lab.head.ok("--version").stdout.decode() == f"gpubus {release.version}\n"
    yield [lab.head for lab in labs]
    for lab in labs:
        lab.destroy()


def command_line_of(machine):
    """Return each command, and each of its flags with the number of values that it takes."""
    offered = set()
    overview = machine.ok("--help").stdout.decode()
    for command in re.findall(r"^  (?!gpubus )([a-z]+) ", overview, re.MULTILINE):
        offered.add(command)
        page = machine.ok(command, "--help").stdout.decode()
        for spellings in re.findall(r"^  (-\S+(?: \S+)*)", page, re.MULTILINE):
            forms = [form.split() for form in spellings.split(", ")]
            takes = "a value" if len(forms[-1]) > 1 else "no value"
            offered |= {f"{command} {form[0]} with {takes}" for form in forms}
    return offered


def test_every_command_and_flag_of_0_3_is_still_offered(both):
    before, now = map(command_line_of, both)
    assert {"completion", "run --gpus with a value", "up --no-host with no value"} <= before
    assert sorted(before - now) == []


def test_every_export_method_and_keyword_of_0_3_is_still_offered(both):
    script = ROOT / "tests/support/public_surface.py"
    before, now = (set(python_on(machine, "-P", script).splitlines()) for machine in both)
    samples = {"Client.submit takes the keyword gpus", "JobResult has jct_s", "Cadence has stop"}
    assert samples <= before
    assert sorted(before - now) == []


def test_cadence_still_takes_every_keyword_of_0_3(both):
    old_machine, new_machine = both
    keywords = python_on(old_machine, "-c", PRINT_CADENCE_DEFAULTS_OF_0_3)
    assert "'anchor': 10" in keywords
    assert python_on(new_machine, "-c", PASS_CADENCE_KEYWORDS, keywords) == "2 cpu\n"


def json_outputs_of(machine):
    """Use every command that takes `--json`, and return what each printed, by its arguments."""
    outputs = {}

    def keep(*arguments):
        result = machine.gpubus(*arguments, "--json")
        assert result.stdout, result.stderr
        outputs[" ".join(map(str, arguments))] = json.loads(result.stdout)

    machine.up("--emulate-gpus", "2x8G")
    reserving = ("--gpu-memory", "1G", "--cpus", "0.5", "--memory", "64M", "--time", "1h")
    machine.submit("--snapshot", *reserving, "--notify", "cat >&2", "--", "touch", "made")
    keep("wait", 1)
    machine.ok("wait", 2)
    outputs["a notice"] = json.loads(machine.ok("logs", 2, "--stderr").stdout)
    keep("fetch", 1, "--list")
    keep("fetch", 1)
    blocker = machine.blocker("blocker")
    machine.ok("submit", "--array", "1-2", "--max-parallel", 1, "--after", blocker, "--", "true")
    keep("jobs", "--all")
    keep("show", 1)
    keep("tap", "--kind", "beacon", "--count", 1)
    del outputs["tap --kind beacon --count 1"][
        "body"
    ]  # docs/reference/protocol.md says what is promised.
    keep("invite", "--user", "ann")
    for command in ("hosts", "usage", "members", "status", "doctor", "report", "prune"):
        keep(command)
    machine.ok("down", "--cancel")

    (machine.work / "scenario.toml").write_text(SCENARIO)
    keep("emulate", "scenario.toml", "--out", "real")
    keep("simulate", "scenario.toml", "--out", "simulated")
    keep("simulate", "scenario.toml", "--out", "seeds", "--seeds", "1-2", "--queue", "fifo,auto")
    keep("report", "real")
    keep("parity", "real", "simulated")
    for name in ("parts.py", "federated.toml", "split.toml"):
        shutil.copy(ROOT / "tests/released/0.3" / name, machine.work)
    keep("federate", "federated.toml", "--simulate")
    keep("split", "split.toml", "--local")
    (machine.work / "lab.toml").write_text(INVENTORY)
    keep("deploy", "lab.toml")
    return outputs


def fields_in(value, path):
    """Yield the path of everything in a JSON value, with the kind of value that is there."""
    if isinstance(value, dict):
        yield path, "object"
        for key, inner in value.items():
            yield from fields_in(inner, f"{path}.{key}")
    elif isinstance(value, list):
        yield path, "list"
        for inner in value:
            yield from fields_in(inner, f"{path}[]")
    else:
        kinds = {bool: "boolean", int: "number", float: "number", str: "text", type(None): "null"}
        yield path, kinds[type(value)]


def kinds_by_field(outputs):
    kinds = {}
    for arguments, output in outputs.items():
        for path, kind in fields_in(output, f"{arguments}: "):
            # The keys of these two are data: which ones a run has depends on its timing.
            field = re.sub(r"\.(encodings|kinds)\.\w+", r".\1.*", path)
            kinds.setdefault(field, set()).add(kind)
    return {path: found - {"null"} for path, found in kinds.items()}


def test_every_json_field_of_0_3_is_still_printed_with_the_same_kind_of_value(both):
    old_outputs, new_outputs = map(json_outputs_of, both)
    with_json = {each.split()[0] for each in command_line_of(both[0]) if " --json " in each}
    assert with_json <= {arguments.split()[0] for arguments in old_outputs}

    before, now = kinds_by_field(old_outputs), kinds_by_field(new_outputs)
    assert before["jobs --all: [].placement[].host"] == {"text"}
    assert sorted(before.keys() - now.keys()) == []
    # A field that was null in either run says nothing about its kind.
    changed = [path for path in before if before[path] and not now[path] <= before[path]]
    assert changed == []
