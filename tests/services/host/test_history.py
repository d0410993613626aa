"""What a host remembers for its head: the mark, the roster and the history of its leases."""

from contextlib import contextmanager

import pytest

from gpubus.messages import frames
from gpubus.messages.codec import encode
from gpubus.messages.files import Prune
from gpubus.messages.frames import DoneAck, Frame, JobDone
from gpubus.messages.limits import MAX_FRAME_BYTES
from gpubus.messages.outcomes import Outcome, Start
from gpubus.messages.recovery import AskHistory, History, KeepMark, Sealed
from gpubus.messages.specs import JobSpec
from gpubus.runtime.database import CannotWrite
from gpubus.runtime.reserve import RESERVE_BYTES
from gpubus.services.host import records
from gpubus.services.host.history import HistoryLimits
from gpubus.services.host.leases.deferred_writes import MARK_WITHIN_S
from gpubus.services.host.ledger import Ledger
from support.bench import SUCCESS, bodies
from support.hostbench import HostBench, from_scheduler, grant

DAY_S = 86400.0


@pytest.fixture
def host(tmp_path):
    return HostBench(tmp_path / "ledger.db")


def sealed(version):
    return Sealed(version=version, packed=b"packed", seal=b"seal")


def granted(number, gpu=0, **fields):
    return from_scheduler(grant(number, gpu).body._replace(**fields))


def running(*argv, **fields):
    return {"spec": JobSpec(argv=argv, **fields)}


def whole_life(number, outcome=SUCCESS, **fields):
    return [
        granted(number, **fields),
        records.JobExited(number=number, outcome=outcome),
        from_scheduler(frames.DoneAck(number=number)),
    ]


def beacon_of(host):
    return bodies(host.step(from_scheduler(frames.RollCall())), frames.Beacon)[0]


def ask(host, after=0, *events, **fields):
    host.step(*events, from_scheduler(AskHistory(after=after, **fields)))
    (page,) = bodies(host.step(), History)
    return page


def numbers_in(page):
    return [past.lease.number for past in page.leases]


def reopen(host, tmp_path):
    host.ledger.close()
    host.ledger = Ledger(tmp_path / "ledger.db")
    host.restart()


def stored_bytes(tmp_path):
    return b"".join(path.read_bytes() for path in tmp_path.glob("ledger.db*"))


def test_the_highest_mark_is_repeated_and_saved_with_no_commit_on_a_jobs_path(host, tmp_path):
    keeps = [from_scheduler(KeepMark(mark=sealed(version))) for version in (5, 3)]
    assert host.step(*keeps).persist == []
    assert beacon_of(host).mark == sealed(5)
    host.step(grant(1))
    assert host.ledger.sealed("mark") == sealed(5)

    host.step(from_scheduler(KeepMark(mark=sealed(6))))
    host.step(after_s=MARK_WITHIN_S)
    reopen(host, tmp_path)
    assert beacon_of(host).mark == sealed(6)


def test_a_newer_roster_is_saved_at_once_and_given_on_request(host, tmp_path):
    for version in (2, 1):
        host.step(from_scheduler(KeepMark(mark=sealed(1), roster=sealed(version))))
    reopen(host, tmp_path)
    assert beacon_of(host).roster_version == 2
    assert (ask(host, with_roster=True).roster, ask(host).roster) == (sealed(2), None)


def test_a_host_that_joins_another_cluster_drops_the_mark_of_the_last(host):
    host.ledger.serve_cluster("first")
    host.step(from_scheduler(KeepMark(mark=sealed(9), roster=sealed(9))))
    host.ledger.serve_cluster("first")
    assert host.ledger.sealed("mark") == sealed(9)
    host.ledger.serve_cluster("second")
    assert (host.ledger.sealed("mark"), host.ledger.sealed("roster")) == (None, None)


def test_the_history_has_every_lease_as_it_stands_and_no_environment(host, tmp_path):
    host.step(*whole_life(1, origin=b"origin", attempt=2, env=b"TOKEN=hunter2"))
    host.step(granted(2), records.JobExited(number=2, outcome=SUCCESS), after_s=5)
    stop = from_scheduler(frames.StopLease(job_id=3, user="ann", number=3))
    started = records.JobStarted(number=4, start=Start(warm=True))

    settled, ended, cancelled, open_lease = ask(host, 0, stop, granted(4), started).leases

    assert (settled.spec, settled.origin, settled.attempt) == (grant(1).body.spec, b"origin", 2)
    assert (settled.outcome, settled.granted_ago_s, settled.ended_ago_s) == (SUCCESS, 5, 5)
    assert (ended.outcome, ended.lease) == (SUCCESS, grant(2).body.lease)
    assert (cancelled.spec, cancelled.outcome.cause, cancelled.lease.host) == (
        None,
        "cancelled",
        "box",
    )
    assert (open_lease.start, open_lease.outcome) == (Start(warm=True), None)
    assert b"hunter2" not in stored_bytes(tmp_path)
    reopen(host, tmp_path)
    page = ask(host, 3, numbers=(99, 1, 4))
    assert (numbers_in(page), page.more, page.forgotten_through) == ([1, 4], False, 0)
    assert page.leases[0] == settled


