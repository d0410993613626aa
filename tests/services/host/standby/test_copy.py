"""A standby's copy, pulled from a real Store's server over a wire that the test holds."""

import asyncio
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from gpubus.bus.calls import Caller
from gpubus.home.files import write_record
from gpubus.home.keys import ensure_key
from gpubus.home.machine import now_s
from gpubus.home.network import Network, keep_roster
from gpubus.home.paths import Home
from gpubus.home.standby import StandbyFolder
from gpubus.messages.codec import decode, encode
from gpubus.messages.data import NamedSet
from gpubus.messages.files import SnapshotId
from gpubus.messages.frames import Frame
from gpubus.messages.members import STORE, Member, Roster, Standby
from gpubus.messages.records import pack
from gpubus.messages.specs import DataSet
from gpubus.messages.standby import AskCopy, AskSegment, ReadPack
from gpubus.model.effects import Effects
from gpubus.model.errors import GpubusError
from gpubus.runtime.database import FOR_BLOBS, open_database, reading
from gpubus.runtime.driver import Driver
from gpubus.runtime.head_copy.layout import check_copy, packs_folder
from gpubus.runtime.head_copy.make import copy_live_database
from gpubus.services.host.standby import copy_on_disk
from gpubus.services.host.standby.copy_on_disk import NO_STORE, CopyOnDisk, NoRoom
from gpubus.services.host.standby.databases import JournalAge, age_of_journal
from gpubus.services.host.standby.puller import Puller
from gpubus.services.scheduler.journal.recovery_records import Mark
from gpubus.services.scheduler.journal.sqlite import Journal
from gpubus.services.store import changes, head_offers
from gpubus.services.store.missing_packs import forget_missing_packs
from gpubus.services.store.packs import Packs
from gpubus.services.store.shelf import MIGRATIONS, SqliteShelf
from gpubus.services.store.standby_server import StandbyServer

MIB = 2**20
JOURNAL = ("CREATE TABLE jobs (data BLOB); CREATE TABLE facts (name TEXT PRIMARY KEY, record)",)


class Cut(Exception):
    """The standby dies here."""


class IdleCore:
    def step(self, events, now_s):
        return Effects()


