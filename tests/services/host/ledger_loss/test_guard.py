"""A real ledger, core, workshop and keepers, with no cluster. The ledger is lost in every way."""

import asyncio
import os
import shutil
import signal
import sqlite3
from contextlib import closing

import pytest

from gpubus.home.machine import boot_id
from gpubus.home.paths import WITNESS_VARIABLE, make_private
from gpubus.messages import frames
from gpubus.messages.recovery import AskHistory, History, KeepMark, Sealed
from gpubus.messages.specs import JobSpec
from gpubus.services.host import records
from gpubus.services.host.core import HostCore
from gpubus.services.host.keeper import processes
from gpubus.services.host.keeper.registry import live_keepers
from gpubus.services.host.ledger_loss.guard import GuardedLedger
from gpubus.services.host.ledger_loss.strays import LONGEST_GRACE_S, StrayJobs
from gpubus.services.host.workshop.facts import HostFacts
from gpubus.services.host.workshop.processes.keepers import KeeperPool
from gpubus.services.host.workshop.workshop import HostLink, Workshop
from support.bench import SUCCESS, bodies, inventory
from support.hostbench import from_scheduler, grant
from support.waiting import alive, eventually
from support.workshopbench import Children

MARK = Sealed(version=7, packed=b"packed", seal=b"seal")
HOLD = "echo before; echo $$ >>started; until [ -e go ]; do sleep 0.01; done; echo after; exit 7"


class NoOrphans(Children):
    """The test's process is no subreaper, so a job's processes are found only by their token."""

    def keeper_pids(self):
        return set()

    def is_orphan(self, process, keeper_pids):
        return False


class Daemon:
    """Does what a host's daemon does with its ledger, and keeps the frames that it would send."""

    def __init__(self, top):
        self.top = top
        self.folder = top / "home" / "box"
        self.path = self.folder / "ledger.db"
        self.job_pids = []
        self.start()

    def start(self):
        make_private(self.folder)
        self.guard = GuardedLedger(
            self.folder, host_key="key", cluster="cluster", accounts_dir=self.top / "accounts"
        )
        ledger = self.ledger = self.guard.ledger
        mine = inventory(2, boot=boot_id())._replace(ledger=ledger.id)
        self.core = HostCore("box", mine, ledger.spent(), ledger.leases(), archive=self.guard)
        self.sent = []
        self.pool = KeeperPool(self.folder, NoOrphans())
        self.workshop = self.new_workshop(self.pool, self.step)
        self.step()

    def new_workshop(self, pool, post, **more):
        facts = HostFacts(
            name="box",
            ledger=self.ledger.first_id,
            machine="",
            gpus=inventory(2).gpus,
            log_limit_bytes=2**20,
            work_share=0.1,
            gang_ports=(1, 1),
            cache_limit_bytes=2**30,
            keep_fetched_s=None,
            keep_logs_s=None,
            **more,
        )
        return Workshop(facts, pool, HostLink(post, lambda send: None))

    async def stop(self):
        self.workshop.close()
        await asyncio.sleep(0)  # The cancelled tasks close their keepers' sockets.
        await self.pool.close()
        self.guard.close()

    def step(self, *events, now_s=0.0):
        effects = self.core.step(events, now_s)
        self.guard.commit(effects.persist)
        for action in effects.act:
            self.workshop.act(action)
        self.sent += [send.body for send in effects.send]
        return effects

    def grant(self, number, line, *arguments):
        spec = JobSpec(argv=(b"/bin/sh", b"-c", line.encode(), *arguments), cwd=bytes(self.top))
        return grant(number).body._replace(spec=spec, origin=b"origin")

    async def hold(self, number, line=HOLD, *arguments):
        self.step(from_scheduler(self.grant(number, line, *arguments)))
        return await self.pid_of_job()

    async def pid_of_job(self):
        started = self.top / "started"
        pid = int(await eventually(lambda: started.exists() and started.read_text()))
        self.job_pids.append(pid)
        return pid

    def settle(self, number):
        """Give the lease a whole life in the ledger alone."""
        exited = records.JobExited(number=number, outcome=SUCCESS)
        events = [grant(number), exited, from_scheduler(frames.DoneAck(number=number))]
        self.guard.commit(self.core.step(events, 0.0).persist)

    async def outcome(self):
        done = await eventually(lambda: [b for b in self.sent if isinstance(b, frames.JobDone)])
        return done[0].outcome

    def history(self, **fields):
        self.step(from_scheduler(AskHistory(after=0, **fields)))
        return bodies(self.step(), History)[0]

    def problems(self):
        return " ".join(note.fields["problem"] for note in self.guard.take_notes())

    async def copy_home(self):
        await self.stop()
        shutil.copytree(self.folder, self.top / "copy", ignore=shutil.ignore_patterns("*.sock"))
        self.start()

    def put_home_back(self):
        shutil.rmtree(self.folder)
        shutil.copytree(self.top / "copy", self.folder)

    def put_ledger_back(self):
        shutil.copy(self.top / "copy" / "ledger.db", self.path)

    def lose_witness(self):
        shutil.rmtree(self.top / "witnesses")


