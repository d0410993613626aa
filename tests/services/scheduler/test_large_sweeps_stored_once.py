"""What a sweep's jobs have in common is stored once, on disk and in memory."""

import random
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpubus.messages import files
from gpubus.messages.frames import JobRequest
from gpubus.messages.jobs import Selection
from gpubus.messages.specs import JobSpec
from gpubus.runtime.database import Damaged
from gpubus.services.scheduler.journal.deltas import joined, pieces_of
from gpubus.services.scheduler.journal.salvage import check_journal, salvage_journal
from gpubus.services.scheduler.journal.sqlite import Journal
from support.bench import from_user

JOBS = 12
TEXT = random.Random(0).randbytes(50_000).hex().encode()


def copy_of(text):
    """Return other bytes that are equal, as each request has when it comes over the bus."""
    return bytes(bytearray(text))


def with_an_argument(index):
    return {"argv": (b"run", copy_of(TEXT), b"%d" % index)}


def submit_sweep(bench, fields_of, env=b""):
    specs = [JobSpec(**{"argv": (b"true",)} | fields_of(index)) for index in range(JOBS)]
    bench.beacon("box", 1)
    requests = [JobRequest(key=f"k{n}", spec=s, sweep="k0", env=env) for n, s in enumerate(specs)]
    bench.step(*map(from_user, requests))
    return specs


def stored_bytes(path):
    with closing(sqlite3.connect(path)) as db:
        return len(db.serialize())


@pytest.mark.parametrize(
    "fields_of",
    [
        with_an_argument,
        lambda n: {"argv": (b"sh", b"%d" % n**3 + TEXT[:60_000] + b"%d" % n + TEXT[60_000:])},
        lambda n: {"argv": (b"run", b"%d" % n, *(b"file-%d" % i for i in range(5000)))},
        lambda n: {"argv": (b"x" * 50_000 + b"%d" % n**3 + b"x" * 50_000,)},
        lambda n: {"setup": TEXT[:60_000] + b"%d" % n},
        lambda n: {"env_names": tuple(b"NAME_%d" % i for i in range(5000))},
    ],
    ids=["argument", "script with an index", "many arguments", "one letter", "setup", "names"],
)
def test_the_journal_grows_by_little_more_than_one_job(bench, tmp_path, fields_of):
    empty_bytes = stored_bytes(tmp_path / "journal.db")
    specs = submit_sweep(bench, fields_of, env=b"BIG=" + TEXT)
    bench.done(1)
    bench.update(*range(2, JOBS + 1), held=True)
    bench.restart()

    assert stored_bytes(tmp_path / "journal.db") - empty_bytes < 3 * len(TEXT)
    (ended,) = bench.journal.finished(Selection(sweep=1), 0)
    assert [job.spec for job in (ended, *bench.core.state.jobs.values())] == specs


def test_memory_has_one_copy_before_a_restart_and_after_it(bench):
    submit_sweep(bench, lambda n: with_an_argument(n) | {"setup": copy_of(TEXT[:9000])})
    for _ in range(2):
        specs = [job.spec for job in bench.core.state.jobs.values()]
        assert len({(id(spec.argv[1]), id(spec.setup)) for spec in specs}) == 1
        bench.restart()


def test_a_sweeps_text_is_erased_with_its_last_job(bench, tmp_path):
    submit_sweep(bench, with_an_argument)
    prune = from_user(files.Prune(user="ann", older_than_s=0, history=True))
    bench.done(1)
    assert bench.answer(prune).jobs == 1 and bench.show(JOBS).spec.argv[1] == TEXT
    bench.restart()
    for job_id in range(3, JOBS + 1):
        bench.cancel(job_id)
    bench.done(2)
    bench.answer(prune)
    assert not any(TEXT[:100] in path.read_bytes() for path in tmp_path.glob("journal.db*"))


def test_salvage_keeps_such_jobs_and_names_them_as_lost_if_their_model_is_damaged(bench, tmp_path):
    specs = submit_sweep(bench, with_an_argument)
    small = bench.submit()
    bench.journal.close()
    path = tmp_path / "journal.db"
    check_journal(path)
    assert salvage_journal(path, tmp_path / "whole.db").kept_jobs == small
    with closing(Journal(tmp_path / "whole.db")) as whole:
        assert [job.spec for job in whole.recover().unfinished][:JOBS] == specs

    path.write_bytes(path.read_bytes().replace(TEXT[50_000:50_020], b"?" * 20))
    with pytest.raises(Damaged):
        check_journal(path)
    salvaged = salvage_journal(path, tmp_path / "less.db")
    assert (salvaged.kept_jobs, salvaged.lost_unfinished) == (1, list(range(1, small)))


_PARTS = st.sampled_from([b"a" * 30, TEXT[:40], TEXT[40:99], b"1", b"22"])
_TEXTS = st.lists(_PARTS).map(b"".join)


@settings(max_examples=30)
@given(_TEXTS, _TEXTS)
def test_any_text_comes_back_from_its_pieces(data, model):
    assert joined(pieces_of(data, model), model) == data
