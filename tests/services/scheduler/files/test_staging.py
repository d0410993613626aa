"""Data sets: pinned at admission, and on a job's host before the job is granted."""

import pytest

from gpubus.messages.copies import Stage
from gpubus.messages.files import Pin
from gpubus.services.scheduler.explain.why_waiting import Explainer
from support.files_bench import WITH_IMAGES, FilesBench, inputs


@pytest.fixture
def lab(tmp_path):
    lab = FilesBench(tmp_path / "journal.db", placement="first-fit", lost_after=60.0)
    lab.add_host("a")
    yield lab
    lab.journal.close()


def test_a_data_set_is_pinned_for_as_long_as_a_job_has_it(lab):
    job = lab.submit(data=WITH_IMAGES)
    lab.restart()
    assert not lab.would_release(b"images")
    lab.end(job)
    assert lab.would_release(b"images")


def test_the_store_is_asked_about_each_other_user_even_if_the_set_is_pinned(lab):
    lab.submit(data=WITH_IMAGES)
    assert lab.try_to_submit(user="bob", data=WITH_IMAGES).message == "it is not shared."
    lab.may_use.add("bob")
    assert lab.submit(user="bob", data=WITH_IMAGES) == 2
    lab.may_use.remove("bob")
    assert lab.try_to_submit(user="bob", data=WITH_IMAGES).message == "it is not shared."


def test_the_pins_of_one_request_may_be_answered_at_different_times(lab):
    request = lab.request(snapshot=b"code", data=WITH_IMAGES)
    for lost_root in (b"images", b"code"):
        lab.loses = lambda body, root=lost_root: (
            isinstance(body, Pin) and body.snapshot.root == root
        )
        lab.tell(request)
        assert not lab.would_release(b"code")
    assert lab.job(1)


def test_a_host_that_has_the_files_is_preferred_and_nothing_is_downloaded(lab):
    lab.add_host("b").has.add(b"images")
    job = lab.submit(data=WITH_IMAGES)
    lab.run(3)
    assert lab.hosts_of(job) == ["b"] and not lab.hosts["a"].has


def test_a_job_holds_no_gpu_during_its_download_and_is_first_in_line_afterwards(lab):
    lab.hosts["a"].is_slow = True
    job = lab.submit(data=WITH_IMAGES)
    passing, later = lab.submit(), lab.submit()
    assert lab.running() == [passing]
    assert lab.show(job).reason == "copying data set images to a (5 GiB to go)"
    lab.restart()
    lab.hosts["a"].is_slow = False
    lab.run(2)
    lab.end(passing)
    assert lab.running() == [job] and lab.job(later).state == "queued"


@pytest.mark.parametrize(("jobs", "hosts"), [(1, ["b"]), (2, ["b"]), (3, ["b", "c"])])
def test_as_many_idle_hosts_download_as_the_waiting_jobs_can_use(lab, jobs, hosts):
    lab.submit()
    for name in "bcd":
        lab.add_host(name, 2).is_slow = True
    sweep = [lab.submit(data=WITH_IMAGES) for _ in range(jobs)]
    lab.run(30)
    assert lab.downloading() == hosts
    assert lab.show(sweep[0]).blocked  # Room is not what it lacks, so no pilot is sent for.


def test_busy_hosts_are_added_one_by_one_while_a_job_goes_on_waiting(lab):
    for name in "bc":
        lab.add_host(name)
    for _ in range(3):
        lab.submit()
    job = lab.submit(data=WITH_IMAGES)
    lab.run(2)
    assert lab.downloading() == ["a"] and not lab.show(job).blocked
    lab.run(10)
    assert lab.downloading() == ["a", "b"]
    lab.run(11)
    assert lab.downloading() == ["a", "b", "c"]


def test_a_hosts_error_is_the_reason_and_another_host_is_tried(lab):
    lab.hosts["a"].error = "its disk is full."
    job = lab.submit(data=WITH_IMAGES)
    assert lab.show(job).reason == "a could not get data set images: its disk is full"
    lab.add_host("b")
    lab.run(2)
    assert lab.hosts_of(job) == ["b"]


def test_a_lone_host_that_failed_is_tried_again(lab):
    lab.hosts["a"].error = "its disk is full."
    job = lab.submit(data=WITH_IMAGES)
    lab.hosts["a"].error = None
    lab.run(7)
    assert lab.hosts_of(job) == ["a"]


def test_a_download_moves_on_from_a_host_that_dies(lab):
    lab.hosts["a"].is_slow = True
    lab.add_host("b")
    job = lab.submit(data=WITH_IMAGES)
    lab.hosts["a"].is_silent = True
    lab.run(10)
    assert lab.hosts_of(job) == ["b"]


def test_a_download_is_dropped_with_its_last_job(lab):
    lab.hosts["a"].is_slow = True
    lab.cancel(lab.submit(data=WITH_IMAGES))
    lab.run(8)
    lab.sent.clear()
    lab.run(3)
    assert not lab.sent


def test_an_elastic_gang_grows_only_onto_hosts_that_have_its_data(lab):
    other = lab.add_host("b")
    other.is_slow = True
    gang = lab.submit(gang="ranks", max_nodes=2, data=WITH_IMAGES)
    lab.run(3)
    assert lab.hosts_of(gang) == ["a"] and "b" in lab.downloading()
    other.is_slow = False
    lab.run(2)
    assert lab.hosts_of(gang) == ["a", "b"]


def test_an_elastic_gang_whose_input_is_gone_runs_on_and_the_scheduler_rests(lab):
    first = lab.ran_on("a")
    gang = lab.submit(gang="ranks", max_nodes=2, **inputs(first))
    lab.hosts["a"].is_pruned = True
    lab.add_host("b")
    lab.run(3)
    assert (lab.job(gang).state, lab.hosts_of(gang)) == ("running", ["a"])
    assert lab.step().wake_at_s > lab.now_s


def test_a_job_that_moves_files_goes_only_to_a_host_that_knows_how(lab):
    lab.hosts["a"].inventory = lab.hosts["a"].inventory._replace(level=1)
    lab.run(1)
    refusal = lab.try_to_submit(outputs=("*.pt",))
    assert "need gpubus 0.4" in refusal.message and "older one: a." in refusal.message
    assert "it asks for 2 GPUs" in lab.try_to_submit(outputs=("*.pt",), gpus=2).message
    job = lab.submit(data=WITH_IMAGES, wait_for_host=True)
    assert "whose gpubus is release 0.4 or later" in lab.show(job).reason
    lab.add_host("b", level=1, full_level=2)
    assert lab.hosts_of(job) == ["b"] and not lab.sent_to("a", Stage)


def test_a_job_for_another_host_does_not_wait_for_the_next_review_of_its_files(lab):
    lab.add_host("b").has.add(b"images")
    lab.submit(host="a")
    lab.submit(host="a", data=WITH_IMAGES)
    lab.run(1)
    job = lab.submit(host="b", data=WITH_IMAGES)
    assert lab.hosts_of(job) == ["b"]


def test_a_job_that_waits_only_for_a_review_is_said_to_wait_for_its_files(lab):
    earlier = lab.ran_on("a")
    lab.add_host("b")
    lab.submit(host="b")
    lab.hosts["a"].is_slow = True
    job = lab.submit(host="b", **inputs(earlier))
    lab.core._logistics.copies.want([], lab.now_s)  # As it is until a review asks for the copy.
    explainer = Explainer(
        lab.core.state, lab.core._cycle, lab.core._logistics, lab.core._builds, {}, lab.now_s
    )
    assert explainer.describe(lab.job(job)).reason == "looking for its files"
