import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gpubus.cluster.scenarios.scenario_files import read_scenario
from gpubus.model.errors import InputError
from gpubus.services.client.synthetic.generator import Arrival
from gpubus.services.host.keeper import processes
from support.cluster import ROOT
from support.waiting import alive

HOST = '[[host]]\nname = "host0"\nslots = 2\n'
JOB = '[[job]]\nclient = "c"\nduration = 1\n'


def scenario_from(tmp_path, text):
    (tmp_path / "s.toml").write_text(text)
    return read_scenario(tmp_path / "s.toml")


def test_the_procfile_starts_each_node_of_its_scenario():
    path = ROOT / "examples/two-vlans.toml"
    names = [line.partition(":")[0] for line in (ROOT / "Procfile").read_text().splitlines()]
    assert sorted(names) == sorted(node.name for node in read_scenario(path).nodes(path))


def test_a_clients_drawn_and_scripted_jobs_merge_and_stop_at_the_duration(tmp_path):
    client = '[[client]]\nname = "c"\nmax_jobs = 0\nstart = 0\n'
    scenario = scenario_from(tmp_path, f'duration = "60s"\n{HOST}{client}{JOB}at = "20s"\ngpus = 2')
    arrivals = list(scenario.arrivals("c"))
    assert arrivals == sorted(arrivals) and Arrival(20, 1, 2) in arrivals
    assert len(arrivals) > 3 and arrivals[0].at_s == 0 and arrivals[-1].at_s < 60


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (JOB, "no host"),
        (HOST, "no work"),
        (HOST + HOST + JOB, "host0 is taken"),
        (HOST + "vlan = 20\n" + JOB, "no router joins"),
        (HOST + JOB + JOB.replace("1", '"soon"'), r"line 9, \[\[job\]\] number 2, duration"),
        (HOST + JOB + '[[event]]\nat = 1\nstop = "host9"', "Did you mean 'host0'"),
        (HOST + JOB + '[[event]]\nat = 1\nstop = "c"\n' * 2, "c cannot stop at 1 s"),
        (HOST + JOB + '[[vlan]]\nid = 10\nrate = "12MB/s"', "not a rate in bits"),
        (HOST + JOB + "gpus = 3", "largest host has 2"),
        (HOST.replace("slots", "slot") + JOB, "Did you mean 'slots'"),
    ],
)
def test_a_scenario_that_cannot_play_says_why(tmp_path, text, words):
    with pytest.raises(InputError, match=words):
        scenario_from(tmp_path, text)


def test_keys_in_any_case_and_a_vlan_that_is_not_declared(tmp_path):
    more = '[[vlan]]\nid = 10\n[[router]]\nname = "r"\nvlans = [10, 20]\n'
    shouted = (HOST + JOB).replace("[host]", "[Host]").replace("slots", "SLOTS")
    assert scenario_from(tmp_path, shouted + more) == scenario_from(tmp_path, HOST + JOB + more)


@pytest.mark.system
def test_honcho_plays_two_vlans_and_ctrl_c_leaves_nothing_behind(blank):
    # The shipped Procfile and network, with quicker clients and one job that outlasts the test.
    text = (ROOT / "examples/two-vlans.toml").read_text()
    text = re.sub(r'interarrival_mean = ".*"', 'interarrival_mean = "0.1s"', text)
    text = text.replace('duration_mean = "3s"', 'duration_mean = "0.5s"')
    text += '[[job]]\nclient = "client1"\nduration = "10m"\ngpus = 3\n'
    (blank.work / "my lab.toml").write_text(text)
    blank.env["SCENARIO"] = "my lab.toml"
    shutil.copy(ROOT / "Procfile", blank.work)
    command = [Path(sys.executable).with_name("honcho"), "start"]
    with subprocess.Popen(command, env=blank.env, stdout=subprocess.PIPE, text=True) as honcho:
        try:
            log = ""
            while log.count("task_recv") < 10 or not re.search("client0.*statistics", log):
                line = honcho.stdout.readline()
                log += line
                assert line and " stopped" not in line, log
            everyone = processes.descendants([honcho.pid], processes.table())
        finally:
            honcho.send_signal(signal.SIGINT)
        log += honcho.stdout.read()

    completed = re.findall(r"(client\d).* task_recv .*jct_s=[\d.]+.*host=(\w+)", log)
    assert {("client0", "host1"), ("client1", "host0")} & set(completed)
    assert re.search(r"client0.*statistics +submitted=5 completed=5 mean_jct_s=", log)
    assert re.search(r"host1.*job_done .*cause=cancelled", log) and "warm=False" not in log
    assert log.count("stopped (rc=0)") == 8 and "Traceback" not in log
    assert [each for each in everyone if alive(each.pid)] == []
    assert [path.name for path in blank.home.state.rglob("*") if path.is_file()] == ["lock"]
    (run,) = blank.work.glob("runs/*")
    assert blank.json("report", run)["jobs"]["completed"] == 10


@pytest.mark.system
def test_the_sweep_example_trains_reports_and_cleans_up(blank, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    env = {**blank.env, "TMPDIR": str(scratch), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, ROOT / "examples/sweep.py"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    accuracies = [float(text) for text in re.findall(r"([\d.]+)%", result.stdout)]
    assert len(accuracies) == 8 and max(accuracies) > 95 and "8/8" in result.stderr
    assert list(scratch.glob("gpubus-*")) == []