def test_a_sweep_is_stored_once_and_comes_back_whole_in_pages_that_fit_a_frame(host, tmp_path):
    sweeps = [b"a" * 100_000, b"b" * 100_000]
    specs = [
        JobSpec(
            argv=(b"train", sweeps[index % 2], b"%d" % index), name=f"n{index}", array_index=index
        )
        for index in range(60)
    ]
    specs.append(JobSpec(argv=(b"c" * 130_000,) * 8))
    host.step(*(e for n, spec in enumerate(specs, 1) for e in whole_life(n, spec=spec)))
    reopen(host, tmp_path)
    assert len(stored_bytes(tmp_path)) < 1_500_000

    pages = [ask(host)]
    while pages[-1].more:
        pages.append(ask(host, numbers_in(pages[-1])[-1]))
    assert [past.spec for page in pages for past in page.leases] == specs
    assert max(len(encode(from_scheduler(page))) for page in pages) < MAX_FRAME_BYTES


@pytest.mark.parametrize(
    "limits",
    [HistoryLimits(age_s=10 * DAY_S), HistoryLimits(leases=10), HistoryLimits(size_bytes=250_000)],
)
def test_the_oldest_ended_leases_are_forgotten_and_the_answer_says_so(tmp_path, limits):
    host = HostBench(tmp_path / "ledger.db", limits)
    host.step(grant(1, gpu=1))
    for number in range(2, 22):
        host.step(*whole_life(number, **running(b"%02d" % number * 10_000)), after_s=DAY_S)
    host.ledger.tidy(host.now_s)
    page = ask(host)
    assert 9 < page.forgotten_through < 16
    assert numbers_in(page) == [1, *range(page.forgotten_through + 1, 22)]


def test_a_prune_erases_its_users_old_commands_and_keeps_the_proof_that_they_ran(host, tmp_path):
    failure = Outcome(cause="exited", exit_code=127, detail="command not found: secret")
    host.step(*whole_life(1, failure, origin=b"secret", **running(b"secret")))
    host.step(*whole_life(2, **running(b"secret" * 1000)))
    host.step(*whole_life(3, user="bob"), granted(4, gpu=1))
    host.step(*whole_life(5), after_s=100)

    def prune(src, **fields):
        body = Prune(user="ann", older_than_s=50, **fields)
        host.step(Frame(src=src, role="user", dst="box", body=body, path=(10,)))

    prune("ann/1")
    prune("bob/1", history=True)
    assert all(past.spec for past in ask(host).leases)
    prune("ann/1", history=True)

    page = ask(host)
    assert [past.lease.number for past in page.leases if past.spec] == [3, 4, 5]
    assert (page.leases[0].outcome.exit_code, page.forgotten_through) == (127, 0)
    assert b"secret" not in stored_bytes(tmp_path)


def test_a_disk_that_refuses_a_roster_stops_nothing_and_gets_it_later(host, tmp_path):
    host.ledger._db.execute("PRAGMA max_page_count = 1")  # The file can then grow no more.
    roster = sealed(1)._replace(packed=bytes(100_000))
    host.step(from_scheduler(KeepMark(mark=sealed(1), roster=roster)))
    host.ledger._db.execute("PRAGMA max_page_count = 1000")
    host.ledger.tidy(host.now_s)
    reopen(host, tmp_path)
    assert host.ledger.sealed("roster") == roster


def refuse_writes(monkeypatch, while_true):
    """Have each commit fail as on a full disk, after all its changes have been tried."""

    @contextmanager
    def transaction(db):
        with db:
            yield
            if while_true():
                raise CannotWrite("the disk is full.")

    monkeypatch.setattr("gpubus.services.host.ledger.transaction", transaction)


def test_a_full_disk_holds_up_no_report_of_an_end_and_records_it_later(host, tmp_path, monkeypatch):
    host.step(granted(1))
    refuse_writes(monkeypatch, while_true=lambda: True)
    failure = Outcome(cause="exited", exit_code=1)
    effects = host.step(records.JobExited(number=1, outcome=failure))
    assert [send.body.outcome for send in effects.send if type(send.body) is JobDone] == [failure]
    host.step(after_s=1)
    host.step(from_scheduler(DoneAck(number=1)))
    host.step(after_s=1)
    assert [lease.outcome for lease in host.ledger.leases()] == [None]

    monkeypatch.undo()
    host.ledger.tidy(host.now_s)
    reopen(host, tmp_path)
    (past,) = ask(host).leases
    assert (host.ledger.leases(), past.outcome.exit_code) == ([], 1) and past.spec


def test_a_grant_that_meets_a_full_disk_is_recorded_with_the_reserve_or_not_at_all(
    host, tmp_path, monkeypatch
):
    reserve = host.ledger.reserve
    reserve.refill()
    refuse_writes(monkeypatch, lambda: reserve.size_bytes() == RESERVE_BYTES)
    host.step(granted(1))
    assert 0 < reserve.size_bytes() < RESERVE_BYTES

    refuse_writes(monkeypatch, while_true=lambda: True)
    with pytest.raises(CannotWrite):
        host.step(granted(2, gpu=1))
    monkeypatch.undo()
    reopen(host, tmp_path)
    assert (host.ledger.spent().ranges, reserve.size_bytes()) == (((1, 1),), 0)


def test_a_beacon_gives_the_free_disk_and_memory_and_says_when_the_disk_is_full(host):
    host.step(records.RoomSampled(disk_free_bytes=10, memory_free_bytes=20))
    health = beacon_of(host).health
    assert (health.disk_free_bytes, health.memory_free_bytes, health.problem) == (10, 20, None)
    host.step(records.SelfChecked(is_disk_full=True))
    beacon = beacon_of(host)
    assert (beacon.closing, beacon.health.problem) == (True, "its disk is full")


def test_a_grant_that_was_on_its_way_starts_nothing_once_the_history_has_been_told(host):
    assert ask(host, refuse_through=5).leases == ()
    host.restart()
    assert (host.step(grant(3)).act, beacon_of(host).highest_lease) == ([], 5)
    assert host.step(grant(6)).act