class Pair:
    """A head's home with its Store's server, and a standby's puller."""

    def __init__(self, path):
        self.head = Home(path / "head", path / "head")
        self.folder = StandbyFolder(path / "standby")
        self.copy = Home(self.folder.copy, self.folder.copy)
        key = ensure_key(self.head.node_key("scheduler")).public
        members = (Member(name="scheduler", role="scheduler", vlans=(10,), key=key),)
        write_record(self.head.network, Network(user="ann", buses=(), members=members))
        ensure_key(self.head.user_key)
        self.head.settings.write_text("")
        keep_roster(self.head, "bus10", Roster(version=1, standby=Standby(host="box")))
        self.journal = open_database(self.head.journal, JOURNAL)
        self.commit(commits=1)
        self.shelf_db = open_database(self.head.shelf, MIGRATIONS, FOR_BLOBS)
        self.shelf = SqliteShelf(self.shelf_db, lambda: 2**40, Packs(packs_folder(self.head)))
        self.name = "box"
        self.requests = []
        self.answered_bytes = 0
        self.before_answer = lambda request: None
        self._server = StandbyServer(IdleCore(), self.head, 10, self._wake)
        self._caller = Caller(60)
        self._driver = Driver(self._wake)
        self.puller = None
        self.restart_standby()

    def restart_standby(self):
        if self.puller:
            self.puller.close()
        self.puller = Puller(CopyOnDisk(self.folder), self._caller, self._driver, lambda: None)

    def close(self):
        self.puller.close()
        self._server.close()
        self.journal.close()
        self.shelf_db.close()

    def _wake(self):
        asyncio.get_running_loop().call_soon(self._step)

    def _step(self):
        requests = self._frames(self._caller.step([], now_s()), self.name, "host")
        self.requests += [frame.body for frame in requests]
        try:
            for frame in requests:
                self.before_answer(frame.body)
        except Cut as cut:
            self._driver.fail_all(cut)
            return
        answers = self._frames(self._server.step(requests, now_s()), STORE, "store")
        self.answered_bytes += sum(len(encode(frame)) for frame in answers)
        if answers:
            self._caller.step(answers, now_s())
        self._driver.after_step()

    def _frames(self, effects, src, role):
        return [
            decode(encode(Frame(src=src, role=role, dst=s.dst, body=s.body, path=(10,), ref=s.ref)))
            for s in effects.send
        ]

    def commit(self, *jobs, **mark):
        with self.journal:
            self.journal.executemany("INSERT INTO jobs VALUES (?)", zip(jobs))
            if mark:
                self.journal.execute("REPLACE INTO facts VALUES ('mark', ?)", (pack(mark),))

    def put(self, name, size_bytes=300_000, *, is_data=False):
        """Store a snapshot or a data set that has one chunk, in a pack of its own."""
        root = name.encode()
        batch = [changes.ChunkAdded("ann", root, os.urandom(size_bytes), 0.0)]
        snapshot = SnapshotId(user="ann", root=root)
        if is_data:
            data = DataSet(owner="ann", name=name, version=1, root=root, files=1, size_bytes=1)
            batch += [
                changes.ChunksChecked(snapshot, [root], 0.0, is_data=True),
                changes.DataNamed(NamedSet(data=data, pushed_at=0.0, is_shared=False)),
            ]
        else:
            batch.append(changes.Sealed(snapshot, [root], 0.0))
        self.shelf.commit(batch)

    async def refresh(self):
        self.requests.clear()
        self.answered_bytes = 0
        await self.puller.refresh_journal()
        await self.puller.refresh_store()
        return check_copy(self.folder.copy)


def jobs_in(folder):
    with reading(Home(folder, folder).journal) as db:
        return [data for (data,) in db.execute("SELECT data FROM jobs")]


