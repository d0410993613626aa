"""A real workshop with real keepers, whose Store and scheduler are a few dictionaries."""

import asyncio
import os
import signal
from itertools import count
from pathlib import Path

from gpubus.messages import files, trees
from gpubus.messages.copies import (
    CommitCheckpoint,
    CopyFolder,
    DropOlderCheckpoint,
    Folder,
    FolderCopied,
    Source,
)
from gpubus.messages.files import Entry, Tree
from gpubus.messages.frames import Ack, Frame, LeaseGrant, Refused
from gpubus.messages.jobs import Lease
from gpubus.messages.levels import LEVEL
from gpubus.messages.members import SCHEDULER, STORE
from gpubus.messages.specs import JobSpec
from gpubus.model.effects import Send
from gpubus.services.host import records
from gpubus.services.host.keeper.folder import uptime_s
from gpubus.services.host.records import JobExited, JobProgressed, LeaseRecord
from gpubus.services.host.workshop.facts import HostFacts
from gpubus.services.host.workshop.files.layout import Layout
from gpubus.services.host.workshop.processes.keepers import KeeperPool
from gpubus.services.host.workshop.workshop import HostLink, Workshop
from support.waiting import eventually

FACTS = HostFacts(
    name="box",
    ledger="ledger",
    machine="machine",
    gpus=(),
    log_limit_bytes=2**20,
    work_share=0.1,
    gang_ports=(1, 1),
    cache_limit_bytes=0,
    keep_fetched_s=None,
    keep_logs_s=None,
)
HOLD = "while :; do sleep 0.02; done"


class Children:
    """A ChildProcesses that leaves the test process's other children alone."""

    def __init__(self):
        self.children = []

    def add_workshop_folder(self, folder):
        pass

    def add(self, child):
        self.children.append(child)

    def reap(self):
        for child in self.children:
            child.poll()


