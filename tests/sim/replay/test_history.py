"""A live cluster's history is replayed with what its jobs asked for, and with what was learnt."""

import pytest

from gpubus.messages.hosts import Gpu
from gpubus.messages.jobs import Job, Lease
from gpubus.messages.outcomes import Metrics, Outcome
from gpubus.messages.specs import JobSpec
from gpubus.messages.speeds import CommandSpeeds, ModelSpeed, SpeedOn, SpeedPage
from gpubus.model.command_keys import command_keys
from gpubus.model.gpu_speeds import speed_by_name
from gpubus.services.scheduler.core import SchedulerCore
from gpubus.sim.replay.cluster import Cluster, parse_hosts
from gpubus.sim.replay.demands import match_demands
from gpubus.sim.replay.hosts import Behaviour
from gpubus.sim.replay.live_cluster import like_the_live_ones
from gpubus.sim.replay.run import replay
from gpubus.sim.replay.speed_sources import find_speeds
from gpubus.sim.traces.history import history_trace
from support.replays import Replayed
from support.runs import events_of, history_of

GIB = 2**30
V100, K80 = "Tesla V100-SXM2-16GB", "Tesla K80"
LIVE = {"box": (Gpu(index=0, model=V100, memory_bytes=16 * GIB), Gpu(index=1, model=K80))}
TRAIN = JobSpec(argv=(b"train",))
START_AT = 1e9


def ended(job_id, *, submit_s=0, wait_s=0, launch_s=0, run_s=100, asks=None, **fields):
    granted_at = START_AT + submit_s + wait_s
    return Job(
        id=job_id,
        user="ann",
        spec=TRAIN._replace(**asks or {}),
        state="succeeded",
        attempts=1,
        submitted_at=START_AT + submit_s,
        granted_at=granted_at,
        started_at=granted_at + launch_s,
        finished_at=granted_at + launch_s + run_s,
        outcome=Outcome(cause="exited", exit_code=0, run_s=run_s),
        leases=(Lease(host="box", vlan=10, number=job_id, gpus=(0,)),),
    )._replace(**fields)


def learnt():
    """In general a K80 is a fifth as fast as a V100, but for `train` it is half as fast."""
    models = tuple(
        ModelSpeed(model=model, speed=speed, uncertainty=1, starting_speed=speed, source="name")
        for model, speed in ((V100, 1.0), (K80, 0.2))
    )
    speeds = tuple(
        SpeedOn(model=model, speed=speed, uncertainty=1, basis="run_time")
        for model, speed in ((V100, 1.0), (K80, 0.5))
    )
    key = command_keys("ann", TRAIN).command
    command = CommandSpeeds(
        key=key, is_family=False, user="ann", name="", command="train", gpus=1, speeds=speeds
    )
    return SpeedPage(models=models, commands=(command,))


def play(jobs, terms, restart_cost_s=None):
    cluster = Cluster(parse_hosts(terms.split(",")))
    trace, (cluster,), notices = match_demands(history_trace(jobs, LIVE), [cluster])
    speeds, more = find_speeds(trace, [cluster], None, learnt())
    behaviour = Behaviour(speeds=speeds, restart_cost_s=restart_cost_s)
    events = events_of(lambda sink: replay(trace, cluster, sink, behaviour))
    return Replayed(history_of(events), "\n".join(notices + more))


def test_a_job_takes_its_recorded_time_on_its_model_and_the_learnt_time_on_another():
    jobs = [ended(1), ended(2, submit_s=1000, asks={"argv": (b"other",)})]
    assert play(jobs, "1x1:V100").jcts_s() == play(jobs, "1x1").jcts_s() == [100, 100]
    assert play(jobs, "1x1:K80").jcts_s() == [200, 500]


def test_a_model_that_the_cluster_lacks_has_the_speed_of_its_name():
    run = play([ended(1, asks={"argv": (b"other",)})], "1x1:H100")
    assert run.jcts_s() == [pytest.approx(100 / speed_by_name("H100"), abs=0.001)]
    assert "guessed from their names" in run.notices


def test_a_job_that_does_well_on_an_old_model_gains_no_more_for_that_from_a_new_one():
    run = play([ended(1)], "1x1:H100")
    assert run.jcts_s() == [pytest.approx(100 / speed_by_name("H100"), abs=0.001)]