@pytest.fixture
async def pair(tmp_path, monkeypatch):
    monkeypatch.setattr("gpubus.services.host.standby.puller.STORE_REST", 0)
    monkeypatch.setattr(copy_on_disk, "MARGIN_FOR_STORE", (1.0, 2 * MIB))
    monkeypatch.setattr(copy_on_disk, "MARGIN_FOR_JOURNAL", (1.0, MIB // 4))
    with closing(Pair(tmp_path)) as pair:
        yield pair


@pytest.fixture
def shrink_disk(pair, monkeypatch):
    """Give the standby a disk of that many bytes, of which it alone uses any."""
    real = shutil.disk_usage

    def shrink(total):
        def usage(path):
            if path != pair.folder.path:
                return real(path)
            used = sum(each.stat().st_size for each in path.rglob("*") if each.is_file())
            return real(path)._replace(total=total, used=used, free=total - used)

        monkeypatch.setattr(shutil, "disk_usage", usage)

    return shrink


async def test_the_copy_is_whole_and_private(pair):
    pair.commit(b"job")
    pair.put("code")
    info = await pair.refresh()
    assert (info.has_store, info.lacks) == (True, ())
    assert jobs_in(pair.folder.copy) == [b"job"]
    assert pair.copy.user_key.read_bytes() == pair.head.user_key.read_bytes()
    (heads,) = packs_folder(pair.head).iterdir()
    assert (packs_folder(pair.copy) / heads.name).read_bytes() == heads.read_bytes()
    everything = [pair.folder.path, *pair.folder.path.rglob("*")]
    assert [p for p in everything if p.stat().st_mode & 0o077 and p.name != "copy.lock"] == []


async def test_only_the_pages_that_changed_are_sent(pair):
    jobs = [os.urandom(1000) for _ in range(2000)]
    pair.commit(*jobs)
    pair.put("code")
    await pair.refresh()
    for job in (b"one", b"two", b"three"):  # By the third, both of the files have been used again.
        jobs.append(job)
        pair.commit(job)
        await pair.refresh()
        assert pair.answered_bytes < 20_000
        assert jobs_in(pair.folder.copy) == jobs


async def test_a_journal_that_has_shrunk_is_copied_exactly(pair):
    pair.commit(os.urandom(600_000))
    await pair.refresh()
    pair.journal.executescript("DELETE FROM jobs; VACUUM")
    await pair.refresh()
    assert jobs_in(pair.folder.copy) == []
    assert pair.copy.journal.stat().st_size < 100_000


async def test_an_idle_head_copies_and_sends_nothing_and_the_copy_stays_fresh(pair, monkeypatch):
    monkeypatch.setattr(head_offers, "SETTLE_S", 0.0)
    first = await pair.refresh()
    await pair.refresh()  # The first reader of a database may touch its files.
    monkeypatch.setattr(head_offers, "copy_database", None)
    assert (await pair.refresh()).made_at > first.made_at
    assert pair.requests == [AskCopy(part="journal"), AskCopy(part="store")]


async def test_a_transfer_that_is_cut_leaves_the_old_copy_and_goes_on_where_it_was(
    pair, monkeypatch
):
    await pair.refresh()
    job = os.urandom(2 * MIB)
    pair.commit(job)

    def cut(request):
        if isinstance(request, AskSegment) and request.segment == 5 and not request.most_pages:
            raise Cut

    pair.before_answer = cut
    monkeypatch.setattr("gpubus.services.host.standby.puller._batch_size", lambda window: 4)
    with pytest.raises(Cut):
        await pair.refresh()
    check_copy(pair.folder.copy)
    assert jobs_in(pair.folder.copy) == []
    pair.before_answer = lambda request: None
    pair.restart_standby()
    await pair.refresh()
    assert jobs_in(pair.folder.copy) == [job]
    assert pair.answered_bytes < 1.5 * MIB


async def test_an_idle_head_that_gave_its_passing_copy_back_makes_another_when_it_is_needed(
    pair, monkeypatch
):
    monkeypatch.setattr(head_offers, "SETTLE_S", 0.0)
    offers = head_offers.HeadOffer(pair.head, "journal")
    offers.offer(ref=1, now_s=0.0)
    offer = offers.offer(ref=2, now_s=1.0)
    assert offers.offer(ref=2, now_s=2.0) is offer
    offers.release_if_unread(now_s=1000.0)
    request = AskSegment(file=offer.files[-1], segment=0)
    with pytest.raises(GpubusError, match="no longer has the copy"):
        offers.segment(request, now_s=1000.0)
    assert offers.offer(ref=3, now_s=1001.0).files == offer.files
    assert offers.segment(request, now_s=1001.0).pages
    offers.release()


def test_a_host_that_is_no_standby_loads_only_the_hook():
    code = "import sys, gpubus.services.host.service; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in modules if ".standby." in name] == [
        "gpubus.services.host.standby.hook"
    ]


async def test_a_host_that_the_roster_does_not_name_gets_nothing(pair):
    pair.name = "other"
    with pytest.raises(GpubusError, match="does not know other as its standby"):
        await pair.refresh()
    pair.name = "box"
    await pair.refresh()
    keep_roster(pair.head, "bus10", Roster(version=2))
    with pytest.raises(GpubusError, match="does not know box as its standby"):
        await pair.refresh()


@pytest.mark.parametrize("mark", [{"commits": 3}, {"commits": 9, "rolled_back_at": 5.0}])
async def test_the_copy_of_a_head_that_was_rolled_back_is_kept(pair, mark):
    pair.commit(b"newer", commits=5)
    pair.put("code")
    await pair.refresh()
    pair.journal.execute("DELETE FROM jobs")
    pair.commit(**mark)
    for job in (b"one", b"two", b"three"):
        pair.commit(job)
        await pair.refresh()
    (kept,) = pair.puller.copy.kept
    assert check_copy(kept).has_store
    assert jobs_in(kept) == [b"newer"]
    assert jobs_in(pair.folder.copy) == [b"one", b"two", b"three"]


def test_the_standby_reads_the_mark_of_a_real_journal(tmp_path):
    with closing(Journal(tmp_path / "journal.db")) as journal:
        journal.commit([Mark(commits=7, rolled_back_at=3.0)])
        copy_live_database(tmp_path / "journal.db", tmp_path / "copy.db")
    assert age_of_journal(tmp_path / "copy.db") == JournalAge(commits=7, rolled_back_at=3.0)


async def test_the_copy_of_a_head_that_has_lost_its_store_is_kept(pair):
    pair.put("images", is_data=True)
    await pair.refresh()
    pair.shelf_db.close()
    shutil.rmtree(pair.head.shelf.parent)
    open_database(pair.head.shelf, MIGRATIONS, FOR_BLOBS).close()
    await pair.refresh()
    (kept,) = pair.puller.copy.kept
    assert len(os.listdir(packs_folder(Home(kept, kept)))) == 1
    assert os.listdir(packs_folder(pair.copy)) == []


async def test_a_damaged_journal_never_replaces_a_sound_copy(pair):
    pair.commit(*[b"job" * 300] * 50)
    await pair.refresh()
    pair.journal.close()
    with pair.head.journal.open("r+b") as file:
        file.seek(-4096, os.SEEK_END)
        file.write(bytes(4096))
    with pytest.raises(GpubusError, match="the head's journal is damaged"):
        await pair.refresh()
    assert len(jobs_in(pair.folder.copy)) == 50


async def test_a_pack_that_the_head_drops_meanwhile_is_lacking_and_then_forgotten(pair):
    pair.put("code")
    drop = changes.SnapshotsDropped((SnapshotId(user="ann", root=b"code"),), None, 0.0)
    pair.before_answer = lambda body: isinstance(body, ReadPack) and pair.shelf.commit([drop])
    assert (await pair.refresh()).lacks == ("1 of the jobs' snapshots and checkpoints",)
    assert (await pair.refresh()).lacks == ()


async def test_jobs_files_come_before_data_sets_and_the_copy_says_what_had_no_room(
    pair, shrink_disk
):
    pair.put("images", 600_000, is_data=True)
    pair.put("code", 700_000)
    shrink_disk(3 * MIB)
    with pytest.raises(NoRoom, match="no room for the Store's files"):
        await pair.refresh()
    assert check_copy(pair.folder.copy).lacks == ("the data set ann/images",)

    # A Store that starts from this copy asks for the missing chunks again.
    shutil.copytree(pair.copy.shelf.parent, store := pair.folder.path.with_name("store"))
    with closing(sqlite3.connect(store / "shelf.db")) as db:
        assert forget_missing_packs(db, store / "packs") == 1
        shelf = SqliteShelf(db, lambda: 2**40, Packs(store / "packs"))
        assert shelf.sizes_of("ann", [b"images", b"code"]) == {b"code": 700_000}
        assert shelf.is_sealed(SnapshotId(user="ann", root=b"code"))
        assert not shelf.is_sealed(SnapshotId(user="ann", root=b"images"))
        assert (shelf.data_sets("ann", ("", ""), 10), shelf.used_bytes("ann")) == ([], 700_000)

    shrink_disk(10 * MIB)
    assert (await pair.refresh()).lacks == ()


async def test_the_journal_pushes_the_stores_files_out_and_never_fills_the_disk(pair, shrink_disk):
    pair.put("code", MIB)
    await pair.refresh()
    shrink_disk(2 * MIB)
    pair.commit(job := os.urandom(MIB))
    await pair.puller.refresh_journal()
    info = check_copy(pair.folder.copy)
    assert (info.has_store, info.lacks) == (False, (NO_STORE,))
    pair.commit(os.urandom(MIB))
    with pytest.raises(NoRoom, match="no room for the journal"):
        await pair.puller.refresh_journal()
    assert jobs_in(pair.folder.copy) == [job]
