"""Keeps the garbage collector from walking loaded code, which is a sixth of a command's time."""

import gc

_USUAL = gc.get_threshold()
_WHILE_LOADING = 100_000  # More objects than any command or service makes by importing.


def hold_off() -> None:
    gc.set_threshold(_WHILE_LOADING)


def settle(*, stays_rare: bool = False) -> None:
    """All that exists now is kept for good, and is not walked even when the process exits."""
    gc.freeze()
    if not stays_rare:
        gc.set_threshold(*_USUAL)