@pytest.fixture
async def daemon(tmp_path, monkeypatch):
    monkeypatch.setenv(WITNESS_VARIABLE, str(tmp_path / "witnesses"))
    daemon = Daemon(tmp_path)
    yield daemon
    (tmp_path / "go").touch()
    await eventually(lambda: not any(map(alive, daemon.job_pids)))
    await daemon.stop()


def zero_a_page(daemon):
    data = daemon.path.read_bytes()
    daemon.path.write_bytes(data[:8192] + bytes(4096) + data[12288:])


def garble_a_command(daemon):
    daemon.path.write_bytes(daemon.path.read_bytes().replace(b"largelarge", b"large-----"))


def garble_a_record(daemon):
    with closing(sqlite3.connect(daemon.path)) as db, db:
        db.execute("UPDATE leases SET record = x'c1'")


LOSSES = {
    "deleted": (lambda daemon: daemon.path.unlink(), "is missing"),
    "emptied": (lambda daemon: daemon.path.write_bytes(b""), "is empty"),
    "overwritten": (lambda daemon: daemon.path.write_bytes(b"text" * 2000), "is damaged"),
    "page zeroed": (zero_a_page, "is damaged"),
    "command garbled": (garble_a_command, "is damaged"),
    "record garbled": (garble_a_record, "is damaged"),
    "copied back": (Daemon.put_ledger_back, "is an older copy"),
    "home copied back": (Daemon.put_home_back, "is an older copy"),
    "folder deleted": (lambda daemon: shutil.rmtree(daemon.folder), "is missing"),
}


async def test_a_new_ledger_and_a_plain_restart_raise_no_alarm(daemon):
    first_id = daemon.ledger.id
    assert daemon.problems() == ""
    await daemon.hold(1)
    await daemon.stop()
    daemon.lose_witness()
    daemon.start()
    assert (daemon.ledger.id, daemon.problems(), daemon.guard.strays) == (first_id, "", [])


@pytest.mark.parametrize("loss", LOSSES)
async def test_a_running_job_is_adopted_however_its_ledger_is_lost(daemon, loss):
    lose, problem = LOSSES[loss]
    await daemon.copy_home()
    first_id = daemon.ledger.id
    daemon.settle(1)
    daemon.step(from_scheduler(KeepMark(mark=MARK, roster=MARK)))
    pid = await daemon.hold(2, HOLD, b"large" * 1000)
    await eventually(lambda: list(daemon.folder.glob("jobs/ann/2.2/stdout.0")))
    await daemon.stop()

    lose(daemon)
    daemon.start()

    assert problem in daemon.problems()
    assert daemon.path.with_name("ledger.db.damaged").exists() == (problem in "is empty is damaged")
    assert daemon.ledger.first_id == first_id != daemon.ledger.id
    (beacon,) = daemon.sent
    assert ([held.number for held in beacon.leases], beacon.highest_lease) == ([2], 2)
    assert (beacon.mark, beacon.roster_version, daemon.guard.strays) == (MARK, 7, [])
    history = daemon.history()
    (past,) = history.leases
    assert (past.spec.argv[-1], past.origin) == (b"large" * 1000, b"origin")
    assert history.forgotten_through == 2
    assert 2 in [keeper.job_id for keeper in live_keepers(str(daemon.folder))]
    await eventually(lambda: daemon.core.leases.started)
    (daemon.top / "go").touch()
    assert (await daemon.outcome()).exit_code == 7
    assert (daemon.top / "started").read_text() == f"{pid}\n"
    assert (daemon.folder / "jobs/ann/2.2/stdout.0").read_text() == "before\nafter\n"


async def test_a_job_whose_end_was_lost_with_its_folder_is_not_handed_back_to_run_again(daemon):
    await daemon.copy_home()
    await daemon.hold(1)
    await daemon.stop()
    (daemon.top / "go").touch()
    await eventually(lambda: not live_keepers(str(daemon.folder)))
    daemon.put_home_back()
    daemon.start()
    outcome = await daemon.outcome()
    assert (outcome.cause, "lost its records" in outcome.detail) == ("fault", True)


