import pytest

from gpubus.home.settings import UserSettings
from gpubus.messages.hosts import Gpu
from gpubus.model.choices import QUEUE_ORDERS
from gpubus.services.scheduler.queue.orders.auto import passes_allowed, rounds_allowed
from support.bench import GIB, SUCCESS, gpus_of_sizes

every_order = pytest.mark.parametrize("queue", QUEUE_ORDERS)


def lab(new_bench, queue, gpus, **settings):
    bench = new_bench(queue=queue, silent_after=1e9, **settings)
    bench.beacon("box", gpus)
    return bench


def end_the_oldest(bench, after_s=1.0):
    job = min((bench.core.state.jobs[n] for n in bench.running()), key=lambda job: job.granted_at)
    run_s = bench.now_s + after_s - job.granted_at
    bench.step(bench.done_frame(job.id, SUCCESS._replace(run_s=run_s)), after_s=after_s)


@every_order
def test_a_higher_priority_goes_first_and_is_not_passed(new_bench, queue):
    bench = lab(new_bench, queue, 2)
    first, second = bench.submit(), bench.submit()
    low, plain = bench.submit(priority=-1, estimate_s=1), bench.submit(user="bob")
    urgent = bench.submit(gpus=2, priority=5, estimate_s=1e6)
    bench.done(first)
    assert bench.running() == [second]
    assert bench.show(plain).reason.startswith(f"behind job {urgent}, which is waiting for 2 GPUs")
    bench.done(second)
    assert bench.running() == [urgent]
    bench.done(urgent)
    assert [grant.job_id for grant in bench.grants[-2:]] == [plain, low]


@every_order
def test_a_user_at_their_limit_waits_and_holds_up_nobody(new_bench, queue):
    bench = lab(new_bench, queue, 8, max_gpus_per_user=2, user=(UserSettings("bob", max_gpus=3),))
    anns = [bench.submit(priority=9) for _ in range(4)]
    bobs = [bench.submit(user="bob") for _ in range(4)]
    bench.restart()
    bench.beacon("box")
    assert bench.running() == anns[:2] + bobs[:3]
    assert bench.show(anns[2]).reason.startswith(
        "waiting within its owner's limit of 2 GPUs: 2 in use; the admin can raise "
    )
    assert "ann may hold 2 GPUs at once" in bench.answer(bench.request(gpus=3)).message
    bench.done(anns[0])
    assert anns[2] in bench.running() and anns[3] not in bench.running()


def test_a_share_counts_as_its_part_of_a_card_against_the_limit(new_bench):
    bench = lab(new_bench, "auto", gpus_of_sizes(24, 24), max_gpus_per_user=1)
    jobs = [bench.submit(gpu_memory_bytes=8 * GIB) for _ in range(4)]
    assert bench.running() == jobs[:3]


@every_order
def test_a_big_job_starts_within_a_bound_behind_an_endless_stream(new_bench, queue):
    bench = lab(new_bench, queue, 4)
    for _ in range(6):
        bench.submit(estimate_s=4)
        bench.step(after_s=1)
    big = bench.submit(gpus=4, estimate_s=4)
    while big not in bench.running():
        bench.submit(estimate_s=4)
        end_the_oldest(bench)
        assert len(bench.grants) <= 6 + 1 + passes_allowed(4) * (queue == "auto")


@pytest.mark.parametrize(("others", "passes"), [(0, 2 * rounds_allowed(1)), (9, passes_allowed(1))])
def test_under_auto_a_long_job_is_not_starved_by_short_ones(new_bench, others, passes):
    bench = lab(new_bench, "auto", 1)
    bench.submit(estimate_s=1)
    long = bench.submit(estimate_s=1e6)
    for _ in range(others):
        bench.submit(estimate_s=1)
    while long not in bench.running():
        bench.submit(estimate_s=1)
        end_the_oldest(bench)
    assert len(bench.grants) == 1 + passes + 1


def test_a_late_jobs_room_is_lent_only_to_short_equals_and_only_until_it_is_overdue(new_bench):
    bench = lab(new_bench, "auto", 2)
    blocker, _ = bench.submit(), bench.step(after_s=2000)
    big = bench.submit(gpus=2)
    while len(bench.grants) < passes_allowed(2):
        bench.done(bench.submit(estimate_s=900))
    bench.submit(estimate_s=1100), bench.submit(estimate_s=1, priority=-1)
    assert bench.running() == [blocker]
    bench.done(bench.submit(estimate_s=900))
    bench.submit(estimate_s=1)
    assert bench.running() == [blocker]
    bench.done(blocker)
    assert bench.running() == [big]


@pytest.mark.parametrize("queue", ["auto", "fair"])
@pytest.mark.parametrize("gpus", [1, 4])
def test_a_second_users_job_gets_the_next_gpu_behind_a_sweep_of_500(new_bench, queue, gpus):
    bench = lab(new_bench, queue, gpus)
    if queue == "auto":  # However long it is known to be.
        bench.ran(86400, user="bob")
    bench.sweep(500)
    for _ in range(5):
        end_the_oldest(bench)
    bobs = bench.submit(user="bob")
    end_the_oldest(bench)
    assert bench.grants[-1].job_id == bobs


