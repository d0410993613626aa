"""Streams to jobs that run under their owners' accounts, and beside release 0.3."""

import pytest

from support.machines import Site
from support.release_0_3 import install_this_release, with_0_3
from support.streams import SERVER
from support.waiting import until

pytestmark = pytest.mark.system

# It prints what came back from the job's `echo`, or else why nothing did.
CLIENT = """
import asyncio, os, sys
from gpubus.api.connection.asynchronous import AsyncSession
from gpubus.home.paths import Home
from gpubus.messages.streams import Target
from gpubus.runtime.streams import StreamError
from gpubus.services.client import operations

async def main(job_id):
    session = AsyncSession(Home.locate(), start=False)
    (lease,) = (await session.run(operations.show(session.core, job_id))).leases
    try:
        stream = await session.open_stream(job_id, lease, Target(port=7000, patience_ms=30000))
        await stream.write(b"e")
        await stream.read_exactly(1)
        data = os.urandom(5_000_000)
        _, back = await asyncio.gather(stream.write(data), stream.read_exactly(len(data)))
        print("whole" if back == data else "changed", flush=True)
        if "stay" in sys.argv:
            await stream.read()
    except StreamError as error:
        print(f"{error.cause}: {error}")
    await session.close()

asyncio.run(main(int(sys.argv[1])))
"""


@pytest.fixture
def server():
    with Site() as site:
        yield site.add_machine("server")


def serving(user, *options):
    job_id = user.submit(*options, "--grace", 0, "--", user.machine.python, "-c", SERVER)
    until(lambda: user.show(job_id)["account"])
    return job_id


def start_client(user, *arguments):
    return user.spawn(user.machine.python, "-c", CLIENT, *arguments)


def said_to(user, job_id):
    said, errors = start_client(user, job_id).communicate()
    assert not errors
    return said


def test_a_root_host_connects_only_a_jobs_owner_and_only_while_the_job_runs(server):
    admin, ann = server.root, server.add_account("ann")
    admin.ok("up", "--emulate-gpus", 1)
    ann.ok("join", admin.invite("--user", "ann", "--account", "ann"))
    job_id = serving(ann)
    assert ann.show(job_id)["account"] == "ann"

    assert said_to(ann, job_id) == "whole\n"
    assert "denied: job 1 is ann's, and only its owner" in said_to(admin, job_id)
    ann.ok("cancel", job_id)
    ann.wait(job_id)
    assert said_to(ann, job_id) == "job_ended: job 1 is no longer running.\n"


def test_a_runner_of_0_3_is_refused_and_a_new_one_resets_its_streams_as_it_restarts(server):
    admin, ann = server.add_account("admin"), with_0_3(server.add_account("ann"))
    admin.ok("up", "--emulate-gpus", 1)
    ann.ok("join", admin.invite("--user", "ann"))
    ann.env = dict(server.env)  # She has upgraded, and has not restarted her runner.
    job_id = serving(ann)
    assert "denied: the runner of ann on server is older than release 0.4" in said_to(ann, job_id)

    install_this_release(server)
    ann.ok("restart")
    assert ann.show(job_id)["account"] == "ann"
    client = start_client(ann, job_id, "stay")
    assert client.stdout.readline() == "whole\n"
    ann.ok("restart")
    assert client.communicate()[0].startswith("lost: server has restarted")
    assert said_to(ann, job_id) == "whole\n"


def test_a_host_of_0_3_is_named_as_too_old(server):
    admin, old = server.add_account("admin"), with_0_3(server.add_account("old"))
    admin.ok("up", "--no-host")
    old.ok("join", admin.invite("--host", "old"), "--emulate-gpus", 1)
    until(lambda: admin.host_states() == {"old": "up"})
    said = said_to(admin, serving(admin, "--snapshot"))
    assert said.startswith("denied: old, the head or a router on the way is older than gpubus 0.4")
