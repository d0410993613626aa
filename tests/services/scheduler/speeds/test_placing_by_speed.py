"""Which model of GPU a job gets, and the reason that it is given."""

from collections import Counter

import pytest

from gpubus.messages.asking import ListJobs
from gpubus.messages.jobs import Selection
from support.bench import GIB, SUCCESS, from_user
from support.speeds_bench import SpeedsBench


@pytest.fixture
def new_lab(tmp_path):
    return lambda **settings: SpeedsBench(tmp_path / "journal.db", **settings)


@pytest.fixture
def lab(new_lab):
    """One large, fast GPU and one small, slow one."""
    bench = new_lab(queue="auto")
    bench.host("old", "K80", size_gib=12)
    bench.host("new", "H100", size_gib=80)
    return bench


def expected_start_s(lab, job_id):
    question = from_user(ListJobs(selection=Selection(ranges=((job_id, job_id),)), foresee=True))
    return lab.answer(question).jobs[0].expected_start_at - lab.now_s


def test_a_job_takes_the_fastest_free_gpu_and_never_waits_for_it(lab):
    first, second = lab.start(), lab.start()

    assert (lab.model_of(first), lab.model_of(second)) == ("H100", "K80")
    assert "times as fast as K80, going by the models' general" in lab.show(first).why_these_gpus
    assert lab.show(second).why_these_gpus == "no other model had room for it"


def test_the_fastest_gpu_is_found_within_one_host(new_lab):
    lab = new_lab()
    lab.host("a", "K80", "V100", "P100")

    assert [lab.model_of(lab.start()) for _ in range(3)] == ["V100", "P100", "K80"]


def test_a_share_goes_to_the_fastest_gpu_with_room(lab):
    shares = [lab.start(gpu_memory_bytes=10 * GIB) for _ in range(9)]

    assert [lab.model_of(each) for each in shares] == ["H100"] * 8 + ["K80"]


def test_of_equally_fast_models_the_smallest_is_taken(new_lab):
    lab = new_lab()
    lab.host("a", "V100-SXM2-32GB", size_gib=32)
    lab.host("b", "V100-SXM2-16GB", size_gib=16)

    job = lab.show(lab.start())
    assert job.gpu_models == ("V100-SXM2-16GB",)
    assert "V100-SXM2-32GB is no faster" in job.why_these_gpus


def test_a_fast_gpu_that_others_own_is_a_last_resort(new_lab):
    lab = new_lab(owned_vlans=(20,))
    lab.host("ours", "K80")
    lab.host("theirs", "H100", vlan=20)

    first, second = lab.start(), lab.start()
    assert (lab.model_of(first), lab.model_of(second)) == ("K80", "H100")
    assert "others own" in lab.show(first).why_these_gpus


@pytest.mark.parametrize("models", [("Alpha", "Beta"), ("V100", "K80"), ("K80", "V100")])
@pytest.mark.parametrize("arguments", ["", "--seed {}"])
@pytest.mark.parametrize("slowdown", [1.5, 4])
def test_two_commands_find_their_own_models_within_ten_jobs(new_lab, models, arguments, slowdown):
    lab = new_lab(queue="auto")
    lab.host("a", models[0])
    lab.host("b", models[1])
    went_to = {"first": [], "second": []}
    for seed in range(10):
        for command, own in zip(went_to, models, strict=True):
            seconds_on = {model: 2 if model == own else 2 * slowdown for model in models}
            went_to[command].append(lab.run(f"{command} {arguments.format(seed)}", seconds_on))

    for its, own in zip(went_to.values(), models, strict=True):
        assert its.count(own) >= 6
        assert its[-4:] == [own] * 4


@pytest.mark.parametrize("models", [("Alpha", "Beta"), ("V100", "K80"), ("K80", "V100")])
def test_two_sweeps_that_wait_together_mostly_get_their_own_models(new_lab, models):
    lab = new_lab(queue="auto")
    for model in models:
        lab.host(model, model, model)
    own_of = {}
    for name, own in zip(["first", "second"], models, strict=True):
        own_of |= dict.fromkeys(lab.sweep(10, name=name), own)
    ends = {}
    at_home = Counter()
    while running := lab.running():
        for job_id in set(running) - ends.keys():
            is_at_home = lab.model_of(job_id) == own_of[job_id]
            at_home[own_of[job_id]] += is_at_home
            run_s = 10 if is_at_home else 30
            ends[job_id] = (lab.now_s + run_s, run_s)
        job_id = min(running, key=ends.get)
        end_s, run_s = ends[job_id]
        lab.step(lab.done_frame(job_id, SUCCESS._replace(run_s=run_s)), after_s=end_s - lab.now_s)

    assert min(at_home.values()) >= 7


