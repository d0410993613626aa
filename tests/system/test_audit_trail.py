"""`gpubus audit` on a head that really runs, and is restored from a backup."""

import pytest

pytestmark = pytest.mark.system


def test_the_trail_has_commands_and_settings_and_survives_a_restore(cluster):
    assert "no change is on record yet" in cluster.ok("audit").stderr
    cluster.ok("submit", "--array", "1-700", "--wait-for-host", "--host", "future", "--", "true")
    cluster.ok("hold", "1-700")
    cluster.configure(cluster.home.settings.read_text() + "\n[store]\nquota = '1G'\n")
    cluster.ok("restart")
    cluster.ok("backup", "copy.tar.gz")
    cluster.ok("cancel", "1-700")
    assert b"jobs 1-700 (700 jobs)" in cluster.ok("audit", "--since", "1h").stdout

    cluster.stop_services()
    cluster.ok("restore", "copy.tar.gz")
    entries = cluster.json("audit")
    assert [(each["action"], each["subject"], each["job_count"]) for each in entries] == [
        ("hold", "jobs 1-700", 700),
        ("setting", "store.quota", 0),
        ("rollback", "the head", 0),
    ]
    assert {each["user"] for each in entries} == {cluster.show(1)["user"]}
    assert cluster.gpubus("audit", "--since", "soon").returncode == 2
