"""Models, memory and shares hold in a replay."""

from functools import partial

import pytest

from gpubus.model.errors import InputError
from gpubus.sim.replay.cluster import parse_hosts
from support.replays import replayed


@pytest.fixture
def play(tmp_path):
    return partial(replayed, tmp_path)


def test_a_term_gives_its_gpus_a_model_and_a_size():
    hosts = parse_hosts(["1x2:V100", "1x1: RTX 3090 :24G", "1x1:v100", "1x1::8G"])
    assert [[(gpu.model, gpu.memory_bytes) for gpu in gpus] for gpus in hosts.values()] == [
        [("V100", None), ("V100", None)],
        [("RTX 3090", 24 * 2**30)],
        [("V100", None)],
        [(None, 8 * 2**30)],
    ]


@pytest.mark.parametrize(
    ("term", "words"),
    [
        ("V100", "is not HOSTSxGPUS"),
        ("2x4:", "is not HOSTSxGPUS"),
        ("2x4:24G", "a size where the model belongs"),
        ("2x4:V100:16", "a size with its unit"),
        ("2x4:V100:16G:more", "a size with its unit"),
        ("2x4:V\x1b[2J", "does not name a model"),
    ],
)
def test_a_bad_term_is_refused(term, words):
    with pytest.raises(InputError, match=words):
        parse_hosts([term])


def test_a_large_job_waits_for_the_large_gpu_or_is_left_out(play):
    trace = "submit,duration,gpu_memory\n0,10,70G\n0,10,70G\n0,10,90G\n"
    run = play(trace, "1x4::8G,1x1::80G")
    assert (run.hosts(), run.jcts_s()) == (["host1", "host1"], [10, 20])
    assert run.left_out() == {
        "asks for more GPU memory than this cluster can give it on one GPU": 1
    }


def test_a_job_too_large_for_one_host_takes_whole_hosts_of_the_gpus_that_suit_it(play):
    run = play("submit,duration,gpus,gpu_memory\n0,10,4,70G\n0,10,5,70G\n", "1x8::8G,2x2::80G")
    assert [host for host, _ in run.jobs()[0].places] == ["host1", "host2"]
    assert list(run.left_out().values()) == [1]


def test_a_job_runs_only_on_the_models_that_it_asks_for(play):
    trace = "submit,duration,gpu_spec\n0,9,a10\n0,9,T4|A10\n0,9,A10\n0,9,V100M32\n0,9,H100\n"
    run = play(trace, "1x4:A100,1x1:NVIDIA A10,1x1:T4,1x1:V100")
    assert run.hosts() == ["host1", "host2", "host1", "host3"]
    assert run.left_out() == {"asks for a model of GPU that this cluster lacks": 1}


def test_a_cluster_of_no_models_or_sizes_runs_every_job_and_says_so(play):
    run = play("submit,duration,gpu_type,gpu_memory\n0,10,V100,70G\n0,10,T4,8G\n", "1x2")
    assert run.jcts_s() == [10, 10]
    assert "names no model" in run.notices and "taken to have 70 GiB" in run.notices


@pytest.mark.parametrize("cluster", ["1x1", "1x1:V100:16G"])
def test_parts_of_a_gpu_run_together_until_it_is_full(play, cluster):
    run = play("submit,duration,gpus\n0,10,0.5\n0,10,0.3\n0,10,0.2\n0,10,0.1\n0,10,1\n", cluster)
    assert run.jcts_s() == [10, 10, 10, 20, 30]
    assert run.jobs()[0].share == 0.5


def test_a_part_of_the_first_gpu_is_less_of_a_larger_one(play):
    run = play("submit,duration,gpus\n" + "0,10,0.5\n" * 5, "1x1::16G", "1x1::32G")
    assert run.jcts_s() == [10, 10, 10, 10, 20]
    assert "(16 GiB)" in run.notices