def test_a_long_job_is_not_tried_on_a_model_that_is_surely_slower(lab):
    went_to = {lab.run("train", {"H100": 3600, "K80": 90_000}) for _ in range(10)}

    assert went_to == {"H100"}


def test_a_job_that_has_only_just_started_is_not_taken_for_a_short_one(lab):
    lab.host("more", *["H100"] * 3, size_gib=80)
    for _ in range(3):
        lab.report(lab.start(), steps_per_s=5.0)

    assert lab.model_of(lab.start()) == "H100"


def test_a_quiet_cluster_soon_finds_out_that_its_starting_speeds_are_all_wrong(new_lab):
    lab = new_lab()
    steps_per_s = {"V100": 1.0, "P100": 4.0, "K80": 8.0}
    for model in steps_per_s:
        lab.host(model, *[model] * 8)
    went_to = []
    for command in ["train"] * 3 + ["one", "two", "three"]:
        job_id = lab.start(command)
        went_to.append(lab.model_of(job_id))
        lab.report(job_id, steps_per_s=steps_per_s[went_to[-1]])

    assert went_to == ["V100", "P100", "K80", "K80", "K80", "K80"]


def test_of_models_that_nobody_knows_the_larger_is_taken_to_be_faster(new_lab):
    lab = new_lab()
    lab.host("a", "Small", size_gib=12)
    lab.host("b", "Large", size_gib=48)

    assert lab.model_of(lab.start()) == "Large"


def test_a_trial_is_made_by_one_job_at_a_time(new_lab):
    lab = new_lab(queue="auto")
    lab.host("a", *["V100"] * 4)
    lab.host("b", *["P100"] * 4)
    for _ in range(2):
        lab.run("train", {"V100": 10})

    jobs = [lab.show(lab.start()) for _ in range(4)]
    assert [job.gpu_models for job in jobs] == [("P100",), ("V100",), ("V100",), ("V100",)]
    assert jobs[0].why_these_gpus == "to learn how fast this command is on P100"


@pytest.mark.parametrize(("queue", "passes"), [("auto", True), ("fifo", False)])
def test_a_freed_gpu_goes_to_the_waiting_job_that_it_suits(new_lab, queue, passes):
    lab = new_lab(queue=queue)
    lab.host("a", "Alpha")
    lab.host("b", "Beta")
    for model, first_s, second_s in (("Alpha", 10, 24), ("Beta", 20, 12)):
        lab.run("first", {model: first_s}, gpu_model=model)
        lab.run("second", {model: second_s}, gpu_model=model)
    lab.start("busy", gpu_model="Alpha")
    on_beta = lab.start("busy", gpu_model="Beta")
    first, second = lab.start("first"), lab.start("second")

    lab.end_after(on_beta, 1)

    assert (second if passes else first) in lab.running()


def test_a_large_gpu_is_left_to_a_job_that_waits_for_it(lab):
    lab.step(*[lab.request(priority=1), lab.request(min_gpu_memory_bytes=70 * GIB)])

    assert (lab.model_of(1), lab.model_of(2)) == ("K80", "H100")
    assert lab.show(1).why_these_gpus == "H100 is kept free, since jobs that need it are waiting"


def test_a_job_does_not_leave_a_large_gpu_for_one_on_which_it_would_pass_its_time_limit(lab):
    lab.run("true", {"H100": 3000})
    limited = lab.request(priority=1, time_s=3600.0)
    lab.step(limited, lab.request(min_gpu_memory_bytes=70 * GIB))

    assert lab.model_of(2) == "H100"


