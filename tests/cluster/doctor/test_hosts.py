from gpubus.cluster.doctor.hosts import check_hosts, check_recovery
from gpubus.messages.asking import HostList
from gpubus.messages.hosts import HostView
from gpubus.messages.recovery import RecoveryReport, Rollback

GIB = 2**30


def host(name, state="up", **fields):
    fields = {"disk_free_bytes": 50 * GIB, "memory_free_bytes": 8 * GIB} | fields
    return HostView(name=name, vlan=10, state=state, free_slots=0, gpus=(), jobs=(), **fields)


def test_the_head_shows_each_hosts_room_and_others_only_what_is_wrong():
    hosts = (
        host("good"),
        host("full", disk_free_bytes=GIB),
        host("bad", "draining", is_set_aside=True, reason="jobs fail there at once"),
        host("old", disk_free_bytes=None, memory_free_bytes=None),
    )
    _, good, full, bad, old = check_hosts(HostList(hosts=hosts), on_the_head=True)
    assert good.detail == "good has 50 GiB of disk and 8 GiB of memory free, and is up."
    assert [each.verdict for each in (good, full, bad, old)] == ["ok", "warn", "warn", "ok"]
    assert "is set aside: jobs fail there at once." in bad.detail and "resume bad" in bad.fix
    assert list(check_hosts(HostList(hosts=hosts), on_the_head=False))[1:] == [full, bad]


def test_a_recovery_is_shown_only_while_it_keeps_jobs_from_starting():
    report = RecoveryReport(rollback=Rollback(cause="restore"), noticed_at=1.0)
    assert list(check_recovery(HostList(hosts=(), recovery=report))) == []
    (finding,) = check_recovery(HostList(hosts=(), recovery=report._replace(held=2)))
    assert finding.verdict == "warn" and "gpubus release" in finding.fix


def test_owners_are_not_told_to_submit_again_what_an_unreached_host_may_have_run():
    report = RecoveryReport(rollback=Rollback(cause="takeover"), noticed_at=1.0, held=1, lost=2)
    (finding,) = check_recovery(HostList(hosts=(), recovery=report))
    assert "submit them again" in finding.fix
    (finding,) = check_recovery(HostList(hosts=(), recovery=report._replace(unreached=("box",))))
    assert "submit" not in finding.fix.replace("submitted", "") and "ran on box" in finding.fix
