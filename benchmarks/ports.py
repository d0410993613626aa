"""What a forwarded port costs, beside a direct connection and `ssh -L`, all on loopback.

One job serves all three. The ways take turns in each round, and a figure is the median of the
rounds. During a second download, another client keeps reading the job's log, which is a request to
the scheduler and then one to the job's host.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir, contextmanager
from math import ceil
from pathlib import Path
from statistics import median
from typing import NamedTuple

from data_sets import sshd

import gpubus
from gpubus.home.paths import Home
from gpubus.home.presence import all_running
from versus import usage
from versus.with_gpubus import GPUBUS, cluster

MB = 10**6
PINGS = 500
PAUSE_S = 0.002  # Between pings, so that each finds the processes asleep, as a keystroke does.
REQUEST_EVERY_S = 0.02
TARGET_ADDED_MS = 2
TARGET_MB_PER_S = 100
ROW = "{:<16} {:>9} {:>9} {:>10} {:>9} {:>10} {:>9} {:>12} {:>9}"
ONE_VLAN = '[[host]]\nname = "box"\nemulate_gpus = 1\n'
TWO_VLANS = f'{ONE_VLAN}vlan = 20\n[[router]]\nname = "router0"\nvlans = [10, 20]\n'

# A connection's first byte says what it wants: an echo, a download or an upload.
SERVER = """
import os, socket, sys

listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
megabyte = os.urandom(10**6)
buffer = bytearray(2**20)
print("listening", flush=True)
while True:
    with listener.accept()[0] as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        wanted = connection.recv(1)
        if wanted == b"e":
            while data := connection.recv(100):
                connection.sendall(data)
        elif wanted == b"d":
            for _ in range(int(sys.argv[2])):
                connection.sendall(megabyte)
        elif wanted == b"u":
            size = sum(iter(lambda: connection.recv_into(buffer), 0))
            connection.sendall(str(size).encode())
"""


class Figures(NamedTuple):
    trip_ms: float
    trip_p99_ms: float
    down_mb_per_s: float
    up_mb_per_s: float
    request_ms: float
    request_p99_ms: float


def connect(port: int, wanted: bytes) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", port), timeout=120)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(wanted)
    return connection


def timed_ms(action: Callable[[], object]) -> float:
    began_s = time.perf_counter()
    action()
    return (time.perf_counter() - began_s) * 1e3


def p99(values: list[float]) -> float:
    return sorted(values)[ceil(len(values) * 0.99) - 1]


def round_trips_ms(port: int) -> list[float]:
    def ping() -> None:
        connection.sendall(b"?")
        if connection.recv(1) != b"?":
            sys.exit("a ping came back changed.")

    trips_ms = []
    with connect(port, b"e") as connection:
        ping()
        for _ in range(PINGS):
            time.sleep(PAUSE_S)
            trips_ms.append(timed_ms(ping))
    return trips_ms


def download(port: int, size_mb: int) -> None:
    buffer = bytearray(2**20)
    with connect(port, b"d") as connection:
        if sum(iter(lambda: connection.recv_into(buffer), 0)) != size_mb * MB:
            sys.exit("a download was cut short.")


def upload(port: int, size_mb: int) -> None:
    megabyte = os.urandom(MB)
    with connect(port, b"u") as connection:
        for _ in range(size_mb):
            connection.sendall(megabyte)
        connection.shutdown(socket.SHUT_WR)
        if int(connection.recv(100)) != size_mb * MB:
            sys.exit("an upload was cut short.")


def requests_ms(job: gpubus.Job, during: Callable[[], None]) -> list[float]:
    with ThreadPoolExecutor() as pool:
        work = pool.submit(during)
        delays_ms = [timed_ms(job.logs)]
        while not work.done():
            time.sleep(REQUEST_EVERY_S)
            delays_ms.append(timed_ms(job.logs))
        work.result()
    return delays_ms


def measure(port: int, size_mb: int, job: gpubus.Job) -> Figures:
    trips_ms = round_trips_ms(port)
    down_ms = timed_ms(lambda: download(port, size_mb))
    up_ms = timed_ms(lambda: upload(port, size_mb))
    delays_ms = requests_ms(job, lambda: download(port, size_mb))
    return Figures(
        trip_ms=median(trips_ms),
        trip_p99_ms=p99(trips_ms),
        down_mb_per_s=size_mb / down_ms * 1e3,
        up_mb_per_s=size_mb / up_ms * 1e3,
        request_ms=median(delays_ms),
        request_p99_ms=p99(delays_ms),
    )


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def running(*command: str) -> Iterator["subprocess.Popen[bytes]"]:
    """Run a command for the length of the block."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.terminate()


