"""On real cards: CUDA, NVML and NCCL work in a confined job, as an invited user's is."""

import json
import sys

import pytest

from gpubus.services.host.keeper import landlock
from support.confinedbench import needs_landlock

pytestmark = [pytest.mark.gpu, needs_landlock(landlock.RENAMES_VERSION)]

# CUDA and NVML start in a grandchild too, since a rule for one process's /proc would not reach it.
TRAIN = """
import subprocess, sys
import torch

rows = torch.utils.data.DataLoader(torch.ones(8, 4), batch_size=4, num_workers=2, pin_memory=True)
assert sum((batch.cuda() @ batch.cuda()).sum().item() for batch in rows) == 128
subprocess.run([sys.executable, "-c", sys.argv[1]], check=True)
"""
ASK_THE_DRIVER = """
import ctypes
assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
assert ctypes.CDLL("libnvidia-ml.so.1").nvmlInit_v2() == 0
"""
ALL_REDUCE = """
import os, torch, torch.distributed as distributed

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
distributed.init_process_group("nccl")
ones = torch.ones(2**20, device="cuda")
distributed.all_reduce(ones)
assert ones.min().item() == distributed.get_world_size()
distributed.destroy_process_group()
"""


def run_confined(cluster, options, *arguments):
    asks = ("--snapshot", "--env", "GPUBUS_CONFINE=1")
    job = cluster.wait(cluster.submit(*asks, *options, "--", sys.executable, "-c", *arguments))
    assert job["state"] == "succeeded", cluster.gpubus("logs", job["id"], "--stderr")
    assert job["confined"]
    return job


@pytest.mark.parametrize("start", ["cold", "warm"])
def test_a_confined_job_uses_cuda_nvml_and_pinned_shared_memory(blank, start):
    blank.up()

    job = run_confined(blank, ["--warm"] if start == "warm" else [], TRAIN, ASK_THE_DRIVER)

    assert job["start"] == start, job["start_reason"]


def test_confined_ranks_all_reduce_with_nccl_on_every_card(blank):
    blank.up()

    run_confined(blank, ["--ranks", blank.json("hosts")[0]["slots"]], ALL_REDUCE)


def test_the_deep_doctor_tries_a_confined_job_once_a_user_is_invited(blank):
    blank.up()
    blank.ok("invite", "--user", "ann")

    found = json.loads(blank.ok("doctor", "--deep", "--json", "--python", sys.executable).stdout)

    (confined,) = [each for each in found if each["check"] == "confined job"]
    assert confined["verdict"] == "ok" and "can use CUDA" in confined["detail"]
