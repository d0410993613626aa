"""A preemptible job moves to an idle GPU only if it gains much, and nobody else loses."""

import pytest

from gpubus.messages import levels
from gpubus.messages.outcomes import Metrics, Usage
from gpubus.messages.specs import SharedPath
from gpubus.services.scheduler.granting import preemption
from support.bench import GIB, SUCCESS
from support.moves_bench import DAY_S, IN_PLACE, SAVED


def test_a_job_moves_to_the_faster_gpu_that_falls_idle_and_uses_up_no_retry(lab):
    lab.host("new", "fast")
    first = lab.submit()
    job = lab.start(retries=1)
    assert lab.hosts_of(job) == ["old"]
    lab.finish(first)
    words = "from slow to fast, which is about 4.0 times as fast for it"
    assert lab.show(job).reason == f"stopping: moving {words}"
    lab.obey(job)

    moved = lab.show(job)
    assert (lab.hosts_of(job), moved.attempts, moved.failures) == (["new"], 2, 0)
    assert (moved.setback, moved.why_these_gpus) == (f"moving {words}", "it moved there from slow")
    assert [source.kind for source in lab.grant(job).sources] == ["earlier"]
    assert [n.event for n in lab.notes if "move" in n.event] == ["move_begun", "job_moved"]
    assert not lab.bookings()


@pytest.mark.parametrize(
    ("model", "options"),
    [("fast", {"preemptible": False}), ("alike", {}), ("fast", {"left_s": 20.0})],
    ids=["it is not preemptible", "the GPU is little faster", "it is near its end"],
)
def test_a_job_stays(lab, model, options):
    job = lab.start(**options)
    lab.host("new", model)
    lab.run(5)
    assert not lab.job(job).must_stop()


def test_a_setting_turns_moves_off(new_lab):
    lab = new_lab(move_jobs=False)
    lab.host("old", "slow")
    job = lab.start()
    lab.host("new", "fast")
    lab.run(5)
    assert not lab.job(job).must_stop()


def test_a_job_that_reports_nothing_moves_once_its_age_shows_it_to_be_long(lab):
    job = lab.start(left_s=None)
    lab.host("new", "fast")
    lab.run(250, every_s=2.0)
    assert not lab.job(job).must_stop()
    lab.run(50, every_s=2.0)
    assert lab.is_told_to_move(job)


def test_the_core_asks_to_be_woken_when_a_young_job_may_move(new_lab):
    lab = new_lab(silent_after=DAY_S)
    lab.host("old", "slow")
    job = lab.start(left_s=None, estimate_s=DAY_S)
    lab.host("new", "fast")
    for _ in range(20):
        lab.now_s = lab.step().wake_at_s
        if lab.is_told_to_move(job):
            break
    assert lab.job(job).preempted_at == pytest.approx(lab.job(job).started_at + 10)


def test_a_job_stays_while_its_commands_history_shows_it_near_its_end(new_lab):
    lab = new_lab(silent_after=DAY_S)
    lab.host("old", "slow")
    lab.end(lab.submit(), SUCCESS._replace(run_s=5000.0))
    job = lab.start(left_s=None)
    lab.now_s += 4900
    lab.host("new", "fast")
    assert not lab.job(job).must_stop()
    lab.run(400, every_s=100.0)
    assert lab.is_told_to_move(job)


def test_the_job_that_gains_most_gets_the_gpu(lab):
    lab.host("mid", "middling")
    on_middling, on_slow = lab.start(**IN_PLACE), lab.start(**IN_PLACE)
    lab.host("new", "fast")
    assert (lab.is_told_to_move(on_slow), lab.is_told_to_move(on_middling)) == (True, False)


def test_a_job_takes_the_gpu_that_another_has_moved_from(lab):
    lab.host("mid", "middling")
    on_middling, on_slow = lab.start(), lab.start(min_gpu_memory_bytes=16 * GIB)
    lab.host("new", "fast", size_gib=8)
    lab.obey(on_middling)
    lab.obey(on_slow)
    assert (lab.hosts_of(on_middling), lab.hosts_of(on_slow)) == (["new"], ["mid"])


def test_a_job_never_goes_back_even_if_its_new_gpu_proves_slower(lab):
    job = lab.start()
    lab.report(job, left_s=DAY_S, first_step_s=1.0, steps_per_s=10.0)
    lab.host("new", "fast")
    lab.obey(job)
    lab.report(job, left_s=10 * DAY_S, first_step_s=1.0, steps_per_s=1.0)
    lab.restart()
    lab.run(5)
    assert next(iter(lab.core.state.speeds.of(lab.job(job)).speeds)) == "slow"
    assert (lab.hosts_of(job), lab.job(job).must_stop()) == (["new"], False)


def move_and_report(lab, at_stop, resumed):
    """Move a job to a middling GPU, have it report there, and then offer it a fast one."""
    job = lab.start()
    lab.host("mid", "middling")
    lab.obey(job, SAVED._replace(metrics=Metrics(**at_stop)))
    lab.report(job, **{"left_s": 1000.0, "first_step_s": 5.0} | resumed)
    lab.restart()
    lab.host("new", "fast")
    lab.run(2)
    return job


