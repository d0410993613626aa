"""GPUs are booked for a job that moves, and it has a place to run whatever happens meanwhile."""

import pytest

from gpubus.messages.copies import Stage
from gpubus.messages.outcomes import Outputs
from support.bench import FAILURE, GIB, SUCCESS
from support.files_bench import WITH_IMAGES, inputs
from support.moves_bench import SAVED


def told_to_move(lab, **spec):
    job = lab.start(**spec)
    lab.host("new", "fast")
    assert lab.is_told_to_move(job)
    return job


def copying(lab, **spec):
    """Return a job that has stopped for a move, and whose folder is slow to leave `old`."""
    job = told_to_move(lab, **spec)
    lab.hosts["old"].is_slow = True
    lab.obey(job)
    return job


def let_the_copy_end(lab):
    lab.hosts["old"].is_slow = False
    lab.run(3)


def failure_of(lab, job_id):
    (move,) = lab.job(job_id).moves
    return move.failure


def test_both_gpus_are_held_until_the_job_is_there_even_across_restarts(lab):
    job = told_to_move(lab)
    lab.restart()
    urgent = lab.submit(priority=9)
    lab.hosts["old"].is_slow = True
    lab.obey(job)
    lab.restart()
    lab.run(2)
    assert lab.show(job).reason.endswith(": copying its working directory from old: 1 GiB of 4 GiB")
    assert (lab.bookings(), lab.job(urgent).state) == (["new", "old"], "queued")
    let_the_copy_end(lab)
    assert (lab.hosts_of(job), lab.hosts_of(urgent), lab.bookings()) == (["new"], ["old"], [])


def test_a_job_keeps_its_part_of_its_users_limit(new_lab):
    lab = new_lab(max_gpus_per_user=1)
    lab.host("old", "slow", "slow")
    job = copying(lab)
    other = lab.submit()
    let_the_copy_end(lab)
    assert (lab.hosts_of(job), lab.job(other).state) == (["new"], "queued")
    lab.finish(job)
    assert lab.job(other).state == "running"


def test_a_job_keeps_its_turn_in_a_sweep_that_runs_one_at_a_time(new_lab):
    lab = new_lab()
    lab.host("old", "slow", "slow")
    job, other = lab.sweep(2, preemptible=True, max_parallel=1)
    lab.update(other, priority=1)
    lab.run(1)
    lab.report(job, left_s=9999.0, first_step_s=1.0)
    lab.host("new", "fast")
    lab.obey(job)
    assert (lab.hosts_of(job), lab.job(other).state) == (["new"], "queued")


def test_a_large_copy_is_downloaded_by_the_new_host_alone(lab):
    lab.hosts["old"].copy_bytes = GIB
    job = told_to_move(lab)
    lab.host("other", "slow")
    lab.obey(job, SAVED._replace(outputs=Outputs(files=1, size_bytes=GIB)))
    assert (lab.hosts_of(job), lab.downloading()) == (["new"], ["new"])


def test_a_job_goes_back_to_its_gpu_and_its_folder_if_the_copy_fails(lab):
    job = copying(lab)
    waiting = lab.submit()
    lab.hosts["old"].error = "the quota is full"
    lab.run(2)
    assert (lab.hosts_of(job), lab.grant(job).folder) == (["old"], 1)
    assert failure_of(lab, job) == "its folder could not be copied from old: the quota is full"
    assert lab.hosts_of(waiting) == ["new"]


def test_a_job_rests_after_a_failed_move_and_gives_up_after_a_second(new_lab):
    lab = new_lab(silent_after=1000.0)
    lab.host("old", "slow").error = "the quota is full"
    job = told_to_move(lab)
    for tries_again in (True, False):
        lab.obey(job)
        lab.report(job, left_s=9999.0, first_step_s=1.0)
        lab.run(500, every_s=100.0)
        assert not lab.job(job).must_stop()
        lab.run(200, every_s=100.0)
        assert lab.is_told_to_move(job) == tries_again


def test_a_job_goes_back_if_its_copy_does_not_end(lab):
    job = copying(lab)
    lab.run(70, every_s=2.0)
    assert lab.hosts_of(job) == ["old"]
    assert failure_of(lab, job) == "its files did not arrive within 1m08s"


def test_a_job_goes_back_at_once_if_its_folder_proves_too_large(lab):
    job = told_to_move(lab, left_s=1000.0)
    lab.end(job, SAVED._replace(outputs=Outputs(files=1, size_bytes=100 * GIB)))
    assert lab.hosts_of(job) == ["old"]
    assert "100 GiB would take longer than the move saves" in failure_of(lab, job)


@pytest.mark.parametrize("mishap", ["drain", "silence", "forget"])
def test_a_job_goes_back_if_it_loses_its_new_host(lab, mishap):
    job = copying(lab)
    if mishap == "silence":
        lab.hosts["new"].is_silent = True
    else:
        getattr(lab, mishap)("new")
    lab.run(10)
    assert (lab.hosts_of(job), lab.grant(job).folder, lab.bookings()) == (["old"], 1, [])
    assert failure_of(lab, job).startswith("new takes no jobs")


def test_a_job_still_moves_if_its_old_host_is_drained(lab):
    job = copying(lab)
    lab.drain("old")
    let_the_copy_end(lab)
    assert lab.hosts_of(job) == ["new"]


@pytest.mark.parametrize("stage", [told_to_move, copying])
def test_the_new_gpu_is_let_go_if_the_old_host_falls_silent(lab, stage):
    job = stage(lab)
    waiting = lab.submit()
    lab.hosts["old"].is_silent = True
    lab.run(10)
    assert (lab.hosts_of(waiting), lab.bookings()) == (["new"], [])
    lab.hosts["old"].is_silent = False
    if stage is told_to_move:
        lab.end(job, SAVED)
    lab.run(2)
    assert (lab.hosts_of(job), lab.grant(job).folder) == (["old"], 1)


