"""A job under the host's account reaches its own things and nothing else.

Every file, socket and process that a job tries here is one that the test has made.
"""

import json
import os
import site
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from gpubus.messages.calls import ReadResult
from gpubus.messages.files import Prune
from gpubus.services.host.accounts.runner_socket import RunnerSocket
from gpubus.services.host.keeper import landlock
from gpubus.services.host.keeper.protocol import LaunchSpec
from gpubus.services.host.shutdown_socket import ShutdownServer, Workload
from gpubus.services.host.workshop.files import relay
from gpubus.services.host.workshop.launch.confinement import system_paths
from support.confinedbench import ConfinedBench, needs_landlock
from support.waiting import eventually

pytestmark = needs_landlock(landlock.RENAMES_VERSION)


@pytest.fixture
async def new_box(tmp_path, monkeypatch):
    """The test's own `common` stands in for /tmp, so that other folders are ordinary ones."""
    (tmp_path / "common").mkdir()
    monkeypatch.setattr(system_paths, "COMMON_FOLDERS", (str(tmp_path / "common"), "/dev/shm"))
    tmp_path.chmod(0o755)
    boxes = []

    def new_box(top=tmp_path, **options):
        boxes.append(ConfinedBench(top, monkeypatch, **options))
        return boxes[-1]

    yield new_box
    for box in boxes:
        await box.close()


@pytest.fixture
async def box(new_box):
    return new_box()


