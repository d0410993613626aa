"""What a workshop and a keeper say to each other: lines of JSON on a socket.

The workshop sends a `LaunchSpec`. The keeper answers `{"started": claim}` and then `{"ended":
outcome}`, or `{"declined": why}` if it leaves the job untouched. If the machine could not make the
job's process, there is no `started`, and the outcome has `is_hosts_fault`. With `is_leaving` beside
`ended`, the keeper takes no other job: it stays only until the disk has room for the outcome.

An outcome has the fields of the `Outcome` record. It may also have `cwd_denied`, which is true if
the job's working directory is closed to the keeper's account. The two ends may be of different
releases, so each ignores a key that it does not know, and no key may be renamed.
"""

from __future__ import annotations

import json
import os
import signal
from itertools import chain
from typing import Any, NamedTuple

from .landlock import Rules

TOKEN_VARIABLE = "GPUBUS_LEASE"
TOKEN_LENGTH = 32
# A signal needs no line to the keeper and no free disk. An idle keeper ignores it.
CANCEL_SIGNAL = signal.SIGUSR1
# This has a keeper read its folder's limits and notices. A keeper of release 0.2 ignores it.
AMEND_SIGNAL = signal.SIGHUP


class LaunchSpec(NamedTuple):
    """All that a keeper needs in order to run one job."""

    folder: str  # The lease's folder.
    job_id: int
    argv: list[bytes]
    env: dict[bytes, bytes]
    cwd: bytes
    umask: int
    time_s: float | None
    grace_s: float
    log_limit_bytes: int
    has_container: bool = False  # Some of its processes are a container runtime's.
    why_cold: str | None = None
    has_term: bool = False
    threads: int = 0  # Set when every thread variable is gpubus's own default.
    ulimits: dict[str, int] | None = None  # Soft limits. The rest are the keeper's own.
    rules: Rules | None = None  # For a confined job.
    oom_score: int = 0  # How far its `oom_score_adj` is above the keeper's.
    memory_ceiling_bytes: int | None = None  # For the keeper's cgroup, if it has one.
    stdin_patience_s: float | None = None  # See stdin.py. With None, the job's input is empty.
    # The next three are for the exec server. If a script runs before the job's command, it reports
    # the command's folder and variables in this file; see exec/surroundings.py.
    report_path: str | None = None
    exec_prefix: list[str] | None = None  # The words that run a command in the job's container.
    shell_argv: list[str] | None = None  # The main shell, in Latin-1. `argv` then only waits.
    # For a warm job that has projects: the folder with those, and the environment beneath it.
    own_environment: str | None = None
    shared_environment: str | None = None

    def encode(self) -> bytes:
        # Latin-1 maps every byte to a character and back, whatever the two locales are.
        fields = self._asdict()
        fields["folder"] = os.fsencode(self.folder).decode("latin-1")
        fields["argv"] = [argument.decode("latin-1") for argument in self.argv]
        fields["env"] = b"\0".join(chain.from_iterable(self.env.items())).decode("latin-1")
        fields["cwd"] = self.cwd.decode("latin-1")
        if self.rules:
            paths = {
                access: [os.fsencode(path).decode("latin-1") for path in listed]
                for access, listed in self.rules.paths.items()
            }
            fields["rules"] = {"version": self.rules.version, "paths": paths}
            # A keeper that knows nothing of rules then finds no command, and claims nothing.
            fields["confined_argv"] = fields.pop("argv")
        return line(fields)

    @classmethod
    def decode(cls, data: bytes) -> LaunchSpec:
        sent = json.loads(data)
        fields = {key: value for key, value in sent.items() if key in cls._fields}
        if rules := fields.get("rules"):
            paths = {
                access: [os.fsdecode(path.encode("latin-1")) for path in listed]
                for access, listed in rules["paths"].items()
            }
            fields.update(argv=sent["confined_argv"], rules=Rules(rules["version"], paths))
        fields["folder"] = os.fsdecode(fields["folder"].encode("latin-1"))
        fields["argv"] = [argument.encode("latin-1") for argument in fields["argv"]]
        if isinstance(env := fields["env"], dict):  # From a daemon of release 0.2.
            env = "\0".join(chain.from_iterable(env.items()))
        words = env.encode("latin-1").split(b"\0")
        fields["env"] = dict(zip(words[::2], words[1::2]))
        fields["cwd"] = fields["cwd"].encode("latin-1")
        return cls(**fields)


def line(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"
