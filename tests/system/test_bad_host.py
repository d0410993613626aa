"""A sweep on five real hosts, one of which fails every job, and what each view then shows."""

import pytest

from support.dashboard import Dashboard
from support.terminal import Terminal
from support.waiting import until

pytestmark = [pytest.mark.system, pytest.mark.timeout(300)]
HOSTS = [f"box{number}" for number in range(1, 6)]


def test_all_500_jobs_succeed_and_the_bad_host_is_set_aside_until_it_is_resumed(blank):
    blank.configure("".join(f'[[host]]\nname = "{name}"\nemulate_gpus = 1\n' for name in HOSTS))
    blank.up()
    line = 'test "$GPUBUS_HOST" != box3 || exit 7; sleep 0.02'
    blank.ok("submit", "--array", "1-500", "--retries", "2", "--shell", "--", line)
    jobs = blank.json("wait", "1-500")
    assert [job["state"] for job in jobs] == ["succeeded"] * 500
    assert sum(job["attempts"] - 1 for job in jobs) <= 8

    hosts = {host["name"]: host for host in blank.json("hosts")}
    assert [name for name in HOSTS if hosts[name]["set_aside"]] == ["box3"]
    assert "exited with code 7" in hosts["box3"]["reason"] and hosts["box1"]["reason"] is None
    assert all(host["disk_free_bytes"] and host["memory_free_bytes"] for host in hosts.values())
    assert "failed there at once" in blank.ok("hosts").stdout.decode()
    assert "host_set_aside" in blank.log_text()
    with Terminal(blank, "top", columns=200) as top:
        top.shows("set aside", "failed there at once", "FREE DISK")
    with Dashboard(blank) as board:
        until(lambda: "failed there at once" in board.parts()["hosts"])
        metrics = board.ask("/metrics")[1]
    assert 'gpubus_host_set_aside{host="box3"} 1' in metrics
    assert 'gpubus_host_disk_free_bytes{host="box3"}' in metrics

    blank.ok("resume", "box3")
    assert {(host["state"], host["reason"]) for host in blank.json("hosts")} == {("up", None)}

    (blank.work / ".gpubus.toml").write_text('exclude = "box1"\n')
    job_id = blank.submit("--exclude", "box2,box3", "--exclude", "box4", "--", "true")
    rerun_id = int(blank.ok("wait", job_id) and blank.ok("rerun", job_id).stdout)
    for job in blank.json("wait", job_id, rerun_id):
        assert (job["exclude"], job["placement"][0]["host"]) == (HOSTS[:4], "box5")
    typo = blank.gpubus("submit", "--exclude", "bx2", "--", "true")
    assert typo.returncode == 2 and "Did you mean box2?" in typo.stderr
