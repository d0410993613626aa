"""Follows the modes that programs set in a terminal, such as its alternate screen and mouse.

A shell moves from one terminal to another. The terminal that it leaves must get its usual modes
back, and the new one must be given modes that were set long ago. This module runs on clients too.
"""

from __future__ import annotations

import re

_MODE = re.compile(rb"\x1b\[\?([0-9;]{1,40})([hl])|\x1b([=>c])")
_LONGEST_MODE_BYTES = 44
_ALTERNATE_SCREENS = (47, 1047, 1049)
_ON_BY_DEFAULT = (7, 25)  # Lines wrap, and the cursor shows.
# Cursor keys, the mouse, reports of focus, and bracketed paste.
_OFF_BY_DEFAULT = (*_ALTERNATE_SCREENS, 1, 1000, 1002, 1003, 1004, 1005, 1006, 1015, 2004)
# Questions to a terminal, about its kind, cursor, modes and colours. It answers them by typing.
_QUESTION = re.compile(
    rb"\x1b\[([>=]?0?c|\??[0-9]+n|\??[0-9]+\$p|>0?q|\?u|1[1-9]t|2[01]t)"
    rb"|\x1b\][0-9;a-z]+;\?(\x07|\x1b\\)|\x1bP[$+]q[^\x1b]*\x1b\\"
)


class TerminalModes:
    """The modes that differ from a terminal's usual ones, after the output that it was fed."""

    def __init__(self) -> None:
        self._changed: set[int] = set()
        self._has_application_keypad = False
        self._tail = b""  # A sequence may be cut in two.

    def feed(self, output: bytes) -> None:
        text = self._tail + output
        end = 0
        for match in _MODE.finditer(text):
            end = match.end()
            numbers, switch, letter = match.groups()
            if letter == b"c":  # A full reset.
                self._changed.clear()
            if letter:
                self._has_application_keypad = letter == b"="
                continue
            for mode in map(int, filter(None, numbers.split(b";"))):
                if mode in (_OFF_BY_DEFAULT if switch == b"h" else _ON_BY_DEFAULT):
                    self._changed.add(mode)
                else:
                    self._changed.discard(mode)
        self._tail = text[max(end, len(text) - _LONGEST_MODE_BYTES) :]

    def is_full_screen(self) -> bool:
        return not self._changed.isdisjoint(_ALTERNATE_SCREENS)

    def setting(self) -> bytes:
        """Return the output that gives a fresh terminal these modes."""
        keypad = b"\x1b=" if self._has_application_keypad else b""
        return keypad + b"".join(
            _switch(mode, on=mode in _OFF_BY_DEFAULT) for mode in sorted(self._changed)
        )

    def resetting(self) -> bytes:
        """Return the output that gives the terminal its usual modes and colours back."""
        keypad = b"\x1b>" if self._has_application_keypad else b""
        switches = (_switch(mode, on=mode in _ON_BY_DEFAULT) for mode in sorted(self._changed))
        return keypad + b"".join(switches) + b"\x1b[m"


def without_questions(output: bytes) -> bytes:
    """Return old output as it may be shown again. An answer to it would be taken for keys."""
    return _QUESTION.sub(b"", output)


def _switch(mode: int, *, on: bool) -> bytes:
    return b"\x1b[?%d%s" % (mode, b"h" if on else b"l")
