"""A retried or preempted job keeps its folder, and the folder follows it to another host."""

import pytest

from gpubus.messages import asking
from gpubus.messages.copies import CopyFolder, Folder, KeepFolders
from gpubus.messages.files import Pin
from gpubus.messages.outcomes import Outcome
from gpubus.services.scheduler.files.folder_copies import COPIES_ON_A_HOST
from gpubus.services.scheduler.files.going_on import COPIED_AND_WAITING
from support.bench import GIB, STOPPED, SUCCESS
from support.files_bench import WROTE_AND_FAILED, FilesBench


@pytest.fixture
def lab(tmp_path):
    lab = FilesBench(tmp_path / "journal.db", placement="first-fit", lost_after=60.0)
    lab.add_host("a")
    yield lab
    lab.journal.close()


def test_a_retry_after_long_work_goes_on_in_its_folder_at_once_and_with_no_copy(lab):
    lab.add_host("b")
    job = lab.submit(retries=2)
    for attempt in (2, 3):
        lab.end(job, WROTE_AND_FAILED._replace(run_s=600.0))
        grant = lab.grant(job)
        assert (grant.lease.host, grant.attempt, grant.folder, grant.sources) == (
            "a",
            attempt,
            1,
            (),
        )
    assert not lab.sent_to("a", CopyFolder)


def test_a_retrys_start_is_journalled_though_it_has_not_left_its_host(lab):
    job = lab.submit(retries=1)
    lab.run(1)
    lab.end(job, WROTE_AND_FAILED)
    lab.run(1)
    lab.restart()
    assert lab.job(job).started_at is not None


def test_a_job_that_goes_on_waiting_moves_and_its_copy_is_discarded_once_it_has_started(lab):
    lab.add_host("b")
    job = lab.submit(retries=1)
    lab.fail_and_lose_the_place(job)
    lab.hosts["a"].is_slow = True
    lab.run(3)
    assert "copying its working directory from a: 1 GiB of 4 GiB" in lab.show(job).reason
    lab.hosts["a"].is_slow = False
    lab.run(1)
    (source,) = lab.grant(job).sources
    assert (source.kind, source.folder) == ("earlier", Folder(job_id=job, attempt=1, host="a"))
    assert (lab.hosts_of(job), lab.grant(job).folder) == (["b"], None)
    assert (lab.job(job).moved, lab.job(job).resumed) == ((2,), ())
    assert source.copies[0].root in lab.stored
    lab.run(3)
    assert source.copies[0].root not in lab.stored


def copied_and_waiting(lab, **spec):
    """Return a job whose folder on b is copied, and the jobs that fill a and b."""
    on_a = lab.submit()
    lab.add_host("b")
    job = lab.submit(**{"retries": 3} | spec)
    (on_b,) = lab.fail_and_lose_the_place(job)
    lab.run(3)
    assert lab.job(job).copies
    return job, on_a, on_b


def test_a_copied_retry_prefers_a_host_on_which_it_has_not_failed(lab):
    job, on_a, on_b = copied_and_waiting(lab)
    lab.end(on_a, SUCCESS, lab.done_frame(on_b))
    assert (lab.hosts_of(job), lab.job(job).moved) == (["a"], (2,))


def test_a_copied_job_that_gets_its_own_host_goes_on_in_its_folder(lab):
    job, _, on_b = copied_and_waiting(lab)
    lab.end(on_b, SUCCESS)
    assert (lab.hosts_of(job), lab.grant(job).folder, lab.job(job).moved) == (["b"], 1, ())
    assert lab.stored == {b"code", b"images"}


def test_a_copy_outlasts_a_restart_and_its_host(lab):
    job, on_a, _ = copied_and_waiting(lab)
    lab.restart()
    assert not lab.would_release(b"2.1 on b")
    lab.forget("b")
    lab.restart()
    lab.run(1)
    lab.end(on_a)
    assert [copy.root for copy in lab.grant(job).sources[0].copies] == [b"2.1 on b"]


@pytest.mark.parametrize("cause", ["fault", "returned"])
def test_a_moved_attempt_that_never_starts_loses_nothing(lab, cause):
    job, on_a, _ = copied_and_waiting(lab)
    lab.end(on_a)
    first = lab.grant(job)
    lab.end(job, Outcome(cause=cause, detail="its disk is full"))
    again = lab.grant(job)
    assert again.lease != first.lease
    assert (again.folder, again.sources) == (None, first.sources)
    assert b"2.1 on b" in lab.stored


