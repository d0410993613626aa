"""`gpubus speeds`, and what `show` says of a job's GPU, on emulated GPUs of two models."""

import pytest

from gpubus.cluster.doctor import network

SETTINGS = """
[[scheduler.gpu]]
model = "homemade"
speed = 3
[[scheduler.gpu]]
model = "V10"
speed = 2
[[host]]
name = "box"
emulate_gpus = "1x12G:K80,1x24G:V100,1:Homemade 2"
"""


@pytest.fixture(scope="module")
def module_config():
    return SETTINGS


def test_each_model_is_listed_with_where_its_speed_is_from(shared, client):
    result = shared.ok("speeds")
    rows = result.stdout.decode().splitlines()[2:5]

    assert [row.split()[0] for row in rows] == ["Homemade", "V100", "K80"]
    assert "3.00" in rows[0] and "sure" in rows[0] and "the admin's setting" in rows[0]
    assert "rough" in rows[2] and "its name" in rows[2]
    assert "sets a speed for 'V10', and no GPU has that" in result.stderr
    assert client.speeds() == shared.json("speeds")
    assert client.speeds()["unmatched_settings"] == ["V10"]
    assert b"emulated V100" in shared.ok("hosts").stdout


def test_the_doctor_warns_of_a_set_speed_that_matches_no_gpu(shared):
    (finding,) = (each for each in network.examine(shared.home) if each.check == "speed")
    assert finding.verdict == "warn" and "'V10'" in finding.detail


def test_a_job_and_show_both_name_its_model_and_show_says_why(client, shared):
    tell = ["sh", "-c", "echo ${GPUBUS_GPU_MODEL-none}"]
    stale = {"GPUBUS_GPU_MODEL": "stale"}
    one, every, none = (client.submit(tell, gpus=gpus, env=stale) for gpus in (1, 3, 0))
    on_one, on_every, on_none = client.wait([one, every, none])

    logs = [job.logs() for job in (one, every, none)]
    assert logs == [b"Homemade 2\n", b"K80,V100,Homemade 2\n", b"none\n"]
    assert on_one.gpu_models == ["Homemade 2"] and "fastest" in on_one.why_these_gpus
    assert on_every.gpu_models == ["K80", "V100", "Homemade 2"]
    assert (on_none.gpu_models, on_none.why_these_gpus) == ([], None)
    shown = shared.ok("show", one.id).stdout.decode()
    assert "Homemade 2" in shown and on_one.why_these_gpus in shown


def test_a_long_list_is_cut_short_and_can_be_searched(shared, client):
    words = [f"word{letter}" for letter in "abcdefghijk"] + ["\x1b[2J"]
    client.wait(client.submit_many([["sh", "-c", "sleep 0.12", word] for word in words]))

    def listed(*arguments):
        result = shared.ok("speeds", *arguments)
        assert b"\x1b" not in result.stdout
        return result.stdout.count(b"sleep 0.12"), result.stderr

    count, remark = listed("sleep")
    assert count == 10 and "2 more commands" in remark
    assert listed("--all")[0] == 12
    assert listed("WORDC")[0] == 1
    assert "no such command" in listed("--user", "nobody")[1]
    (command,) = shared.json("speeds", "wordc")["commands"]
    assert [each["run_s"] >= 0.12 for each in command["speeds"] if each["runs"]] == [True]