class WorkshopBench:
    def __init__(self, folder, facts=FACTS):
        self.folder = folder
        self.facts = facts
        self.pool = KeeperPool(folder, Children())
        self.chunks = {}  # The Store's.
        self.quota_bytes = 2**30
        self.schedulers_level = LEVEL
        self.bytes_put = 0
        self.held_uploads = None  # While this is a list, the Store answers only downloads.
        self.commits = []
        self.events = []
        self.answers = []
        self._numbers = count(1)
        self._open()

    def _open(self):
        self.workshop = Workshop(self.facts, self.pool, HostLink(self.events.append, self._on_send))

    async def restart(self):
        running = list(self.workshop.running.values())
        self.workshop.close()
        await asyncio.sleep(0)
        self._open()
        for lease in running:
            self.workshop.act(records.AdoptJob(lease=lease, rebooted=False))

    async def close(self):
        for lease in list(self.workshop.running.values()):
            await self.stop(lease)
        self.workshop.close()
        await self.pool.close()

    def snapshot(self, contents):
        """Put a snapshot in the Store. A value is a file's bytes, a link's text, or None."""
        entries = []
        for name, content in contents.items():
            path = name.encode()
            if content is None:
                entries.append(Entry(path=path, kind="folder", mode=0o755))
            elif isinstance(content, str):
                entries.append(Entry(path=path, kind="link", content=content.encode()))
            else:
                digest = self._put(content)
                entries.append(Entry(path=path, kind="file", size=len(content), content=digest))
        return [self._put(chunk) for chunk in trees.as_chunks(Tree(entries=tuple(entries)))][-1]

    def start(
        self,
        job_id,
        line,
        snapshot=None,
        *,
        attempt=1,
        folder=None,
        sources=(),
        term_s=None,
        **spec,
    ):
        if not isinstance(snapshot, bytes):
            snapshot = self.snapshot(snapshot or {})
        grant = LeaseGrant(
            job_id=job_id,
            user="ann",
            lease=Lease(host="box", vlan=10, number=next(self._numbers), gpus=()),
            spec=JobSpec(
                argv=(b"/bin/sh", b"-c", line.encode()), snapshot=snapshot, origin="machine", **spec
            ),
            env=b"PATH=" + os.environb[b"PATH"],
            attempt=attempt,
            folder=folder,
            term_s=term_s,
            sources=tuple(sources),
            full_level=self.schedulers_level,
        )
        return self.start_grant(grant)

    def start_grant(self, grant):
        lease = LeaseRecord.of(grant, "boot", "")
        self.workshop.act(records.StartJob(lease=lease, grant=grant))
        return lease

    async def run(self, *arguments, **options):
        return await self.ending(self.start(*arguments, **options))

    async def ending(self, lease):
        (exited,) = await eventually(lambda: self._events_of(JobExited, lease))
        return exited.outcome

    async def stop(self, lease):
        self.workshop.act(records.StopJob(lease=lease))
        return await self.ending(lease)

    def release_uploads(self):
        held, self.held_uploads = self.held_uploads, None
        for send in held:
            self._on_send(send)

    def renew(self, lease, for_s):
        self.workshop.act(records.RenewTerm(lease=lease, until_s=uptime_s() + for_s))
        self.workshop.act(records.UpdateGate(lease=lease, port=0, go=True))

    def fence(self, lease):
        """Tell the lease's keeper to quit, which it reports as a fence if the lease has a term."""
        claim = Layout(self.folder).folder(lease).read_claim()
        os.kill(claim["pid"], signal.SIGTERM)

    def progress(self, lease):
        return [JobProgressed(number=lease.number), *self._events_of(JobProgressed, lease)][-1]

    def stderr(self, lease):
        return self.log(lease, "stderr")

    def log(self, lease, stream="stdout"):
        path = self.folder / f"jobs/{lease.user}/{lease.job_id}.{lease.number}/{stream}.0"
        return path.read_text() if path.exists() else ""

    def top(self, job_id, attempt=1):
        return Path(self.folder, f"work/ann/{job_id}.{attempt}/files")

    def contents(self, job_id, attempt=1):
        top = self.top(job_id, attempt)
        paths = (path for path in top.rglob("*") if path.is_file() and not path.is_symlink())
        return {str(path.relative_to(top)): path.read_text() for path in paths}

    async def ask(self, request, is_final=lambda answer: True):
        self.answers.clear()
        self._deliver("ann/1", "user", request, next(self._numbers))
        return (await eventually(lambda: list(filter(is_final, self.answers))))[0]

    async def outputs(self, job_id, attempt=1):
        listing = await self.ask(files.ListOutputs(job_id=job_id, user="ann", attempt=attempt))
        return [each.entry.path.decode() for each in listing.outputs]

    async def copy_folder(self, job_id, *, only_outputs=False) -> FolderCopied:
        folder = Folder(job_id=job_id, attempt=1, host="box", only_outputs=only_outputs)
        request = CopyFolder(user="ann", folder=folder, last_attempt=next(self._numbers))
        return await self.ask(request, lambda answer: answer.copy or answer.error)

    async def source(self, kind, job_id, *, by_copy=False, into=b""):
        folder = Folder(job_id=job_id, attempt=1, host="box", only_outputs=kind == "input")
        copies = ()
        if by_copy:
            copies = ((await self.copy_folder(job_id, only_outputs=folder.only_outputs)).copy,)
        return Source(kind=kind, folder=folder, copies=copies, into=into)

    def files_in(self, copy):
        parts = trees.parts_of(self.chunks[copy.root])
        tree = trees.read_tree(b"".join(self.chunks[part] for part in parts))
        return {
            entry.path.removeprefix(b"files/").decode(): b"".join(
                self.chunks[digest] for digest in trees.split(entry.content)
            ).decode()
            for entry in tree.entries
            if entry.kind == "file" and entry.path.startswith(b"files/")
        }

    def _events_of(self, kind, lease):
        return [each for each in self.events if type(each) is kind and each.number == lease.number]

    def _put(self, chunk):
        self.chunks[trees.digest(chunk)] = chunk
        return trees.digest(chunk)

    def _deliver(self, src, role, body, ref):
        frame = Frame(src=src, role=role, dst="box", body=body, path=(10,), ref=ref)
        self.workshop.act(records.ServeFrame(frame))

    def _on_send(self, send: Send):
        if isinstance(send.body, CommitCheckpoint):
            self.commits.append(send.body)
            self._deliver(SCHEDULER, "scheduler", Ack(), send.ref)
        elif isinstance(send.body, DropOlderCheckpoint):
            self.answers.append(send.body)
            self._deliver(SCHEDULER, "scheduler", Ack(), send.ref)
        elif send.dst != STORE:
            self.answers.append(send.body)
        elif isinstance(send.body, files.GetChunks) or self.held_uploads is None:
            self._deliver(STORE, "store", self._stores_answer(send.body), send.ref)
        else:
            self.held_uploads.append(send)

    def _stores_answer(self, request):
        match request:
            case files.GetChunks(digests=digests):
                wanted = trees.split(digests)
                if not all(digest in self.chunks for digest in wanted):
                    return Refused(message="the Store no longer has it.")
                return files.Chunks(chunks=tuple(self.chunks[digest] for digest in wanted))
            case files.FindMissing(digests=digests):
                missing = (each for each in trees.split(digests) if each not in self.chunks)
                return files.Missing(digests=b"".join(missing))
            case files.Seal(root=root):
                return files.Missing(digests=b"" if root in self.chunks else root)
            case files.AskRoom():
                return files.Room(snapshot_bytes=0, quota_bytes=self.quota_bytes, used_bytes=0)
            case files.PutChunks(chunks=chunks):
                for chunk in chunks:
                    self._put(chunk)
                    self.bytes_put += len(chunk)
                return Ack()
            case files.PutLog(offset=offset, data=data):
                return files.LogKept(offset=offset + len(data))
        raise AssertionError(f"the Store was sent {request}")