def test_a_copy_from_before_the_last_attempt_is_not_used(lab):
    lab.add_host("b")
    job = lab.submit(retries=3)
    lab.submit()
    (urgent,) = lab.fail_and_lose_the_place(job)
    lab.loses = lambda body: isinstance(body, Pin) and body.snapshot.root != b"code"
    lab.run(3)
    lab.end(urgent)
    lab.fail_and_lose_the_place(job)
    lab.loses = lambda body: False
    lab.run(4)
    assert [each.last_attempt for each in lab.job(job).copies] == [2]
    assert b"1.1 on a" not in lab.stored


def test_a_failed_copy_is_explained_and_tried_again_less_and_less_often(lab):
    lab.add_host("b")
    lab.hosts["a"].error = "ann is over quota.\nPrune something."
    job = lab.submit(retries=1)
    lab.fail_and_lose_the_place(job)
    lab.run(45)
    shown = lab.show(job)
    assert "could not be copied from a, and will be tried again: ann is over quota" in shown.reason
    assert shown.blocked and len(lab.sent_to("a", CopyFolder)) == 4
    lab.hosts["a"].error = None
    lab.run(45)
    assert lab.hosts_of(job) == ["b"]


def test_on_a_host_of_0_3_a_retry_finds_its_folder_whole_and_waits_for_it(lab):
    lab.hosts["a"].inventory = lab.hosts["a"].inventory._replace(level=1)
    lab.add_host("b")
    job = lab.submit(retries=1)
    assert lab.grant(job).folder == 1  # Without it, that host would delete the job's code.
    (urgent,) = lab.fail_and_lose_the_place(job)
    lab.run(3)
    assert "cannot leave a until gpubus there is upgraded to 0.4" in lab.show(job).reason
    assert lab.show(job).blocked and not lab.sent_to("a", CopyFolder | KeepFolders)
    lab.end(urgent)
    assert (lab.hosts_of(job), lab.grant(job).folder) == (["a"], 1)


def test_an_attempt_that_release_0_3_granted_is_retried_in_a_new_folder(lab):
    job = lab.submit(retries=1)
    state = lab.core.state
    lab.journal.commit(state.update(lab.job(job)._replace(keeps_folder=False)).persist)
    lab.end(job, WROTE_AND_FAILED)
    assert (lab.grant(job).attempt, lab.grant(job).folder) == (2, None)


@pytest.mark.parametrize("failover", [False, True])
def test_only_a_job_with_failover_leaves_a_silent_host_before_it_is_lost(lab, failover):
    lab.add_host("b")
    job = lab.submit(retries=1, failover=failover)
    lab.hosts["a"].is_slow = True
    lab.fail_and_lose_the_place(job)
    lab.hosts["a"].is_silent = True
    lab.run(15)
    if not failover:
        assert "`gpubus forget a` starts it afresh" in lab.show(job).reason
        lab.run(60, every_s=2)
    assert (lab.hosts_of(job), lab.grant(job).folder, lab.grant(job).sources) == (["b"], None, ())
    assert "a went silent with its folder" in lab.job(job).setback


def test_a_draining_host_has_its_folders_copied_before_any_other_host_exists(lab):
    job = lab.submit(retries=1)
    lab.as_admin(asking.DrainHost(name="a", draining=True))
    lab.end(job, WROTE_AND_FAILED)
    lab.run(2)
    assert lab.job(job).copies and not lab.show(job).blocked  # So a pilot would be sent for it.
    lab.forget("a")
    lab.add_host("b")
    assert lab.grant(job).sources[0].kind == "earlier"


def test_a_large_folder_is_staged_before_the_job_moves(lab):
    lab.hosts["a"].copy_bytes = 3 * GIB
    other = lab.add_host("b")
    other.is_slow = True
    job = lab.submit(retries=1)
    lab.fail_and_lose_the_place(job)
    lab.run(4)
    assert "copying its files to b (3 GiB to go)" in lab.show(job).reason
    other.is_slow = False
    lab.run(2)
    assert lab.hosts_of(job) == ["b"]


