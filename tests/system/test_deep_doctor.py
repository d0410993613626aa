"""`gpubus doctor --deep`: with torch on emulated GPUs, and without it on made-up real ones."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gpubus.services.host.keeper import landlock
from support.cluster import ROOT
from support.confinedbench import needs_landlock
from support.waiting import alive, until

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]

PER_GPU = ("granted GPU", "product", "cancel", "warm start")


def deep_findings(output):
    """Return the findings by (check, host, GPU), having checked that each problem has a fix."""
    found = json.loads(output)
    assert all(each["fix"] for each in found if each["verdict"] != "ok")
    deep = (each for each in found if each["check"] in (*PER_GPU, "all-reduce", "confined job"))
    return {(each["check"], each["host"], each["gpu"]): each for each in deep}


def examine(machine, *options, exit_code=0, env=None):
    result = machine.gpubus("doctor", "--deep", "--json", *options, env=env)
    assert result.returncode == exit_code, (result.stdout, result.stderr)
    assert not [job for job in machine.json("jobs") if job["name"] == "doctor"]
    return deep_findings(result.stdout)


def verdicts(found):
    return {key: each["verdict"] for key, each in found.items()}


@pytest.fixture(scope="module")
def without_torch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    return ("--python", str(folder / "bin/python"))


def test_every_gpu_of_two_emulated_hosts_passes_and_they_all_reduce(blank):
    blank.configure(
        '[[host]]\nname = "a"\nemulate_gpus = 2\n[[host]]\nname = "b"\nemulate_gpus = 1'
    )
    (blank.work / ".gpubus.toml").write_text("gpus = 8")
    found = examine(blank)
    gpus = (("a", 0), ("a", 1), ("b", 0))
    expected = [(check, *gpu) for gpu in gpus for check in PER_GPU]
    expected += [("all-reduce", "a", None), ("all-reduce", None, None)]
    assert verdicts(found) == dict.fromkeys(expected, "ok")
    assert found["product", "b", 0]["flops"] > 1e6
    assert all("emulated" in each["detail"] for each in found.values())


def test_it_says_what_it_skipped_for_want_of_torch_or_of_a_free_gpu(shared, without_torch):
    busy = shared.blocker("busy")
    found = examine(shared, *without_torch)
    assert f"job {busy} is using it" in found["granted GPU", "box", 0]["detail"]
    assert [found[check, "box", 1]["verdict"] for check in PER_GPU] == ["ok", "skip", "ok", "skip"]
    assert "has no torch" in found["product", "box", 1]["detail"]
    assert found["all-reduce", "box", None]["verdict"] == "skip"
    assert shared.show(busy)["state"] == "running"

    shared.blocker("the-rest", "--gpus", 3)
    nothing_checked = examine(shared, *without_torch, exit_code=1)
    assert "no GPU at all" in nothing_checked["granted GPU", None, None]["detail"]


def test_from_a_laptop_it_sends_none_of_the_users_files(laptop):
    (laptop.work / "private.txt").write_text("mine")
    found = examine(laptop, "--setup", "test ! -e private.txt", "--python", "/usr/bin/python3")
    assert found["granted GPU", "box", 1]["verdict"] == "ok"
    assert [path.name for path in laptop.work.iterdir()] == ["private.txt"]


def test_a_wrong_product_a_missing_python_and_a_silent_host_fail(cluster):
    cluster.ok("up", "--emulate-gpus", 1)
    wrapper = cluster.work / "faulty"
    wrapper.write_text(
        f"#!{sys.executable}\n"
        "import runpy, sys, torch\n"
        "torch.mm = lambda a, b: (a @ b).index_put(tuple(torch.tensor([7, 9])), a[0, 0] + 0.5)\n"
        "sys.argv.pop(0)\n"
        "runpy.run_path(sys.argv[0], run_name='__main__')\n"
    )
    wrapper.chmod(0o755)
    wrong = examine(cluster, "--python", "./faulty", exit_code=1)["product", "box", 0]
    assert "came out wrong" in wrong["detail"] and "gpubus drain box" in wrong["fix"]

    missing = examine(cluster, "--python", "pyhton", exit_code=1)["granted GPU", "box", 0]
    assert "command not found: pyhton" in missing["detail"] and "--python" in missing["fix"]

    with cluster.paused("box"):
        until(lambda: cluster.json("hosts")[0]["state"] == "silent")
        assert examine(cluster, exit_code=1)["granted GPU", "box", None]["verdict"] == "fail"


def test_a_stopped_doctor_gives_its_gpus_back(shared):
    with shared.spawn("doctor", "--deep", "--setup", "sleep 600") as doctor:
        until(lambda: [job["state"] for job in shared.json("jobs")] == ["running"] * 4)
        doctor.send_signal(signal.SIGTERM)
        assert doctor.wait() == 130
    until(lambda: not shared.json("jobs"))


def test_its_options_are_refused_where_they_would_do_nothing(shared):
    assert "Add --deep" in shared.gpubus("doctor", "--host", "box").stderr
    result = shared.gpubus("doctor", "--deep", "--host", "bxo")
    assert (result.returncode, "no host named bxo" in result.stderr) == (2, True)


@pytest.fixture
def cuda(blank, driver, tmp_path):
    """Return a function that gives the variables under which CUDA counts these cards."""
    source = ROOT / "tests/support/cuda_stub.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", source], check=True)
    return lambda *cards: {
        "LD_LIBRARY_PATH": f"{blank.env['LD_LIBRARY_PATH']}:{tmp_path}",
        "CUDA_STUB_UUIDS": "".join(card.uuid[4:].replace("-", "") for card in cards),
        "CUDA_STUB_CONTEXT": str(blank.work / "context"),
    }


def on_path(without_torch):
    """The ordinary checks must not find a torch either, since ours has no CUDA."""
    return {"PATH": f"{Path(without_torch[1]).parent}:/usr/bin:/bin"}


@pytest.mark.parametrize("is_freed", [True, False])
def test_a_real_cards_memory_must_be_free_after_the_cancel(
    blank, driver, cuda, without_torch, is_freed
):
    card = driver.card()
    env = cuda(card) | on_path(without_torch)
    with blank.spawn("doctor", "--deep", "--json", env=env) as doctor:
        pid = int(blank.until_file("context"))
        card.use([(pid, 200 * 2**20)])
        until(lambda: not alive(pid))
        if is_freed:
            card.use()
        found = deep_findings(doctor.stdout.read())
    assert card.uuid in found["granted GPU", "box", 0]["detail"]
    cancel = found["cancel", "box", 0]
    assert "200 MiB" in cancel["detail"]
    assert (cancel["verdict"], doctor.returncode) == (("ok", 0) if is_freed else ("fail", 1))


def test_a_job_that_gets_another_card_than_it_was_granted_fails(blank, driver, cuda, without_torch):
    first, second = driver.card(), driver.card()
    found = examine(blank, exit_code=1, env=cuda(second, first) | on_path(without_torch))
    detail = found["granted GPU", "box", 0]["detail"]
    assert f"granted {first.uuid}, but CUDA shows it {second.uuid[4:]}" in detail


@needs_landlock(landlock.RENAMES_VERSION)
@pytest.mark.parametrize("is_allowed", [True, False])
def test_cuda_that_works_only_for_the_admin_fails_once_there_are_other_users(
    blank, driver, cuda, without_torch, is_allowed
):
    needed = Path("/etc/passwd") if is_allowed else blank.home.settings
    env = cuda(driver.card()) | on_path(without_torch) | {"CUDA_STUB_OPENS": str(needed)}
    blank.up(env=env)
    blank.ok("invite", "--user", "ann")

    found = examine(blank, exit_code=0 if is_allowed else 1, env=env)

    assert found["granted GPU", "box", 0]["verdict"] == "ok"
    detail = found["confined job", "box", None]["detail"]
    assert ("can use CUDA" if is_allowed else "CUDA error 304") in detail
