"""`--at-boot`, against stand-ins for crontab, systemctl and loginctl."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpubus.cluster.boot import install, systemd
from gpubus.cluster.boot.entry import entry_of
from gpubus.cluster.boot.units import unit_text
from gpubus.cluster.doctor.logout import logout_warning
from gpubus.home.paths import Home
from gpubus.home.presence import all_running
from support.cluster import ROOT, Cluster

pytestmark = pytest.mark.system

ODD = """a b%h$HOME'"\\%\\\\"""


class Machine:
    def __init__(self, folder):
        self.folder, self.table, self.clusters = folder, folder / "table", []
        (folder / "enabled").mkdir()
        program = shlex.join([sys.executable, "-IS", str(ROOT / "tests/support/boot_programs.py")])
        for name in ("crontab", "systemctl", "loginctl"):
            (folder / name).write_text(f'#!/bin/sh\nexec {program} {name} "$@"\n')
            (folder / name).chmod(0o755)

    def cluster(self, name=ODD):
        (self.folder / name).mkdir()
        self.clusters.append(Cluster(self.folder / name))
        return self.clusters[-1]

    def refuse(self, *words):
        for word in words:
            (self.folder / f"refuse-{word}").touch()

    def units(self):
        return list((self.folder / "enabled").iterdir())

    def main_pid(self):
        return int((self.folder / f"{self.units()[0].name}.pid").read_text())


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("STAND_INS", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    machine = Machine(tmp_path)
    yield machine
    for cluster in machine.clusters:
        cluster.destroy()


def environment_of(pid):
    return Path(f"/proc/{pid}/environ").read_text().split("\0")


def test_a_unit_takes_over_running_services_and_gives_them_back_and_the_job_goes_on(machine):
    cluster = machine.cluster()
    cluster.up("--emulate-gpus", 1)
    job = cluster.blocker("long")

    said = cluster.up("--at-boot", env={"XDG_CACHE_HOME": f"/{ODD}", "SECRET": "hush"}).stderr
    assert "systemd user unit" in said and (machine.folder / "linger").exists()
    first = cluster.pid("supervisor")
    assert first == machine.main_pid() and f"XDG_CACHE_HOME=/{ODD}" in environment_of(first)
    assert "hush" not in entry_of(cluster.home).script.read_text()

    cluster.up("--at-boot", env={"XDG_CACHE_HOME": f"/{ODD}"})
    cluster.ok("restart")
    assert cluster.pid("supervisor") == first and len(machine.units()) == 1

    unit = machine.units()[0].resolve()
    assert "is removed" in cluster.up("--no-at-boot").stderr
    assert not machine.units() and not unit.exists()
    cluster.release("long")
    assert (cluster.wait(job)["state"], cluster.show(job)["attempts"]) == ("succeeded", 1)


def test_down_keeps_the_unit_and_up_starts_through_it_or_says_why_not(machine):
    cluster = machine.cluster()
    cluster.up("--at-boot")
    cluster.ok("down")
    assert machine.units() and not all_running(cluster.home)
    assert "keeps its own CUDA_VISIBLE" in cluster.up(env={"CUDA_VISIBLE_DEVICES": "3"}).stderr
    assert cluster.pid("supervisor") == machine.main_pid()

    cluster.ok("down")
    machine.refuse("start")
    assert "systemd could not start" in cluster.up().stderr
    cluster.ok("status")


def test_a_host_that_cannot_linger_comes_back_from_its_cron_line(machine):
    machine.refuse("enable-linger")
    head, host = machine.cluster("head"), machine.cluster()
    head.up("--no-host")
    token = head.ok("invite", "--host", "box").stdout.decode()
    env = {"GPUBUS_MACHINE_ID": ODD, "CUDA_VISIBLE_DEVICES": ""}
    said = host.ok("join", token, "--at-boot", "--emulate-gpus", 1, env=env).stderr
    assert "@reboot" in said and "lingering is off" in said
    host.ok("down")

    line = machine.table.read_text().removeprefix("@reboot ")
    assert "%" not in line.replace("\\%", "") and "\\\\" not in line
    subprocess.run(line.replace("\\%", "%"), shell=True, env={"PATH": os.defpath}, check=True)
    assert {f"{k}={v}" for k, v in env.items()} <= set(environment_of(host.pid("box")))


def test_each_home_has_one_cron_line_and_the_users_own_stay(machine):
    machine.refuse("systemctl")
    own = b"# caf\xe9\r\n\nMAILTO=me\n@reboot gpubus up # mine\n"
    machine.table.write_bytes(own)
    one, two = Home.locate(machine.folder / "one"), Home.locate(machine.folder / "two")
    for home in (one, two, one):
        install.install(home)
    assert machine.table.read_bytes().count(b"@reboot") == 3

    copy = Home.locate(shutil.copytree(one.state, machine.folder / "copy"))
    assert "were not set" in install.remove(copy)
    for home in (one, two):
        install.remove(home)
    assert machine.table.read_bytes() == own


def test_a_unit_replaces_the_cron_line_once_lingering_is_on(machine):
    machine.refuse("enable-linger")
    home = Home.locate(machine.folder / "home")
    install.install(home)
    (machine.folder / "linger").touch()
    install.install(home)
    assert machine.table.read_text() == "" and len(machine.units()) == 1


def test_root_under_systemd_gets_a_system_unit(machine, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(systemd, "SYSTEM_UNITS", machine.folder / "etc")
    (machine.folder / "booted").touch()
    assert "system unit" in install.install(Home.locate(machine.folder / "home"))
    (unit,) = (machine.folder / "etc").iterdir()
    assert "WantedBy=multi-user.target" in unit.read_text()


def test_with_neither_it_gives_both_causes_and_leaves_an_unreadable_crontab_alone(machine):
    machine.refuse("show-environment", "-l")
    machine.table.write_text("@daily backup\n")
    cluster = machine.cluster()
    result = cluster.gpubus("up", "--at-boot")
    assert result.returncode == 1 and result.stderr.count("Access denied") == 2
    assert "enable-linger" in result.stderr and machine.table.read_text() == "@daily backup\n"
    cluster.ok("status")


def test_a_user_is_told_that_there_is_nothing_to_start(machine):
    head, user = machine.cluster("head"), machine.cluster("user")
    head.up("--no-host")
    token = head.ok("invite", "--user", "user1").stdout.decode()
    assert "nothing to start at boot" in user.ok("join", token, "--at-boot").stderr
    assert not machine.units()


def test_the_logout_warning_ends_once_a_unit_runs_the_services(machine, monkeypatch):
    for key, value in {"XDG_SESSION_ID": "1", "LOGNAME": "user1"}.items():
        monkeypatch.setenv(key, value)
    monkeypatch.setenv("GPUBUS_HOME", str(machine.folder / "home"))
    (machine.folder / "etc/systemd").mkdir(parents=True)
    (machine.folder / "etc/systemd/logind.conf").write_text("KillUserProcesses=yes\n")
    assert "gpubus up --at-boot" in logout_warning(machine.folder)
    install.install(Home.locate())
    assert logout_warning(machine.folder) is None


@pytest.mark.parametrize("way, folder", [("user", "%h/.local/bin"), ("system", "/usr/local/bin")])
def test_the_shipped_units_are_the_generated_ones_and_spare_jobs(way, folder):
    shipped = (ROOT / "deploy/systemd" / way / "gpubus.service").read_text()
    assert shipped == unit_text(f"{folder}/gpubus up --foreground", system=way == "system")
    assert "\nKillMode=process\n" in shipped
    assert "\nLimitMEMLOCK=infinity\n" in shipped


def test_the_container_has_what_torch_compile_and_nccl_need():
    assert " gcc g++ libc6-dev " in (ROOT / "deploy/container/Containerfile").read_text()
    assert "--ulimit memlock=-1" in (ROOT / "docs/guides/deploying.md").read_text()
