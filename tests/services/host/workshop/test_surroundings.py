"""What a job takes over from its submitter: limits, temporary folders, and no parent's place."""

import json
import resource
import socket
import sys
from contextlib import ExitStack

import pytest

from gpubus.cluster.doctor.logout import logout_warning
from gpubus.home.addresses import parse_address
from gpubus.home.network import credentials
from support.cluster import GPUBUS
from support.waiting import until

PRINT_ENV = "import json, os; print(json.dumps(dict(os.environ)))"


def with_limits(hard=False, **limits):
    """Return a preexec_fn that does what `ulimit` does."""

    def set_limits():
        for name, soft in limits.items():
            kind = getattr(resource, f"RLIMIT_{name}")
            resource.setrlimit(kind, (soft, soft if hard else resource.getrlimit(kind)[1]))

    return set_limits


def test_a_job_has_its_submitters_soft_limits_and_the_next_job_has_its_own(shared):
    show = ("run", "--shell", "--", "ulimit -Sn; ulimit -Ss; ulimit -St")
    usual = shared.ok(*show).stdout
    limits = with_limits(NOFILE=321, STACK=4 * 2**20, CPU=5000)
    assert shared.ok(*show, preexec_fn=limits).stdout.split() == [b"321", b"4096", b"5000"]
    assert shared.ok(*show).stdout == usual


def test_a_laptops_limits_stay_on_the_laptop(laptop):
    result = laptop.ok("run", "--shell", "--", "ulimit -Sn", preexec_fn=with_limits(NOFILE=321))
    assert int(result.stdout) > 321


def connect_many(cluster, stack, count):
    address = parse_address(credentials(cluster.home).network.bus(10).endpoint)
    for _ in range(count):
        stack.enter_context(socket.create_connection((address.host, address.port)))


def test_services_raise_their_own_limit_on_open_files(blank):
    blank.ok("up", "--emulate-gpus", 1, preexec_fn=with_limits(NOFILE=128))
    for role in ("bus", "scheduler", "store", "host"):
        soft, _ = resource.prlimit(blank.pid_of_role(role), resource.RLIMIT_NOFILE)
        assert soft >= 1024
    with ExitStack() as stack:
        connect_many(blank, stack, 130)
        assert blank.json("hosts")[0]["state"] == "up"


def test_a_service_that_runs_out_of_files_says_so(blank):
    blank.ok("up", "--no-host", preexec_fn=with_limits(hard=True, NOFILE=100))
    with ExitStack() as stack:
        connect_many(blank, stack, 100)
        until(lambda: "it may open only 100 files" in blank.log_text(), patience_s=20)


def test_a_tmpdir_that_the_host_lacks_is_made_or_left_out(shared):
    missing = shared.work / "scratch/ann"
    assert shared.ok("run", "--", "mktemp", env={"TMPDIR": str(missing)}).stdout.startswith(
        bytes(missing)
    )
    impossible = {"TMPDIR": "/proc/no/such/folder", "XDG_RUNTIME_DIR": "/run/user/no-such-user"}
    line = 'file=$(mktemp) && rm "$file" && echo "${XDG_RUNTIME_DIR-unset}"'
    result = shared.ok("run", "--shell", "--", line, env=impossible)
    assert result.stdout == b"unset\n" and "TMPDIR cannot be made" in result.stderr


def test_nothing_that_was_set_for_a_gangs_rank_reaches_the_job_that_it_submits(shared):
    child = ("run", "--gpus", "0", "--", sys.executable, "-c", PRINT_ENV)
    parent = ("run", "--nodes", 1, "--gpus", 2, "--cpus", 2, "--array", 7, "--env", "MINE=1", "--")
    direct = json.loads(shared.ok(*child, env={"MINE": "1"}).stdout)
    nested = json.loads(shared.ok(*parent, *GPUBUS, *child).stdout.removeprefix(b"[7] "))
    del direct["GPUBUS_WITNESS_DIR"]  # The tests set it, and a job hands on no variable of ours.
    assert nested.keys() == direct.keys()
    of_each_job = {"JOB_ID", "LEASE", "LEASE_FOLDER", "METRICS"}
    differing = {name.removeprefix("GPUBUS_") for name in direct if nested[name] != direct[name]}
    assert differing == of_each_job


def test_what_a_job_sets_for_the_job_that_it_submits_does_reach_it(shared):
    child = (*GPUBUS, "run", "--gpus", "0", "--", "printenv", "RANK", "OMP_NUM_THREADS")
    assert shared.ok("run", "--", "env", "RANK=8", "OMP_NUM_THREADS=7", *child).stdout == b"8\n7\n"


def test_each_plain_job_has_its_own_port_for_torchrun_unless_it_joins_other_nodes(shared):
    show = ("--", "sh", "-c", "echo ${PET_MASTER_PORT-none}", "torchrun")
    assert len({int(shared.ok("run", *show).stdout) for _ in range(2)}) == 2
    assert shared.ok("run", *show, "--nnodes=2").stdout == b"none\n"
    assert shared.ok("run", "--env", "PET_MASTER_PORT=5", *show).stdout == b"5\n"


@pytest.mark.parametrize(
    ("commands", "has_a_port"),
    [("torchrun a.py", True), ("bash inner.sh", True), ("torchrun a.py & torchrun b.py", False)],
)
def test_a_shell_script_has_a_port_unless_its_torchruns_would_share_it(
    shared, commands, has_a_port
):
    (shared.work / "job.sh").write_text(f"echo ${{PET_MASTER_PORT-none}}; exit\n{commands}\n")
    assert shared.ok("run", "--", "bash", "job.sh").stdout.strip().isdigit() == has_a_port


@pytest.mark.parametrize(
    ("conf", "files", "warned"),
    [
        ("RemoveIPC=yes", [], True),
        ("", ["run/systemd/seats"], True),
        ("#RemoveIPC=no", ["run/systemd/seats"], False),
        ("RemoveIPC=no", ["run/systemd/seats"], False),
        ("RemoveIPC=yes", ["var/lib/systemd/linger/no-such-ann"], False),
    ],
)
def test_a_warning_where_logging_out_clears_shared_memory(
    tmp_path, monkeypatch, conf, files, warned
):
    monkeypatch.setenv("LOGNAME", "no-such-ann")
    for name in ("etc/systemd/logind.conf", *files):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"[Login]\n{conf}\n")
    assert ("loginctl enable-linger" in (logout_warning(tmp_path) or "")) == warned
