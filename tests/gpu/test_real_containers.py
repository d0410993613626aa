"""On real cards: a container sees exactly the GPUs that its job was granted."""

import shutil

import pytest

from support import images

pytestmark = pytest.mark.gpu

# The image has no CUDA of its own. The runtime must bring the driver's library in.
LIST_THE_GPUS = """
import ctypes, uuid

cuda = ctypes.CDLL("libcuda.so.1")
count = ctypes.c_int()
assert cuda.cuInit(0) == 0 and cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
for device in range(count.value):
    found = ctypes.create_string_buffer(16)
    assert cuda.cuDeviceGetUuid_v2(found, device) == 0
    print(uuid.UUID(bytes=found.raw))
"""


@pytest.mark.parametrize("runtime", ["apptainer", "podman"])
def test_a_container_sees_only_its_granted_gpu(blank, tmp_path, runtime):
    if not (program := shutil.which(runtime)):
        pytest.skip(f"this machine has no {runtime}")
    (tmp_path / runtime).symlink_to(program)
    images.build_archives(tmp_path)
    blank.configure(f'[[host]]\nname = "box"\ntool_folders = ["{tmp_path}"]\n')
    blank.up()
    (host,) = blank.json("hosts")
    assert host["tools"] == [runtime], blank.gpubus("doctor").stdout
    line = 'echo "$GPUBUS_GPUS"; python -c "$LIST"'
    options = ("--image", tmp_path / "docker.tar", "--env", f"LIST={LIST_THE_GPUS}", "--shell")

    jobs = [blank.submit(*options, "--", line) for _ in host["gpus"]]

    uuids = {str(gpu["index"]): gpu["uuid"].partition("-")[2] for gpu in host["gpus"]}
    for job in jobs:
        assert blank.wait(job)["state"] == "succeeded", blank.gpubus("logs", job, "--stderr")
        index, *seen = blank.ok("logs", job).stdout.decode().split()
        assert seen == [uuids[index]]
