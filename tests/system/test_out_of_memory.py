"""Memory really runs out, inside a cgroup of 1 GiB that stands for a container or a machine.

The tests that give each job a cgroup need the memory controller of cgroup v2.
"""

import os
from contextlib import suppress
from pathlib import Path

import pytest

from gpubus.home.presence import all_running
from gpubus.services.host.keeper import landlock
from gpubus.services.host.keeper.cgroups import SERVICES
from support.confinedbench import ConfinedBench, needs_landlock
from support.memory_hogs import MIB, growing, holding, python, with_workers
from support.waiting import until

pytestmark = pytest.mark.system

TREE = Path("/sys/fs/cgroup")
LIMIT_MIB = 1024


def has_version_2():
    control = TREE / "cgroup.subtree_control"
    return control.exists() and "memory" in control.read_text().split()


def make_limited_cgroup():
    name = f"gpubus-test-{os.getpid()}"
    if has_version_2():
        group = TREE / name
        limits = {"memory.max": LIMIT_MIB * MIB, "memory.swap.max": 0}
    else:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
        own = next((line.split(":/")[1] for line in lines if ":memory:/" in line), "")
        group = TREE / "memory" / own / name
        limits = {"memory.limit_in_bytes": LIMIT_MIB * MIB, "memory.swappiness": 0}
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"no memory cgroup can be made here: {error}")
    for file, value in limits.items():
        (group / file).write_text(str(value))
    return group


def try_to_remove(group):
    for folder, _, _ in os.walk(group, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)
    return not group.exists()


@pytest.fixture(params=["plain", "delegated"])
def limited(request, blank):
    blank.has_cgroups = request.param == "delegated"
    if blank.has_cgroups and not has_version_2():
        pytest.skip("cgroup v2 has no memory controller here")
    blank.group = make_limited_cgroup()
    try:
        leaf = blank.group / SERVICES if blank.has_cgroups else blank.group
        leaf.mkdir(exist_ok=True)
        blank.ok("up", preexec_fn=lambda: (leaf / "cgroup.procs").write_text("0"))
        yield blank
    finally:
        blank.destroy()
        until(lambda: try_to_remove(blank.group))


def service_pids(cluster):
    return {service.pid for service in all_running(cluster.home)}


def beside_an_honest_job(cluster, *offender):
    """Run the offender to its end, check that nothing else was harmed, and return its record."""
    services = service_pids(cluster)
    honest = cluster.submit("--memory", "800M", *holding("honest", 600))
    cluster.until_file("honest.started")
    job = cluster.wait(cluster.submit(*offender))
    cluster.release("honest")
    assert cluster.wait(honest)["state"] == "succeeded"
    assert service_pids(cluster) == services
    assert job["state"] == "failed"
    return job


def test_a_job_that_leaks_is_warned_and_then_stopped(limited):
    job = beside_an_honest_job(limited, "--memory", "100M", *growing(2, 0.05, 900))
    assert job["reason"].startswith("stopped because its host ran short of memory")
    assert "over the 100 MiB that it reserved" in job["reason"]
    assert b"gpubus: warning: it used" in limited.ok("logs", job["id"], "--stderr").stdout


def test_a_job_that_takes_all_at_once_is_the_one_to_go(limited):
    job = beside_an_honest_job(limited, "--memory", "100M", *python("take(900)"))
    assert "of memory, over the 100 MiB that it reserved" in job["reason"]


def test_the_kernel_chooses_well_with_no_help_from_the_daemon(limited):
    honest = limited.submit("--memory", "800M", *holding("honest", 600))
    limited.until_file("honest.started")
    greedy = limited.submit("--memory", "100M", *python("hold('greedy'); take(900)"))
    pid = int(limited.until_file("greedy.started"))
    with limited.paused(next(s.name for s in all_running(limited.home) if s.role == "host")):
        limited.release("greedy")
        until(lambda: not os.path.exists(f"/proc/{pid}"))
    job = limited.wait(greedy)
    assert job["reason"].startswith("killed by the kernel") and job["exit_code"] == 137
    assert "over the 100 MiB that it reserved" in job["reason"]
    limited.release("honest")
    assert limited.wait(honest)["state"] == "succeeded"


def test_a_job_of_many_small_workers_is_the_one_to_go(limited):
    job = beside_an_honest_job(limited, "--memory", "100M", *with_workers("w", 1, 16, 40))
    if limited.has_cgroups:  # With none, the workers may be dead before a sample has seen them.
        assert "memory" in job["reason"]


def test_a_job_with_no_memory_option_goes_before_an_honest_one(limited):
    job = beside_an_honest_job(limited, *growing(20, 0.05, 900))
    assert job["reason"].startswith("killed by the kernel") and "reserved none" in job["reason"]


def test_a_job_past_its_memory_goes_on_while_there_is_plenty_even_if_files_fill_the_cache(limited):
    code = (
        "with open('big', 'wb') as file:\n"
        "    for _ in range(120): file.write(take(10)); os.fsync(file.fileno())\n"
        "kept = take(400); hold('job')"
    )
    job_id = limited.submit("--memory", "100M", *python(code))
    until(lambda: (limited.show(job_id)["peak_memory_bytes"] or 0) > 400 * MIB)
    limited.release("job")
    assert limited.wait(job_id)["state"] == "succeeded"
    (limited.work / "big").unlink()


def test_doctor_says_how_memory_is_measured(limited):
    way = b"by cgroup v2" if limited.has_cgroups else b"from /proc"
    assert b"memory is measured " + way in limited.gpubus("doctor").stdout


def test_what_a_job_left_in_shared_memory_does_not_count_against_the_next(limited):
    left = Path(f"/dev/shm/gpubus-test-{os.getpid()}")
    try:
        limited.ok("run", *python(f"open({str(left)!r}, 'wb').write(take(200))"))
        job_id = limited.submit(*holding("next", 50))
        peak_bytes = until(lambda: limited.show(job_id)["peak_memory_bytes"])
        assert peak_bytes < 100 * MIB
    finally:
        left.unlink(missing_ok=True)


@needs_landlock(landlock.RENAMES_VERSION)
async def test_a_confined_job_cannot_move_to_another_cgroup(tmp_path, monkeypatch):
    box = ConfinedBench(tmp_path, monkeypatch)
    group = make_limited_cgroup()
    try:
        move = f"echo $$ >{group}/cgroup.procs"
        assert (await box.finish(move, is_confined=False)).outcome.is_success()
        assert "Permission denied" in (await box.finish(move)).stderr
    finally:
        await box.close()
        until(lambda: try_to_remove(group))
