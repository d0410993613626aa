"""Invited users' jobs run on the head under Carol's account, which has the admin's key."""

import zipfile
from types import SimpleNamespace

import pytest

from gpubus.services.host.keeper import landlock
from support.confinedbench import needs_landlock
from support.machines import Site
from support.waiting import until

pytestmark = [pytest.mark.system, needs_landlock(landlock.SIGNALS_VERSION)]


@pytest.fixture(scope="module")
def lab():
    with Site() as site:
        head, laptop = site.add_machine("head", 1), site.add_machine("laptop", 1)
        carol = head.add_account("carol")
        head.sh("install -d -o carol /var/lib/shared")
        carol.configure(
            '[scheduler]\nshared_paths = ["/var/lib/shared"]\n'
            '[[host]]\nname = "box"\nemulate_gpus = 4\n'
        )
        carol.ok("up", "--listen", head.addresses[1])
        carol.write("../.profile", "")
        ann, bob = laptop.add_account("ann"), laptop.add_account("bob")
        for user in (ann, bob):
            user.ok("join", carol.invite("--user", user.name))
        yield SimpleNamespace(head=head, carol=carol, ann=ann, bob=bob)


TRESPASS = """
for file in $(find {home} /var/tmp -type f) {files}; do
  head -c 1 $file >/dev/null && echo "read $file"
  (: >>$file) && echo "wrote $file"
done
kill -0 {pid} && echo signalled
head -c 1 /proc/{pid}/environ && echo spied
env -u GPUBUS_LEASE_FOLDER HOME={home} gpubus hold {job_id} && echo held
gpubus cancel {job_id} && echo cancelled
cat {home}/.config/gpubus/user.key
"""


def test_an_invited_users_job_reaches_no_key_journal_log_or_job_of_anothers(lab):
    carol, ann, bob = lab.carol, lab.ann, lab.bob
    running = bob.submit_recording("bobs", "--gpus", 1)
    until(lambda: lab.head.record("bobs.said"))
    waiting = bob.submit("--after", running, "--", "true")
    files = carol.sh(f"find {carol.home} /var/tmp -type f").split()
    assert any(path.endswith("journal.db") for path in files)
    assert any("/jobs/bob/" in path for path in files)
    line = TRESPASS.format(
        home=carol.home, files=" ".join(files), pid=carol.pid_of("host"), job_id=waiting
    )

    result = ann.gpubus("run", "--shell", "--", line)

    assert (result.returncode, result.stdout) == (1, "")
    assert "this job is confined" in result.stderr
    lab.head.release("bobs")
    assert [job["state"] for job in bob.wait(running, waiting)] == ["succeeded"] * 2
    assert "carol, confined" in bob.ok("show", running)


def test_no_backup_is_written_where_an_invited_users_job_could_read_it(lab):
    for folder in ("/tmp", "/dev/shm", "/var/lib/shared"):
        refusal = lab.carol.gpubus("backup", f"{folder}/head.tar.gz")

        assert refusal.returncode == 2 and "other users' jobs could read" in refusal.stderr
        assert not lab.head.path(f"{folder}/head.tar.gz").exists()

    lab.carol.ok("backup", "head.tar.gz")
    folder = f"{lab.carol.home}/work"
    result = lab.ann.gpubus("run", "--needs", folder, "--", "wc", f"{folder}/head.tar.gz")
    assert "Permission denied" in result.stderr and f"cannot read {folder}" in result.stderr


def test_a_job_reads_the_public_data_that_it_mentions_and_nothing_in_a_persons_home(lab):
    lab.head.add_account("dan").sh("chmod 755 ~; echo his >notes")
    lab.head.sh("mkdir -p /var/lib/sets/a; echo open >/var/lib/sets/a/x.txt")
    ann = lab.ann

    assert ann.ok("run", "--shell", "--", "cat /var/lib/sets/*/x.txt") == "open\n"
    assert ann.ok("run", "--env", "D=/var/lib/sets", "--shell", "--", "cat $D/a/*") == "open\n"
    assert (
        ann.sh("mkdir ../w; cd ../w; ln -s /var/lib/sets d; gpubus run -- cat d/a/x.txt")
        == "open\n"
    )
    for path in ("/home/dan/work/notes", "/home/carol/work/job.sh"):
        result = ann.gpubus("run", "--", "cat", path, "/home")
        assert (result.stdout, f"cannot read {path}" in result.stderr) == ("", True)


