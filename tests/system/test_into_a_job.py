"""`exec`, `shell` and `attach` from a laptop with no route to the hosts, and beside release 0.3."""

import pytest

from gpubus.messages.jobs import FINAL_STATES
from support.five_machines import five_machines
from support.machines import Site, finish
from support.release_0_3 import OLD_SOURCE, install_this_release, with_0_3
from support.terminal import Terminal
from support.waiting import until

pytestmark = [pytest.mark.system, pytest.mark.timeout(300)]

PROMPT = ("--env", "PS1=ready> ", "--env", "SHELL=/bin/sh")
# As a client that skipped its own check of the owner would.
TRESPASS = """
import asyncio, sys
from gpubus.api.connection.asynchronous import AsyncSession
from gpubus.api.connection.job_command import JobCommand, Size
from gpubus.home.paths import Home
from gpubus.model.errors import GpubusError
from gpubus.services.client import operations

async def main():
    session = AsyncSession(Home.locate())
    job = await session.run(operations.show(session.core, int(sys.argv[1])))
    for attempt in (lambda c: c.start(["true"]), lambda c: c.attach(1, env={}, size=Size(9, 9))):
        async with JobCommand(session, job.id, job.leases[0]) as command:
            try:
                await attempt(command)
            except GpubusError as error:
                print(error)
    await session.close()

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def lab():
    with five_machines() as lab:
        yield lab


def running(user, *options):
    job_id = user.submit(*PROMPT, *options, "--", "sleep", 600)
    until(lambda: user.show(job_id)["state"] == "running")
    return job_id


@pytest.mark.parametrize(("host", "account"), [("gpu1", "nobody"), ("gpu2", "lab")])
def test_a_command_runs_as_the_job_does_and_its_files_are_the_jobs(lab, host, account):
    ada = lab.ada
    job_id = running(ada, "--host", host, "--setup", "export WORD=hi")
    line = f"id -un; hostname; echo $WORD $GPUBUS_GPUS; cat >from-{host}"
    said = ada.sh(f"gpubus exec {job_id} -- sh -c '{line}' <job.sh")
    assert said == f"{account}\n{host}\nhi 0\n"
    ada.ok("cancel", job_id)
    ada.wait(job_id)
    ada.ok("fetch", job_id)
    ada.sh(f"cmp job.sh from-{host}")


def test_a_shell_outlives_a_lost_network_and_a_restart_of_its_host(lab):
    with Terminal(lab.ada, "shell", "--host", "gpu1", *PROMPT) as shell:
        shell.shows("is on gpu1", "ready>")
        shell.type("kept=3; echo set$kept\r")
        shell.shows("set3")
        with lab.site.cut(lab.laptop, lab.head):
            shell.type("echo typed in the d$kept\r")
            shell.shows("no answer from its host")
            lab.gpu1.root.ok("restart")
        shell.shows("typed in the d3")
        shell.type("exit $kept\r")
        assert shell.exit_code() == 3 and shell.text().count("typed in the d3") == 1


def test_nobody_else_gets_in_and_revoking_the_owner_closes_what_is_open(lab):
    eve = lab.laptop.add_account("eve")
    eve.ok("join", lab.admin.invite("--user", "eve"))
    job_id = running(eve, "--host", "gpu2")
    command = eve.start("exec", job_id, "--", "sh", "-c", "echo in; sleep 600")
    assert command.stdout.readline() == "in\n"
    with Terminal(eve, "shell", "--job", job_id) as shell:
        shell.shows("ready>")
        for other in (lab.ada, lab.admin):
            assert "only its owner" in other.refused("exec", job_id, "--", "true")
            with Terminal(other, "attach", job_id) as refused:
                assert refused.exit_code() == 1 and "only its owner" in refused.text()
            assert other.run("python", "-c", TRESPASS, job_id).stdout.count("owner") == 2
        shell.type("echo still $((1+1))\r")
        shell.shows("still 2")
        lab.admin.ok("revoke", "eve")
        assert shell.exit_code() and finish(command).returncode
    until(lambda: lab.admin.show(job_id)["state"] in FINAL_STATES)


def test_a_runners_job_is_entered_as_its_owner_and_0_3_works_or_says_why_not():
    with Site() as site:
        server = site.add_machine("server")
        admin, ann = with_0_3(server.add_account("admin")), server.add_account("ann")
        admin.ok("up", "--emulate-gpus", 4)
        old_job = running(admin)
        server.sh(f"cp -a {OLD_SOURCE} /var/lib/still-0.3")
        old_env = server.env | {"PYTHONPATH": "/var/lib/still-0.3/src"}
        admin.env = dict(server.env)
        with Terminal(admin, "shell") as shell:
            assert shell.exit_code() == 1 and "older than gpubus 0.4" in shell.text()

        install_this_release(server)
        admin.ok("restart")
        assert "started by gpubus 0.3" in admin.refused("exec", old_job, "--", "true")
        ann.ok("join", admin.invite("--user", "ann"))
        assert ann.ok("exec", running(ann), "--", "id", "-un") == "ann\n"

        old = server.add_account("old")
        old.env = old_env
        old.ok("join", admin.invite("--host", "old"), "--emulate-gpus", 1)
        until(lambda: admin.host_states().get("old") == "up")
        on_old = ("--host", "old", "--snapshot")
        assert "0.4" in admin.refused("exec", running(admin, *on_old), "--", "true")
        with Terminal(admin, "shell", *on_old) as shell:
            assert shell.exit_code() == 2 and "0.4" in shell.text()

        admin.env = old_env
        with Terminal(admin, "shell", "--host", "server") as shell:
            shell.shows("ready>")
            shell.type("exit 4\r")
            assert shell.exit_code() == 4