@pytest.mark.parametrize("stage", [told_to_move, copying])
def test_a_cancel_frees_the_new_gpu_at_once(lab, stage):
    job = stage(lab)
    waiting = lab.submit(host="new")
    lab.cancel(job)
    assert (lab.hosts_of(waiting), lab.bookings()) == (["new"], [])


def test_a_job_that_finishes_before_it_can_be_stopped_has_succeeded(lab):
    job = told_to_move(lab)
    lab.end(job, SUCCESS)
    assert (lab.job(job).state, lab.job(job).moves, lab.bookings()) == ("succeeded", (), [])


def test_a_held_job_holds_no_gpu_and_goes_on_once_released(lab):
    job = copying(lab)
    lab.update(job, held=True)
    assert (lab.job(job).state, lab.bookings()) == ("queued", [])
    lab.update(job, held=False)
    assert (lab.hosts_of(job), lab.grant(job).folder) == (["old"], 1)


def test_a_job_that_fails_as_it_starts_on_its_new_gpu_goes_back_once_with_no_retry(lab):
    job = told_to_move(lab)
    lab.obey(job)
    lab.end(job, FAILURE._replace(outputs=SAVED.outputs))
    lab.run(3)
    assert (lab.hosts_of(job), lab.job(job).failures) == (["old"], 0)
    assert [source.kind for source in lab.grant(job).sources] == ["earlier"]
    lab.end(job, FAILURE)
    assert lab.job(job).state == "failed"


def test_a_gang_of_two_models_that_fails_after_its_move_gets_both_back(new_lab):
    lab = new_lab()
    lab.host("old", "slow", "alike")
    job = lab.start(gpus=2)
    lab.host("new", "fast", "fast")
    lab.obey(job)
    lab.end(job, FAILURE._replace(outputs=SAVED.outputs))
    lab.run(3)
    assert lab.hosts_of(job) == ["old"]


def test_a_job_that_fails_on_an_a100_goes_back_to_an_a10_and_says_what_it_waits_for(new_lab):
    lab = new_lab()
    lab.host("old", "NVIDIA A10")
    job = lab.start()
    lab.host("new", "NVIDIA A100")
    lab.reconfigure(gpu_speeds=(("A10", 1.0), ("A100", 4.0)))
    lab.run(2)
    lab.obey(job)
    blocker = lab.submit(host="old")
    lab.end(job, FAILURE._replace(outputs=SAVED.outputs))
    lab.run(3)
    assert lab.job(job).state == "queued"
    assert "it goes back to NVIDIA A10" in lab.show(job).reason
    assert "|" not in lab.show(job).reason
    lab.finish(blocker)
    lab.run(3)
    assert lab.hosts_of(job) == ["old"]


def test_a_job_that_reports_an_absurd_number_of_files_stays_readable_in_the_journal(lab):
    job = told_to_move(lab)
    lab.obey(job, SAVED._replace(outputs=Outputs(files=2**61, size_bytes=2**61)))
    lab.restart()
    assert lab.hosts_of(job) == ["old"]


def test_a_job_that_fails_after_steps_on_its_new_gpu_has_failed(lab):
    job = told_to_move(lab)
    lab.obey(job)
    lab.report(job, first_step_s=1.0)
    lab.end(job, FAILURE)
    assert lab.job(job).state == "failed"


def staging(lab):
    """Return a running job whose data set is slow to reach `new`."""
    lab.host("new", "fast").is_slow = True
    blocker = lab.submit(host="new")
    job = lab.submit(preemptible=True, data=WITH_IMAGES)
    lab.hosts["old"].has.add(b"images")
    lab.run(2)
    lab.report(job, left_s=9999.0, first_step_s=1.0)
    lab.finish(blocker)
    lab.run(3)
    assert not lab.sent_to("new", Stage)[-1].only_ask
    assert (lab.job(job).must_stop(), lab.bookings()) == (False, ["new"])
    return job


def test_a_job_goes_on_running_until_its_data_set_is_on_the_new_host(lab):
    job = staging(lab)
    lab.hosts["new"].is_slow = False
    lab.run(2)
    lab.obey(job)
    assert lab.hosts_of(job) == ["new"]


def test_a_job_that_comes_during_the_download_gets_the_gpu(lab):
    job = staging(lab)
    waiting = lab.submit()
    lab.run(0.01)
    assert (lab.hosts_of(waiting), lab.job(job).attempts, lab.job(job).moves) == (["new"], 1, ())


def test_a_job_is_not_stopped_if_the_download_fails(lab):
    job = staging(lab)
    lab.hosts["new"].error = "the disk is full"
    lab.run(30)
    assert (lab.job(job).must_stop(), lab.bookings()) == (False, [])
    assert [note.event for note in lab.notes].count("move_begun") == 1


@pytest.mark.parametrize("is_pruned", [False, True])
def test_a_job_moves_with_its_inputs_and_stays_if_they_are_gone(lab, is_pruned):
    job = lab.start(**inputs(lab.ran_on("old")))
    lab.hosts["old"].is_pruned = is_pruned
    lab.host("new", "fast")
    lab.run(5)
    if is_pruned:
        assert (lab.job(job).must_stop(), lab.bookings()) == (False, [])
    else:
        lab.obey(job)
        assert [source.kind for source in lab.grant(job).sources] == ["input", "earlier"]