@pytest.mark.parametrize("loss", ["deleted", "home copied back", "moved"])
async def test_a_job_that_cannot_be_adopted_is_stopped_before_a_gpu_is_offered(daemon, loss):
    await daemon.copy_home()
    first_id = daemon.ledger.id
    pid = await daemon.hold(1, f"trap '' TERM; {HOLD}")
    await daemon.stop()
    daemon.lose_witness()
    if loss == "moved":
        daemon.folder = daemon.folder.parent.rename(daemon.top / "elsewhere") / "box"
    else:
        LOSSES[loss][0](daemon)
    daemon.start()
    assert daemon.problems() and daemon.ledger.first_id == first_id != daemon.ledger.id

    strays = StrayJobs(daemon.guard.strays, 0.0)
    effects = daemon.step(records.StraysSampled(strays.stop(0.0)), grant(2))

    (beacon,) = bodies(effects, frames.Beacon)
    assert beacon.closing and "lost its ledger" in beacon.health.problem
    assert ((await daemon.outcome()).cause, alive(pid)) == ("returned", True)
    await eventually(lambda: not strays.stop(LONGEST_GRACE_S))
    (beacon,) = bodies(daemon.step(records.StraysSampled(())), frames.Beacon)
    assert not beacon.closing and not alive(pid)


async def test_a_runner_stops_the_job_that_its_host_has_no_lease_for(daemon):
    folder = make_private(daemon.top / "runner" / f"box.{daemon.ledger.first_id}")
    pool = KeeperPool(folder, NoOrphans())
    runner = daemon.new_workshop(pool, lambda event: None)
    granted = daemon.grant(1, HOLD)
    runner.act(records.StartJob(lease=records.LeaseRecord.of(granted, "", "runner"), grant=granted))
    pid = await daemon.pid_of_job()
    runner.close()
    await daemon.stop()
    daemon.start()

    keepers = StrayJobs(daemon.guard.strays, 0.0).keepers
    daemon.new_workshop(pool, lambda event: None, stray_keepers=keepers).close()

    await eventually(lambda: not alive(pid))
    await pool.close()


async def test_a_copy_of_a_home_leaves_the_originals_job_alone(daemon):
    await daemon.hold(1)
    await daemon.copy_home()
    copy = GuardedLedger(
        daemon.top / "copy", host_key="key", cluster="cluster", accounts_dir=daemon.top
    )
    with closing(copy):
        assert (copy.strays, copy.ledger.leases()) == ([], [])
        assert daemon.ledger.id not in (copy.ledger.id, copy.ledger.first_id)


async def test_a_job_whose_keeper_died_with_the_ledger_is_killed(daemon):
    pid = await daemon.hold(1)
    await daemon.stop()
    os.kill(processes.find(pid).parent, signal.SIGKILL)
    shutil.rmtree(daemon.folder)
    daemon.start()
    assert ((await daemon.outcome()).cause, alive(pid)) == ("fault", False)


async def test_with_no_witness_a_number_that_has_a_folder_is_never_used_again(daemon):
    await daemon.copy_home()
    await daemon.stop()
    (daemon.folder / "jobs/ann/12.40").mkdir(parents=True)
    daemon.lose_witness()
    daemon.put_ledger_back()
    daemon.start()
    assert "older copy" in daemon.problems()
    assert (daemon.sent[0].highest_lease, daemon.step(grant(39)).act) == (40, [])


@pytest.mark.parametrize("loss", ["deleted", "log deleted", "emptied", "home copied back"])
async def test_a_running_daemon_writes_its_ledger_again(daemon, loss):
    await daemon.copy_home()
    ledger_id = daemon.ledger.id
    daemon.settle(1)
    await daemon.hold(2)
    if loss == "log deleted":
        daemon.path.with_name("ledger.db-wal").unlink()
    else:
        LOSSES[loss][0](daemon)
    if loss == "emptied":
        os.utime(daemon.path, (1, 1))  # A file's time is coarse, and this test is quick.

    daemon.guard.tidy(0.0)

    assert "ledger.db was" in daemon.problems()
    await daemon.stop()
    daemon.start()
    assert (daemon.ledger.id, daemon.problems()) == (ledger_id, "")
    history = daemon.history()
    kept = [past.lease.number for past in history.leases]
    assert (kept, history.forgotten_through) == (([2], 2) if loss == "emptied" else ([1, 2], 0))
    (daemon.top / "go").touch()
    assert (await daemon.outcome()).exit_code == 7


async def test_a_history_that_cannot_be_read_is_said_to_be_forgotten(daemon):
    daemon.settle(1)
    await daemon.stop()
    with closing(sqlite3.connect(daemon.path)) as db, db:
        db.execute("UPDATE history SET spec = x'c1'")
    daemon.start()
    history = daemon.history()
    assert (history.leases, history.forgotten_through) == ((), 1)
    assert "is damaged" in daemon.problems()
