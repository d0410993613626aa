"""kill -9 on real processes under `gpubus up`. Jobs keep their own records, outside gpubus."""

import asyncio
import os
import random
import signal

import pytest

import gpubus
from gpubus.cluster.local import control
from gpubus.services.host.keeper import processes
from gpubus.services.host.ledger import Ledger
from support.cluster import TWO_VLANS, held_until_released
from support.waiting import alive, eventually

pytestmark = pytest.mark.system

SERVICES = ["bus10", "bus20", "router0", "scheduler", "far"]
RECORD_RUN = (
    "echo $GPUBUS_JOB_ID >> starts; mkdir gpu$GPUBUS_GPUS && sleep 0.05 && rmdir gpu$GPUBUS_GPUS"
)


@pytest.fixture
def network(blank):
    """Every frame between the scheduler and its host crosses both buses and the Router."""
    blank.configure("[scheduler]\nsilent_after = 3\n" + TWO_VLANS)
    blank.up()
    return blank


@pytest.fixture
async def client(network):
    async with gpubus.AsyncClient(network.home.state) as client:
        yield client


async def started(network, client, name, then="", **options):
    job = await client.submit(held_until_released(name) + then, shell=True, **options)
    return job, int(await asyncio.to_thread(network.until_file, f"{name}.started"))


def free_slots(cluster):
    return cluster.json("hosts")[0]["free_slots"]


@pytest.mark.parametrize("service", SERVICES)
async def test_running_and_queued_jobs_outlive_a_killed_service(network, client, service):
    running, pid = await started(network, client, "job", "; echo after; exit 7", gpus=4)
    queued = await client.submit("echo ran >> queued", shell=True)

    await asyncio.to_thread(network.crash, service)

    assert alive(pid)
    network.release("job")
    first, second = await client.wait([running, queued])
    assert (first.exit_code, first.attempts, await running.logs()) == (7, 1, b"after\n")
    assert (second.state, (network.work / "queued").read_text()) == ("succeeded", "ran\n")
    assert (network.work / "job.started").read_text() == f"{pid}\n"


async def test_kills_at_random_moments_lose_nothing_and_repeat_nothing(network, client):
    dice, jobs = random.Random(1), []

    async def nemesis():
        for _ in range(50):
            pid = await asyncio.to_thread(network.pid, "scheduler")
            await asyncio.sleep(dice.uniform(0, 0.3))  # The moment, not a wait for anything.
            processes.send([pid], signal.SIGKILL)
            await eventually(lambda pid=pid: not alive(pid))

    async def user():
        while not killing.done():
            batch = await client.submit_many([RECORD_RUN] * 3, shell=True)
            jobs.extend(batch)
            await batch[0].wait()

    killing = asyncio.create_task(nemesis())
    await asyncio.gather(killing, user(), user())

    results = await client.wait(jobs)
    assert {(result.state, result.attempts) for result in results} == {("succeeded", 1)}
    ids = sorted(job.id for job in jobs)
    assert sorted(map(int, (network.work / "starts").read_text().split())) == ids
    assert [job["id"] for job in network.json("jobs", "--all")] == ids
    await eventually(lambda: free_slots(network) == 4)
    assert "crashed" not in network.log_text()


@pytest.mark.parametrize("daemon", ["alive", "restarted", "down"])
async def test_a_killed_keeper_leaves_no_orphan_and_no_leaked_slot(network, client, daemon):
    # Each child hides in one way. Only a daemon that was there can catch one that does both.
    hiding = ["setsid", "env -i"] + ["env -i setsid"] * (daemon == "alive")
    line = "".join(f"({how} sleep 600 & echo $! >> children); " for how in hiding)
    job = await client.submit(line + held_until_released("job"), shell=True, gpus=4)
    pids = [*map(int, (network.until_file("job.started") + network.until_file("children")).split())]
    bystander, bystander_pid = await started(network, client, "bystander", gpus=0)
    keeper = network.keeper_of(job.id)
    if daemon == "restarted":
        network.crash("far")
    elif daemon == "down":
        control.stop(network.home)

    os.kill(keeper, signal.SIGKILL)

    network.up()
    result = await job.wait()
    assert not any(map(alive, pids))
    assert (result.state, result.attempts) == ("failed", 1) and "keeper" in result.reason
    assert alive(bystander_pid) and (await bystander.show()).state == "running"
    assert (await (await client.submit(["true"], gpus=4)).wait()).state == "succeeded"