def test_a_history_with_failures_gives_the_real_mean_jct_of_the_same_jobs():
    assert not history_trace([ended(1)], LIVE).notices
    (notice,) = history_trace([ended(1), ended(2, run_s=2, state="failed")], LIVE).notices
    assert "1 job that did not succeed" in notice and "51.0 s" in notice


def test_a_job_that_was_moved_needs_the_work_of_all_its_attempts():
    job = ended(1, run_s=50, attempts=2, earlier_s=100, earlier_s_on=((K80, 100),))
    assert (play([job], "1x1:V100").jcts_s(), play([job], "1x1:K80").jcts_s()) == ([100], [200])


def test_overhead_holds_the_gpu_and_is_the_same_on_any_model():
    metrics = Metrics(steps_per_s=1, first_step_s=11)
    jobs = [ended(1, launch_s=2, metrics=metrics), ended(2, wait_s=102.5)]
    assert play(jobs, "1x1:V100").jcts_s() == [102, 202.5]
    assert play(jobs, "1x1:K80").jcts_s()[0] == 2 + 10 + 2 * 90


@pytest.mark.parametrize("terms", ["1x1:V100:16G", "1x1"])
def test_shares_stay_shares(terms):
    jobs = [ended(n, asks={"gpu_memory_bytes": 6 * GIB}, gpu_count=6 / 16) for n in (1, 2, 3)]
    assert play(jobs, terms).jcts_s() == [100, 100, 200]


def test_demands_for_a_model_a_size_or_a_host_hold():
    jobs = [
        ended(1, asks={"gpu_model": "k8"}),
        ended(2, asks={"min_gpu_memory_bytes": 20 * GIB}),
        ended(3, asks={"host": "host1"}),
    ]
    assert play(jobs, "1x4:V100:16G,1x1:K80:12G,1x1:K80:24G").hosts()[1:] == ["host2", "host1"]
    assert play(jobs, "1x4:V100:16G,1x1:K80:12G").hosts() == ["host1", "host1"]


def test_a_job_waits_for_those_that_it_came_after_even_if_some_are_not_replayed():
    after = {"after": ((1, 2),)}
    jobs = [ended(1, asks={"gpus": 0}), ended(2), ended(3, asks=after)]
    assert play([*jobs, ended(4, submit_s=500, asks=after)], "1x4").jcts_s() == [100, 200, 100]


def test_a_gang_keeps_its_ranks():
    run = play([ended(1, asks={"gang": "ranks", "nodes": 3}), ended(2)], "2x2:V100,1x1:K80")
    assert (run.jobs()[0].gpus, run.jcts_s()) == (3, [100, 100])


def test_a_preempted_job_goes_on_where_it_stopped_after_the_cost_of_a_restart():
    urgent = ended(2, submit_s=30, run_s=10, asks={"priority": 1})
    run = play([ended(1, asks={"preemptible": True}), urgent], "1x1", restart_cost_s=7)
    assert (run.jcts_s(), run.jobs()[0].wait_s) == ([117, 10], 10)


def test_the_scheduler_sees_jobs_as_alike_as_it_did_and_a_pace_only_where_there_was_one(
    monkeypatch,
):
    seen = {}
    step = SchedulerCore.step

    def overheard(core, events, now_s):
        effects = step(core, events, now_s)
        seen.update({each.job.id: each.job for each in effects.persist if hasattr(each, "job")})
        return effects

    monkeypatch.setattr(SchedulerCore, "step", overheard)
    asks = {"argv": (b"train", b"1"), "cwd": b"/lab", "name": "sweep"}
    jobs = [
        ended(7, asks=asks, sweep=7, metrics=Metrics(steps_per_s=3.0)),
        ended(8, submit_s=500, asks=asks, sweep=7),
    ]
    play(jobs, "1x1:V100,1x1:K80")

    keys = command_keys("ann", jobs[0].spec)
    assert [(command_keys(job.user, job.spec), job.sweep) for job in seen.values()] == [
        (keys, 1)
    ] * 2
    assert (seen[1].metrics.steps_per_s, seen[2].metrics) == (3.0, None)


def test_added_gpus_take_the_names_and_sizes_of_their_live_twins():
    added = like_the_live_ones(parse_hosts(["1x1:v100", "1x1", "1x1:V100:32G", "1x1:H100"]), LIVE)
    assert [(gpu.model, gpu.memory_bytes) for (gpu,) in added.values()] == [
        (V100, 16 * GIB),
        (V100, 16 * GIB),
        (V100, 32 * GIB),
        ("H100", None),
    ]
