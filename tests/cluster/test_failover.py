"""Each copy of these jobs holds a lock while it lives, so a second at once would fail."""

import os
import signal

import pytest

from support.waiting import alive, until

SETTINGS = '[scheduler]\nfailover_term = "2s"\nsilent_after = "1s"\n' + "".join(
    f'[[host]]\nname = "{name}"\nemulate_gpus = 1\nbeacon = "0.2s"\n' for name in "ab"
)


@pytest.fixture
def job(lab):
    line = f"trap '' TERM; exec 9>>{lab.board}/lock; flock -n 9 || exit 99; echo on $GPUBUS_HOST"
    job = lab.start(SETTINGS).head.shell(
        f"{line}; {lab.held('job')}", "--failover", "--grace", "0.5s"
    )
    lab.starts("job")
    return job


def check_second_attempt(lab, job):
    first, _ = lab.starts("job", at_least=2)
    assert not alive(first)
    lab.release("job")
    result = lab.head.wait(job)
    assert (result["state"], result["attempts"]) == ("succeeded", 2)
    return result["placement"][0]["host"]


def test_a_keeper_whose_daemon_is_stuck_kills_the_job_before_it_starts_elsewhere(lab, job):
    with lab.head.paused("a"):
        assert check_second_attempt(lab, job) == "b"
    assert lab.head.ok("logs", job).stdout == b"on b\n"
    assert lab.head.ok("logs", job, "--attempt", 1).stdout == b"on a\n"
    until(lambda: [host["free_slots"] for host in lab.head.json("hosts")] == [1, 1])


def test_a_daemon_kills_the_job_of_a_stuck_keeper(lab, job):
    (first,) = lab.starts("job")
    os.kill(lab.head.keeper_of(job), signal.SIGSTOP)
    with lab.head.paused("scheduler"):
        until(lambda: not alive(first))
    check_second_attempt(lab, job)


def test_a_job_that_is_renewed_outlives_many_terms_and_a_restart_of_its_daemon(lab):
    head = lab.start(SETTINGS.replace('"2s"', '"4s"')).head
    job = head.shell(f"{lab.held('job')}; sleep 5", "--failover")
    lab.starts("job")
    head.crash("a")
    lab.release("job")
    assert (head.wait(job)["state"], len(lab.starts("job"))) == ("succeeded", 1)