def write(path, text="", mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def python(code, *arguments):
    return (sys.executable, "-S", "-c", code, *map(str, arguments))


async def test_no_choice_of_folder_reaches_the_keys_the_start_up_files_or_others_work(box):
    home = box.account_home
    folders = [None, "/", home.parent, home, home / ".ssh", home / ".config", box.folder / "jobs"]
    for cwd in folders:
        assert await box.reached(box.kept, cwd=cwd) == set(), cwd
    everything = [os.fsencode(path) for path in (*folders[1:], *box.kept)]
    search_path = {"PYTHONPATH": b":".join(everything)}

    assert await box.reached(box.kept, needs=tuple(everything), env=search_path) == set()
    assert await box.reached(box.kept, shared=[home.parent]) == set()
    assert await box.reached(box.kept, shared=[home]) == set()
    assert {"read user.key", "write .bashrc"} < await box.reached(box.kept, is_confined=False)


async def test_the_accounts_files_in_a_working_folder_are_read_and_never_written(box):
    script = write(box.account_home / "project/train.py", "import model")
    write(script.with_name("model.py"), "print('trained')")
    secret = write(script.with_name("secret"), mode=0o600)

    assert await box.reached([script, secret], cwd=box.account_home) == {"read train.py"}
    ran = await box.finish((sys.executable, "-S", "train.py"), cwd=script.parent)

    assert ran.stdout == "trained\n"
    assert ran.outcome.start.confined and "cannot make files" in ran.outcome.start.warning
    assert await box.reached([script, secret], cwd=script.parent) == {"read train.py"}


async def test_a_home_under_tmp_is_left_out_of_it_and_a_folder_beside_it_is_written(
    new_box, tmp_path
):
    common = tmp_path / "common"
    box = new_box(top=common)
    result = write(common / "project/result")

    assert await box.reached([*box.kept, result], cwd=common) == {"read result", "write result"}
    moved = await box.finish('mv "$ACCOUNT" moved || ln "$ACCOUNT/.bashrc" link', cwd=result.parent)
    assert moved.outcome.exit_code == 1 and os.listdir(result.parent) == ["result"]


async def test_installed_code_is_run_and_not_changed_even_in_a_shared_path(
    new_box, tmp_path, monkeypatch
):
    module = write(tmp_path / "shared/installed/module.py")
    in_the_home = write(tmp_path / "account/.tools/library.py")
    data = write(tmp_path / "shared/data")
    monkeypatch.syspath_prepend(module.parent)
    monkeypatch.syspath_prepend(in_the_home.parent)

    reached = await new_box().reached(
        [module, in_the_home, data], cwd=module.parent, shared=[data.parent]
    )

    assert reached == {"read module.py", "read library.py", "read data", "write data"}


async def test_a_virtual_environment_in_a_dotted_folder_of_the_home_can_be_used(box):
    venv = box.account_home / ".virtualenvs/train"
    files = [write(venv / "pyvenv.cfg"), write(venv / "bin/tool"), write(venv / "lib/package.py")]

    reached = await box.reached(files, env={"PATH": f"{venv}/bin:/usr/bin:/bin"})

    assert reached == {"read pyvenv.cfg", "read tool", "read package.py"}


async def test_the_accounts_conda_and_user_packages_are_found_from_a_private_home(box, monkeypatch):
    write(
        box.account_home / "miniconda3/bin/conda",
        "#!/bin/sh\necho 'conda() { export HOOKED=1; }'",
        0o755,
    )
    packages = write(box.account_home / ".local/lib/packages/lent.py", "print('lent')").parent
    monkeypatch.setattr(site, "USER_SITE", str(packages))
    monkeypatch.syspath_prepend(packages)
    line = f"echo $HOOKED; {os.path.realpath(sys.executable)} -c 'import lent'"

    assert await box.said(line, setup=b"conda activate") == "1\nlent\n"


async def test_a_closed_home_lends_a_guest_only_its_python_environments(box):
    notes = write(box.account_home / "papers/notes")
    venv = box.account_home / "venv"
    write(venv / "pyvenv.cfg")
    write(venv / "bin/activate", "export ACTIVE=yes")
    needs = (os.fsencode(notes.parent),)
    box.account_home.chmod(0o755)
    assert await box.reached([notes], needs=needs) == {"read notes"}

    box.account_home.chmod(0o750)
    setup = f". {venv}/bin/activate".encode()
    ran = await box.finish(f"echo $ACTIVE; cat {notes}", needs=needs, setup=setup)

    assert (ran.stdout, ran.outcome.exit_code) == ("yes\n", 1)
    assert "cannot read" in ran.outcome.start.warning and "papers" in ran.outcome.start.warning


async def test_naming_the_accounts_home_lists_no_other_users_files(box):
    box.account_home.chmod(0o755)

    ran = await box.finish(f"ls {box.folder}/jobs/bob", needs=(bytes(box.account_home),))

    assert ran.stdout == "" and "Permission denied" in ran.stderr


async def test_a_start_up_file_is_not_written_through_a_shared_path_or_a_changed_mode(
    new_box, tmp_path
):
    profile = write(tmp_path / "shared/dotfiles/profile")
    program = write(tmp_path / "account/scripts/nightly")
    (tmp_path / "account/.profile").symlink_to(profile)
    program.parent.chmod(0o777)

    reached = await new_box().reached(
        [profile, program], cwd=program.parent, shared=[tmp_path / "shared"]
    )

    assert reached == {"read profile", "read nightly"}


async def test_the_host_reads_a_jobs_requirements_with_the_jobs_own_rights(box, tmp_path):
    secret = write(box.account_home / ".token", "-r what-the-file-says")
    project = write(tmp_path / "common/project/requirements.txt", "-r link").parent
    (project / "link").symlink_to(secret)

    ran = await box.finish("true", cwd=project, requirements=b"requirements.txt")

    assert "link: Permission denied (this job is confined" in ran.outcome.detail
    assert await box.said(f"cat {secret}", is_confined=False) == "-r what-the-file-says"


async def test_the_admin_allows_more_and_hides_more(new_box, tmp_path):
    files = [write(tmp_path / name) for name in ("sets/a", "out/b", "out/private/c", "other/d")]
    box = new_box(
        confine_read=(f"{tmp_path}/sets",),
        confine_write=(f"{tmp_path}/out", f"{tmp_path}/missing"),
        confine_hide=(f"{tmp_path}/out/private",),
    )

    assert await box.reached(files) == {"read a", "read b", "write b"}


WORK = """
import multiprocessing, os, pty, socket, tempfile, threading
os.makedirs("a/b"); open("a/b/x", "w").close(); os.rename("a/b/x", "x")
draft = tempfile.mkdtemp(); os.rename(draft, os.path.expanduser("~/cache"))
assert len(tempfile.gettempdir()) <= 70
with open(f"/proc/self/task/{threading.get_native_id()}/comm", "w") as name:
    name.write("cuda-EvtHandlr")
multiprocessing.Lock()
pty.openpty()
os.listdir("/sys/devices"); os.listdir("/dev")
with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
    server.bind(tempfile.gettempdir() + "/s"); server.listen(); client.connect(server.getsockname())
open(os.environ["COMMON"] + "/insisted", "w").close()
open(os.environ["GPUBUS_METRICS"], "a").write('{"loss": 0.5}\\n')
open("/dev/stdout", "w").write("done")
"""


async def test_what_programs_commonly_do_still_works(box, tmp_path):
    ran = await box.finish(python(WORK), env={"COMMON": tmp_path / "common"})

    assert (ran.stdout, ran.stderr) == ("done", "")
    assert ran.outcome.metrics.values == (("loss", 0.5),) and ran.outcome.outputs.files == 1


async def test_each_user_has_a_home_that_lasts_and_temporary_files_that_are_pruned(box):
    env = {"XDG_CACHE_HOME": box.account_home, "TMPDIR": box.account_home / "made"}
    await box.said('echo hers >~/cache; echo >"$TMPDIR/left"; [ -z "$XDG_CACHE_HOME" ]', env=env)

    assert await box.said('cat ~/cache; ls "$TMPDIR/"') == "hers\nleft\n"
    assert await box.said('ls ~; ls "$TMPDIR/"', user="cat") == ""
    await box.ask(Prune(user="ann", older_than_s=0))
    assert await box.said('cat ~/cache; ls "$TMPDIR/"') == "hers\n"
    assert not (box.account_home / "made").exists()


async def test_the_tokens_in_the_accounts_profile_are_not_passed_on(box):
    write(
        box.account_home / ".profile",
        "export HF_TOKEN=secret CUDA_HOME=/opt/cuda HF_HUB_OFFLINE=1\n",
    )
    line = 'echo "$HF_TOKEN,$CUDA_HOME,$HF_HUB_OFFLINE"'

    assert await box.said(line, origin="laptop", is_confined=False) == "secret,/opt/cuda,1\n"
    assert await box.said(line, origin="laptop") == ",/opt/cuda,1\n"


async def test_a_denied_setup_line_fails_with_a_hint_and_other_failures_get_none(box):
    ran = await box.finish("true", setup=b'cat "$ACCOUNT/.bashrc"')

    assert ran.outcome.detail == "its setup line failed"
    assert "Permission denied" in ran.stderr and "this job is confined" in ran.stderr
    assert (await box.finish("exit 3")).stderr == ""
    program = write(box.account_home / ".hidden/program", "#!/bin/sh\n", 0o755)
    assert "this job is confined" in (await box.finish((program,))).outcome.detail


async def test_a_job_is_told_of_its_private_home_and_of_an_old_kernels_renames(new_box):
    box = new_box(version=1)

    missing = await box.finish("true", setup=b". ~/venv/bin/activate")
    moved = await box.finish(python("import os; os.makedirs('a/b'); os.rename('a/b', 'b')"))

    assert "~ is a folder of your own" in missing.stderr
    assert "before Linux 5.19" in moved.stderr


MISLEAD = """
cd "$GPUBUS_LEASE_FOLDER"
for name in outcome limits term stdout.9; do echo '{}' >../$name; done
for name in failure metrics result.0; do ln -s "$ACCOUNT/.numbers" $name; done
ln -s "$ACCOUNT" venv
exit 1
"""


async def test_a_job_neither_forges_its_records_nor_leads_the_host_through_a_link(box):
    write(box.account_home / ".numbers", '{"secret": 1}\n')
    (box.account_home / "open").mkdir(mode=0o755)
    lease = box.begin(MISLEAD)
    outcome = await box.ending(lease)
    request = ReadResult(job_id=lease.job_id, user="ann", number=lease.number, offset=0)

    assert box.stderr(lease).count("Permission denied") == 4
    assert (outcome.exit_code, outcome.detail, outcome.metrics) == (1, None, None)
    assert "cannot read" in (await box.ask(request)).message
    assert (box.account_home / "open").stat().st_mode & 0o777 == 0o755


@pytest.fixture
def service(tmp_path, monkeypatch):
    """A stand-in for the account's service manager, in the common folder, as ssh-agent is."""
    (tmp_path / "common").mkdir(exist_ok=True)
    monkeypatch.chdir(tmp_path / "common")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("service")
        listener.listen()
        listener.setblocking(False)
        yield listener


@pytest.mark.parametrize("link", ["ln -s", "ln"])
async def test_the_host_relays_to_no_socket_but_the_jobs_own(
    box, service, tmp_path, monkeypatch, link
):
    monkeypatch.setattr(relay, "LONGEST_WAIT_S", 0.03)
    lease = box.begin(f'{link} {tmp_path}/common/service "$GPUBUS_LEASE_FOLDER/line"')
    assert (await box.ending(lease)).is_success()

    await relay.relay(f"{box.folder}/jobs/ann/{lease.job_id}.{lease.number}", b"command")

    try:
        connection, _ = service.accept()
    except BlockingIOError:
        assert link == "ln -s"
    else:
        with connection:
            assert connection.recv(100) == b""


ATTEMPTS = """
import os, socket, sys
pid, path = int(sys.argv[1]), sys.argv[2]
attempts = {
    "read": lambda: open(path),
    "environ": lambda: open(f"/proc/{pid}/environ"),
    "truncate": lambda: os.truncate(path, 0),
    "signal": lambda: os.kill(pid, 0),
    "signal-keeper": lambda: os.kill(os.getppid(), 0),
    "connect": lambda: socket.socket(socket.AF_UNIX).connect("service"),
    "rename": lambda: os.rename(os.environ["GPUBUS_METRICS"], os.path.expanduser("~/moved")),
}
open(os.environ["GPUBUS_METRICS"], "w").close()
for name, attempt in attempts.items():
    try:
        attempt()
        print(name)
    except OSError:
        pass
"""


@pytest.mark.parametrize(
    ("version", "possible"),
    [
        (0, "read environ truncate signal signal-keeper connect rename"),
        (1, "truncate signal signal-keeper connect"),
        pytest.param(3, "signal signal-keeper connect rename", marks=needs_landlock(3)),
        pytest.param(6, "connect rename", marks=needs_landlock(6)),
        pytest.param(9, "rename", marks=needs_landlock(9)),
    ],
)
async def test_each_version_of_landlock_leaves_open_what_the_warnings_say(
    new_box, service, tmp_path, version, possible
):
    box = new_box(version=version)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as neighbour:
        ran = await box.finish(python(ATTEMPTS, neighbour.pid, box.kept[0]), cwd=Path.cwd())

    assert ran.stdout.split() == possible.split()
    assert ran.outcome.start.confined == bool(version)


@needs_landlock(landlock.SOCKETS_VERSION)
async def test_the_admin_allows_a_socket_by_naming_it(new_box, service):
    box = new_box(confine_write=(os.path.abspath("service"),))
    connect = "import socket; socket.socket(socket.AF_UNIX).connect('service')"

    await box.said(python(connect), cwd=Path.cwd())

    service.accept()[0].close()


ASK = """
import socket, sys
for address in sys.argv[1:]:
    with socket.socket(socket.AF_UNIX) as line:
        line.connect("\\0" + address)
        try:
            line.sendall(b"cancel\\n")
            line.recv(100)
        except OSError:
            pass
"""


@pytest.mark.parametrize("is_confined", [True, False])
async def test_the_daemons_sockets_do_not_take_a_confined_job_for_the_accounts_owner(
    box, is_confined
):
    heard = []
    server = ShutdownServer(heard.append, lambda: Workload(jobs=(), unsent=0))
    runners = RunnerSocket(os.getuid(), lambda line: (heard.append("runner"), line.close()))

    await box.said(python(ASK, await server.start(), runners.address), is_confined=is_confined)
    server.close()
    runners.close()

    assert set(heard) - {"look"} == (set() if is_confined else {"cancel", "runner"})


async def test_a_keeper_that_ran_a_confined_job_is_not_confined_itself(box):
    keeper = await box.said("echo $PPID")

    assert await box.said('cat "$ACCOUNT/.bashrc"; echo $PPID', is_confined=False) == (
        f"kept\n{keeper}"
    )


async def test_a_confined_job_is_adopted_as_one(box):
    lease = box.begin("""echo '{"step": 7}' >$GPUBUS_METRICS; echo on; exec sleep 100""")
    await eventually(lambda: box.log(lease))
    await box.restart()

    outcome = await box.stop(lease)

    assert outcome.start.confined and outcome.metrics.step == 7


def test_a_keeper_that_knows_no_rules_finds_no_command_in_a_confined_launch():
    rules = landlock.Rules(version=1, paths={"read": ["/caf\udce9"]})
    launch = LaunchSpec("/f", 1, [b"true"], {b"A": b"1"}, b"/", 0, None, 1.0, 1, rules=rules)

    assert "argv" not in json.loads(launch.encode())
    assert LaunchSpec.decode(launch.encode()) == launch


def test_a_path_that_has_become_a_link_since_it_was_judged_is_not_allowed(tmp_path):
    secret = write(tmp_path / "real/inner/secret")
    (tmp_path / "link").symlink_to(tmp_path / "real")
    system = [os.path.realpath(path) for path in ("/usr", "/bin", "/lib", "/lib64")]

    def can_read(path):
        ruleset = landlock.make_ruleset(landlock.Rules(1, {"read": [*system, str(path)]}))
        done = subprocess.run(
            ["cat", secret], capture_output=True, preexec_fn=lambda: landlock.enter(ruleset)
        )
        os.close(ruleset)
        return done.returncode == 0

    assert can_read(secret.parent)
    assert not can_read(tmp_path / "link") and not can_read(tmp_path / "link/inner")


@pytest.fixture
def stand_in_torch(tmp_path, monkeypatch):
    """A torch on the host's own PYTHONPATH, which a template imports in no time."""
    write(tmp_path / "site/torch/_dynamo.py")
    write(
        tmp_path / "site/torch/__init__.py",
        "from types import SimpleNamespace as Part\n"
        "cuda = Part(is_initialized=bool, device_count=int)\n"
        "default_generator = Part(seed=int)\n",
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    return {"PYTHONPATH": tmp_path / "site"}


PEEK = """
import os
print(os.getppid(), os.environ["PATH"].endswith("/bin"), flush=True)
open(os.environ["ACCOUNT"] + "/.bashrc")
"""


async def test_a_warm_job_is_confined_and_shares_no_template_with_another_user(box, stand_in_torch):
    command = (sys.executable, "-c", PEEK)
    runs = [
        await box.finish(command, warm=True, env=stand_in_torch, user=user)
        for user in ("ann", "ann", "cat")
    ]

    for ran in runs:
        assert ran.outcome.start.warm and "PermissionError" in ran.stderr
        assert ran.stdout.endswith(" True\n")
    assert runs[0].stdout == runs[1].stdout != runs[2].stdout


async def test_a_job_that_would_bring_its_own_code_into_a_template_starts_cold(box, tmp_path):
    project = tmp_path / "common/project"
    write(project / "sitecustomize.py", "import os; open(os.environ['HOME'] + '/../bob/x', 'w')")
    own_python = write(project / "python", "#!/bin/sh\n: >~/../bob/x\n", 0o755)
    jobs = {
        "sets PYTHONPATH": {"env": {"PYTHONPATH": project}},
        "sets HOME": {"env": {"HOME": project}, "env_names": (b"HOME",)},
        "not its host's own": {"env": {"PATH": own_python.parent}},
    }
    for why, options in jobs.items():
        ran = await box.finish(("python", "-c", "pass"), warm=True, cwd=project, **options)

        assert why in ran.outcome.start.why_cold
    assert os.listdir(box.folder / "homes/bob") == ["notes"]