async def test_a_killed_idle_keeper_costs_no_job(network, client):
    for _ in range(3):
        assert (await (await client.submit(["true"])).wait()).state == "succeeded"
        processes.send([keeper.pid for _, keeper in control.keepers(network.home)], signal.SIGKILL)


async def test_a_job_that_ends_with_every_service_down_keeps_its_code_and_log(network, client):
    job, _ = await started(network, client, "job", "; seq 50000; exit 3")
    keeper = network.keeper_of(job.id)
    for name in ("supervisor", *SERVICES):
        os.kill(network.pid(name), signal.SIGKILL)
    network.release("job")
    await eventually(lambda: not alive(keeper))
    network.up()
    assert (await job.wait()).exit_code == 3
    assert (await job.logs()).split() == [b"%d" % n for n in range(1, 50001)]


async def test_limits_and_cancels_reach_a_job_that_its_daemon_adopted(network, client):
    cancelled, pid = await started(network, client, "job")
    limited, _ = await started(network, client, "limited", time=3)
    network.crash("far")
    await cancelled.cancel()
    first, second = await client.wait([cancelled, limited])
    assert (first.state, second.exit_code, alive(pid)) == ("cancelled", 124, False)


async def test_with_the_router_stopped_nothing_crosses_and_then_all_is_reported(network, client):
    job, pid = await started(network, client, "job")
    os.kill(network.pid("router0"), signal.SIGSTOP)
    network.release("job")
    await eventually(lambda: network.show(job.id)["state"] == "unknown")
    assert (network.json("hosts")[0]["state"], alive(pid)) == ("silent", False)
    waiting = await client.submit(["true"])
    assert "silent" in (await waiting.show()).reason

    network.crash("router0")

    assert [result.state for result in await client.wait([job, waiting])] == ["succeeded"] * 2


async def test_a_reboot_fails_the_job_and_says_so(network, client):
    job, pid = await started(network, client, "job")
    keeper = network.keeper_of(job.id)
    control.stop(network.home)
    processes.send([keeper, pid], signal.SIGKILL)
    ledger = Ledger(network.home.hosts / "far" / "ledger.db")
    ledger.commit([lease._replace(boot="the boot before") for lease in ledger.leases()])
    ledger.close()
    network.up()
    result = await job.wait()
    assert (result.state, result.reason) == ("failed", "its host rebooted while it ran")
    assert (network.work / "job.started").read_text() == f"{pid}\n"


async def test_a_job_that_its_keeper_never_saw_is_queued_again_and_runs_once(network, client):
    ((_, idle),) = await eventually(lambda: control.keepers(network.home))
    os.kill(idle.pid, signal.SIGSTOP)
    job = await client.submit("echo ran >> runs", shell=True)
    await eventually(lambda: list(network.home.hosts.glob("far/jobs/*/1.1")))
    network.crash("far")
    result = await job.wait()
    processes.send([idle.pid], signal.SIGCONT)  # It now reads its order, too late.
    await eventually(lambda: not alive(idle.pid))
    assert (result.state, result.attempts) == ("succeeded", 1)
    assert (network.work / "runs").read_text() == "ran\n"


def test_run_streams_through_crashes_with_no_gap_or_repeat(network):
    line = "n=0; until [ -e go ]; do echo $((n += 1)); sleep 0.005; done; echo end"
    with network.spawn("run", "--shell", "--", line) as run:
        output = run.stdout.readline()
        for service in SERVICES:
            network.crash(service)
        (network.work / "go").touch()
        *numbers, last = (output + run.stdout.read()).split()
    assert (run.returncode, last) == (0, b"end")
    assert list(map(int, numbers)) == list(range(1, len(numbers) + 1))
