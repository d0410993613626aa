"""Gets a snapshot job's folder ready: its snapshot, its sources and the links to its data sets."""

import asyncio
import threading
from contextlib import suppress

from gpubus.messages.copies import Folder, Source
from gpubus.messages.files import SnapshotId
from gpubus.messages.frames import LeaseGrant
from gpubus.model.errors import GpubusError
from gpubus.services.host.records import LeaseRecord
from gpubus.services.host.workshop.files import disk_work
from gpubus.services.host.workshop.files.checkpoints.copier import note_set_at_start
from gpubus.services.host.workshop.files.downloads import Downloads
from gpubus.services.host.workshop.files.layers import Hopeless, Layer, plan_of
from gpubus.services.host.workshop.files.layout import Layout, Pruned
from gpubus.services.host.workshop.files.workspace import Evicted, Rules, Workspace
from gpubus.services.host.workshop.start_faults import HostFault, kind_of

BUILD_TRIES = 3
_WORDS_FOR_KIND = {
    "input": "the outputs of its input, job {}",
    "earlier": "the files that job {} wrote before",
    "checkpoint": "the checkpoint of job {}",
}


class FolderBuilder:
    def __init__(self, layout: Layout, downloads: Downloads, host: str) -> None:
        self._layout = layout
        self._downloads = downloads
        self._host = host

    async def prepare(self, lease: LeaseRecord, grant: LeaseGrant, root: bytes) -> bytes:
        """Make the folder unless it is there, and return the job's working directory."""
        workspace = self._layout.workspace(lease)
        roots = [root, *(copy.root for source in grant.sources for copy in source.copies)]
        try:
            targets = {
                mount.path: await self._downloads.data_sets.fetch(mount.data, lambda *_: None)
                for mount in grant.spec.data
            }
            async with self._layout.lock_of(workspace):
                with self._downloads.holding(lease.user, roots):
                    await self._make(workspace, grant, SnapshotId(user=lease.user, root=root))
                if lease.resumable:
                    workspace.keep_for_resuming()
                workspace.link_data_sets(targets)
                if lease.checkpoint:
                    await disk_work.in_thread(lambda _: note_set_at_start(self._layout, lease))
                return workspace.working_directory(grant.spec.subfolder)
        except OSError as error:
            raise kind_of(error)(disk_work.in_words(error, self._host)) from None

    async def _make(self, workspace: Workspace, grant: LeaseGrant, snapshot: SnapshotId) -> None:
        sources = grant.sources
        earlier = grant.earlier_folders()
        # A gang that is handed back keeps its attempt's number, and may bring other ranks here.
        is_another_ranks = bool(earlier) and earlier != workspace.earlier_folders()
        exists = workspace.exists()
        if exists and not is_another_ranks:  # Another rank has made it, or an earlier attempt.
            is_whole = grant.folder is None or workspace.resumable.exists()  # As 0.3 marks it.
            if is_whole and not workspace.is_closed():
                return
            # Its last attempt seemed to be the job's last, and so it has lost its unchanged files.
            attempt = grant.folder or grant.attempt
            own = Folder(job_id=grant.job_id, attempt=attempt, host=self._host)
            inputs = (source for source in sources if source.kind == "input")
            sources = (*inputs, Source(kind="earlier", folder=own))
        for _ in range(BUILD_TRIES):
            with suppress(Evicted):
                await self._build(workspace, grant, sources, snapshot, replace=exists)
                return
        raise HostFault("its snapshot does not stay in its host's cache")

    async def _build(
        self,
        workspace: Workspace,
        grant: LeaseGrant,
        sources: tuple[Source, ...],
        snapshot: SnapshotId,
        *,
        replace: bool,
    ) -> None:
        cache = self._downloads.cache_of(snapshot.user)
        tree = await self._downloads.snapshot(snapshot, cache)
        layers = [(source, await self._layer_of(grant.user, source)) for source in sources]

        def build(abandoned: threading.Event) -> None:
            if grant.folder:
                self._layout.forget_nothing_written(grant.user, grant.job_id, grant.folder)
            plan = plan_of(tree, layers, grant.spec)
            rules = Rules.of(grant.spec)
            workspace.build(
                plan, rules, cache, abandoned, earlier=grant.earlier_folders(), replace=replace
            )

        try:
            await disk_work.in_thread(build)
        except Evicted:
            # A power cut may have damaged many chunks, and the next try should replace them all.
            for entries in (tree.entries, *(layer.entries for _, layer in layers)):
                await asyncio.to_thread(cache.drop_damaged, entries)
            raise
        except OSError:
            if replace or not workspace.exists():  # Else an abandoned thread has made it after all.
                raise

    async def _layer_of(self, user: str, source: Source) -> Layer:
        files = _WORDS_FOR_KIND[source.kind].format(source.folder.job_id)
        try:
            if source.copies:
                return await self._downloads.copy(user, source.copies)
            # This host may have a folder of that name too, which another rank of a gang wrote.
            if source.folder.host != self._host:
                raise GpubusError(f"they are on {source.folder.host}, and the Store has no copy")
            return await disk_work.in_thread(lambda _: self._layout.layer_of(user, source.folder))
        except Pruned as error:
            raise Hopeless(f"it needs {files}, but {error}") from None
        except GpubusError as error:
            raise kind_of(error)(f"it cannot get {files}: {error}") from None
