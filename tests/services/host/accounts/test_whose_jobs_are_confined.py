"""Whose jobs a host confines, and what it says when its kernel cannot do all of that."""

import pytest

from gpubus.home.files import write_record
from gpubus.home.network import Network, keep_roster
from gpubus.home.paths import Home
from gpubus.home.settings import HostSettings
from gpubus.messages.frames import LeaseGrant
from gpubus.messages.jobs import Lease
from gpubus.messages.levels import LEVEL
from gpubus.messages.members import Member, Roster
from gpubus.messages.specs import JobSpec
from gpubus.services.host.accounts import confinement, exposure
from gpubus.services.host.keeper import landlock

BOX = HostSettings(name="box")


@pytest.fixture
def home(tmp_path):
    return Home.locate(tmp_path)


def network(user="", cluster=""):
    return Network(user=user, buses=(), members=(), cluster=cluster)


def confined_users(trust, full_level=LEVEL, env_names=(), is_shared=True):
    def grant_of(user):
        return LeaseGrant(
            job_id=1,
            user=user,
            lease=Lease(host="box", vlan=10, number=1, gpus=()),
            spec=JobSpec(argv=(), env_names=env_names),
            is_admins=user == "admin" and bool(full_level),
            full_level=full_level,
        )

    return [
        user
        for user in ("admin", "ann", "bob")
        if trust.confines(grant_of(user), is_shared=is_shared)
    ]


@pytest.mark.parametrize(
    ("settings", "confined"),
    [({}, ["ann", "bob"]), ({"trusted_users": ("ann",)}, ["bob"]), ({"confine": False}, [])],
)
def test_the_head_confines_all_but_the_admin_and_the_trusted(home, settings, confined):
    write_record(home.network, network("admin"))
    trust = confinement.Trust(home, HostSettings(name="box", **settings), is_root=False)

    assert confined_users(trust) == confined


def test_a_trusted_job_may_ask_to_be_confined(home):
    write_record(home.network, network("admin"))
    trust = confinement.Trust(home, HostSettings(name="box", trusted_users=("ann",)), is_root=False)

    assert confined_users(trust, is_shared=False) == []
    for is_shared in (True, False):
        confined = confined_users(trust, env_names=(b"GPUBUS_CONFINE",), is_shared=is_shared)
        assert confined == ["admin", "ann", "bob"]


def test_a_joined_host_is_the_admins_until_a_user_joins_from_its_home(home, monkeypatch):
    monkeypatch.setattr(confinement, "MEMBERSHIP_FRESH_S", -1)
    write_record(home.network, network(cluster="lab"))
    trust = confinement.Trust(home, BOX, is_root=False)
    assert confined_users(trust) == ["ann", "bob"]
    assert confined_users(trust, full_level=0) == []

    write_record(home.membership, network("bob", cluster="another lab"))
    assert confined_users(trust) == ["ann", "bob"]

    write_record(home.membership, network("ann", cluster="lab"))
    assert confined_users(trust) == confined_users(trust, full_level=0) == ["admin", "bob"]
    assert confined_users(confinement.Trust(home, BOX, is_root=True)) == ["bob"]


@pytest.mark.parametrize(
    ("version", "said"),
    [
        (0, {"not confined", "admin's key", "runner"}),
        (1, {"empty any", "signal", "systemd", "rename", "runner"}),
        (3, {"signal", "systemd", "runner"}),
        (6, {"systemd", "runner"}),
        (9, set()),
    ],
)
def test_each_kernel_is_told_exactly_what_it_leaves_open(version, said):
    text = " ".join(exposure.sentences_for(BOX, version, is_root=False, is_head=True))
    phrases = {"not confined", "admin's key", "empty any", "signal", "systemd", "rename", "runner"}

    assert {phrase for phrase in phrases if phrase in text} == said


def test_a_standby_with_no_landlock_is_told_that_the_admins_key_is_at_stake():
    first, _ = exposure.sentences_for(BOX, 0, is_root=False, is_head=False, is_standby=True)

    assert "the standby's copy of the admin's key" in first


def test_a_root_host_is_advised_to_give_each_user_an_account():
    first, advice = exposure.sentences_for(BOX, 0, is_root=True, is_head=True)

    assert "nobody" in first and "--account LOGIN" in advice


def test_a_head_warns_only_once_it_has_a_host_and_other_users(home, monkeypatch):
    monkeypatch.setattr(landlock, "kernel_version", lambda: 0)
    home.settings.write_text("")
    assert exposure.exposures(home, expects_users=True) == []

    home.settings.write_text('[[host]]\nname = "box"\n')
    assert exposure.exposures(home) == []
    assert "no Landlock" in exposure.exposures(home, expects_users=True)[0]

    keep_roster(home, "bus10", Roster(members=(Member(name="ann", role="user", vlans=(10,)),)))
    assert "no Landlock" in exposure.exposures(home)[0]
