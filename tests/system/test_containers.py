"""Jobs in containers under each runtime, sent from a laptop that has no route to their host.

Each runtime has a host of its name, under an account that is not root. The image is built here,
from this machine's programs, and the registry is on the host's loopback.
"""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import images
from support.machines import Site, finish
from support.nvml import GIB, Driver
from support.tools import TOOLS_BIN
from support.waiting import until

pytestmark = pytest.mark.system

FOLDER_OF_RUNTIME = {"apptainer": str(TOOLS_BIN), "podman": "/usr/bin"}
ON_THE_HOST = "/var/lib/images/docker.tar"
NEAR, FAR = 1, 2
ODD_VALUE = "a 'b' \"c\" $HOME `id` $(id) \\n\nsecond line, é"


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archives")
    return SimpleNamespace(folder=folder, digest=images.build_archives(folder))


def equip(machine, archives):
    # Apptainer mounts /proc to unpack a .sif, which needs a /proc with nothing mounted over it.
    machine.sh("mount -t proc -o X-mount.mkdir proc /run/proc")
    shutil.copytree(archives.folder, machine.path("/var/lib/images"))
    machine.sh("chmod -R a+rX /var/lib/images")


def stub_gpus(machine, nvml_library):
    """Return a driver with two cards, and the variables with which the machine's host finds it."""
    shutil.copytree(nvml_library, machine.path("/var/lib/nvml"))
    driver = Driver(machine.path("/var/lib/driver"), "/var/lib/nvml")
    cards = [driver.card(), driver.card()]
    machine.sh("chmod -R a+rX /var/lib/nvml /var/lib/driver; mkdir -p /etc/cdi")
    devices = [
        {"name": card.uuid, "containerEdits": {"env": [f"CDI_CARD_{n}=yes"]}}
        for n, card in enumerate(cards)
    ]
    specification = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}
    machine.root.write("/etc/cdi/nvidia.json", json.dumps(specification))
    return driver, driver.env | {"NVML_STUB": "/var/lib/driver"}


def join_as_host(owner, admin, name, runtime):
    """Start a host that has only that runtime, and does not confine Ann's jobs."""
    owner.ok("join", admin.invite("--host", name, "--vlan", 20))
    settings = owner.machine.path(f"{owner.state}/gpubus.toml")
    own = f'tool_folders = ["{FOLDER_OF_RUNTIME[runtime]}"]\ntrusted_users = ["ann"]\n'
    settings.write_text(settings.read_text().replace("[[host]]\n", f"[[host]]\n{own}"))
    owner.ok("restart")


@pytest.fixture(scope="module")
def lab(archives, nvml_library):
    with Site() as site:
        head, laptop = site.add_machine("head", NEAR), site.add_machine("laptop", NEAR)
        gateway = site.add_machine("gateway", NEAR, FAR)
        admin, janitor = head.add_account("admin"), gateway.add_account("lab")
        admin.ok("up", "--listen", head.addresses[NEAR], "--no-host")
        janitor.ok("join", admin.invite("--router", "gw"))
        janitor.ok("vlan", "add", 20, "--listen", gateway.addresses[FAR])
        hosts = {}
        for runtime in FOLDER_OF_RUNTIME:
            machine = site.add_machine(runtime, FAR)
            equip(machine, archives)
            driver, variables = stub_gpus(machine, nvml_library)
            owner = machine.add_account("lab")
            owner.env |= variables
            join_as_host(owner, admin, runtime, runtime)
            hosts[runtime] = SimpleNamespace(
                name=runtime,
                machine=machine,
                owner=owner,
                driver=driver,
                options=("--host", runtime, "--image", ON_THE_HOST),
            )
        ann = laptop.add_account("ann")
        ann.ok("join", admin.invite("--user", "ann"))
        until(lambda: ann.host_states() == dict.fromkeys(hosts, "up"))
        yield SimpleNamespace(site=site, admin=admin, ann=ann, laptop=laptop, hosts=hosts)


@pytest.fixture(params=FOLDER_OF_RUNTIME)
def host(request, lab):
    yield lab.hosts[request.param]
    if unfinished := [job["id"] for job in lab.ann.json("jobs")]:
        lab.ann.ok("cancel", *unfinished)
        lab.ann.wait(*unfinished)
    lab.ann.sh("find . -mindepth 1 ! -name job.sh -delete")


def leftovers(machine):
    """Return the processes, mounts and files that containers have on the machine."""
    names = machine.sh("ps -eo stat=,comm=").splitlines()
    runtimes = ("podman", "conmon", "starter", "runc", "sleep", "catatonit")
    found = [line for line in names if line.split()[1] in runtimes and not line.startswith("Z")]
    found += [line for line in machine.sh("cat /proc/mounts").splitlines() if "overlay" in line]
    pattern = "-name 'gpubus-run-*' -o -path '*/jobs/*' -name container"
    return found + machine.sh(f"find /var/tmp /var/lib /home /root {pattern} || true").split()


