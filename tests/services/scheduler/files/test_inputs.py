"""Jobs that start with other jobs' files: --inputs, and rerun --resume."""

import pytest

from gpubus.messages import asking
from gpubus.messages.copies import CopyFolder, Folder, KeepFolders, Source
from gpubus.messages.files import Prune
from gpubus.messages.jobs import Selection
from gpubus.messages.limits import MAX_FRAME_BYTES
from gpubus.messages.outcomes import Outcome
from gpubus.messages.records import pack
from gpubus.services.scheduler.queue.key_windows import KEYS_IN_A_WINDOW
from support.bench import SUCCESS, from_user
from support.files_bench import WROTE, WROTE_AND_FAILED, FilesBench, inputs


@pytest.fixture
def lab(tmp_path):
    lab = FilesBench(tmp_path / "journal.db", placement="first-fit", lost_after=60.0)
    lab.add_host("a")
    yield lab
    lab.journal.close()


def test_an_input_on_the_same_host_is_read_where_it_lies(lab):
    lab.add_host("b")
    first = lab.submit()
    second = lab.submit(**inputs(first, folder=b"runs"))
    lab.end(first)
    folder = Folder(job_id=first, attempt=1, host="a")
    assert lab.grant(second).sources == (Source(kind="input", folder=folder, into=b"runs/1"),)
    assert not lab.sent_to("a", CopyFolder)


def test_one_copy_serves_a_sweep_and_stays_until_its_last_job_ends(lab):
    lab.add_host("b", 2)
    first = lab.ran_on("a", outputs=("out/*",))
    sweep = [lab.submit(host="b", **inputs(first)) for _ in range(3)]
    (request,) = set(lab.sent_to("a", CopyFolder))
    assert request.folder.only_outputs
    lab.restart()
    lab.forget("a")
    for job in sweep:
        assert not lab.would_release(b"1.1 on a")
        assert [copy.root for copy in lab.grant(job).sources[0].copies] == [b"1.1 on a"]
        lab.end(job)
    assert b"1.1 on a" not in lab.stored and not lab.job(first).copies


def test_an_input_that_wrote_nothing_needs_neither_a_copy_nor_its_host(lab):
    lab.add_host("b")
    first = lab.ran_on("a", SUCCESS)
    lab.forget("a")
    assert lab.grant(lab.submit(**inputs(first))).sources == ()


def test_finished_inputs_are_copied_while_the_others_still_run(lab):
    lab.add_host("b")
    first, second = lab.submit(), lab.submit()
    plot = lab.submit(**inputs(first, second, b"runs"))
    lab.end(first)
    lab.run(2)
    lab.forget("a")
    lab.end(second)
    assert [bool(source.copies) for source in lab.grant(plot).sources] == [True, False]


@pytest.mark.parametrize(
    ("cwd", "origin", "into"),
    [(b"/repo/exp", "laptop", b"exp"), (b"/repo/exp", "desk", b""), (b"/repo2", "laptop", b"")],
)
def test_an_input_sent_from_a_subfolder_lands_in_that_subfolder(lab, cwd, origin, into):
    first = lab.ran_on("a", cwd=cwd, origin=origin)
    second = lab.submit(cwd=b"/repo", subfolder=b"exp", origin="laptop", **inputs(first))
    assert lab.grant(second).sources[0].into == into


def test_a_job_whose_inputs_host_is_away_waits_and_holds_up_nobody(lab):
    lab.add_host("b")
    first = lab.ran_on("a")
    lab.hosts["a"].is_silent = True
    lab.run(10)
    second = lab.submit(**inputs(first))
    lab.end(lab.submit(), SUCCESS)
    lab.run(100, every_s=2)
    shown = lab.show(second)
    assert shown.reason == "waiting for a, which has the outputs of job 1 and is silent"
    assert shown.blocked
    lab.hosts["a"].is_silent = False
    lab.run(1)
    assert lab.job(second).state == "running"


