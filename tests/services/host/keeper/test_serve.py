import contextlib
import json
import os
import socket
import subprocess
import sys

import pytest

from gpubus.services.host.keeper import stdin
from gpubus.services.host.keeper.protocol import LaunchSpec
from gpubus.services.host.workshop.self_check import BOOT_SCRIPT

# As when the kernel wakes the keeper for its next job, and only then delivers an earlier signal.
KEEPER_WITH_A_LATE_CANCEL = """
import select, signal, sys
from gpubus.services.host.keeper import cold, protocol

def select_then_signal(*arguments, real=select.select):
    select.select = real
    ready = real(*arguments)
    signal.raise_signal(protocol.CANCEL_SIGNAL)
    return ready

select.select = select_then_signal
cold.main(sys.argv[1])
"""


def launch_spec(folder, argv, env):
    return LaunchSpec(
        folder=folder,
        job_id=2,
        argv=argv,
        env=env,
        cwd=b"/",
        umask=0,
        time_s=None,
        grace_s=1,
        log_limit_bytes=2**20,
    )


def test_a_cancel_that_came_too_late_for_one_job_does_not_stop_the_next(tmp_path):
    (tmp_path / "keepers").mkdir()
    spec = launch_spec(str(tmp_path), [b"sleep", b"0.1"], dict(os.environb))
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-c", KEEPER_WITH_A_LATE_CANCEL, tmp_path]
    with subprocess.Popen(command, stdin=theirs), ours, ours.makefile() as messages:
        theirs.close()
        ours.sendall(spec.encode())
        assert "started" in json.loads(messages.readline())
        outcome = json.loads(messages.readline())["ended"]
    assert (outcome["cause"], outcome["exit_code"]) == ("exited", 0)


def test_a_launch_spec_reads_the_same_from_a_daemon_of_release_0_2():
    spec = launch_spec("/f", [b"\xff"], {b"A": b"\xfe=", b"EMPTY": b""})
    as_before = json.loads(spec.encode()) | {"env": {"A": "\xfe=", "EMPTY": ""}}
    assert (
        LaunchSpec.decode(spec.encode())
        == LaunchSpec.decode(json.dumps(as_before).encode())
        == spec
    )


@pytest.mark.system
def test_a_job_whose_input_is_cut_off_is_stopped_and_sees_no_end_of_it(tmp_path):
    (tmp_path / "keepers").mkdir()
    argv = [b"sh", b"-c", b"trap '' TERM; cat; echo the end"]
    spec = launch_spec(str(tmp_path), argv, dict(os.environb))
    spec = spec._replace(stdin_patience_s=3, grace_s=0.1)
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-I", "-S", BOOT_SCRIPT, "keeper", tmp_path]
    with subprocess.Popen(command, stdin=theirs), ours, ours.makefile() as messages:
        theirs.close()
        ours.sendall(spec.encode())
        assert "started" in json.loads(messages.readline())
        for offset, piece in ((0, b"ab"), (2, b"cd")):  # Each sender breaks off within its piece.
            with socket.socket(socket.AF_UNIX) as sender, contextlib.chdir(tmp_path):
                sender.connect(stdin.SOCKET_NAME)
                assert sender.recv(100) == stdin.RECEIPT.pack(offset, False)
                sender.sendall(stdin.LENGTH.pack(1000) + piece)
                assert sender.recv(100) == stdin.RECEIPT.pack(offset + 2, False)
        outcome = json.loads(messages.readline())["ended"]
    assert (outcome["cause"], outcome["detail"]) == ("fault", stdin.CUT_OFF)
    assert (tmp_path / "stdout.0").read_bytes() == b"abcd"
