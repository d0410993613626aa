"""The lock that lets one command at a time change a home's settings or services."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpubus.cluster.local.lost_files import finish_interrupted_install
from gpubus.home.epoch_file import may_be_fenced
from gpubus.home.files import locked
from gpubus.home.paths import Home, make_private
from gpubus.model.errors import GpubusError


@contextmanager
def control_lock(home: Home) -> Iterator[None]:
    """Hold the lock. A head that has been fenced is first made a member."""
    home.refuse_in_a_job()
    make_private(home.state)
    with locked(home.run / "control.lock"):
        with suppress(GpubusError):  # As below.
            finish_interrupted_install(home)
        if may_be_fenced(home):
            from gpubus.cluster.local.step_down import step_down_if_fenced

            with suppress(GpubusError):  # `down` must still work. A supervisor would report it.
                if news := step_down_if_fenced(home):
                    print(news, file=sys.stderr)
        yield
