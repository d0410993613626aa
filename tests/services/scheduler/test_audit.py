"""What the audit trail records, who may read it, and how large it grows."""

import pytest

from gpubus.messages import asking, files, joining
from gpubus.messages.audit import ListAudit
from gpubus.messages.frames import Frame
from gpubus.messages.job_keys import JobAddress
from gpubus.messages.jobs import Selection
from gpubus.messages.members import BusAddress, Member, Roster
from gpubus.messages.speeds import ModelsMeasured
from gpubus.services.scheduler.journal import audit_table
from gpubus.services.scheduler.state import audit
from support.bench import bodies, from_user
from support.speeds_bench import gpus_of_models

ALL = Selection(unfinished=True)


@pytest.fixture
def bench(bench):
    roles = {"scheduler": "scheduler", "root": "admin", "ann": "user", "bob": "user", "box": "host"}
    members = tuple(
        Member(name=n, role=role, vlans=(10,), joined=n == "bob") for n, role in roles.items()
    )
    bus = BusAddress(vlan=10, endpoint="", publish_endpoint="", key="")
    bench.journal.commit([Roster(members=members, buses=(bus,))])
    bench.restart()
    bench.beacon("box", 1)
    return bench


def from_admin(body):
    return from_user(body, "root", "admin")


def entries(bench, user="root", since_at=0.0):
    found, after = [], 0
    while after is not None:
        query = ListAudit(since_at=since_at, after=after)
        page = bench.answer(from_admin(query) if user == "root" else from_user(query, user))
        found += page.entries
        after = page.next_after
    return found


def trail(bench, user="root", since_at=0.0):
    return [
        f"{e.user} {e.action} {e.subject} {e.detail}".strip()
        for e in entries(bench, user, since_at)
    ]


def test_each_change_is_one_entry_that_outlasts_a_restart(bench):
    bench.sweep(4)
    bench.update(2, 4, held=True)
    bench.update(2, held=False)
    bench.update(2, 3, 4, priority=3, time_s=90.0)
    bench.cancel(3)
    guest = Member(name="cy", role="user", vlans=())
    invitation = from_admin(joining.Invite(key="k" * 40, member=guest, for_s=3600.0))
    for body in (
        asking.DrainHost(name="box", draining=True),
        asking.DrainHost(name="box", draining=False),
    ):
        frame = from_admin(body)
        bench.step(frame, frame)
    bench.step(invitation, invitation)
    invitee = bench.core.state.roster.invitations[0].invitee().name
    bench.step(from_user(joining.Join(key="c" * 40, machine="", boot=""), invitee, "invitee"))
    bench.step(from_admin(joining.Revoke(name="bob"))._replace(src="root/revoke"), after_s=100)
    bench.step(from_user(files.Prune(user="ann", history=True)))
    bench.restart()
    assert trail(bench) == [
        "ann hold jobs 2,4",
        "ann release job 2",
        "ann update jobs 2-4 --priority 3 --time 1m30s",
        "ann cancel job 3",
        "root drain box",
        "root resume box",
        "root invite cy as user, for 1h00m",
        "cy join cy as user",
        "root revoke bob",
        "ann prune ann's ended jobs --history",
    ]
    assert trail(bench, since_at=bench.now_s - 1) == trail(bench)[-2:]


def test_a_bulk_command_and_its_resends_are_one_small_entry(bench):
    bench.sweep(1200)
    cancel = from_user(
        asking.CancelJobs(selection=Selection(ranges=tuple((n, n) for n in range(2, 1201, 2))))
    )
    bench.step(cancel, cancel)
    bench.restart()
    while not bodies(bench.step(cancel), asking.Cancelled):
        pass
    (entry,) = entries(bench)
    assert entry.job_count == 600 and entry.subject.endswith(",38,40,...,1200")


def test_what_is_refused_or_changes_nothing_has_no_entry(bench):
    bench.step(from_user(asking.CancelJobs(selection=ALL)))
    bench.cancel(bench.submit(), user="bob")
    bench.step(from_admin(asking.DrainHost(name="nobody", draining=True)))
    bench.step(from_admin(joining.Revoke(name="nobody")))
    bench.step(from_user(files.Prune(user="bob")))
    assert trail(bench) == []


def test_a_job_that_acts_is_named(bench):
    parent = bench.submit(machine="machine")
    key = JobAddress("ann", "box", bench.core.state.jobs[parent].leases[0].number, "port").as_text()
    for body in (bench.request(machine="machine").body, asking.CancelJobs(selection=ALL)):
        bench.step(Frame(src=key, role="job", dst="scheduler", body=body, path=(10,), ref=1))
    assert [(e.user, e.job, e.subject) for e in entries(bench)] == [("ann", parent, "job 2")]


def test_a_user_sees_their_own_changes_and_those_to_their_jobs_and_to_hosts(bench):
    anns, bobs = bench.submit(), bench.submit(user="bob")
    bench.update(bobs, user="bob", priority=1)
    bench.cancel(anns, user="root", role="admin")
    bench.step(from_admin(asking.DrainHost(name="box", draining=True)))
    bench.step(
        from_admin(
            joining.Invite(key="k", member=Member(name="cy", role="user", vlans=()), for_s=1.0)
        )
    )
    assert trail(bench, "ann") == ["root cancel job 1", "root drain box"]
    assert trail(bench, "bob") == ["bob update job 2 --priority 1", "root drain box"]
    assert len(trail(bench)) == 4


def test_a_flood_pushes_out_only_its_own_kind_of_its_own_users_entries(bench, monkeypatch):
    monkeypatch.setattr(audit_table, "KEPT_IN_A_SERIES", 3)
    monkeypatch.setattr(audit, "PAGE_ENTRIES", 2)
    anns, bobs = bench.submit(), bench.submit(user="bob")
    bench.update(bobs, user="bob", held=True)
    bench.step(from_user(files.Prune(user="ann")))
    for priority in range(10):
        bench.update(anns, priority=priority)
    latest = [f"ann update job 1 --priority {n}" for n in (7, 8, 9)]
    assert trail(bench, "ann") == ["ann prune ann's ended jobs", *latest]
    assert trail(bench, "bob") == ["bob hold job 2"]


def test_a_changed_setting_is_named_with_both_its_values():
    before = audit.settings_in(
        {"scheduler": {"queue": "fifo", "keep_env": "1d"}, "bus": [{"vlan": 10}]}
    )
    ann = {"name": "ann", "max_gpus": 2}
    after = audit.settings_in(
        {"scheduler": {"queue": "fair", "user": [ann]}, "bus": [{"vlan": 10}]}
    )
    assert {e.subject: e.detail for e in audit.of_settings(Roster(), before, after, 0)} == {
        "scheduler.keep_env": "not set, was 1d",
        "scheduler.queue": "fair, was fifo",
        "scheduler.user.ann.max_gpus": "2, was not set",
    }


def test_measured_speeds_are_recorded_if_they_change_anything(bench):
    bench.beacon("box", gpus_of_models("T4", "L4"))
    for speeds in ((("T4", 0.5), ("L4", 1.25), ("B200", 9.0)), (("T4", 0.5),), (("L4", 1.0),)):
        bench.answer(from_admin(ModelsMeasured(speeds=speeds)))

    assert trail(bench, "ann") == [
        "root doctor the GPUs' speeds T4: 0.5, L4: 1.25",
        "root doctor the GPUs' speeds L4: 1",
    ]