def test_auto_learns_which_command_is_short_and_remembers_across_a_restart(new_bench):
    bench = lab(new_bench, "auto", 1)
    bench.ran(3600, name="train")
    bench.ran(10, name="eval")
    bench.restart()
    bench.beacon("box")
    blocker, _, short = (bench.submit(name=name) for name in ("train", "train", "eval-2"))
    bench.done(blocker)
    assert bench.running() == [short]


def test_auto_judges_a_job_by_the_age_of_its_running_siblings(new_bench):
    bench = lab(new_bench, "auto", 2)
    bench.submit(name="slow")
    bench.step(after_s=1000)
    quick = bench.submit(name="quick")
    _, next_quick = bench.submit(name="slow"), bench.submit(name="quick")
    bench.step(bench.done_frame(quick, SUCCESS._replace(run_s=50)), after_s=50)
    assert bench.grants[-1].job_id == next_quick


def test_backfill_lets_a_job_pass_only_if_it_cannot_delay_the_head(new_bench):
    bench = lab(new_bench, "backfill", 6)
    first = bench.submit(gpus=3, time_s=100)
    head = bench.submit(gpus=5, time_s=100)
    too_long, unknown = bench.submit(gpus=2, time_s=101), bench.submit(gpus=2)
    short, beside = bench.submit(gpus=2, estimate_s=100), bench.submit(gpus=1)
    assert bench.running() == [first, short, beside]
    bench.done(short)
    assert bench.show(too_long).reason.startswith(f"behind job {head}")
    bench.update(unknown, time_s=50)
    assert unknown in bench.running()


def test_fair_gives_gpu_time_by_weight(new_bench):
    bench = lab(new_bench, "fair", 4, user=(UserSettings("bob", weight=3),))
    bench.sweep(100), bench.sweep(100, user="bob")
    for _ in range(76):
        end_the_oldest(bench, 10)
    assert sum(grant.user == "bob" for grant in bench.grants) == pytest.approx(60, abs=2)


def test_fair_remembers_across_a_restart_and_forgets_with_time(new_bench):
    bench = lab(new_bench, "fair", 1, half_life=1000)

    def goes_first():
        blocker = bench.submit(user="eve")
        ids = {bench.submit(user=user): user for user in ("ann", "bob")}
        bench.done(blocker)
        (first,) = bench.running()
        bench.done(first), bench.done(*bench.running())
        return ids[first]

    bench.ran(5, user="bob"), bench.ran(500)
    bench.restart()
    bench.beacon("box")
    assert goes_first() == "bob"
    bench.step(after_s=10_000), bench.ran(5, user="bob")
    assert goes_first() == "ann"


@every_order
def test_a_job_that_waits_for_the_big_card_leaves_the_small_one_to_others(new_bench, queue):
    bench = lab(new_bench, queue, gpus_of_sizes(80, 12))
    first, _ = (bench.submit(min_gpu_memory_bytes=40 * GIB, priority=1) for _ in range(2))
    anywhere = bench.submit()
    assert bench.running() == [first, anywhere]


@every_order
def test_a_job_waiting_for_cores_holds_up_no_gpu_job(new_bench, queue):
    bench = new_bench(queue=queue)
    bench.beacon("box", (Gpu(index=0),), cpus=4)
    first, _ = bench.submit(gpus=0, cpus=3), bench.submit(gpus=0, cpus=4)
    on_gpu = bench.submit()
    assert bench.running() == [first, on_gpu]


@every_order
def test_gpu_jobs_get_cores_first_unless_another_has_a_higher_priority(new_bench, queue):
    bench = new_bench(queue=queue)
    bench.beacon("box", 4, cpus=8)
    first, second = bench.submit(cpus=4), bench.submit(cpus=4)
    wide, third, fourth = bench.submit(gpus=0, cpus=8), bench.submit(cpus=4), bench.submit(cpus=4)
    bench.done(first)
    assert bench.running() == [second, third]
    bench.update(wide, priority=1)
    bench.done(second)
    assert bench.show(fourth).reason.startswith(f"behind job {wide}, which is waiting for 8 CPUs")
    bench.done(third)
    assert bench.running() == [wide]


@every_order
def test_a_job_that_waits_for_the_small_cards_leaves_the_big_one_to_others(new_bench, queue):
    bench = lab(new_bench, queue, gpus_of_sizes(12, 12, 80))
    first = bench.submit(gpu_model="12")
    bench.submit(gpus=2, gpu_model="12", priority=1)
    anywhere = bench.submit()
    assert (bench.running(), bench.grants[-1].lease.gpus) == ([first, anywhere], (2,))


def test_a_share_within_the_limit_is_accepted_before_any_host_has_been_heard(new_bench):
    bench = lab(new_bench, "auto", gpus_of_sizes(80, 80), max_gpus_per_user=1)
    bench.restart()
    assert bench.submit(gpus=2, gpu_memory_bytes=20 * GIB) == 1
    assert (
        "may hold 1 GPU" in bench.answer(bench.request(gpus=2, gpu_memory_bytes=50 * GIB)).message
    )
