"""Says which jobs count as the same command, when their speeds on different GPUs are compared.

Two jobs are the same **command** if they have the same user, folder, name, command line and number
of GPUs. They are of one **family** if they differ only in the numbers in their names and command
lines, as `--seed 1` and `--seed 2` do.
"""

import re
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

from gpubus.messages.specs import JobSpec

KEY_BYTES = 12
_NUMBER = re.compile(rb"[0-9][0-9.]*(?:[eE][-+]?[0-9]+)?")


class CommandKeys(NamedTuple):
    """The digests that stand for a command and for its family."""

    command: bytes
    family: bytes


def command_keys(user: str, spec: JobSpec) -> CommandKeys:
    return _keys(user, spec.total_gpus(), spec.cwd, spec.name, spec.argv)


@lru_cache(maxsize=2048)
def _keys(user: str, gpus: int, cwd: bytes, name: str, argv: tuple[bytes, ...]) -> CommandKeys:
    owner = ascii((user, gpus, cwd)).encode()
    words = b"\0".join([name.encode(errors="backslashreplace"), *argv])
    return CommandKeys(
        command=_digest(owner + words, person=b"command"),
        family=_digest(owner + _NUMBER.sub(b"0", words), person=b"family"),
    )


def _digest(text: bytes, person: bytes) -> bytes:
    return blake2b(text, digest_size=KEY_BYTES, person=person).digest()
