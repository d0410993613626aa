"""A job's metrics and parameters, from its hosts and its request to listings and the journal."""

import pytest

from gpubus.messages import frames
from gpubus.messages.outcomes import Metrics
from support.bench import SUCCESS
from support.files_bench import FilesBench


@pytest.fixture
def lab(tmp_path):
    lab = FilesBench(tmp_path / "journal.db", placement="first-fit", lost_after=60.0)
    lab.add_host("a")
    yield lab
    lab.journal.close()


def loss(value):
    return Metrics(values=(("loss", value),), step=1.0, total=9.0, left_s=8.0)


def report(lab, name, metrics):
    held = lab.hosts[name].held
    held.update({number: each._replace(metrics=metrics) for number, each in held.items()})
    lab.run(1)


def test_a_running_jobs_metrics_are_listed_and_only_its_last_are_journalled(lab):
    job = lab.submit()
    report(lab, "a", loss(2.0))
    assert lab.show(job).metrics == loss(2.0)
    assert [each.metrics for each in lab.journal.recover().unfinished] == [None]
    lab.end(job, SUCCESS._replace(metrics=loss(1.0)))
    lab.restart()
    assert lab.show(job).metrics == loss(1.0)._replace(left_s=None)


def test_a_lost_job_keeps_the_metrics_that_were_last_heard(lab):
    job = lab.submit()
    report(lab, "a", loss(2.0))
    lab.forget("a")
    assert lab.show(job).metrics.values == (("loss", 2.0),)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_a_gangs_metrics_are_those_of_its_lowest_rank_that_has_any(lab, order):
    for name in "bc":
        lab.add_host(name)
    gang = lab.submit(gang="nodes", nodes=3)
    lab.run(2)
    report(lab, "b", loss(1.0))
    report(lab, "c", loss(2.0))
    for rank in order:
        assert lab.show(gang).metrics.values == (("loss", 1.0),)
        lab.end(gang, SUCCESS._replace(metrics=loss(rank) if rank else None), rank=rank)
    assert lab.show(gang).metrics.values == (("loss", 1.0),)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_what_a_rank_reports_wins_over_what_is_read_in_a_lower_ranks_log(lab, order):
    lab.add_host("b")
    gang = lab.submit(gang="nodes", nodes=2)
    lab.run(2)
    by_rank = (Metrics(step=5, total=50, is_from_log=True), loss(1.0))
    report(lab, "a", by_rank[0])
    assert lab.show(gang).metrics == by_rank[0]
    report(lab, "b", by_rank[1])
    for rank in order:
        assert lab.show(gang).metrics.values == (("loss", 1.0),)
        lab.end(gang, SUCCESS._replace(metrics=by_rank[rank]), rank=rank)
    assert lab.show(gang).metrics.values == (("loss", 1.0),)


def test_each_sibling_keeps_its_own_parameters(lab):
    grid = [(("lr", "0.1"),), (("lr", "0.2"),), ()]
    siblings = tuple(
        frames.Sibling(key=f"k{n}", argv=(b"true",), name="", parameters=grid[n]) for n in (1, 2)
    )
    request = lab.request(key="k0", gpus=2, wait_for_host=True, parameters=grid[0])
    assert lab.ask(request._replace(body=request.body._replace(siblings=siblings))).siblings == 2
    lab.restart()
    assert [lab.show(job).spec.parameters for job in (1, 2, 3)] == grid


def test_a_reruns_own_variables_go_over_the_earlier_jobs(lab):
    first = lab.ran_on("a", snapshot=None, env=b"A=1\0B=2")
    request = lab.request(env=b"B=3")
    second = lab.ask(request._replace(body=request.body._replace(env_of=first))).job_id
    assert lab.grant(second).env == b"A=1\0B=3"