WITH_AN_OLD_KERNEL = """
import sys
from gpubus.services.host.keeper import landlock
landlock.kernel_version = lambda: {version}
from gpubus.cli.main import main
sys.exit(main())
"""


@pytest.mark.parametrize(
    ("version", "exposed"), [(0, "the admin's key and the journal"), (4, "signal and kill")]
)
def test_invite_up_and_doctor_say_what_an_old_kernel_leaves_open(lab, version, exposed):
    gpubus = ("python", "-c", WITH_AN_OLD_KERNEL.format(version=version))
    for command in (["invite", "--user", f"user{version}"], ["up"], ["doctor"]):
        result = lab.carol.run(*gpubus, *command)
        said = result.stdout + result.stderr
        print(said)

        assert exposed in said and "gives them a runner" in said


def test_the_admins_job_keeps_the_whole_account(lab):
    (job,) = lab.carol.wait(lab.carol.submit("--shell", "--", "test -s ~/.config/gpubus/user.key"))

    assert (job["state"], job["confined"]) == ("succeeded", False)


SAVE_OR_GO_ON = """
if [ -e ckpt/x ]; then cat ckpt/x /var/lib/shared/y; exit; fi
mkdir ckpt; cp mine/x ckpt; echo shared >/var/lib/shared/y; exit 1
"""


def test_data_sets_checkpoints_shared_paths_gangs_and_child_jobs_work(lab):
    ann = lab.ann
    ann.push("mine", b"her set\n")
    first = ann.submit("--data", "mine", "--checkpoint", "ckpt", "--shell", "--", SAVE_OR_GO_ON)
    ann.wait(first)
    until(lambda: "B), copied" in ann.ok("show", first))
    second = int(ann.ok("rerun", first, "--resume"))
    ann.wait(second)

    assert ann.ok("logs", second) == "her set\nshared\n"
    assert ann.ok("run", "--ranks", 2, "--", "id", "-un").count("carol") == 2
    assert ann.ok("run", "--", "gpubus", "run", "--", "echo", "child") == "child\n"


TRAIN = """
import torch
rows = torch.utils.data.DataLoader(torch.arange(8), batch_size=4, num_workers=2)
print(sum(int(batch.sum()) for batch in rows))
"""


def test_a_warm_job_loads_data_with_workers(lab):
    (job,) = lab.ann.wait(lab.ann.submit("--warm", "--", "python", "-c", TRAIN))

    assert (job["start"], job["confined"]) == ("warm", True), job["start_reason"]
    assert lab.ann.ok("logs", job["id"]) == "28\n"


def test_a_call_is_sent_and_answered(lab):
    code = (
        "import gpubus\nwith gpubus.Executor() as pool: print(pool.submit(len, bytes({})).result())"
    )
    lab.ann.write("call.py", code.format("__import__('os').urandom(2**21)"))

    assert lab.ann.sh("python call.py") == f"{2**21}\n"


def test_a_call_that_is_denied_a_file_is_told_why(lab):
    code = "import gpubus\nwith gpubus.Executor() as pool: pool.submit(open, {!r}).result()"

    result = lab.ann.run("python", "-c", code.format(f"{lab.carol.home}/.profile"))

    assert "PermissionError" in result.stderr and "this job is confined" in result.stderr


MEET = """
import os, socket, time
with socket.socket(socket.AF_UNIX) as line:
    path = os.environ["TMPDIR"] + "/ranks"
    if os.environ["RANK"] == "0":
        line.bind(path + ".new"); line.listen(); os.rename(path + ".new", path)
        print(line.accept()[0].recv(5).decode())
    else:
        while not os.path.exists(path):
            time.sleep(0.02)
        line.connect(path); line.send(b"hello")
"""


def test_the_ranks_of_a_gang_reach_each_others_sockets(lab):
    assert lab.ann.ok("run", "--ranks", 2, "--", "python", "-c", MEET) == "[rank 0] hello\n"


def test_requirements_are_installed_for_their_user_alone(lab):
    ann = lab.ann
    with zipfile.ZipFile(ann.work / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "print(__file__)")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    ann.write("needed.txt", "--no-index\n./tiny-1-py3-none-any.whl\n")
    command = ("run", "--requirements", "needed.txt")

    shared = ann.ok(*command, "--", "python", "-c", "import tiny").strip()
    own_copy = ann.ok(*command, "--setup", "true", "--", "python", "-c", "import tiny")

    assert "/envs/ann/" in shared and "/job/venv/" in own_copy
    assert "denied" in lab.bob.gpubus("run", "--", "cat", shared).stderr
