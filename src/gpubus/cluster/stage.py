"""The throwaway home that a scenario's processes share: the first makes it, the last removes it."""

import fcntl
import hashlib
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from gpubus.cluster.plan import Node, plain_name, provision
from gpubus.home.files import locked
from gpubus.home.paths import Home


@contextmanager
def scenario_home(base: Home, path: Path, nodes: Sequence[Node]) -> Iterator[Home]:
    digest = hashlib.sha256(bytes(path.resolve())).hexdigest()[:8]
    home = Home.locate(base.state / "scenarios" / f"{plain_name(path.stem, 'scenario')}-{digest}")
    turn = base.state / "scenarios" / "lock"
    with locked(turn):
        cast = _join(home)
        if _alone(cast):  # Whatever is here was left by a run that was killed.
            cast.close()
            shutil.rmtree(home.state)
            cast = _join(home)
            provision(home, nodes)
        fcntl.flock(cast, fcntl.LOCK_SH)
    try:
        yield home
    finally:
        with locked(turn), cast:
            if _alone(cast):
                shutil.rmtree(home.state, ignore_errors=True)


def _join(home: Home) -> TextIO:
    """Every process of the run holds a shared lock on this file."""
    home.state.mkdir(mode=0o700, exist_ok=True)
    return (home.state / "cast.lock").open("a")


def _alone(cast: TextIO) -> bool:
    try:
        fcntl.flock(cast, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
