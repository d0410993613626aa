"""What a scheduler that was rolled back makes of its hosts' histories."""

import pytest

from gpubus.messages import asking, frames
from gpubus.messages.jobs import Selection
from gpubus.messages.members import SCHEDULER
from gpubus.messages.recovery import AskHistory, KeepMark
from gpubus.services.host.records import REBOOTED, JobExited
from gpubus.services.scheduler.journal.sqlite import Journal
from gpubus.sim.ledger import MemoryLedger
from support.bench import FAILURE, STOPPED, from_user
from support.rollback_bench import SILENT_AFTER_S, RollbackBench, only


def update(head, job_id, held):
    return head.answer(asking.UpdateJobs(selection=only(job_id), held=held))


def roll_back_without(head, backup, host):
    host.is_cut_off = True
    head.roll_back(backup)
    head.run(SILENT_AFTER_S + 1)


def bring_back(head, host):
    host.is_cut_off = False
    head.run(2)


def test_what_ended_is_recorded_what_runs_is_adopted_and_the_rest_goes_on(head):
    first, second = head.submit(), head.submit()
    third = head.submit(after=((second, second),))
    waiting = head.submit(after=((third, third),))
    backup = head.journal.copy()
    head.end(first, FAILURE)
    head.end(second)
    head.roll_back(backup)
    assert head.states(first, second, third, waiting) == [
        "failed",
        "succeeded",
        "running",
        "queued",
    ]
    assert head.show(second).leases[0].host == "box"
    report = head.report()
    assert (report.adopted, report.ended, report.held, report.lost) == (1, 2, 0, 0)
    head.end(third)
    assert (head.starts, head.stops) == ([first, second, third, waiting], [])


def test_a_job_that_the_journal_never_heard_of_is_adopted_but_never_starts_again(head):
    backup = head.journal.copy()
    job_id = head.submit(key="mine", name="train", retries=3)
    head.roll_back(backup)
    assert head.show(job_id).spec.name == "train"
    assert head.answer(head.request(key="mine")).job_id == job_id
    head.end(job_id, FAILURE)
    assert "its environment was lost" in head.show(job_id).reason
    assert (head.states(job_id), head.starts) == (["failed"], [job_id])
    assert "lost in a rollback" in head.answer(head.request()._replace(env_of=job_id)).message


def test_a_retry_on_another_host_is_adopted_as_the_jobs_second_attempt(head):
    job_id = head.submit(retries=1)
    head.add_host("other")
    backup = head.journal.copy()
    head.ask(asking.DrainHost(name="box", draining=True), role="admin")
    head.end(job_id, FAILURE)
    head.roll_back(backup)
    job = head.show(job_id)
    assert (job.attempts, job.failures, job.leases[0].host, head.stops) == (2, 1, "other", [])
    head.end(job_id, FAILURE)
    assert (head.states(job_id), head.starts) == (["failed"], [job_id] * 2)


def test_a_gang_is_adopted_whole_although_one_of_its_hosts_is_late(head):
    other = head.add_host("other")
    backup = head.journal.copy()
    gang = head.submit(nodes=2, gang="nodes")
    head.run(2)
    roll_back_without(head, backup, other)
    assert head.states(gang) == ["unknown"]
    bring_back(head, other)
    head.end(gang)
    assert (head.states(gang), head.starts, head.stops) == (["succeeded"], [gang] * 2, [])


def test_a_job_that_was_cancelled_while_it_ran_stays_cancelled(head):
    job_id = head.submit(retries=2)
    backup = head.journal.copy()
    head.ask(asking.CancelJobs(selection=only(job_id)))
    head.roll_back(backup)
    assert (head.states(job_id), head.starts) == (["cancelled"], [job_id])


def test_a_job_that_may_have_been_preempted_or_cancelled_is_held(head):
    job_id = head.submit(preemptible=True)
    backup = head.journal.copy()
    head.ask(asking.CancelJobs(selection=only(job_id)))
    head.roll_back(backup)
    assert "no longer knows if it was cancelled" in head.show(job_id).reason
    update(head, job_id, held=False)
    assert head.show(job_id).attempts == 2


