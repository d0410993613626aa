"""Where a replay's true speeds come from, and what its scheduler may know of them."""

from functools import partial

import pytest

from gpubus.messages.frames import Beacon, JobDone, JobRequest
from gpubus.model.errors import InputError
from gpubus.model.gpu_speeds import speed_by_name
from gpubus.services.scheduler.core import SchedulerCore
from support.replays import replayed

TRACE = "submit,duration,gpus,name\n0,120,1,a\n1000,120,1,b\n"
SPEEDS = "name,model,speed\na,V100,1\na,K80,0.25\n*,V100,1\n*,K80,0.5\n"


@pytest.fixture
def play(tmp_path):
    return partial(replayed, tmp_path)


@pytest.mark.parametrize(
    "speeds",
    [
        SPEEDS,
        SPEEDS.replace(",", ";").replace(".", ","),
        SPEEDS.replace(",", "\t").encode("utf-16"),
        "Our speeds\r\n\r\n" + SPEEDS.replace("name,model,speed", "Name, Model ,SPEED") + ",,\n",
        "speed,model,name,note\n0.25,k80,a,measured\n0.5,K80,*,\n",
        SPEEDS.replace("*,K80", "*,NVIDIA Tesla k-80"),
    ],
    ids=["clean", "semicolons", "utf-16", "a title", "other columns", "two spellings"],
)
def test_a_job_takes_its_duration_divided_by_its_speed(play, speeds):
    assert play(TRACE, "1x1:Tesla K80", speeds=speeds).jcts_s() == [480, 240]


def test_a_job_of_several_gpus_goes_at_the_pace_of_the_slowest(play):
    run = play("submit,duration,gpus\n0,120,2\n", "1x1:V100,1x1:K80", speeds=SPEEDS)
    assert run.jcts_s() == [240]


def test_a_duration_counts_from_the_model_that_the_job_ran_on(play):
    trace = "submit,duration,name,ran_on\n0,120,a,k80\n1000,120,a,v100\n"
    assert play(trace, "1x1:V100", speeds=SPEEDS).jcts_s() == [30, 120]


def test_the_one_model_that_a_file_lacks_is_the_one_it_compares_with(play):
    run = play(TRACE, "1x1:H100", "1x1:V100", speeds="name,model,speed\n*,H100,3\n")
    assert run.jcts_s() == [120, 120] and "lacks V100" in run.notices


def test_names_that_match_nothing_and_jobs_with_no_speed_are_pointed_out(play):
    run = play(TRACE, "1x1:K80", speeds="name,model,speed\na,K80,0.5\nB,K80,0.5\n")
    assert run.jcts_s() == [240, 120]
    assert "match no job: B" in run.notices and "1 job, such as 'b' on K80" in run.notices


@pytest.mark.parametrize(
    ("speeds", "cluster", "words"),
    [
        ("", "1x1:K80", "no header"),
        ("name,model,speed\n", "1x1:K80", "no speed under the header"),
        (SPEEDS + "b,K80,0\n", "1x1:K80", "line 6: '0' is not a speed"),
        (SPEEDS + "b,K80,nan\n", "1x1:K80", "line 6: 'nan' is not a speed"),
        (SPEEDS + "b,K80,0,5\n", "1x1:K80", "line 6: .* more fields"),
        (SPEEDS + "b,K80\n", "1x1:K80", "line 6: .* lacks"),
        (SPEEDS + "a,k80,0.3\n", "1x1:K80", "line 6: an earlier row gives 'a' the speed 0.25"),
        (SPEEDS, "1x1:K80,1x1:H100", "no speed on H100"),
        ("name,model,speed\n*,RTX 2080,2\n", "1x1:RTX 2080 Ti", "no speed on RTX 2080 Ti"),
        ("name,model,speed\n*,RTX 6000 Ada,2\n", "1x1:RTX 6000", "no speed on RTX 6000"),
        (SPEEDS, "1x1", "--cluster names no model"),
        ("name,model,speed\nresnet,K80,2\n", "1x1:K80", "Their names are a, b"),
    ],
)
def test_speeds_that_cannot_be_used_are_refused(play, speeds, cluster, words):
    with pytest.raises(InputError, match=words):
        play(TRACE, cluster, speeds=speeds)


def test_with_no_file_models_are_as_fast_as_their_names_say_beside_the_first(play):
    ratio = speed_by_name("H100") / speed_by_name("K80")
    run = play(TRACE, "1x1:K80", "1x1:H100")
    assert run.jcts_s() == pytest.approx([120 / ratio] * 2, abs=0.001)
    assert "duration on K80" in run.notices and f"H100 = {ratio:.3g}" in run.notices
    assert play(TRACE, "1x1:H100").jcts_s() == [120, 120]


def test_a_model_of_an_unknown_name_is_taken_for_equal_and_the_user_is_told(play):
    run = play(TRACE, "1x1:K80", "1x1:Marvel")
    assert run.jcts_s() == [120, 120] and "nothing shows how Marvel" in run.notices


def test_a_model_of_an_unknown_name_does_not_make_the_known_ones_equal(play):
    on_a_k80_s = pytest.approx([120 / speed_by_name("K80")], abs=0.001)
    listed_first = play("submit,duration\n0,120\n", "1x1:Marvel", "1x1:V100", "1x1:K80")
    assert listed_first.jcts_s() == on_a_k80_s
    assert "the speed of V100 is assumed" in listed_first.notices
    ran_on_it = play("submit,duration,ran_on\n0,120,MISC\n", "1x1:V100", "1x1:K80")
    assert ran_on_it.jcts_s() == on_a_k80_s


def test_the_scheduler_learns_that_a_name_is_faster_on_the_model_that_it_thought_slower(play):
    burst = "".join(f"{second},100,1,a\n" for second in (0, 0, 1000, 1000))
    later = "".join(f"{second},100,1,a\n" for second in range(2000, 9000, 1000))
    speeds = "name,model,speed\na,V100,1\na,P100,2\n"
    run = play(f"submit,duration,gpus,name\n{burst}{later}", "1x1:V100,1x1:P100", speeds=speeds)
    assert run.hosts()[-5:] == ["host1"] * 5


def test_the_scheduler_is_told_a_pace_but_no_duration_and_no_total(play, monkeypatch):
    bodies = []
    step = SchedulerCore.step

    def overheard(core, events, now_s):
        bodies.extend(frame.body for frame in events)
        return step(core, events, now_s)

    monkeypatch.setattr(SchedulerCore, "step", overheard)
    play(TRACE, "1x1:V100,1x1:K80", speeds=SPEEDS, queue="auto", preemptible=True)

    specs = [body.spec for body in bodies if isinstance(body, JobRequest)]
    assert [(spec.time_s, spec.estimate_s) for spec in specs] == [(None, None)] * 2
    told = [held.metrics for body in bodies if isinstance(body, Beacon) for held in body.leases]
    assert {(each.total, each.left_s) for each in told} == {(None, None)}
    paces = [body.outcome.metrics.steps_per_s for body in bodies if isinstance(body, JobDone)]
    assert [each.steps_per_s for each in told] == paces and paces[0] != paces[1]


def test_options_that_can_have_no_effect_are_not_passed_over(play):
    with pytest.raises(InputError, match="Add --preemptible"):
        play(TRACE, "1x1", restart_cost=60)
    assert "changes nothing" in play(TRACE, "1x1", preemptible=True).notices
