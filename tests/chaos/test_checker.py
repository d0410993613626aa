"""The checker, on made-up evidence: each broken promise is found, and a kept one is let be."""

import os
import subprocess
from itertools import count

import pytest

from chaos.checker import check
from chaos.records import Board, Ending, Evidence, Plan, Record
from chaos.workload import SCRIPT
from support.waiting import until

KEEPER = 50
KEEPER_KILLED = {"state": "failed", "exit_code": None, "reason": "its keeper was killed, and so on"}


class Story(Evidence):
    _pids = count(100)

    def job(self, tag, state="succeeded", exit_code=0, attempts=1, reason=None, **plan):
        job_id = self.accepted[tag] = len(self.accepted) + 1
        preemptions = plan.pop("preemptions", 0)
        self.plans[tag] = Plan(tag, **plan)
        self.told[tag] = Ending(job_id, state, exit_code, attempts, preemptions, reason)
        self.listed.append((tag, self.told[tag]))

    def start(self, tag, attempt=1, host="a", gpus=(0,)):
        record = Record("start", tag, 0, attempt, host, gpus, next(self._pids), KEEPER, 0, 0)
        self.records.append(record)
        return record

    def then(self, start, event="end", value=0):
        self.records.append(start._replace(event=event, value=value))

    def run(self, tag, attempt=1, code=0, **where):
        self.then(self.start(tag, attempt, **where), value=code)

    def broken(self):
        return {violation.rule for violation in check(self)}


@pytest.fixture
def story():
    story = Story()
    story.job("first")
    story.run("first")
    assert not story.broken()
    return story


@pytest.mark.parametrize(
    ("spoil", "rule"),
    [
        (lambda story: story.told.clear(), "lost"),
        (lambda story: story.listed.clear(), "lost"),
        (lambda story: story.accepted.update(first=9), "lost"),
        (lambda story: story.listed.append(story.listed[0]), "run twice"),
        (lambda story: story.listed.append(("first", Ending(1, "failed", 1, 1))), "story changed"),
        (lambda story: story.run("first"), "run twice"),
        (lambda story: story.start("first", attempt=2), "run twice"),
        (lambda story: story.records.pop(), "false success"),
        (lambda story: story.records.clear(), "false success"),
        (lambda story: story.then(story.records[0], value=7), "false success"),
        (lambda story: story.then(story.records[0], "twin"), "two at once"),
        (lambda story: story.then(story.records[0], "clash"), "overbooked"),
        (lambda story: story.refused.add("first"), "false refusal"),
        (lambda story: story.alive_when_told.add("first"), "orphan"),
        (lambda story: story.orphans.append("sleep, pid 7"), "orphan"),
        (lambda story: story.busy_hosts.append("a"), "leaked slot"),
        (lambda story: story.crashes.append("scheduler"), "crash"),
    ],
)
def test_one_wrong_fact_is_found(story, spoil, rule):
    spoil(story)
    assert rule in story.broken()


@pytest.mark.parametrize(
    ("options", "first_code", "broken"),
    [
        ({}, 7, {"run twice"}),
        ({"retries": 1}, 7, set()),
        ({"retries": 1}, 0, {"run twice"}),
        ({"kind": "preemptible", "preemptions": 1}, 0, set()),
        ({"kind": "preemptible"}, 0, {"run twice"}),
        ({"kind": "failover"}, 0, set()),
    ],
)
def test_a_second_run_needs_its_owners_leave(story, options, first_code, broken):
    story.job("job", attempts=2, **options)
    story.run("job", 1, first_code)
    story.run("job", 2)
    assert story.broken() == broken


def test_no_leave_allows_two_copies_at_once(story):
    story.job("job", attempts=2, kind="failover")
    first = story.start("job")
    story.run("job", 2, host="b")
    story.then(first)
    assert story.broken() == {"two at once"}


@pytest.mark.parametrize(
    ("seats", "broken"),
    [((1, 1), set()), ((1, 1, 1), {"overbooked"}), ((1, 2), {"overbooked"})],
)
def test_a_gpu_holds_two_shares_or_one_whole_job(story, seats, broken):
    for number, each in enumerate(seats):
        story.job(f"job{number}", seats=each)
    for start in [story.start(f"job{number}") for number in range(len(seats))]:
        story.then(start)
    assert story.broken() == broken


def test_a_dependant_starts_only_after_a_success(story):
    story.job("parent")
    story.job("child", after="parent")
    parent = story.start("parent")
    story.run("child", host="b")
    story.then(parent)
    assert story.broken() == {"too early"}


def test_a_killed_keeper_excuses_one_failure(story):
    story.job("job", **KEEPER_KILLED)
    story.start("job")
    assert story.broken() == {"false failure"}
    story.killed_keepers.add(KEEPER)
    assert not story.broken()
    story.job("another", **KEEPER_KILLED)
    assert story.broken() == {"false failure"}


@pytest.mark.parametrize("state", ["failed", "cancelled"])
def test_a_job_that_ran_well_is_not_reported_otherwise(story, state):
    story.job("job", state, 7)
    story.run("job")
    assert story.broken() == {"false failure"}


def test_real_jobs_notice_a_twin_and_a_taken_gpu(tmp_path):
    board = Board(tmp_path)
    env = {**os.environ, "GPUBUS_JOB_ID": "1", "GPUBUS_ATTEMPT": "1", "GPUBUS_HOST": "a"}

    def start(tag, gpus, seats, run_s):
        command = ["bash", SCRIPT, tmp_path, tag, seats, run_s, run_s, "0", "none"]
        return subprocess.Popen(
            command, env={**env, "GPUBUS_GPUS": gpus}, stdout=subprocess.PIPE, process_group=0
        )

    with start("held", "0", "1", "60") as held:
        try:
            held.stdout.readline()
            assert board.is_alive("held")
            for job in (("share", "0", "1"), ("whole", "1,0", "2"), ("held", "1", "2")):
                start(*job, "0").communicate()
        finally:
            os.killpg(held.pid, 9)
    until(lambda: not board.is_alive("held"))
    alarms = [(r.event, r.tag) for r in board.records() if r.event not in ("start", "end")]
    assert alarms == [("clash", "whole"), ("twin", "held")]