def output_of(user, job_id, words):
    return until(lambda: words in (log := user.ok("logs", job_id)) and log)


LOOK_AROUND = """
import json, os, shutil, sys
import baked

def can_write(path):
    try:
        open(path, "w").close()
    except OSError:
        return False
    return True

with open("result.txt", "w") as file:
    file.write(open("corpus/x").read())
with open(os.environ["GPUBUS_METRICS"], "a") as file:
    print(json.dumps({"loss": 0.5}), file=file)
print(json.dumps({
    "env": dict(os.environ),
    "arguments": sys.argv[1:],
    "uid": os.getuid(),
    "input": sys.stdin.read(),
    "has_bash": os.path.exists("/bin/bash"),
    "needed": os.listdir("/var/lib/nvml"),
    "unnamed": os.path.exists("/var/lib/driver"),
    "shared_memory": shutil.disk_usage("/dev/shm").total,
    "writable": [can_write(each) for each in ("corpus/y", os.path.expanduser("~/mine"))],
}))
print("to stderr", file=sys.stderr)
sys.exit(3)
"""


def test_a_job_has_its_folder_data_and_variables_and_the_images_software(lab, host):
    ann = lab.ann
    ann.write("look.py", LOOK_AROUND)
    ann.push("corpus", b"the data")
    host.owner.write("../.profile", "export MAKER=host PYTHONPATH=/host CONDA_PREFIX=/c KEPT=yes")
    options = ("--data", "corpus", "--needs", "/var/lib/nvml", "--gpus", 0)
    variables = ("--env", f"ODD={ODD_VALUE}", "--env", "EMPTY=", "--setup", "export SET_UP=$MAKER")

    result = ann.gpubus(
        "run", *host.options, *options, *variables, "--", "python", "look.py", ODD_VALUE, "--rm"
    )

    assert result.returncode == 3, result.stderr
    assert "to stderr" in result.stderr
    seen = json.loads(result.stdout)
    env = seen.pop("env")
    assert seen.pop("shared_memory") == shutil.disk_usage("/dev/shm").total
    assert seen == {
        "arguments": [ODD_VALUE, "--rm"],
        "uid": int(host.owner.sh("id -u")),
        "input": "",
        "has_bash": False,
        "needed": ["libnvidia-ml.so.1"],
        "unnamed": False,
        "writable": [False, True],
    }
    wanted = {"ODD": ODD_VALUE, "EMPTY": "", "SET_UP": "the image's", "KEPT": "yes"}
    wanted |= {"PYTHONPATH": "/image/lib", "HOME": host.owner.home, "CUDA_VISIBLE_DEVICES": ""}
    assert env.items() >= wanted.items()
    assert env["PATH"].startswith("/image/bin:/bin")
    assert not env.keys() & {"CONDA_PREFIX", "CDI_CARD_0", "CDI_CARD_1"}
    assert host.owner.sh("stat -c %U ../mine") == "lab\n"
    job = ann.show(env["GPUBUS_JOB_ID"])
    assert (job["image"], job["metrics"]) == (ON_THE_HOST, {"loss": 0.5})
    ann.gpubus("fetch", job["id"])
    assert (ann.work / "result.txt").read_text() == "the data"
    assert leftovers(host.machine) == []


def test_the_image_is_pulled_once_stays_as_it_was_and_is_freed_by_prune(lab, host):
    ann = lab.ann
    assert (
        ann.ok("run", *host.options, "--shell", "--", "touch /image/lib/new && echo ok") == "ok\n"
    )

    missing = ann.gpubus("run", *host.options, "--", "/image/lib/new")

    assert missing.returncode == 127
    assert "command not found in its image" in missing.stderr and "pulling" not in missing.stderr
    ann.ok("prune", "--older-than", 0)
    assert host.owner.sh(f"find {host.owner.state} -name baked.py") == ""


SAVES_WHEN_STOPPED = """
import os, signal, subprocess, time

signals = []
signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
subprocess.Popen(["sleep", "600"], start_new_session=True)
print("ready", os.getpid(), flush=True)
while not signals:
    time.sleep(0.05)
time.sleep(0.5)
import wave  # The image's files must still be there.
print("saved after", len(signals), "signal")
"""


