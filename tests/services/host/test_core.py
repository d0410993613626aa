import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubus.messages import frames
from gpubus.messages.copies import KeepFolders
from gpubus.messages.frames import Frame
from gpubus.messages.hosts import GpuUse
from gpubus.messages.outcomes import Metrics
from gpubus.services.host import records
from support.bench import SUCCESS, bodies
from support.hostbench import HostBench, from_scheduler, grant


@pytest.fixture
def host(tmp_path):
    return HostBench(tmp_path / "ledger.db")


def kinds(effects):
    return [type(action) for action in effects.act]


def test_a_lease_starts_once_however_often_and_late_it_is_granted(host):
    assert kinds(host.step(grant(1), grant(1))) == [records.StartJob]
    host.step(
        records.JobExited(number=1, outcome=SUCCESS), from_scheduler(frames.DoneAck(number=1))
    )
    host.step(after_s=1)
    host.restart()
    assert (host.ledger.leases(), kinds(host.step(grant(1)))) == ([], [])


def test_a_grant_that_was_overtaken_still_starts(host):
    host.step(grant(2))
    assert kinds(host.step(grant(1, gpu=1))) == [records.StartJob]


def test_a_cancel_that_overtakes_its_grant_holds_across_a_restart(host):
    (done,) = bodies(
        host.step(from_scheduler(frames.StopLease(job_id=1, user="ann", number=1))), frames.JobDone
    )
    host.restart()
    assert (done.outcome.cause, kinds(host.step(grant(1)))) == ("cancelled", [])


def test_an_end_is_reported_at_once_and_saved_unless_that_is_soon_acknowledged(host):
    host.step(grant(1), grant(2, gpu=1))
    effects = host.step(
        records.JobExited(number=1, outcome=SUCCESS), records.JobExited(number=2, outcome=SUCCESS)
    )
    assert (len(bodies(effects, frames.JobDone)), effects.persist) == (2, [])
    host.step(from_scheduler(frames.DoneAck(number=1)))
    host.step(after_s=effects.wake_at_s - host.now_s)
    assert [(lease.number, lease.outcome) for lease in host.ledger.leases()] == [(2, SUCCESS)]


def test_an_end_is_reported_until_it_is_acknowledged(host):
    host.step(grant(1))
    host.step(records.JobExited(number=1, outcome=SUCCESS))
    assert bodies(host.step(after_s=1), frames.JobDone)[0].age_s == 1
    assert bodies(host.restart(), frames.JobDone)[0].outcome == SUCCESS
    host.step(from_scheduler(frames.DoneAck(number=1)))
    assert bodies(host.step(after_s=5), frames.JobDone) == []


@pytest.mark.parametrize(("boot", "rebooted"), [("boot", False), ("next boot", True)])
def test_a_restart_adopts_its_leases_and_announces_them(host, boot, rebooted):
    host.step(grant(1))
    effects = host.restart(boot)
    (beacon,) = bodies(effects, frames.Beacon)
    assert [action.rebooted for action in effects.act] == [rebooted]
    assert (beacon.free_slots, [held.number for held in beacon.leases]) == (1, [1])


def test_a_gpu_that_is_not_free_is_handed_back_after_a_beacon(host):
    host.step(grant(1), records.GpusSampled((GpuUse(gpu=1, blocked="is in use"),)))
    for number, gpu in ((2, 0), (3, 1), (4, 9)):
        effects = host.step(grant(number, gpu))
        assert [type(send.body) for send in effects.send] == [frames.Beacon, frames.JobDone]
        assert (effects.send[1].body.outcome.cause, effects.act) == ("returned", [])


def test_a_roll_call_gets_a_beacon_at_once(host):
    assert bodies(host.step(), frames.Beacon) == []
    assert len(bodies(host.step(from_scheduler(frames.RollCall())), frames.Beacon)) == 1


@pytest.mark.parametrize(
    ("src", "role", "owner", "served"),
    [
        ("ann/1", "user", "ann", True),
        ("bob/1", "user", "ann", False),
        ("root/1", "admin", "ann", True),
        ("root/1", "admin", "../..", False),
    ],
)
def test_only_the_owner_or_the_admin_reads_a_log(host, src, role, owner, served):
    effects = host.step(
        Frame(
            src=src,
            role=role,
            dst="box",
            body=frames.ReadLog(job_id=1, user=owner, number=1, stream="stdout"),
            path=(10,),
            ref=1,
        )
    )
    assert (bool(effects.act), not bodies(effects, frames.Refused)) == (served, served)


@given(st.lists(st.integers(1, 30)))
def test_spent_numbers_are_a_set(numbers):
    spent = records.Spent()
    for number in numbers:
        spent = spent.plus(number)
    assert {n for n in range(32) if spent.has(n)} == set(numbers)
    assert len(spent.ranges) == sum(n - 1 not in numbers for n in set(numbers))


def test_a_host_whose_disk_is_full_asks_for_no_job(host):
    for full in (True, False):
        (beacon,) = bodies(
            host.step(records.SelfChecked(is_disk_full=full), after_s=2), frames.Beacon
        )
        assert beacon.closing is full


def test_a_host_with_a_problem_says_so_before_it_hands_back_a_grant(host):
    effects = host.step(records.SelfChecked(problem="it cannot write"), grant(1))
    beacon, done = (send.body for send in effects.send)
    assert (beacon.health.problem, done.outcome.cause) == ("it cannot write", "returned")
    assert not effects.act
    assert host.step(records.SelfChecked(), grant(2)).act


def test_a_host_that_can_record_nothing_leaves_a_grant_for_the_scheduler_to_repeat(host):
    effects = host.step(records.SelfChecked(is_disk_full=True, can_record=False), grant(1))
    assert not (effects.persist or effects.act or bodies(effects, frames.JobDone))
    assert host.step(records.SelfChecked(), grant(1)).act


def test_a_job_with_failover_starts_only_with_a_term_that_runs_from_its_asking(host):
    frame = grant(1)
    effects = host.step(frame._replace(body=frame.body._replace(term_s=30.0)))
    (beacon,), asked_s = bodies(effects, frames.Beacon), host.now_s
    assert not effects.act[-1].go
    assert not host.step(
        from_scheduler(frames.Renewal(renewal=beacon.renewal + 1, numbers=(1,)))
    ).act
    renew, steer = host.step(
        from_scheduler(frames.Renewal(renewal=beacon.renewal, numbers=(1,))), after_s=20
    ).act
    assert (renew.until_s, steer.go) == (asked_s + 30, True)


def test_beacons_carry_a_jobs_progress_and_the_version_of_the_kept_folders(host):
    metrics = Metrics(step=3.0)
    host.step(grant(1), from_scheduler(KeepFolders(job_ids=((1, 1),), version=9)))
    host.step(records.JobProgressed(number=1, metrics=metrics, checkpoint_problem="no room"))
    (beacon,) = bodies(host.step(after_s=5), frames.Beacon)
    (held,) = beacon.leases
    assert (held.metrics, held.checkpoint_problem, beacon.keep_version) == (metrics, "no room", 9)


def test_the_schedulers_answer_to_a_workshop_does_not_register_the_host(host):
    effects = host.step(from_scheduler(frames.Ack())._replace(ref=2**40))
    assert kinds(effects) == [records.ServeFrame] and host.core.unregistered