def test_a_late_stop_is_put_down_to_the_lost_history_though_the_old_heads_clock_was_ahead(head):
    job_id = head.submit(preemptible=True)
    backup = head.journal.copy()
    backup.jobs[job_id] = backup.jobs[job_id]._replace(submitted_at=head.now_s + 5)
    head.roll_back(backup)
    head.end(job_id, STOPPED)
    assert head.states(job_id) == ["held"]


def test_a_longer_time_limit_of_the_lost_history_is_kept(head):
    job_id = head.submit(time_s=60.0)
    backup = head.journal.copy()
    head.ask(asking.UpdateJobs(selection=only(job_id), time_s=600.0))
    head.roll_back(backup)
    assert head.show(job_id).spec.time_s == 600


def test_a_grant_of_the_lost_history_that_comes_late_starts_nothing(head):
    first, second = head.submit(), head.submit()
    backup = head.journal.copy()
    head.drops = lambda send: isinstance(send.body, frames.LeaseGrant)
    head.end(first)
    late = next(send for send in reversed(head.sent) if head.drops(send))
    head.drops = lambda send: False
    head.roll_back(backup)
    head.end(second)
    head.post(
        "box", frames.Frame(src=SCHEDULER, role="scheduler", dst="box", body=late.body, path=(10,))
    )
    assert head.starts == [first, second]


def test_jobs_that_an_unreached_host_could_have_run_are_held_until_it_answers(head):
    away = head.add_host("away")
    on_box, on_away = head.submit(host="box"), head.submit(host="away")
    ran, never_ran, by_owner = head.submit(), head.submit(), head.submit()
    only_on_box = head.submit(host="box")
    update(head, by_owner, held=True)
    backup = head.journal.copy()
    head.end(on_away)
    roll_back_without(head, backup, away)
    head.end(on_box)
    head.restart()
    assert head.states(ran, never_ran, only_on_box) == ["held", "held", "running"]
    assert "may have run on away" in head.show(ran).reason
    assert (head.report().held, head.report().unreached) == (3, ("away",))

    bring_back(head, away)
    assert head.states(on_away, ran, never_ran) == ["succeeded", "running", "queued"]
    assert head.show(by_owner).reason.startswith("held, until")
    assert (head.report().held, head.starts.count(ran), head.stops) == (0, 1, [])


def test_a_job_is_not_failed_over_from_an_unreached_host(head):
    away = head.add_host("away")
    job_id = head.submit(failover=True)
    host = head.hosts[head.show(job_id).leases[0].host]
    backup = head.journal.copy()
    head.end(job_id)
    roll_back_without(head, backup, host)
    head.run(120)
    assert (head.states(job_id), away.running) == (["unknown"], {})
    bring_back(head, host)
    assert (head.states(job_id), head.starts) == (["succeeded"], [job_id])


def test_a_failed_job_is_not_retried_while_an_unreached_host_may_have_retried_it(head):
    job_id = head.submit(retries=5)
    away = head.add_host("away")
    backup = head.journal.copy()
    head.ask(asking.DrainHost(name="box", draining=True), role="admin")
    head.end(job_id, FAILURE)
    head.end(job_id)
    roll_back_without(head, backup, away)
    assert head.states(job_id) == ["held"]
    bring_back(head, away)
    assert (head.states(job_id), head.starts) == (["succeeded"], [job_id] * 2)


def test_a_resent_request_that_an_unreached_host_has_run_does_not_run_again(head):
    away = head.add_host("away")
    head.submit(host="box")
    backup = head.journal.copy()
    first = head.submit(key="resent")
    roll_back_without(head, backup, away)
    twin, fresh = head.submit(key="resent", age_s=20.0), head.submit()
    assert head.states(twin, fresh) == ["held", "queued"]
    bring_back(head, away)
    assert head.states(first, twin) == ["running", "cancelled"]
    assert f"as job {first}" in head.show(twin).reason


