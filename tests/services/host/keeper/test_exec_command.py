"""A command of the exec server, with a real process and a clock that the test moves."""

import os
import select
import sys
from itertools import count
from types import SimpleNamespace

from gpubus.services.host.keeper.exec import command as command_module
from gpubus.services.host.keeper.exec import protocol
from gpubus.services.host.keeper.exec.surroundings import Surroundings
from support.waiting import until


def test_a_slow_client_gets_the_output_that_an_ended_command_left_in_its_pipe(monkeypatch):
    seconds = count()  # Each look at the clock finds that the server was held up for a second.
    monkeypatch.setattr(command_module, "time", SimpleNamespace(monotonic=lambda: next(seconds)))
    monkeypatch.setattr(protocol, "WINDOW_BYTES", 1000)
    monkeypatch.setattr(protocol, "CHUNK_BYTES", 1000)
    spec = SimpleNamespace(exec_prefix=None, umask=0o22, ulimits=None)
    argv = [os.fsencode(sys.executable), b"-I", b"-S", b"-c", b"print(end='x' * 3000)"]
    command = command_module.Command({"keep_s": 1e9}, "client", shell=None)
    command.start(spec, Surroundings(cwd=b"/", env={}), argv, {})
    until(lambda: command.process.poll() is not None)

    output = b""
    while command.exit_code is None:
        for fd in select.select(command.outputs_to_read(), [], [], 0)[0]:
            command.read_output(fd)
        command.advance()
        output += b"".join(
            each.body for each in command.unconfirmed if each.kind == protocol.STDOUT
        )
        command.on_confirmed(command.confirmed + len(command.unconfirmed))
        command.advance()
    assert output == b"x" * 3000