@pytest.mark.parametrize(
    ("resumed", "moves_again"),
    [
        ({"step": 1001, "total": 9000}, True),
        ({"step": 1, "total": 8000}, True),
        ({"step": 1, "total": 9000}, False),
        ({"step": 200, "total": 9000}, False),
        ({"step": 1001, "total": 9000, "first_step_s": 300.0}, False),
    ],
    ids=["goes on", "counts what is left", "starts over", "repeats much", "is slow to start"],
)
def test_a_second_move_depends_on_what_the_first_cost(lab, resumed, moves_again):
    job = move_and_report(lab, {"step": 1000, "total": 9000, "steps_per_s": 1.0}, resumed)
    assert lab.is_told_to_move(job) == moves_again


def test_a_job_that_started_over_stays_however_long_it_has_to_go(lab):
    job = move_and_report(lab, {"step": 1000}, {"step": 1, "left_s": 100 * DAY_S})
    assert (lab.job(job).starts_over(), lab.job(job).must_stop()) == (True, False)


@pytest.mark.parametrize(("step", "starts_over"), [(9, False), (2, True)])
def test_a_job_that_was_moved_after_a_few_steps_has_the_benefit_of_the_doubt(
    lab, step, starts_over
):
    """Hugging Face's Trainer is moved as soon as its bar gives a total."""
    resumed = {"step": step, "steps_per_s": 4.0, "first_step_s": 0.0}
    job = move_and_report(lab, {"step": 5, "steps_per_s": 1.0}, resumed)
    assert lab.job(job).starts_over() == starts_over


@pytest.mark.parametrize(
    ("ending", "starts_over"),
    [
        ({"signal": "SIGTERM", "exit_code": None, "outputs": None}, True),
        ({"signal": "SIGTERM", "exit_code": None}, False),
        ({"outputs": None}, False),
    ],
    ids=["killed with no file", "killed with a checkpoint", "may have saved elsewhere"],
)
def test_a_job_with_no_steps_stays_once_a_stop_has_left_nothing_of_it(lab, ending, starts_over):
    job = lab.start()
    lab.host("mid", "middling")
    lab.obey(job, SAVED._replace(**ending))
    lab.report(job, left_s=100 * DAY_S, first_step_s=1.0)
    lab.host("new", "fast")
    lab.run(30)
    assert lab.is_told_to_move(job) != starts_over


def test_one_jobs_costly_restart_keeps_the_next_job_of_its_command_in_place(lab):
    first = move_and_report(lab, {}, {"first_step_s": 300.0})
    lab.drain("mid")
    blocker = lab.submit()
    lab.finish(first)
    lab.restart()
    lab.run(1)
    job = lab.start(left_s=1000.0)
    lab.finish(blocker)
    assert (lab.hosts_of(job), lab.job(job).must_stop()) == (["old"], False)
    lab.report(job, left_s=2000.0, first_step_s=1.0)
    lab.run(2)
    assert lab.is_told_to_move(job)


def test_a_large_checkpoint_counts_in_the_cost_of_a_move_to_another_host(lab):
    job = lab.start(left_s=1000.0, checkpoint=("*.pt",))
    lab.commit(job, 1, host="old", size_bytes=20 * GIB)
    lab.host("new", "fast")
    lab.run(2)
    assert not lab.job(job).must_stop()


def test_a_job_that_fills_its_gpu_is_guessed_to_have_a_large_folder(lab):
    job = lab.start(left_s=500.0)
    lab.change_lease(job, usage=Usage(peak_gpu_memory_bytes=14 * GIB))
    lab.host("new", "fast")
    assert not lab.job(job).must_stop()


def test_a_waiting_job_gets_the_gpu_first(lab):
    job = lab.start()
    waiting = lab.submit()
    lab.host("new", "fast")
    assert (lab.hosts_of(waiting), lab.job(job).must_stop()) == (["new"], False)


@pytest.mark.parametrize("queue", ["fifo", "auto", "sjf"])
def test_a_job_leaves_a_gpu_that_a_larger_job_waits_for(new_lab, queue):
    lab = new_lab(queue=queue)
    lab.host("old", "slow")
    lab.host("new", "fast", "fast")
    first, _ = lab.submit(), lab.submit()
    job = lab.start()
    large = lab.submit(gpus=2)
    lab.finish(first)
    assert not lab.job(job).must_stop()
    lab.cancel(large)
    assert lab.is_told_to_move(job)


def test_a_job_that_waits_for_other_hosts_holds_up_no_move(lab):
    job = lab.start()
    lab.submit(host="old")
    lab.host("new", "fast")
    assert lab.is_told_to_move(job)