@pytest.mark.parametrize("is_late", [False, True])
def test_a_resent_request_that_a_host_of_release_0_3_may_be_running_is_held(is_late):
    head = RollbackBench()
    old = head.add_host("old", gpus=2, is_old=True)
    backup = head.journal.copy()
    first = head.submit(key="resent")
    old.is_cut_off = is_late
    head.roll_back(backup)
    head.run(SILENT_AFTER_S + 1)
    twin = head.submit(key="resent", age_s=20.0)
    bring_back(head, old)
    assert (head.states(first, twin), head.starts) == (["running", "held"], [first])


@pytest.mark.parametrize("lack", ["too_old", "forgetful"])
def test_jobs_that_a_host_with_no_history_may_have_run_are_held_until_released(lack):
    head = RollbackBench()
    box = head.add_host("box", is_old=lack == "too_old")
    first, second = head.submit(), head.submit()
    backup = head.journal.copy()
    head.end(first)
    head.end(second)
    if lack == "forgetful":
        box.start_with(MemoryLedger(), ledger="new", first_ledger="ledger")
    head.roll_back(backup)
    head.run(4)
    assert head.states(first, second) == ["lost", "held"]
    assert f"gpubus release {second}" in head.show(second).reason
    assert getattr(head.report(), lack) == ("box",)
    update(head, second, held=False)
    assert head.states(second) == ["running"]


def test_a_scheduler_that_is_killed_while_it_asks_begins_again(head):
    backup = head.journal.copy()
    job_id = head.submit(failover=True)
    head.run(1)
    head.drops = lambda send: isinstance(send.body, AskHistory)
    head.roll_back(backup)
    head.sent.clear()
    waiting = head.ask(asking.WatchJobs(job_ids=(job_id,)))
    head.run(2)
    assert head.report().is_asking and head.answer_to(waiting) is None
    assert any(isinstance(send.body, frames.Renewal) for send in head.sent)
    head.drops = lambda send: False
    head.restart()
    assert (head.states(job_id), head.stops) == (["running"], [])


def test_a_host_cannot_claim_the_success_of_a_job_that_it_could_not_have_run(head):
    head.add_host("liar")
    head.submit(host="box")
    victim = head.submit(host="box")
    backup = head.journal.copy()
    head.end(head.submit(host="liar"))
    history = head.hosts["liar"].ledger._history
    forged = history[1].past._replace(job_id=victim, origin=b"")
    history[1] = history[1]._replace(past=forged)
    head.roll_back(backup)
    assert head.show(victim).state == "queued"


def test_a_job_whose_id_was_reused_before_a_late_host_returned_is_left_to_run(head):
    away = head.add_host("away")
    backup = head.journal.copy()
    lost = head.submit(host="away")
    away.is_cut_off = True
    head.roll_back(backup, notice=None, keeps_witness=False)
    head.run(SILENT_AFTER_S + 1)
    assert head.submit(host="box") == lost
    bring_back(head, away)
    assert head.report() and head.stops == []
    assert head.show(lost).leases[0].host == "box"


def test_a_host_that_replaces_its_ledger_keeps_the_jobs_that_it_has_adopted():
    head = RollbackBench()
    box = head.add_host("box", gpus=2)
    adopted, gone = head.submit(), head.submit()
    ledger = MemoryLedger()
    ledger.commit([box.ledger.spent, box.ledger.leases[box.running[adopted]]])
    box.start_with(ledger, ledger="new", first_ledger="ledger")
    head.run(1)
    assert head.states(adopted, gone) == ["running", "lost"]


def test_a_late_stop_that_only_a_new_ledger_heard_does_not_cancel_a_job_that_had_ended(head):
    job_id = head.submit()
    box = head.hosts["box"]
    stop = frames.StopLease(job_id=job_id, user="ann", number=box.running[job_id])
    backup = head.journal.copy()
    head.end(job_id)
    box.start_with(MemoryLedger(), ledger="new", first_ledger="ledger")
    head.post(
        "box", frames.Frame(src=SCHEDULER, role="scheduler", dst="box", body=stop, path=(10,))
    )
    head.roll_back(backup)
    assert (head.states(job_id), head.starts) == (["lost"], [job_id])


