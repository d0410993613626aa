"""How long another user's submit takes while one command acts on a huge sweep.

The other user submits on a fixed schedule, whether or not earlier submits have been answered. Each
delay counts from when its submit was due, so a stall shows in every submit that it holds up.
"""

import argparse
import asyncio
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Awaitable
from contextlib import chdir, suppress
from math import ceil, inf

import gpubus
from gpubus.home.paths import Home
from versus.with_gpubus import GPUBUS, cluster, command_line

EVERY_S = 0.02
IDLE_S = 5.0
TARGET_MS = 250
COMMANDS = (
    ("jobs",),
    ("update", "--sweep", "1", "--priority", "5"),
    ("hold", "--sweep", "1"),
    ("release", "--sweep", "1"),
    ("cancel", "--sweep", "1"),
)
ROW = "{:<10} {:>8} {:>8} {:>10} {:>8} {:>8}  {}"


async def measure(head: Home, guest: Home) -> None:
    print(ROW.format("while", "took, s", "submits", "median, ms", "p99, ms", "max, ms", "target"))
    async with gpubus.AsyncClient(guest.state) as client:
        await client.submit(["true"], in_place=True)
        await report("idle", asyncio.sleep(IDLE_S, ""), client)
        for command in COMMANDS:
            await report(command[0], run(head, command), client)


async def run(home: Home, command: tuple[str, ...]) -> str:
    """Run a gpubus command, and return its error if it fails."""
    process = await asyncio.create_subprocess_exec(
        GPUBUS, *command, env=home.environment(), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    _, said = await process.communicate()
    return said.decode().strip().splitlines()[-1] if process.returncode else ""


async def report(label: str, work: Awaitable[str], client: gpubus.AsyncClient) -> None:
    """Submit jobs for as long as the work lasts, and print a row."""
    working = asyncio.ensure_future(work)
    began_s = time.perf_counter()
    submits: list[asyncio.Task[float]] = []
    while not working.done():
        due_s = began_s + len(submits) * EVERY_S
        await asyncio.sleep(due_s - time.perf_counter())
        submits.append(asyncio.create_task(delay_ms(client, due_s)))
    took_s = time.perf_counter() - began_s
    delays_ms = sorted(await asyncio.gather(*submits))
    median, p99, most = (delays_ms[ceil(len(delays_ms) * share) - 1] for share in (0.5, 0.99, 1))
    verdict = f"{TARGET_MS} ms: {'met' if p99 <= TARGET_MS else 'missed'}"
    if error := working.result():
        verdict = f"the command failed: {error}"
    figures = (f"{each:.0f}" for each in (median, p99, most))
    print(ROW.format(label, f"{took_s:.1f}", len(submits), *figures, verdict), flush=True)


async def delay_ms(client: gpubus.AsyncClient, due_s: float) -> float:
    """Submit a job, and return how long its answer took. A submit that fails counts as endless."""
    with suppress(gpubus.GpubusError):
        await client.submit(["true"], in_place=True)
        return (time.perf_counter() - due_s) * 1e3
    return inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=190_000, help="in the sweep; default 190,000")
    parser.add_argument("--dir", default="/var/tmp", help="a folder on the disk to measure")
    arguments = parser.parse_args()

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each command would compile gpubus.
    with tempfile.TemporaryDirectory(prefix="gpubus-", dir=arguments.dir) as folder, chdir(folder):
        head, guest = Home.locate(f"{folder}/head"), Home.locate(f"{folder}/guest")
        with cluster(head, "--emulate-gpus", "4"):
            invite = [GPUBUS, "invite", "--user", "guest"]
            invitation = subprocess.check_output(
                invite, env=head.environment(), text=True, stderr=subprocess.DEVNULL
            )
            command_line(guest, "join", invitation.strip())
            command_line(head, "submit", "--array", f"1-{arguments.jobs}", "--", "sleep", "3600")
            asyncio.run(measure(head, guest))


if __name__ == "__main__":
    main()