def first_line(process: "subprocess.Popen[bytes]") -> bytes:
    assert process.stdout
    return process.stdout.readline() or sys.exit(f"{process.args!r} has failed.")


def report(rounds: dict[str, list[Figures]], idle_ms: list[float]) -> None:
    figures = {way: Figures(*map(median, zip(*each, strict=True))) for way, each in rounds.items()}
    direct = figures["direct"]
    forwarded = figures["gpubus forward"]
    headings = ("trip, ms", "p99, ms", "down, MB/s", "x direct", "up, MB/s", "x direct")
    print(ROW.format("", *headings, "request, ms", "p99, ms"))
    for way, each in figures.items():
        print(
            ROW.format(
                way,
                f"{each.trip_ms:.2f}",
                f"{each.trip_p99_ms:.2f}",
                f"{each.down_mb_per_s:.0f}",
                f"{each.down_mb_per_s / direct.down_mb_per_s:.2f}",
                f"{each.up_mb_per_s:.0f}",
                f"{each.up_mb_per_s / direct.up_mb_per_s:.2f}",
                f"{each.request_ms:.1f}",
                f"{each.request_p99_ms:.1f}",
            )
        )
    print(ROW.format("no download", *[""] * 6, f"{median(idle_ms):.1f}", f"{p99(idle_ms):.1f}"))
    added_ms = forwarded.trip_ms - direct.trip_ms
    slower_mb_per_s = min(forwarded.down_mb_per_s, forwarded.up_mb_per_s)
    print(
        f"\nIt adds {added_ms:.2f} ms; under {TARGET_ADDED_MS} ms is "
        f"{'met' if added_ms < TARGET_ADDED_MS else 'missed'}.\n"
        f"It carries {slower_mb_per_s:.0f} MB/s; {TARGET_MB_PER_S} MB/s is "
        f"{'met' if slower_mb_per_s >= TARGET_MB_PER_S else 'missed'}."
    )


def report_processor_time(pids: dict[str, int], port: int, size_mb: int) -> None:
    """Print what a download costs each process, which a busy machine changes little."""
    before = {name: usage.of([pid]) for name, pid in pids.items()}
    download(port, size_mb)
    used_s = {name: usage.of([pid]).cpu_s - before[name].cpu_s for name, pid in pids.items()}
    costs = (f"{name} {cpu_s * 1000 / size_mb:.1f}" for name, cpu_s in used_s.items())
    print(f"Processor seconds for each GB downloaded: {', '.join(costs)}.")


def compare(folder: Path, size_mb: int, round_count: int, stack: ExitStack) -> None:
    port = free_port()
    client = stack.enter_context(gpubus.Client())
    job = client.submit([sys.executable, "-c", SERVER, str(port), str(size_mb)], in_place=True)
    while job.show().state != "running" or not job.logs():
        if job.show().state not in ("queued", "running"):
            sys.exit(f"the server's job has ended: {job.logs(stderr=True).decode()}")
        time.sleep(0.05)

    ssh = stack.enter_context(sshd(folder / "ssh"))
    ssh_port = free_port()
    tunnel = f"-L127.0.0.1:{ssh_port}:127.0.0.1:{port}"
    first_line(stack.enter_context(running(*ssh, tunnel, "peer", "echo ready; cat")))
    forward = stack.enter_context(running(GPUBUS, "forward", str(job.id), f"0:{port}", "--json"))
    (forwarded,) = json.loads(first_line(forward))

    ports = {"direct": port, "ssh -L": ssh_port, "gpubus forward": forwarded["local"]}
    rounds: dict[str, list[Figures]] = {way: [] for way in ports}
    for _ in range(round_count):
        for way, each in ports.items():
            rounds[way].append(measure(each, size_mb, job))
    report(rounds, idle_ms=requests_ms(job, lambda: time.sleep(2)))

    on_the_way = (
        each for each in all_running(Home.locate()) if each.role in ("bus", "router", "host")
    )
    pids = {"forward": forward.pid} | {each.name: each.pid for each in on_the_way}
    report_processor_time(pids, forwarded["local"], size_mb)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mb", type=int, default=500, help="in each transfer; default 500")
    parser.add_argument("--rounds", type=int, default=3, help="default 3")
    parser.add_argument("--router", action="store_true", help="put the host behind a router")
    arguments = parser.parse_args()

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each command would compile gpubus.
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpubus-")))
        stack.enter_context(chdir(folder))
        os.environ["GPUBUS_HOME"] = str(folder / "home")
        home = Home.locate()
        home.state.mkdir(mode=0o700)
        home.settings.write_text(TWO_VLANS if arguments.router else ONE_VLAN)
        stack.enter_context(cluster(home))
        compare(folder, arguments.mb, arguments.rounds, stack)


if __name__ == "__main__":
    main()
