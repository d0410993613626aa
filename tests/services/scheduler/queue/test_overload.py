"""What `auto` does differently once work comes faster than the cluster does it."""

import pytest

from gpubus.services.scheduler.queue.orders.auto import (
    JOBS_WORTH_ROOM,
    LONGEST_WAIT_S,
    SWEEP_JOBS,
    passes_allowed,
)
from gpubus.services.scheduler.queue.orders.overload import FEWEST_JOBS
from support.bench import SUCCESS

USERS = ("ann", "bob", "cho")
LONG_S = 1e6


def lab(new_bench, gpus):
    bench = new_bench(queue="auto", silent_after=1e9, lost_after=1e9)
    bench.beacon("box", gpus)
    return bench


def pile_up(bench, users=USERS):
    """Queue enough long jobs for an overload, though too few for a sweep if three share them."""
    before = max(bench.core.state.jobs)
    requests = [
        bench.request(users[n % len(users)], estimate_s=LONG_S) for n in range(FEWEST_JOBS + 4)
    ]
    bench.step(*requests)
    return [job_id for job_id in bench.core.state.jobs if job_id > before]


def replace_with_a_short_job(bench, after_s=1.0):
    """End the only running job just as a short one comes, and return the job that starts."""
    (running,) = bench.running()
    bench.step(bench.done_frame(running), bench.request("dee", estimate_s=1), after_s=after_s)
    return bench.grants[-1].job_id


def test_piled_up_jobs_become_overdue_in_turn_and_the_short_ones_keep_going(new_bench):
    bench = lab(new_bench, 1)
    bench.submit(user="dee", estimate_s=1)
    long = pile_up(bench)
    passes = passes_allowed(1)
    started = [replace_with_a_short_job(bench) for _ in range(3 * passes + 1)]
    turns = {turn: job_id for turn, job_id in enumerate(started) if job_id in long}
    assert turns == {passes: long[0], 2 * passes: long[1], 3 * passes: long[2]}


def test_beside_one_users_sweep_jobs_need_not_take_turns(new_bench):
    bench = lab(new_bench, 3)
    bench.sweep(passes_allowed(3) + 2 * FEWEST_JOBS, user="dee", estimate_s=1)
    large = {bench.submit(gpus=gpus, estimate_s=LONG_S) for gpus in (2, 3)}
    while not large <= {grant.job_id for grant in bench.grants}:
        bench.done(bench.running()[0])
    assert len(bench.grants) == 3 + passes_allowed(3) + len(large)


def test_after_30_days_only_each_users_oldest_job_is_overdue(new_bench):
    bench = lab(new_bench, 1)
    bench.submit(user="dee", estimate_s=1)
    long = pile_up(bench)
    replace_with_a_short_job(bench)
    bench.step(after_s=LONGEST_WAIT_S)
    started = [replace_with_a_short_job(bench) for _ in range(len(USERS) + 2)]
    assert [job_id for job_id in started if job_id in long] == long[: len(USERS)]


@pytest.mark.parametrize(
    ("users", "large_jobs", "gets_room"),
    [
        (USERS, JOBS_WORTH_ROOM, True),
        (USERS, JOBS_WORTH_ROOM - 1, False),
        (("ann",), JOBS_WORTH_ROOM, False),
    ],
)
def test_room_is_gathered_for_many_short_large_jobs(new_bench, users, large_jobs, gets_room):
    bench = lab(new_bench, 2)
    first, second = bench.submit(), bench.submit()
    long = pile_up(bench, users)
    large = [bench.submit(user="dee", gpus=2, estimate_s=60) for _ in range(large_jobs)]
    bench.done(first)
    assert bench.running() == ([second] if gets_room else [second, long[0]])
    bench.done(second)
    assert (bench.running() == large[:1]) == gets_room


def test_gathered_room_is_lent_to_a_short_job(new_bench):
    bench = lab(new_bench, 2)
    first, second = bench.submit(), bench.submit()
    pile_up(bench)
    bench.sweep(JOBS_WORTH_ROOM, user="dee", gpus=2, estimate_s=1)
    bench.step(after_s=1000)
    bench.done(first)
    short = bench.submit(estimate_s=100)
    assert bench.running() == [second, short]


@pytest.mark.parametrize(("gpus", "goes_next"), [(1, True), (2, False)])
def test_a_user_with_no_gpu_is_still_given_one_but_not_a_whole_host(new_bench, gpus, goes_next):
    bench = lab(new_bench, 2)
    blocker = bench.submit(gpus=2)
    for user in USERS:
        bench.sweep(SWEEP_JOBS, user=user, gpus=2, estimate_s=1)
    newcomer = bench.submit(user="dee", gpus=gpus, estimate_s=LONG_S)
    bench.done(blocker)
    assert (newcomer in bench.running()) == goes_next


def submit_with_gaps(bench, gaps_s):
    """Submit commands that have never run, each followed by its gap, and then one more."""
    jobs = []
    for gap_s in (*gaps_s, 0):
        jobs.append(bench.submit(name=f"try-{bench.now_s}"))
        bench.step(after_s=gap_s)
    return jobs


def test_a_new_command_goes_first_if_its_user_soon_submitted_another(new_bench):
    bench = lab(new_bench, 1)
    bench.ran(1000, name="try-0.0")
    blocker = bench.submit(user="bob")
    _, soon_followed, _ = submit_with_gaps(bench, [7200, 30])
    bench.done(blocker)
    assert bench.running() == [soon_followed]


def test_the_gap_stops_counting_once_a_users_runs_contradict_it(new_bench):
    bench = lab(new_bench, 1)
    bench.ran(1000, name="try-0.0")
    goes_first = []
    for _ in range(8):  # For this user, the job before a long silence is the short one.
        blocker = bench.submit(user="bob")
        short, long, spare = submit_with_gaps(bench, [1800, 30])
        bench.cancel(spare)
        bench.done(blocker)
        goes_first.append("short" if bench.running() == [short] else "long")
        for _ in range(2):
            (job_id,) = bench.running()
            run_s = 10_000 if job_id == long else 10
            bench.step(bench.done_frame(job_id, SUCCESS._replace(run_s=run_s)), after_s=run_s)
    assert (goes_first[0], goes_first[-1]) == ("long", "short")


def test_a_command_that_has_run_is_predicted_by_its_runs_whatever_its_gap(new_bench):
    bench = lab(new_bench, 1)
    bench.ran(10, name="eval")
    bench.ran(20, name="train")
    blocker, short = bench.submit(user="bob"), bench.submit(name="eval")
    bench.step(after_s=86400)
    bench.submit(name="train"), bench.submit(name="train")
    bench.done(blocker)
    assert bench.running() == [short]


def test_a_short_run_at_once_moves_up_its_commands_waiting_job(new_bench):
    bench = lab(new_bench, 3)
    bench.ran(100, name="eval", gpus=2)
    bench.ran(150, name="train", gpus=2)
    quick = bench.submit(name="train", gpus=2)
    bench.step(after_s=100)
    _, train = bench.submit(name="eval", gpus=2), bench.submit(name="train", gpus=2)
    bench.done(quick)
    assert bench.running() == [train]