def test_a_job_is_cancelled_with_its_grace_while_its_neighbour_goes_on(lab, host):
    ann = lab.ann
    ann.write("save.py", SAVES_WHEN_STOPPED)
    command = (
        *host.options,
        "--grace",
        "10m",
        "--env",
        "SECRET=hunter2",
        "--",
        "python",
        "save.py",
    )
    first = ann.submit(*command)
    output_of(ann, first, "ready")
    second = ann.submit(*command)
    output_of(ann, second, "ready")
    assert "hunter2" not in host.machine.sh("ps -ewwo args")

    for job in (first, second):
        assert ann.show(job)["state"] == "running"
        ann.ok("cancel", job)
        assert ann.wait(job)[0]["state"] == "cancelled"
        assert "saved after 1 signal" in ann.ok("logs", job)

    assert leftovers(host.machine) == []


def test_nothing_is_left_after_a_time_limit_or_a_killed_keeper(lab, host):
    ann = lab.ann
    stubborn = ("--shell", "--", "trap '' TERM; touch /image/new; echo ready; sleep 600")
    abandoned = ann.submit(*host.options, *stubborn)
    output_of(ann, abandoned, "ready")
    (container,) = host.machine.path(host.owner.state).glob(
        f"hosts/*/jobs/ann/{abandoned}.*/container"
    )
    host.machine.sh(f"kill -9 {json.loads((container.parent / 'claim').read_text())['pid']}")
    assert "its keeper was killed" in ann.wait(abandoned)[0]["reason"]

    (late,) = ann.wait(ann.submit(*host.options, "--time", "2s", "--grace", "0.2s", *stubborn))

    assert "time limit" in late["reason"]
    assert leftovers(host.machine) == []


def test_a_job_gets_its_own_gpu_and_is_credited_with_what_it_uses_there(lab, host):
    ann = lab.ann
    ann.submit_recording("first", "--host", host.name)
    until(lambda: host.machine.record("first.said"))
    line = 'echo "$$ $CUDA_VISIBLE_DEVICES ${CDI_CARD_0-no} ${CDI_CARD_1-no} ready"; exec sleep 600'
    job = ann.submit(*host.options, "--gpu-memory", "8G", "--shell", "--", line)
    pid, *seen = output_of(ann, job, "ready").split()

    card = host.driver.cards[1]
    card.use(compute=[(int(pid), 3 * GIB)], utilization=80)
    try:
        until(lambda: ann.show(job)["peak_gpu_memory_bytes"] == 3 * GIB)
    finally:
        card.use()

    expected = {"apptainer": ["1", "no", "no"], "podman": ["0", "no", "yes"]}
    assert seen == [*expected[host.name], "ready"]


def test_an_image_comes_from_a_registry_by_its_tag_or_its_digest(lab, host, archives):
    ann, owner = lab.ann, host.owner
    owner.write("registry.py", Path(images.__file__).read_text())
    owner.sh("mkdir served && tar -C served -xf /var/lib/images/oci.tar")
    registry = owner.spawn("sh", "-c", "echo $$; exec python registry.py served 5000")
    pid = int(registry.stdout.readline())
    assert registry.stdout.readline() == "listening\n"
    run = ("run", "--host", host.name, "--image")
    names = ("localhost:5000/lab/tiny:1", f"docker://127.0.0.1:5000/lab/tiny:1@{archives.digest}")
    try:
        for name in names:
            assert ann.ok(*run, name, "--", "sh", "-c", "echo $MAKER") == "the image's\n"
        unknown = ann.gpubus(*run, "localhost:5000/lab/other", "--", "id")
    finally:
        owner.sh(f"kill {pid}")
        finish(registry)

    assert unknown.returncode and "its image could not be pulled" in unknown.stderr
    assert "pulling" not in ann.gpubus(*run, names[0], "--", "id").stderr
    assert leftovers(host.machine) == []


def test_an_ignored_archive_goes_along_in_the_snapshot(lab, host, archives):
    ann = lab.ann
    shutil.copy(archives.folder / "oci.tar", ann.work / "my [1].tar")
    ann.write(".gpubusignore", "*.tar")

    said = ann.ok(
        "run", "--host", host.name, "--image", "my [1].tar", "--", "sh", "-c", "echo $MAKER"
    )

    assert said == "the image's\n"


def test_a_sif_in_a_data_set_goes_to_the_host_that_has_apptainer(lab):
    ann = lab.ann
    ann.sh("mkdir ../images")
    maker = lab.hosts["apptainer"].owner
    maker.sh(f"PATH={TOOLS_BIN}:$PATH apptainer -s build tiny.sif docker-archive:{ON_THE_HOST}")
    shutil.copy(maker.work / "tiny.sif", ann.work.parent / "images")
    ann.ok("data", "push", "../images", "--name", "images")
    options = ("--data", "images", "--image", "images/tiny.sif")

    said = ann.ok("run", *options, "--", "sh", "-c", "echo $MAKER $GPUBUS_HOST")

    assert said == "the image's apptainer\n"
    assert "needs Apptainer" in ann.gpubus("run", *options, "--host", "podman", "--", "id").stderr