def test_each_rank_of_a_moved_gang_gets_the_folder_of_its_own_rank(lab):
    for name in "bcd":
        lab.add_host(name)
    gang = lab.submit(gang="nodes", nodes=2, retries=1)
    lab.run(2)
    lab.fail_and_lose_the_place(gang)
    lab.run(3)
    assert lab.hosts_of(gang) == ["c", "d"]
    assert [[each.folder.host for each in lab.grant(gang, n).sources] for n in (0, 1)] == [
        ["a"],
        ["b"],
    ]


def test_the_ranks_of_a_gang_go_back_to_the_hosts_that_had_them(lab):
    lab.add_host("b", 3)
    fillers = [lab.submit(host="b") for _ in range(2)]
    gang = lab.submit(gang="ranks", nodes=2, retries=1)
    lab.run(2)
    for filler in fillers:
        lab.end(filler)
    lab.end(gang, WROTE_AND_FAILED)
    assert (lab.hosts_of(gang), lab.job(gang).resumed) == (["a", "b"], (2,))


def test_a_preempted_job_moves_and_may_preempt_where_it_goes(lab):
    lab.add_host("b")
    job = lab.submit(preemptible=True)
    humble = lab.submit(preemptible=True, priority=-1)
    lab.submit(host="a", priority=1)
    lab.end(job, STOPPED)
    assert not lab.job(humble).preempted_for
    lab.run(3)
    assert lab.job(humble).preempted_for == job
    lab.end(humble, STOPPED)
    assert (lab.hosts_of(job), lab.job(job).moved) == (["b"], (2,))


def test_many_waiting_retries_make_few_copies_and_few_shapes(lab):
    lab.add_host("b", 100)
    lab.submit(host="a")
    first = lab.submit(retries=1)
    jobs = [first, *lab.sweep(99, snapshot=b"code", retries=1)]
    lab.submit(gpus=100, priority=9)
    lab.hosts["b"].is_slow = True
    lab.tell(*(lab.done_frame(job, WROTE_AND_FAILED) for job in jobs))
    lab.hosts["b"].held.clear()
    lab.hosts["b"].inventory = lab.hosts["b"].inventory._replace(gpus=lab.hosts["a"].inventory.gpus)
    lab.run(3)
    assert len(set(lab.sent_to("b", CopyFolder))) == COPIES_ON_A_HOST
    lab.hosts["b"].is_slow = False
    lab.run(3)
    assert len(set(lab.sent_to("b", CopyFolder))) == COPIED_AND_WAITING
    assert len(lab.core.state.queue.shapes) == 2


def test_a_hopeless_failure_is_not_retried(lab):
    job = lab.submit(retries=3)
    lab.end(job, Outcome(cause="fault", detail="two inputs wrote out.txt", is_hopeless=True))
    assert (lab.job(job).state, lab.job(job).attempts) == ("failed", 1)


def test_a_tied_gang_is_not_packed_onto_fewer_of_its_hosts(lab):
    lab.add_host("b", 2)
    filler = lab.submit(host="b")
    gang = lab.submit(gang="ranks", nodes=2, retries=1)
    lab.run(2)
    lab.end(filler)
    lab.submit(host="a", priority=9)
    lab.end(gang, WROTE_AND_FAILED)
    assert lab.job(gang).state == "queued"
    lab.run(3)
    assert lab.hosts_of(gang) == ["b", "b"]
    assert [each.folder.host for each in lab.grant(gang).sources] == ["b", "a"]


def test_a_moved_gang_that_fails_as_it_gathers_keeps_its_copies(lab):
    for name in "bcd":
        lab.add_host(name)
    gang = lab.submit(gang="nodes", nodes=2, retries=2)
    lab.run(2)
    lab.hosts["c"].is_silent = True  # So its rank never gets as far as building its folder.
    lab.fail_and_lose_the_place(gang)
    lab.run(2)
    assert lab.hosts_of(gang) == ["c", "d"] and lab.job(gang).is_gathering()
    rebooted = Outcome(cause="fault", outputs=WROTE_AND_FAILED.outputs)
    lab.end(gang, rebooted, rank=1)
    assert (lab.job(gang).moved, len(lab.job(gang).copies)) == ((2, 3), 2)