@pytest.mark.parametrize("why", ["they were pruned on a", "their host a was forgotten"])
def test_an_input_that_is_gone_fails_a_whole_sweep_and_says_what_to_do(lab, why):
    lab.add_host("b")
    first = lab.ran_on("a")
    lab.hosts["a"].is_slow = True
    lab.submit(host="b")
    sweep = lab.sweep(3, snapshot=b"code", host="b", max_parallel=1, **inputs(first))
    lab.hosts["a"].is_pruned = "pruned" in why
    if "forgotten" in why:
        lab.forget("a")
    lab.run(4)
    assert len(sweep) == 3
    for job in map(lab.job, sweep):
        assert job.state == "failed"
        assert f"its input, job 1, are gone: {why}" in job.reason and "gpubus rerun 1" in job.reason


def test_bad_inputs_are_refused_with_the_reason(lab):
    pruned = lab.ran_on("a", SUCCESS)
    lab.ask(from_user(Prune(user="ann", older_than_s=0, history=True)))
    in_place = lab.ran_on("a", snapshot=None)
    bobs = lab.ran_on("a", user="bob")
    running = lab.submit()
    for spec, words in [
        (inputs(pruned), "job 1 has been pruned"),
        (inputs(in_place), "job 2 runs in place"),
        (inputs(bobs), "job 3 belongs to bob"),
        ({"resumes": bobs}, "job 3 belongs to bob"),
        ({"resumes": running}, "job 4 has not ended"),
        (inputs(99), "there is no job 99"),
        (inputs(1, 10**15), "1,000 jobs at most"),
        (inputs(running) | {"after": ()}, "must wait for its inputs"),
        (inputs(running) | {"snapshot": None}, "Add --snapshot"),
    ]:
        refusal = lab.try_to_submit(**spec)
        assert refusal.blame == "input" and words in refusal.message
    as_admin = lab.request("admin", snapshot=b"code", **inputs(bobs))._replace(role="admin")
    assert "belongs to bob" in lab.ask(as_admin).message
    assert lab.core.state.last_job_id == running


def test_a_needed_job_is_pruned_neither_from_the_journal_nor_from_its_host(lab):
    first = lab.ran_on("a")
    prune = from_user(Prune(user="ann", older_than_s=0, history=True, unfetched=True), "ann")
    lab.submit()
    lab.tell(prune, lab.request(snapshot=b"code", **inputs(first)))
    lab.loses = lambda body: isinstance(body, KeepFolders)
    lab.run(2)
    lab.loses = lambda body: False
    lab.run(1)
    assert lab.job(first) and lab.hosts["a"].kept.job_ids == ((first, first),)
    lab.restart()
    lab.sent.clear()
    lab.run(2)
    assert not lab.sent_to("a", KeepFolders) and not lab.ask(prune).jobs
    lab.cancel(3)
    lab.run(2)
    assert lab.hosts["a"].kept.version == 0
    lab.ask(prune)
    assert lab.job(first) is None


def test_a_thousand_inputs_fit_in_one_grant(lab):
    lab._check_invariants = lambda: None  # It is slow with so many GPUs.
    hosts = [lab.add_host(f"b{n}", 50, vlan=20) for n in range(20)]
    jobs = [lab.submit(vlan=20), *lab.sweep(999, snapshot=b"code", vlan=20)]
    lab.tell(*(lab.done_frame(job, WROTE) for job in jobs))
    for host in hosts:
        host.held.clear()
    assert "too long" in lab.try_to_submit(**inputs(1, 1000, b"x" * 4000)).message
    plot = lab.submit(host="a", **inputs(1, 1000, b"runs"))
    grant = lab.grant(plot)
    assert [len(source.copies) for source in grant.sources] == [1] * 1000
    assert len(pack(grant)) < MAX_FRAME_BYTES / 4


def test_a_resumed_job_gives_its_last_folder_whole(lab):
    lab.add_host("b")
    first = lab.submit(retries=1, outputs=("best.pt",))
    lab.end(first, WROTE_AND_FAILED._replace(run_s=600.0))
    lab.end(first, WROTE_AND_FAILED)
    (source,) = lab.grant(lab.submit(resumes=first, host="b")).sources
    assert (source.kind, source.folder) == ("earlier", Folder(job_id=first, attempt=1, host="a"))
    assert source.copies[0].root == b"1.2 on a"


