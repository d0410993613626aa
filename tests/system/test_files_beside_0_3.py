"""Files that follow jobs, in a lab where a host, a runner or the whole home is of release 0.3."""

import pytest

from support.machines import Site
from support.release_0_3 import install_this_release, with_0_3
from support.waiting import until

pytestmark = [pytest.mark.system, pytest.mark.timeout(300)]

SECOND_TRY = "cat made || { echo kept >made; exit 1; }"
NEW_OPTIONS = (("--data", "set"), ("--checkpoint", "made"), ("--outputs", "made"))


@pytest.fixture
def server():
    with Site() as site:
        yield site.add_machine("server")


def upgrade(account):
    install_this_release(account.machine)
    account.ok("restart")


def submit(user, line, *options):
    return user.submit("--snapshot", *options, "--shell", "--", line)


def retry(user):
    """Run a job whose second attempt needs the folder of its first, and return its id."""
    job_id = submit(user, SECOND_TRY, "--retries", 1)
    (job,) = user.wait(job_id)
    assert (job["state"], job["attempts"]) == ("succeeded", 2), job["reason"]
    return job_id


def test_a_host_of_0_3_retries_jobs_and_gets_none_that_moves_files(server):
    admin, old = server.add_account("admin"), with_0_3(server.add_account("old"))
    admin.ok("up", "--no-host")
    old.ok("join", admin.invite("--host", "old"), "--emulate-gpus", 1)
    until(lambda: admin.host_states() == {"old": "up"})
    admin.push("set", b"data\n")
    maker = retry(admin)

    waiting = []
    for options in (*NEW_OPTIONS, ("--inputs", maker)):
        refusal = admin.gpubus("submit", "--snapshot", *options, "--", "true")
        assert refusal.returncode and "0.4" in refusal.stderr, refusal.stderr
        waiting.append(submit(admin, "echo >>made", "--wait-for-host", *options))
    retry(admin)
    assert [(job["state"], job["attempts"]) for job in admin.json("jobs")] == [("queued", 0)] * 4

    upgrade(old)
    assert {job["state"] for job in admin.wait(*waiting)} == {"succeeded"}
    admin.ok("fetch", waiting[-1])
    assert admin.sh("cat made") == "kept\n\n"


def test_a_runner_of_0_3_retries_jobs_and_starts_none_that_moves_files(server):
    admin, ann = server.add_account("admin"), with_0_3(server.add_account("ann"))
    admin.ok("up", "--emulate-gpus", 1)
    ann.ok("join", admin.invite("--user", "ann"))
    ann.env = dict(server.env)  # She has upgraded, and has not restarted her runner.
    ann.push("set", b"data\n")
    maker = retry(ann)
    assert ann.show(maker)["account"] == "ann"

    with_data = submit(ann, "cat set/x", "--data", "set")
    assert "gpubus restart" in ann.until_reason(with_data, "older than release 0.4")
    for options in (*NEW_OPTIONS[1:], ("--inputs", maker)):
        (job,) = ann.wait(submit(ann, "true", *options))
        assert job["state"] == "failed" and "older than release 0.4" in job["reason"]

    upgrade(ann)
    assert ann.wait(with_data)[0]["state"] == "succeeded"
    assert ann.ok("run", "--inputs", maker, "--", "cat", "made") == "kept\n"


def test_what_a_home_of_0_3_holds_can_be_an_input_and_be_resumed(server):
    ann = with_0_3(server.add_account("ann"))
    ann.ok("up", "--emulate-gpus", 1)
    ann.write("code", "as submitted\n")
    maker = submit(ann, "cp code copy")
    failed = submit(ann, f"cat code; {SECOND_TRY}")
    assert [job["state"] for job in ann.wait(maker, failed)] == ["succeeded", "failed"]
    queued = submit(ann, SECOND_TRY, "--retries", 1, "--gpus", 2, "--wait-for-host")
    ann.write("code", "edited since\n")

    upgrade(ann)

    assert ann.push("set", b"data\n").returncode == 0
    both = ("--inputs", maker, "--data", "set")
    assert ann.ok("run", *both, "--", "cat", "copy", "set/x") == "as submitted\ndata\n"
    resumed = int(ann.ok("rerun", failed, "--resume"))
    assert ann.ok("logs", resumed, "--follow") == "as submitted\nkept\n"
    ann.ok("up", "--emulate-gpus", 2)
    assert ann.wait(queued)[0]["state"] == "succeeded"