def test_a_real_journal_keeps_the_recovery_and_the_adopted_jobs(head, tmp_path):
    head.submit()
    head.run(2)
    head.journal = Journal(tmp_path / "journal.db")  # A copy from before the host joined.
    head.witnessed = None
    head.restart()
    head.restart()
    assert (head.states(1), head.report().adopted) == (["running"], 1)
    assert head.submit() == 1_000_000


def test_the_rendezvous_of_a_gang_that_cannot_be_adopted_is_not_left_to_run_for_ever(head):
    away = head.add_host("away")
    backup = head.journal.copy()
    head.drops = lambda send: isinstance(send.body, KeepMark)
    head.submit(host="away", gang="ranks", max_nodes=2)
    head.run(2)
    assert sorted(lease.gpus for lease in away.core.leases.running.values()) == [(), (0,)]
    away.is_cut_off = True
    head.roll_back(backup, notice=None, keeps_witness=False)
    head.run(SILENT_AFTER_S + 1)
    head.submit(host="box")  # It gets the gang's id.
    bring_back(head, away)
    assert [lease.gpus for lease in away.core.leases.running.values()] == [(0,)]


@pytest.mark.parametrize(("has_run", "state"), [(True, "running"), (False, "failed")])
def test_a_job_in_doubt_outlasts_the_loss_of_the_job_that_it_waited_for(head, has_run, state):
    away = head.add_host("away")
    first = head.submit(host="box")
    second = head.submit(host="away", after=((first, first),))
    backup = head.journal.copy()
    away.is_cut_off = not has_run
    head.drops = lambda send: not has_run and isinstance(send.body, frames.LeaseGrant)
    head.end(first)
    head.hosts["box"].start_with(MemoryLedger(), ledger="new", first_ledger="ledger")
    roll_back_without(head, backup, away)
    head.restart()
    assert head.states(first, second) == ["lost", "held"]
    bring_back(head, away)
    assert (head.show(second).state, head.stops) == (state, [])


@pytest.mark.parametrize(("preemptible", "state"), [(True, "held"), (False, "cancelled")])
def test_a_stop_from_the_lost_history_may_take_effect_after_the_recovery(head, preemptible, state):
    job_id = head.submit(preemptible=preemptible)
    head.roll_back(head.journal.copy())
    head.end(job_id, STOPPED)
    assert head.states(job_id) == [state]
    assert "rollback" in head.show(job_id).reason


def test_a_rank_that_waits_for_its_gang_on_an_old_host_is_not_adopted_as_a_job():
    head = RollbackBench()
    old = head.add_host("old", is_old=True)
    head.add_host("away")
    backup = head.journal.copy()
    head.drops = lambda send: send.dst == "away"
    head.submit(gang="nodes", nodes=2)
    assert old.core.leases.running and not head.starts
    head.roll_back(backup)
    head.run(SILENT_AFTER_S + 3)
    assert not old.core.leases.running and not head.core.state.jobs


def test_a_cancelled_job_that_had_yet_to_start_does_not_go_back_in_the_queue(head):
    away = head.add_host("away")
    head.submit(host="box")
    head.drops = lambda send: isinstance(send.body, frames.Renewal)
    job_id = head.submit(failover=True)
    head.hosts["box"].is_cut_off = True
    roll_back_without(head, head.journal.copy(), away)
    head.ask(asking.CancelJobs(selection=only(job_id)))
    bring_back(head, away)
    assert head.states(job_id) == ["cancelled"]


def test_a_rank_that_was_given_back_does_not_cancel_a_gang_that_went_on_to_fail(head):
    head.add_host("away")
    backup = head.journal.copy()
    gang = head.submit(gang="ranks", max_nodes=2)
    head.run(2)
    first, spare = (head.hosts[lease.host] for lease in head.show(gang).leases)
    head.end(head.submit(host=spare.name))
    head.post(first.name, JobExited(number=head.show(gang).leases[0].number, outcome=FAILURE))
    head.run(2)
    assert head.states(gang) == ["failed"]
    reason = head.show(gang).reason
    head.roll_back(backup)
    assert (head.states(gang), head.show(gang).reason) == (["failed"], reason)


