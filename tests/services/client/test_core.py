import statistics
from itertools import islice

import pytest

from gpubus.bus.calls import WINDOW
from gpubus.messages import asking, frames, levels
from gpubus.messages.frames import Frame
from gpubus.messages.jobs import Job, Selection
from gpubus.messages.levels import LEVEL
from gpubus.messages.specs import JobSpec
from gpubus.model.effects import LinkUp
from gpubus.model.errors import GpubusError
from gpubus.services.client import operations
from gpubus.services.client.core import ClientCore
from gpubus.services.client.synthetic.generator import (
    Arrival,
    GeneratorCore,
    Workload,
    poisson_arrivals,
)
from support.bench import bodies, from_user

SPEC = JobSpec(argv=(b"true",))


def reply(body, ref=0, src="scheduler"):
    return Frame(src=src, role="scheduler", dst="ann/1", body=body, path=(10,), ref=ref)


@pytest.fixture
def core():
    return ClientCore("nonce", patience_s=30)


def test_a_request_is_sent_again_with_its_age_until_answered(core):
    call = core.ask("scheduler", frames.JobRequest(key=core.new_key(), spec=SPEC))
    (first,) = core.step([], 0).send
    assert core.step([], 0.5).send == []
    for now_s, events in ((1, []), (1.1, [LinkUp(10)]), (1.2, [reply(frames.RollCall())])):
        aged = first._replace(body=first.body._replace(age_s=now_s))
        assert core.step(events, now_s).send == [aged]
    core.step([reply(asking.Accepted(job_id=7), first.ref)], 2)
    assert (core.made[call][0].job_id, core.step([], 9).send) == (7, [])


def test_jct_runs_from_the_first_send_on_the_clients_own_clock(core):
    call = core.ask("scheduler", frames.JobRequest(key="key", spec=SPEC))
    core.step([], 100)
    core.step([reply(asking.Accepted(job_id=7), call.send.ref)], 102)
    core.step(
        [
            reply(
                asking.JobEnded(
                    job=Job(id=7, user="ann", spec=SPEC, submitted_at=5e9, state="succeeded")
                )
            )
        ],
        103.5,
    )
    assert core.made[call][0].jct_s == 3.5


def test_only_the_addressee_can_answer(core):
    call = core.ask("scheduler", asking.ListHosts())
    core.step([], 0)
    core.step([reply(frames.Refused(message="no"), call.send.ref, src="box")], 0)
    assert call.answer is None


def test_silence_is_mentioned_and_then_given_up_on(core):
    call = core.ask("scheduler", asking.ListHosts())
    notes = [note.event for now_s in range(31) for note in core.step([], now_s).notes]
    assert (notes, call.answer.blame) == (["contact_lost"], "link")


def test_requests_in_flight_are_bounded(core):
    calls = [core.ask("scheduler", asking.ListHosts()) for _ in range(WINDOW + 5)]
    assert len(core.step([], 0).send) == WINDOW
    assert len(core.step([reply(asking.HostList(hosts=()), calls[0].send.ref)], 0).send) == 1


def test_a_submit_has_few_jobs_on_their_way_if_their_commands_are_long(core):
    spec = JobSpec(argv=(b"x" * 100_000,))
    submit = operations.submit(core, [frames.JobRequest(key=str(n), spec=spec) for n in range(99)])
    next(submit)
    assert len(core.step([], 0).send) == 42  # The first 4 MiB.


def test_arrivals_are_poisson_and_keyed_by_seed_and_name():
    endless = Workload(5.0, 3.0, 1, max_jobs=0, start_s=None)
    jobs = list(islice(poisson_arrivals(endless, 1, "a"), 20_000))
    budgets = [job.budget_s for job in jobs]
    assert 0 <= jobs[0].at_s < 1 and jobs[-1].at_s / len(jobs) == pytest.approx(5, rel=0.03)
    assert (statistics.mean(budgets), statistics.stdev(budgets)) == pytest.approx((3, 3), rel=0.03)
    five = endless._replace(max_jobs=5)
    assert list(poisson_arrivals(five, 1, "a")) == jobs[:5]
    assert jobs[:5] not in (
        list(poisson_arrivals(five, 2, "a")),
        list(poisson_arrivals(five, 1, "b")),
    )


def test_a_generator_submits_on_time_and_reports_when_its_last_job_ends(core, bench):
    bench.beacon("box", 1)
    generator = GeneratorCore(core, iter([Arrival(2.0, 3.0, 1)]), start_s=0)

    def deliver(effects, now_s):
        answers = [reply(send.body, send.ref) for send in effects.send if send.dst == "ann/1"]
        return generator.step(answers, now_s)

    assert generator.step([], 0).wake_at_s == 2
    sent = generator.step([], 2)
    assert bodies(sent, frames.JobRequest)[0].spec.budget_s == 3
    deliver(bench.step(from_user(sent.send[0].body)._replace(ref=sent.send[0].ref)), 2)
    completed, report = deliver(bench.done(1), 5.5).notes
    assert (completed.fields["jct_s"], completed.fields["host"]) == (3.5, "box")
    assert (report.fields["completed"], report.fields["mean_jct_s"]) == (1, 3.5)


def test_a_batch_keeps_its_order_when_its_first_requests_are_lost(core, bench):
    requests = [
        frames.JobRequest(key=core.new_key(), spec=SPEC._replace(name=name, wait_for_host=True))
        for name in "abcde"
    ]
    submit = operations.submit(core, requests)
    next(submit)
    for now_s, lost in ((0, 2), (1, 0)):
        sent = core.step([], now_s).send[lost:]
        bench.step(*(from_user(send.body) for send in sent))
    assert [bench.show(job_id).spec.name for job_id in range(1, 6)] == list("abcde")


@pytest.mark.parametrize("level", [0, LEVEL])
def test_nothing_new_is_sent_to_an_older_scheduler(core, level):
    update = operations.update(core, asking.UpdateJobs(selection=Selection(sweep=7), held=True))
    next(update)
    (probe,) = core.step([], 0).send
    core.step([reply(asking.JobList(jobs=(), level=level), probe.ref)], 0)
    if level < LEVEL:
        with pytest.raises(GpubusError, match="gpubus restart"):
            next(update)
        assert core.step([], 0).send == []
    else:
        next(update)
        assert [type(send.body) for send in core.step([], 0).send] == [asking.UpdateJobs]
        assert list(operations.require(core, levels.WORKFLOWS)) == []


def test_only_a_new_option_needs_the_schedulers_level():
    assert not levels.newest_feature_of(SPEC._replace(failover=True, time_s=5))
    assert levels.newest_feature_of(SPEC._replace(gpu_memory_bytes=1))
    assert levels.newest_feature_of(SPEC._replace(array_index=0))