def test_the_last_large_gpu_is_left_for_the_jobs_that_keep_coming_for_it(lab):
    lab.host("new", "middling", size_gib=80)
    for _ in range(3):
        lab.run(2)
        lab.finish(lab.submit(min_gpu_memory_bytes=70 * GIB))
    large = lab.submit(min_gpu_memory_bytes=70 * GIB)
    job = lab.start()
    lab.finish(large)
    assert not lab.job(job).must_stop()


def test_a_job_does_not_move_onto_a_vlan_that_others_own(new_lab):
    lab = new_lab(owned_vlans=(20,))
    lab.host("old", "slow")
    job = lab.start()
    lab.host("theirs", "fast", vlan=20)
    lab.host("mid", "middling")
    assert lab.job(job).move.to_model == "middling"


def test_a_job_does_not_move_to_a_gpu_too_small_for_what_it_has_used(lab):
    job = lab.start()
    lab.change_lease(job, usage=Usage(peak_gpu_memory_bytes=10 * GIB))
    lab.host("small", "fast", size_gib=8)
    lab.host("enough", "middling", size_gib=12)
    assert lab.job(job).move.to_model == "middling"


def test_a_share_moves_only_to_a_gpu_that_has_no_other_shares(lab):
    lab.host("new", "fast", "fast")
    lab.submit(gpu_memory_bytes=15 * GIB)
    whole = lab.submit()
    job = lab.start(gpu_memory_bytes=2 * GIB)
    other = lab.start(gpu_memory_bytes=2 * GIB)
    assert lab.hosts_of(job) == lab.hosts_of(other) == ["old"]
    lab.finish(whole)
    lab.obey(job)
    (lease,) = lab.job(job).leases
    assert (lease.host, lease.gpus, lease.gpu_memory_bytes) == ("new", (1,), 2 * GIB)
    assert not lab.job(other).must_stop()


def test_a_share_stays_if_it_would_be_a_larger_part_of_a_gpu_than_its_user_may_have(new_lab):
    lab = new_lab(max_gpus_per_user=1)
    lab.host("old", "slow")
    job = lab.start(gpu_memory_bytes=7 * GIB)
    lab.submit(gpu_memory_bytes=7 * GIB)
    lab.host("new", "fast", size_gib=8)
    assert not lab.job(job).must_stop()


def test_a_gang_moves_whole_and_onto_no_more_hosts_than_it_had(new_lab):
    lab = new_lab()
    lab.host("old", "slow", "slow")
    job = lab.start(gang="ranks", nodes=2)
    lab.host("a", "fast")
    lab.host("b", "fast")
    assert not lab.job(job).must_stop()
    lab.host("new", "fast", "fast")
    lab.run(2)
    lab.end(job, SAVED, rank=0)
    assert lab.job(job).attempts == 1
    lab.obey(job)
    assert lab.hosts_of(job) == ["new", "new"]


def test_an_elastic_gang_does_not_move(lab):
    job = lab.start(gang="ranks", max_nodes=2, left_s=None, estimate_s=DAY_S)
    lab.host("new", "fast")
    lab.run(20)
    assert not lab.job(job).must_stop()


def test_a_job_that_has_all_of_its_hosts_cores_moves_to_another_gpu_there(new_lab):
    lab = new_lab()
    lab.host("box", "slow", "fast", cpus=8)
    first = lab.submit()
    job = lab.start(cpus=8.0)
    lab.finish(first)
    lab.end(job, SAVED)
    assert (lab.job(job).gpu_models, lab.grant(job).folder) == (("fast",), 1)


def test_a_job_in_place_moves_only_to_a_host_that_sees_its_folder(new_lab):
    lab = new_lab(shared_paths=("/nfs",))
    lab.host("old", "slow")
    lab.shares = {"sees": {b"/nfs": "proof"}, "blind": {b"/nfs": "another"}}
    shared = SharedPath(path=b"/nfs", proof="proof")
    job = lab.start(**IN_PLACE, machine="machine", shared=shared)
    lab.host("blind", "fast", machine="second")
    lab.run(10)
    assert not lab.job(job).must_stop()
    lab.host("sees", "middling", machine="third")
    lab.run(3)
    lab.obey(job)
    assert lab.hosts_of(job) == ["sees"]


@pytest.mark.parametrize("of_0_3", ["old", "new"])
def test_a_folder_is_not_moved_from_or_to_a_host_of_release_0_3(new_lab, of_0_3):
    lab = new_lab()
    level_of = {"old": levels.LEVEL, "new": levels.LEVEL, of_0_3: levels.LEVEL_OF_0_3}
    lab.host("old", "slow", level=level_of["old"])
    job = lab.start()
    lab.host("new", "fast", level=level_of["new"])
    lab.run(2)
    assert not lab.job(job).must_stop()


def test_a_job_whose_record_has_no_room_for_more_leases_stays(lab, monkeypatch):
    monkeypatch.setattr(preemption, "MAX_EARLIER_LEASES", 1)
    job = move_and_report(lab, {}, {})
    assert (lab.job(job).attempts, lab.job(job).must_stop()) == (2, False)
