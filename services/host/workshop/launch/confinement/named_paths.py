"""Finds the paths outside its own folder that a job says it will use."""

import os
import re
from contextlib import suppress
from itertools import islice

from gpubus.messages.specs import JobSpec
from gpubus.model.job_variables import Environment
from gpubus.services.host.workshop.launch.confinement.barriers import MOST_ENTRIES

MOST_PATHS = 50
MOST_TEXT_BYTES = 2**16
# An absolute path in a word such as `--data=/sets/a`, and the wildcard that ends it, if one does.
_PATH = re.compile(rb"""(?<![\w./~$})*-])(/[\w.][^\s\0'"`:;,|&<>()=$*?\[\]{}]*)([*?\[{])?""")


def in_the_command(spec: JobSpec, env: Environment) -> list[str]:
    """Return the absolute paths in the command, the setup line and the `--env` variables."""
    values = [env.get(name, b"") for name in spec.env_names if not name.startswith(b"GPUBUS_")]
    text = b" ".join([*spec.argv, spec.setup or b"", *values])[:MOST_TEXT_BYTES]
    paths = (os.path.dirname(path) if wildcard else path for path, wildcard in _PATH.findall(text))
    return [os.fsdecode(path) for path in islice(dict.fromkeys(paths), MOST_PATHS)]


def links_in(folder: bytes) -> list[str]:
    """Return the links at the top of a job's folder, such as `data` for `/sets/imagenet`."""
    with suppress(OSError), os.scandir(os.fsdecode(folder)) as entries:
        links = [entry.path for entry in islice(entries, MOST_ENTRIES) if entry.is_symlink()]
        return links[:MOST_PATHS]
    return []
