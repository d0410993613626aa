"""Moves a large snapshot over loopback, while empty jobs measure what that costs the others.

The snapshot is random bytes, so nothing in it is deduplicated. `up` is timed from before the
folder is read until the job is durable; `down` from the grant until the job has run in its copy;
`back` is a fetch of as many bytes. The peer is a plain TCP copy of the same file, fsynced.
"""

import argparse
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gpubus

GPUBUS = [sys.executable, "-m", "gpubus"]
IDLE_S = 0.02
MB = 10**6
HOSTS = "".join(f'[[host]]\nname = "{name}"\nemulate_gpus = 2\n' for name in ("big", "small"))


def peak_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def command(*arguments: str) -> float:
    """Returns its peak memory, in MiB."""
    process = subprocess.Popen(
        [*GPUBUS, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    assert status == 0, arguments
    return usage.ru_maxrss / 1024


def plain_copy(source: Path, target: Path) -> float:
    with socket.create_server(("127.0.0.1", 0)) as server:

        def send() -> None:
            with socket.create_connection(server.getsockname()) as out, source.open("rb") as file:
                out.sendfile(file)

        threading.Thread(target=send).start()
        with server.accept()[0] as line, target.open("wb") as file:
            shutil.copyfileobj(line.makefile("rb"), file, 2**20)
            file.flush()
            os.fsync(file.fileno())
    return 0.0


def beside_empty_jobs(
    client: gpubus.Client, work: Callable[[], float]
) -> tuple[float, float, list[float]]:
    """The work's seconds and its result, and the overhead of each empty job meanwhile."""
    results, overheads_s, began_s = list[float](), list[float](), time.perf_counter()
    thread = threading.Thread(
        target=lambda: results.extend([work(), time.perf_counter() - began_s])
    )
    thread.start()
    while thread.is_alive():
        sent_s = time.perf_counter()
        job = client.submit(["true"], host="small").wait()
        overheads_s.append(time.perf_counter() - sent_s - (job.run_s or 0))
        time.sleep(IDLE_S)
    return results[1], results[0], overheads_s


def report(*arguments: str) -> Any:
    return json.loads(subprocess.check_output([*GPUBUS, *arguments, "--json"]))


def download() -> float:
    command("resume", "big")
    command("wait", "--name", "big")
    return 0.0


def fetch(folder: Path) -> float:
    return command("fetch", str(report("wait", "--name", "big")[0]["id"]), str(folder))


def measure(folder: Path, size: int) -> None:
    with (folder / "project" / "weights").open("wb") as file:
        for _ in range(size // MB):
            file.write(os.urandom(MB))
    os.sync()
    job = ("--host", "big", "--", "mv", "weights", "model")
    command("drain", "big")
    print(f"{size / MB:,.0f} MB    MB/s  / plain   empty jobs   median      p99   client's peak")
    with gpubus.Client() as client:
        phases: dict[str, Callable[[], float]] = {
            "plain": lambda: plain_copy(folder / "project" / "weights", folder / "copy"),
            "up": lambda: command("submit", "--snapshot", "--name", "big", *job),
            "down": download,
            "back": lambda: fetch(folder / "fetched"),
        }
        plain_s = 0.0
        for name, work in phases.items():
            seconds, peak, overheads_s = beside_empty_jobs(client, work)
            plain_s = plain_s or seconds
            p99_s = statistics.quantiles(overheads_s, n=100, method="inclusive")[98]
            print(
                f"{name:<8} {size / MB / seconds:7.0f} {plain_s / seconds:8.2f}"
                f" {len(overheads_s):12}"
                f" {statistics.median(overheads_s) * 1e3:5.1f} ms {p99_s * 1e3:5.1f} ms"
                + f" {peak:11.0f} MiB"
                * bool(peak)
            )
    services = [s for s in report("status")["services"] if s["role"] in ("bus", "store", "host")]
    print("peak memory:", ", ".join(f"{s['name']} {peak_mib(s['pid']):.0f} MiB" for s in services))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mb", type=int, default=1000, help="the snapshot's size (default 1000)")
    parser.add_argument("--dir", default="/var/tmp", help="a folder on the disk to measure")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="gpubus-", dir=arguments.dir) as name:
        folder = Path(name)
        for each in ("home", "project"):
            (folder / each).mkdir()
        (folder / "home" / "gpubus.toml").write_text(HOSTS)
        os.environ["GPUBUS_HOME"] = str(folder / "home")
        os.chdir(folder / "project")
        command("up")
        try:
            measure(folder, arguments.mb * MB)
        finally:
            command("down", "--cancel")


if __name__ == "__main__":
    main()