def test_a_runners_user_runs_an_image_from_their_own_podman_in_place(lab):
    host = lab.hosts["podman"]
    bob = host.machine.add_account("bob")
    bob.ok("join", lab.admin.invite("--user", "bob", "--vlan", 20))
    bob.sh(f"podman load -qi {ON_THE_HOST}; podman tag lab/tiny:1 localhost/mine:2")
    bob.sh("mkdir 'a, b:c'")
    line = "cd 'a, b:c'; MINE=inherited gpubus run --image mine:2 --env MAKER=given"

    said = bob.sh(f"{line} --shell -- 'echo $MINE $MAKER $PATH; touch made'")

    assert said == "inherited given /image/bin:/bin\n"
    assert bob.sh("stat -c %U 'a, b:c/made'") == "bob\n"
    refusal = bob.gpubus("run", "--image", "localhost/absent", "--", "id")
    assert "has no image localhost/absent" in refusal.stderr
    bob.sh("podman system migrate")  # This ends the pause process of Bob's own Podman.


def test_a_user_who_would_be_confined_is_refused_until_a_root_host_has_their_account(lab, archives):
    eve = lab.laptop.add_account("eve")
    eve.ok("join", lab.admin.invite("--user", "eve", "--account", "eve"))
    command = ("run", "--gpus", 0, "--image", ON_THE_HOST, "--", "id", "-u")
    refusal = eve.gpubus(*command)
    assert refusal.returncode == 2 and "runner" in refusal.stderr and "confine" in refusal.stderr
    asked = lab.ann.gpubus("run", "--env", "GPUBUS_CONFINE=1", *command[1:])
    assert asked.returncode and "cannot start in a confined job" in asked.stderr

    machine = lab.site.add_machine("rooted", FAR)
    equip(machine, archives)
    uid = machine.add_account("eve").sh("id -u")
    join_as_host(machine.root, lab.admin, "rooted", "podman")
    until(lambda: eve.host_states().get("rooted") == "up")

    assert eve.ok(*command) == uid
    assert leftovers(machine) == []
    lab.admin.ok("drain", "rooted")


@pytest.mark.parametrize("runtime", FOLDER_OF_RUNTIME)
def test_root_runs_a_container_of_its_own(archives, runtime):
    with Site() as site:
        machine = site.add_machine("box")
        equip(machine, archives)
        root = machine.root
        root.configure(f'[[host]]\nname = "box"\ntool_folders = ["{FOLDER_OF_RUNTIME[runtime]}"]\n')
        root.ok("up")

        assert root.ok("run", "--gpus", 0, "--image", ON_THE_HOST, "--", "id", "-u") == "0\n"
        assert leftovers(machine) == []


def test_input_a_port_and_a_command_from_outside_reach_the_container(lab, host):
    ann = lab.ann
    ann.write("page", "served")
    piped = f"echo piped | gpubus run --stdin {' '.join(host.options)} -- cat"
    assert ann.sh(piped) == "piped\n"
    server = ("python", "-m", "http.server", "--bind", "127.0.0.1", 8123)
    setup = ("--setup", "export SET_UP=yes; touch /image/mine")
    job = ann.submit(*host.options, *setup, "--env", f"ODD={ODD_VALUE}", "--", *server)
    until(lambda: ":8123 " in host.machine.sh("ss -ltn"))

    line = 'cat page /image/mine; printf "%s\\n" " $SET_UP $MAKER $ODD"; exit 4'
    inside = ann.gpubus("exec", job, "--", "sh", "-c", line)

    assert (inside.returncode, inside.stdout) == (4, f"served yes the image's {ODD_VALUE}\n")
    ann.start("forward", job, 8123)
    until(lambda: ":8123 " in lab.laptop.sh("ss -ltn"))
    fetch = "import urllib.request as r; print(r.urlopen('http://127.0.0.1:8123/page').read())"
    assert ann.run("python", "-c", fetch).stdout == "b'served'\n"


CALL_IN_THE_IMAGE = """
import sys
import gpubus

def maker():
    import baked
    return baked.NAME

with gpubus.Executor(image=sys.argv[1], host="podman") as pool:
    print(pool.submit(maker).result())
"""


def test_an_executors_call_and_a_shell_run_in_the_image(lab):
    lab.ann.write("call.py", CALL_IN_THE_IMAGE)
    assert lab.ann.ok("run", "--warm", "--image", ON_THE_HOST, "--", "id")
    assert lab.ann.sh(f"python call.py {ON_THE_HOST}") == "baked in\n"
    shell = f"gpubus shell --image {ON_THE_HOST}"
    typed = lab.ann.sh(f"echo 'echo made by $MAKER; exit' | script -qec '{shell}' /dev/null")
    assert "made by the image's" in typed
