"""Fetches a running job's notebooks. The tests write in its folder as JupyterLab would."""

import os
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpubus.api.connection.blocking import Session
from gpubus.api.connection.locate import find_cluster
from gpubus.api.observer import Observer
from gpubus.api.outputs.notebooks import NotebookFetcher
from gpubus.services.client import operations
from support.waiting import until


@pytest.fixture
def job(laptop):
    (laptop.work / "old.ipynb").write_text("as submitted")
    job_id = laptop.shell("pwd; sleep 600")
    there = Path(until(lambda: laptop.ok("logs", job_id).stdout).decode().strip())
    with closing(Session(find_cluster(laptop.home, start=False))) as session:
        record = session.run(operations.show(session.core, job_id))
        fetcher = NotebookFetcher(session.core, laptop.home, bytes(laptop.work), Observer())

        def fetch():
            """Return the text of each file that the laptop then has."""
            assert session.run(fetcher.fetch_saved(record))
            files = (each for each in laptop.work.rglob("*") if each.is_file())
            return {
                os.path.relpath(each, laptop.work): each.read_text()
                for each in files
                if each.name != ".gitignore"
            }

        yield SimpleNamespace(id=job_id, here=laptop.work, there=there, fetch=fetch)
    laptop.ok("cancel", job_id)


def test_each_whole_save_comes_and_never_takes_the_place_of_a_local_edit(job):
    kept = {f".gpubus.earlier/before-{job.id}/old.ipynb": "as submitted"}
    (job.there / ".ipynb_checkpoints").mkdir()
    for name in ("old.ipynb", "model.pt", ".ipynb_checkpoints/old-checkpoint.ipynb"):
        (job.there / name).write_text("first")
    assert job.fetch() == {"old.ipynb": "first", **kept}

    (job.there / ".~old.ipynb").write_text("first")
    (job.there / "old.ipynb").write_text("half of the sec")
    assert job.fetch() == {"old.ipynb": "first", **kept}

    (job.there / "old.ipynb").write_text("second")
    (job.there / ".~old.ipynb").unlink()
    assert job.fetch() == {"old.ipynb": "second", **kept}

    (job.here / "old.ipynb").write_text("my own")
    for text in ("the third", "and the fourth"):
        (job.there / "old.ipynb").write_text(text)
        assert job.fetch() == {"old.ipynb": "my own", f"old.ipynb.job{job.id}": text, **kept}


def test_a_renamed_notebook_leaves_no_untitled_one_behind_unless_that_was_edited_here(job):
    for folder in ("step1", "step2"):  # To a fetch, these names look like checkpoints.
        (job.there / folder).mkdir()
    names = ("step1/Untitled.ipynb", "step1/Untitled1.ipynb", "step2/[draft] é.ipynb")
    for name in names:
        (job.there / name).write_text("new")
    assert job.fetch() == {"old.ipynb": "as submitted", **dict.fromkeys(names, "new")}

    (job.there / "step1/Untitled.ipynb").rename(job.there / "named.ipynb")
    (job.here / "step1/Untitled1.ipynb").write_text("my own")
    (job.there / "step1/Untitled1.ipynb").unlink()
    assert job.fetch() == {
        "old.ipynb": "as submitted",
        "named.ipynb": "new",
        "step1/Untitled1.ipynb": "my own",
        "step2/[draft] é.ipynb": "new",
        f".gpubus.earlier/{job.id}/step1/Untitled.ipynb": "new",
    }
