import json
import os
from contextlib import closing

import pytest

from gpubus.cluster.local.journal_repair import find_damage, repair_if_damaged
from gpubus.home.paths import Home
from gpubus.home.salvage_report import untold_lines
from gpubus.model.errors import GpubusError
from gpubus.services.scheduler.journal.sqlite import Journal
from support.head_files import PAGE_BYTES, add_jobs, job_ids, page_with, root_page, zero_page

JOBS = 120


@pytest.fixture
def home(tmp_path):
    """Jobs 1 to 100 have finished, and the rest are queued."""
    home = Home.locate(tmp_path)
    add_jobs(home, 40, argument=b"early" * 60)
    add_jobs(home, 1, argument=b"middle" * 50)
    add_jobs(home, 59, argument=b"later" * 60)
    add_jobs(home, 19, finished=False, argument=b"queued" * 50)
    add_jobs(home, 1, finished=False, env=b"ITS_OWN=1", argument=b"last" * 70)
    return home


def salvaged(home):
    """Return the ids that were lost, and what the user is told."""
    damaged = home.journal.read_bytes()
    assert "is damaged" in find_damage(home)
    repair_if_damaged(home)
    assert find_damage(home) is None
    assert next(home.set_aside.glob("*/scheduler/journal.db")).read_bytes() == damaged
    told = "\n".join(untold_lines(home))
    assert untold_lines(home) == ()
    return sorted(set(range(1, JOBS + 1)) - set(job_ids(home))), told


def last_job_id(home):
    with closing(Journal(home.journal)) as journal:
        return journal.recover().last_job_id


def test_a_sound_journal_is_left_alone(home):
    assert find_damage(home) is None
    repair_if_damaged(home)
    assert not home.set_aside.exists()


def test_a_zeroed_page_of_finished_jobs_costs_only_those(home):
    page = page_with(home.journal, b"middle" * 50)
    start = (page - 1) * PAGE_BYTES
    rows = int.from_bytes(home.journal.read_bytes()[start + 3 : start + 5])
    zero_page(home.journal, page)
    lost, told = salvaged(home)
    assert 41 in lost and len(lost) == rows
    assert f"{rows} finished jobs: {lost[0]}-{lost[-1]}." in told
    assert not home.rollback_notice.exists()


def test_a_start_finds_a_zeroed_page_by_itself(home):
    zero_page(home.journal, page_with(home.journal, b"middle" * 50))
    repair_if_damaged(home)
    assert 41 not in job_ids(home) and JOBS in job_ids(home)


def test_losing_unfinished_jobs_is_a_rollback_and_no_id_is_used_again(home):
    zero_page(home.journal, page_with(home.journal, b"last" * 70))
    lost, told = salvaged(home)
    assert JOBS in lost and "unfinished job" in told and last_job_id(home) == JOBS
    assert json.loads(home.rollback_notice.read_text())["cause"] == "salvage"


@pytest.mark.parametrize(
    ("name", "is_rollback"),
    [("jobs", False), ("jobs_by_end", False), ("sqlite_sequence", True), ("hosts", True)],
)
def test_a_lost_index_or_root_costs_nothing_but_a_lost_counter_is_a_rollback(
    home, name, is_rollback
):
    zero_page(home.journal, root_page(home.journal, name))
    lost, told = salvaged(home)
    assert lost == [] and last_job_id(home) == JOBS
    assert home.rollback_notice.exists() == is_rollback
    assert ("Nothing was lost" in told) != is_rollback


def test_a_queued_job_never_runs_with_damaged_variables(home):
    home.journal.write_bytes(home.journal.read_bytes().replace(b"ITS_OWN=1", b"ITS_OWN=2"))
    lost, told = salvaged(home)
    assert lost == [JOBS] and f"1 unfinished job: {JOBS}." in told


def test_a_file_that_was_cut_short_keeps_its_early_jobs(home):
    os.truncate(home.journal, page_with(home.journal, b"middle" * 50) * PAGE_BYTES)
    lost, _ = salvaged(home)
    assert lost[0] > 41 and JOBS in lost and home.rollback_notice.exists()


def test_a_journal_with_no_list_of_tables_is_refused_and_left(home):
    data = home.journal.read_bytes()
    data = data[:100] + bytes(PAGE_BYTES - 100) + data[PAGE_BYTES:]
    home.journal.write_bytes(data)
    with pytest.raises(GpubusError, match=r"(?s)too damaged.*gpubus restore"):
        repair_if_damaged(home)
    assert home.journal.read_bytes() == data
