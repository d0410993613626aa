"""Brings back a job's notebooks as they are saved, by the rules of any other fetch."""

import glob
import os
from contextlib import closing

from gpubus.api.observer import Observer
from gpubus.api.outputs import fetch, listing
from gpubus.bus.calls import Caller, Operation
from gpubus.home.paths import Home
from gpubus.messages.files import Output
from gpubus.messages.jobs import Job
from gpubus.model.errors import GpubusError, Unreachable

PATTERN = "*.ipynb"
# While Jupyter rewrites a notebook, it keeps the old one beside it, with this before the name.
_BACKUP_PREFIX = b".~"


class NotebookFetcher:
    """Keeps the notebooks in `folder` up to date with those of one snapshot job."""

    def __init__(self, caller: Caller, home: Home, folder: bytes, observer: Observer) -> None:
        self._caller = caller
        self._home = home
        self._folder = folder
        self._observer = observer
        self._fetched: dict[bytes, Output] = {}  # By path from the snapshot's top.

    def fetch_saved(self, job: Job) -> Operation[bool]:
        """Bring what has been saved since the last call. Return False if some of it failed."""
        wanted = listing.WantedOutputs(job, job.attempts, only=[PATTERN])
        listed = yield from listing.list_outputs(self._caller, wanted)
        outputs = {each.path: each.output for each in listed.remotes}
        self._withdraw(wanted, self._fetched.keys() - outputs.keys())
        has_failed = False
        for path, output in outputs.items():
            if _is_whole_notebook(path, outputs) and output != self._fetched.get(path):
                try:
                    yield from self._fetch(wanted, output)
                except (Unreachable, listing.HostIsAway):
                    raise
                except (GpubusError, OSError) as error:
                    self._observer.notice(str(error))
                    has_failed = True
        return not has_failed

    def _fetch(self, wanted: listing.WantedOutputs, output: Output) -> Operation[None]:
        """Fetch one notebook. Several might be taken for a series of unfinished checkpoints."""
        path = output.entry.path
        wanted = wanted._replace(only=[glob.escape(os.fsdecode(path))])
        done = yield from fetch.fetch(
            self._caller, self._home, wanted, self._folder, self._observer, over_other_jobs=True
        )
        if done.is_complete:
            self._fetched[path] = output
        for written in done.written:
            self._observer.notice(f"fetched {os.fsdecode(written)}.")

    def _withdraw(self, wanted: listing.WantedOutputs, paths: set[bytes]) -> None:
        """Put away the copies of new notebooks that the job has since renamed or deleted.

        Every new notebook starts as Untitled.ipynb, and those would pile up here.
        """
        new_paths = [path for path in paths if self._fetched.pop(path).was is None]
        if new_paths:
            top = fetch.top_for(wanted.job.spec, self._folder)
            with closing(fetch.writer_for(self._home, wanted, top)) as writer:
                for path in new_paths:
                    writer.withdraw(path)


def _is_whole_notebook(path: bytes, outputs: dict[bytes, Output]) -> bool:
    folder, name = os.path.split(path)
    is_being_saved = os.path.join(folder, _BACKUP_PREFIX + name) in outputs
    is_notebook = name.endswith(b".ipynb") and not name.startswith(_BACKUP_PREFIX)
    return is_notebook and outputs[path].entry.kind == "file" and not is_being_saved
