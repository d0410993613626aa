"""Models of GPU, as people spell them in traces and in `--cluster`."""

import pytest

from support.replays import replayed


@pytest.mark.parametrize("either", ["V100|A100", "V100, A100", "v100/a100", "V100 or A100"])
def test_a_job_that_names_several_models_takes_any_of_them(tmp_path, either):
    trace = "submit,duration,gpu_type\n" + f'0,60,"{either}"\n' * 3
    run = replayed(tmp_path, trace, "1x1:V100,1x1:A100,1x1:K80")
    assert set(run.hosts()) == {"host0", "host1"}
    assert f"{either} =" not in run.notices


def test_a_model_that_is_not_available_asks_for_none(tmp_path):
    run = replayed(tmp_path, "submit,duration,gpu_type\n0,60,N/A\n", "1x1:K80")
    assert run.jcts_s() == [60]


def test_two_clusters_that_spell_a_model_in_different_case_have_one_model(tmp_path):
    run = replayed(tmp_path, "submit,duration,gpus\n0,60,1\n", "1x1:K80", "1x2:k80")
    assert run.notices == ""


@pytest.mark.parametrize(
    ("cluster", "jobs_run"),
    [("1x1:V100-SXM2-16GB", 1), ("1x1:a100 80gb", 2), ("1x1:V100-16GB:80G", 2), ("1x1:A10G", 2)],
)
def test_a_size_in_a_models_name_counts_unless_another_is_given(tmp_path, cluster, jobs_run):
    run = replayed(tmp_path, "submit,duration,gpu_memory\n0,60,70G\n0,60,16G\n", cluster)
    assert len(run.jobs()) == jobs_run
