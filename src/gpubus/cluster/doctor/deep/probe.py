"""The job that `gpubus doctor --deep` runs. It only measures; `verdicts.py` judges.

    probe.py gpu [PID:BORN...]    tries the job's GPU, and then holds it until it is cancelled
    probe.py all-reduce BACKEND   sums a tensor over the ranks of its gang

Either prints one line: MARK, and then a report in JSON. The probe runs in the Python that the
lab's jobs use, which may be as old as 3.9 and may lack both torch and gpubus.
"""

from __future__ import annotations

import ctypes
import datetime
import importlib.util
import json
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from typing import Any

MARK = "gpubus-probe: "
HELD_BYTES = 256 * 2**20
TIMED_S = 0.3
GPU_MATRIX_SIZE = 4096
STEPS_IN_A_BATCH = 8
MEET_WITHIN = datetime.timedelta(seconds=90)
# If the doctor is killed, nobody cancels the probe, and it gives its GPU back after this long.
HOLD_S = 600


def gpus_that_cuda_shows() -> list[str]:
    """Return the UUIDs of the GPUs that this process can use. It asks the driver, not torch."""
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if code := getattr(cuda, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {code}")

    count, device, context = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.byref(count))
    # Only the second version, from CUDA 11.4, gives a MIG slice's own UUID.
    get_uuid = "cuDeviceGetUuid_v2" if hasattr(cuda, "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
    uuids = []
    for ordinal in range(count.value):
        raw = ctypes.create_string_buffer(16)
        call("cuDeviceGet", ctypes.byref(device), ordinal)
        call(get_uuid, raw, device)
        uuids.append(str(uuid.UUID(bytes=raw.raw)))
    if len(uuids) == 1:  # A context takes memory, so that even without torch there is some to free.
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return uuids


def multiply(device: str) -> dict[str, Any]:
    """Multiply two matrices of small whole numbers, whose product is exact in float32."""
    import torch

    size = GPU_MATRIX_SIZE if device == "cuda" else 512
    left, right = (torch.randint(-4, 5, (size, size)).float() for _ in range(2))
    on_device = (left.to(device), right.to(device))
    product = torch.mm(*on_device)
    product[0, 0].item()  # Reading a value waits for the GPU to finish.
    count = 0
    began_s = time.perf_counter()
    while (took_s := time.perf_counter() - began_s) < TIMED_S:
        product = torch.mm(*on_device)
        product[0, 0].item()
        count += 1
    # Freivalds's check: one wrong entry changes the product with a vector that has no zero.
    vector = torch.randint(1, 1000, (size,)).double()
    expected = left.double() @ (right.double() @ vector)
    return {
        "size": size,
        "is_right": torch.equal(product.cpu().double() @ vector, expected),
        "flops": 2 * size**3 * count / took_s,
    }


def times_a_second(step: Callable[[], object]) -> float:
    """Return how often the GPU can do a step. Steps are queued in batches, to keep it busy."""
    import torch

    step()
    torch.cuda.synchronize()
    count = 0
    began_s = time.perf_counter()
    while (took_s := time.perf_counter() - began_s) < TIMED_S:
        for _ in range(STEPS_IN_A_BATCH):
            step()
        torch.cuda.synchronize()
        count += STEPS_IN_A_BATCH
    return count / took_s


def measure_rates() -> dict[str, float]:
    """Return the fields of `Rates` in model/gpu_speeds.py, as this GPU reaches them."""
    import torch

    def flops(dtype: torch.dtype) -> float:
        matrix = torch.randn(GPU_MATRIX_SIZE, GPU_MATRIX_SIZE, device="cuda").to(dtype)
        return 2 * GPU_MATRIX_SIZE**3 * times_a_second(lambda: torch.mm(matrix, matrix))

    torch.backends.cuda.matmul.allow_tf32 = False  # Some releases and images turn it on.
    float32_flops = flops(torch.float32)
    source = torch.ones(HELD_BYTES // 4, device="cuda")  # It is larger than any GPU's cache.
    target = torch.empty_like(source)
    return {
        "float32_flops": float32_flops,
        # Where float16 is the slower, a training does not use it.
        "float16_flops": max(flops(torch.float16), float32_flops),
        "memory_bytes": 2 * HELD_BYTES * times_a_second(lambda: target.copy_(source)),
    }


def hold_memory(device: str) -> object:
    import torch

    return torch.ones(HELD_BYTES if device == "cuda" else 2**20, dtype=torch.uint8, device=device)


def process_name(pid: int) -> str | None:
    """Return `PID:BORN`, which names one process for good, or None if it has ended."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b") ")[2].split()
    except OSError:
        return None
    return None if fields[0] == b"Z" else f"{pid}:{int(fields[19])}"


def attempt(report: dict[str, Any], key: str, step: Callable[[], object]) -> None:
    """Put the step's result in the report under `key`, or its error under `key_error`."""
    try:
        report[key] = step()
    except Exception as error:
        report[f"{key}_error"] = f"{type(error).__name__}: {error}".splitlines()[0][:300]


def try_the_gpu(earlier_processes: list[str]) -> None:
    device = "cuda" if os.environ.get("CUDA_VISIBLE_DEVICES") else "cpu"
    # A cancel must end even a process that has detached, as some programs' helpers do.
    detached = subprocess.Popen(["sleep", str(HOLD_S)], start_new_session=True)
    report: dict[str, Any] = {
        "python": sys.executable,
        "has_torch": importlib.util.find_spec("torch") is not None,
        "indexes": os.environ.get("GPUBUS_GPUS", ""),
        "processes": [process_name(os.getpid()), process_name(detached.pid)],
        "survivors": [
            name for name in earlier_processes if process_name(int(name.split(":")[0])) == name
        ],
    }
    held: dict[str, Any] = {}
    if report["has_torch"]:  # First, so that it is torch that starts CUDA, as in a real job.
        attempt(report, "product", lambda: multiply(device))
        if device == "cuda":
            attempt(report, "rates", measure_rates)
        attempt(held, "memory", lambda: hold_memory(device))
    if device == "cuda":
        attempt(report, "uuids", gpus_that_cuda_shows)
    print(MARK + json.dumps(report), flush=True)
    time.sleep(HOLD_S)


def all_reduce(backend: str) -> dict[str, Any]:
    import torch
    from torch import distributed

    device = "cpu"
    if backend == "nccl":
        device = f"cuda:{os.environ['LOCAL_RANK']}"
        torch.cuda.set_device(device)
    distributed.init_process_group(backend, timeout=MEET_WITHIN)
    ranks = distributed.get_world_size()
    tensor = torch.empty(2**22, device=device)
    for _ in range(2):  # The first time includes making the connections.
        tensor.fill_(distributed.get_rank() + 1)
        began_s = time.perf_counter()
        distributed.all_reduce(tensor)
        tensor[0].item()
        took_s = time.perf_counter() - began_s
    is_right = bool((tensor == ranks * (ranks + 1) // 2).all())
    distributed.destroy_process_group()
    return {"is_right": is_right, "bytes": 4 * tensor.numel(), "took_s": took_s}


def main() -> None:
    task, *arguments = sys.argv[1:]
    if task == "gpu":
        try_the_gpu(arguments)
        return
    report: dict[str, Any] = {}
    attempt(report, "sum", lambda: all_reduce(*arguments))
    print(MARK + json.dumps(report), flush=True)
    if "sum_error" in report:
        os._exit(1)  # A broken process group can hang an ordinary exit.


if __name__ == "__main__":
    main()