def test_a_rank_that_failed_before_its_gang_was_ready_does_not_let_the_others_start(head):
    away = head.add_host("away")
    away.is_ready = False
    head.drops = lambda send: isinstance(send.body, frames.StopLease)
    gang = head.submit(gang="nodes", nodes=2)
    backup = head.journal.copy()
    box = head.hosts["box"]
    head.post("box", JobExited(number=min(box.core.leases.running), outcome=REBOOTED))
    head.roll_back(backup)
    assert head.states(gang) == ["failed"]
    assert not head.show(gang).meeting.go


@pytest.mark.parametrize("preemptible", [True, False])
def test_a_rollback_is_not_blamed_for_stopping_a_job_that_was_submitted_after_it(head, preemptible):
    head.roll_back(head.journal.copy())
    job_id = head.submit(preemptible=preemptible)
    head.end(job_id, STOPPED)
    assert head.states(job_id) == ["cancelled"]
    assert head.show(job_id).reason.startswith("cancelled by its host")


def test_a_release_whose_user_has_not_seen_the_rollback_frees_no_job(head):
    away = head.add_host("away")
    head.submit(host="box")
    head.submit(host="away")
    waiting = head.submit()
    backup = head.journal.copy()
    away.is_cut_off = True
    head.roll_back(backup)
    release = asking.UpdateJobs(selection=only(waiting), held=False)

    while_asking = head.answer(release)
    head.run(SILENT_AFTER_S + 1)
    resent = head.answer(release._replace(age_s=SILENT_AFTER_S + 20.0))

    assert "was rolled back" in while_asking.message and "was rolled back" in resent.message
    assert head.states(waiting) == ["held"]
    head.run(5)
    assert head.answer(release._replace(age_s=1.0)).queued == 1
    assert head.states(waiting) == ["queued"]


def test_a_resent_release_is_known_whatever_its_age(head):
    head.submit()
    waiting = head.submit()
    release = asking.UpdateJobs(selection=only(waiting), held=False)
    first = from_user(release, "ann", "user")._replace(ref=999)
    head.post(SCHEDULER, first)
    update(head, waiting, held=True)
    head.post(SCHEDULER, first._replace(body=release._replace(age_s=2.0)))
    assert head.states(waiting) == ["held"]


@pytest.mark.parametrize(("gpus", "is_whole"), [(1, False), (2, True)])
def test_a_wait_is_refused_if_a_rollback_lost_some_of_its_jobs(gpus, is_whole):
    head = RollbackBench()
    head.add_host("box", gpus=gpus)
    backup = head.journal.copy()
    request = head.request(key="first")._replace(sweep="first")
    first = head.answer(request).job_id
    last = head.answer(request._replace(key="second")).job_id
    head.run(1)
    head.roll_back(backup)
    head.run(SILENT_AFTER_S + 1)

    for selection in (Selection(sweep=first), Selection(ranges=((first, last),))):
        query = asking.ListJobs(selection=selection)
        assert len(head.answer(query).jobs) == gpus
        answer = head.answer(query._replace(must_be_whole=True))
        assert len(answer.jobs) == 2 if is_whole else "was rolled back" in answer.message


def test_the_end_of_an_adopted_job_that_was_preemptible_does_not_upset_the_pauses():
    head = RollbackBench(queue="auto", pause_long_jobs=True)
    head.add_host("box")
    backup = head.journal.copy()
    adopted = head.submit(preemptible=True)
    head.roll_back(backup)
    assert not head.show(adopted).spec.preemptible
    following, last = head.submit(), head.submit()
    head.end(adopted)
    head.run(10)
    assert head.states(adopted, following, last) == ["succeeded", "running", "queued"]