def test_only_as_many_large_gpus_are_kept_as_are_needed(lab):
    lab.host("newer", "H100", size_gib=80)
    lab.step(*[lab.request(priority=1), lab.request(gpu_memory_bytes=70 * GIB)])

    assert (lab.model_of(1), lab.model_of(2)) == ("H100", "H100")


def test_a_large_gpu_is_kept_while_such_jobs_keep_coming_and_not_after(new_lab):
    lab = new_lab(queue="auto")
    lab.host("small", "V100", size_gib=16)
    lab.host("large", "A100", size_gib=80)
    for _ in range(4):
        lab.run("big", {"A100": 60}, min_gpu_memory_bytes=70 * GIB, user="bob")

    job_id = lab.start(estimate_s=3600)
    assert lab.model_of(job_id) == "V100"
    assert lab.show(job_id).why_these_gpus.endswith("are likely to come")

    lab.end_after(job_id, 86_400)
    assert lab.model_of(lab.start(estimate_s=3600)) == "A100"


def test_a_gang_gets_equal_gpus_unless_mixed_ones_are_much_faster(new_lab):
    lab = new_lab(gpu_speeds=(("Best", 2), ("Good", 1.1), ("Fair", 1)))
    for name, model in enumerate(["Best", "Good", "Fair", "Fair", "K80", "K80"]):
        lab.host(f"host{name}", model)

    gangs = [lab.show(lab.start(nodes=2, gang="nodes")) for _ in range(3)]
    assert [gang.gpu_models for gang in gangs] == [("Fair",), ("Good", "Best"), ("K80",)]


def test_a_job_of_two_gpus_gets_equal_ones_on_a_mixed_host(new_lab):
    lab = new_lab()
    lab.host("a", "V100", "K80", "A100", "V100")

    assert lab.show(lab.start(gpus=2)).leases[0].gpus == (0, 3)


def test_a_reservation_holds_on_a_mixed_host(new_lab):
    lab = new_lab()
    lab.host("a", "H100", "H100", "K80", "V100")
    lab.start(gpu_model="H100")
    lab.start(gpus=2, gpu_model="H100")

    assert lab.model_of(lab.start()) == "V100"


def test_an_expected_start_counts_the_speed_of_the_gpu_in_the_way(new_lab):
    lab = new_lab()
    lab.host("a", "Alpha")
    lab.host("b", "Beta")
    for _ in range(3):
        lab.run("train", {"Alpha": 100}, gpu_model="Alpha")
        lab.run("train", {"Beta": 400}, gpu_model="Beta")
    lab.start(gpu_model="Alpha")
    lab.start(gpu_model="Beta")
    waiting = [lab.start("next", gpu_model=model) for model in ("Alpha", "Beta")]

    assert [expected_start_s(lab, each) for each in waiting] == pytest.approx([100, 400], rel=0.05)


def test_an_expected_start_goes_by_the_running_jobs_own_progress(new_lab):
    lab = new_lab()
    lab.host("a", "V100")
    running = lab.start(estimate_s=60)
    waiting = lab.start()
    lab.report(running, step=10, total=1000, left_s=5000.0)

    assert expected_start_s(lab, waiting) == pytest.approx(5000, abs=1)


@pytest.mark.parametrize("queue", ["fifo", "auto"])
def test_a_time_left_that_is_withdrawn_no_longer_sets_the_expected_start(new_lab, queue):
    lab = new_lab(queue=queue)
    lab.host("a", "V100")
    running = lab.start(estimate_s=600)
    waiting = lab.start()
    lab.report(running, step=10, total=100, left_s=90.0, steps_per_s=1.0)
    lab.report(running, steps_per_s=1.0)

    assert expected_start_s(lab, waiting) == pytest.approx(600, abs=1)


def test_a_sweep_gives_way_as_soon_as_one_of_its_jobs_reports_a_long_way_to_go(new_lab):
    lab = new_lab(queue="auto")
    lab.host("a", "V100", "V100")
    lab.run("known", {"V100": 600}, name="known", user="bob")
    busy = lab.start("busy", user="cat")
    running = lab.start("long", name="long")
    lab.start("long", name="long")
    known = lab.start("known", name="known", user="bob")

    lab.report(running, step=1, total=1000, left_s=86_400.0)
    lab.end_after(busy, 1)

    assert known in lab.running()