def test_resuming_many_jobs_makes_few_shapes_and_a_silent_host_holds_up_no_other(lab):
    lab.add_host("b")
    earlier = [lab.ran_on(name, WROTE_AND_FAILED) for name in "a" * 40 + "b" * 40]
    lab.hosts["a"].is_silent = True
    lab.run(10)
    filler = lab.submit()
    jobs = [lab.submit(resumes=job) for job in earlier]
    lab.run(1)
    assert len(lab.core.state.queue.shapes) == 40 + KEYS_IN_A_WINDOW
    assert "earlier jobs like it get their files first" in lab.show(jobs[-1]).reason
    lab.cancel(jobs.pop())
    lab.end(filler)
    for job in jobs[40:]:
        assert lab.running() == [job]
        lab.end(job)


def test_resuming_a_rerun_that_never_started_takes_the_files_that_it_was_to_have(lab):
    first = lab.ran_on("a", WROTE_AND_FAILED)
    second = lab.submit(resumes=first)
    lab.end(second, Outcome(cause="fault", detail="no such program"))
    assert lab.grant(lab.submit(resumes=second)).sources[0].folder.job_id == first


@pytest.mark.parametrize("fate", ["lost", "forgotten", "pruned"])
def test_the_checkpoint_stands_in_for_a_folder_that_is_gone(lab, fate):
    first = lab.submit(checkpoint=("*.pt",))
    lab.commit(first, 1)
    if fate != "lost":
        lab.end(first, WROTE_AND_FAILED)
    if fate == "pruned":
        lab.hosts["a"].is_pruned = True
    else:
        lab.add_host("b")
        lab.forget("a")
    second = lab.submit(resumes=first)
    (source,) = lab.grant(second).sources
    assert (source.kind, source.copies[0].root) == ("checkpoint", b"checkpoint 1 1 1")
    lab.restart()
    assert not lab.would_release(b"checkpoint 1 1 1")
    lab.end(second)
    assert b"checkpoint 1 1 1" in lab.stored and lab.would_release(b"checkpoint 1 1 1")


def test_a_job_with_neither_folder_nor_checkpoint_to_resume_fails_and_does_not_start_afresh(lab):
    first = lab.submit(checkpoint=("*.pt",))
    lab.commit(first, 1)
    lab.add_host("b")
    lab.forget("a")
    lab.stored.remove(b"checkpoint 1 1 1")
    second = lab.job(lab.submit(resumes=first))
    assert (second.state, second.attempts) == ("failed", 0)
    assert "the Store has no checkpoint of it" in second.reason


def test_a_job_that_waits_for_its_input_has_an_expected_start(lab):
    first = lab.submit(time_s=100.0)
    second = lab.submit(**inputs(first))
    listing = lab.ask(from_user(asking.ListJobs(selection=Selection(), foresee=True)))
    assert listing.jobs[second - 1].expected_start_at > lab.now_s


def test_an_elastic_gangs_outputs_are_awaited_though_no_rank_has_counted_them(lab):
    lab.add_host("b", 2)
    gang = lab.submit(gang="ranks", nodes=1, max_nodes=2, host="b")
    lab.run(5)
    job = lab.submit(**inputs(gang))
    lab.end(gang, WROTE._replace(outputs=None), rank=0)  # The other rank would have counted them.
    lab.hosts["b"].is_silent = True
    lab.run(20)
    assert (lab.job(gang).state, lab.job(job).state) == ("succeeded", "queued")
    lab.hosts["b"].is_silent = False
    lab.run(3)
    assert [each.folder.host for each in lab.grant(job).sources] == ["b"]


def test_a_job_that_comes_just_after_a_copy_was_dropped_waits_for_a_new_one(lab):
    lab.add_host("b")
    first = lab.ran_on("a")
    for _ in range(2):
        job = lab.submit(host="b", **inputs(first))
        assert [copy.root for copy in lab.grant(job).sources[0].copies] == [b"1.1 on a"]
        lab.end(job)
