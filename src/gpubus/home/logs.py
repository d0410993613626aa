"""A service's own log: JSON lines in a rotated file, and readable lines on a terminal."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from gpubus.home.machine import now_s
from gpubus.home.paths import Home, make_private

Level = Literal["debug", "info", "warning", "error"]
FILE_BYTES = 8 * 2**20
OLD_FILES = 3
_encode = json.JSONEncoder(default=str, check_circular=False).encode


class RotatedFile:
    """Nothing is buffered, so each line survives a `kill -9`. A full disk only loses lines."""

    def __init__(self, path: Path, limit_bytes: int | None) -> None:
        self._path, self._limit_bytes = path, limit_bytes
        self._cut_off = b""  # The rest of a line for which the disk had no room.
        self._fd = self._open()
        self._size_bytes = os.fstat(self._fd).st_size

    def append(self, line: bytes) -> None:
        try:
            if self._cut_off:
                self._write(self._cut_off)
            if not self._cut_off:
                if self._limit_bytes and self._size_bytes + len(line) >= self._limit_bytes:
                    self._rotate(self._limit_bytes - len(line))
                self._write(line)
        except OSError:
            pass

    def close(self) -> None:
        os.close(self._fd)

    def _write(self, data: bytes) -> None:
        written = os.write(self._fd, data)
        self._size_bytes += written
        self._cut_off = data[written:]

    def _rotate(self, from_bytes: int) -> None:
        self._size_bytes = os.fstat(self._fd).st_size  # Someone may have emptied it.
        if self._size_bytes >= from_bytes:
            names = [str(self._path), *(f"{self._path}.{n}" for n in range(1, OLD_FILES + 1))]
            for n in reversed(range(OLD_FILES)):
                with suppress(FileNotFoundError):
                    os.replace(names[n], names[n + 1])
            old, self._fd, self._size_bytes = self._fd, self._open(), 0
            os.close(old)

    def _open(self) -> int:
        return os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)


class Log:
    """Each line is an event, as a run folder has them: `t`, `node`, `event` and its fields."""

    def __init__(
        self, node: str, file: RotatedFile, echo: Callable[[dict[str, Any]], None] | None
    ) -> None:
        self._node, self._file, self._echo = node, file, echo
        self._opening = f'{{"node": {_encode(node)}, "t": '

    def write(self, level: Level, event: str, t: float, fields: Mapping[str, object]) -> None:
        self.write_all([(level, event, t, fields)])

    def write_all(self, events: Iterable[tuple[Level, str, float, Mapping[str, object]]]) -> None:
        lines = [
            {"node": self._node, "t": t, **fields, "event": event, "level": level}
            for level, event, t, fields in events
        ]
        # As one list, and then cut up, since starting the encoder costs as much as a line.
        text = _encode(lines)[1:-1].replace(f", {self._opening}", f"\n{self._opening}")
        self._file.append(f"{text}\n".encode())
        for line in lines:
            if self._echo and line["level"] != "debug":
                self._echo(line)

    def debug(self, event: str, **fields: object) -> None:
        self.write("debug", event, now_s(), fields)

    def info(self, event: str, **fields: object) -> None:
        self.write("info", event, now_s(), fields)

    def warning(self, event: str, **fields: object) -> None:
        self.write("warning", event, now_s(), fields)

    def exception(self, event: str) -> None:
        """As text, and so without the local variables, which may hold a job's environment."""
        import traceback

        self.write("error", event, now_s(), {"exception": traceback.format_exc().rstrip("\n")})


def open_log(home: Home, name: str, *, console: bool, rotate: bool = True) -> Log:
    file = RotatedFile(make_private(home.logs) / f"{name}.jsonl", FILE_BYTES if rotate else None)
    if not console:
        return Log(name, file, None)
    from gpubus.home.console import Console  # Its renderer takes longer to load than a service.

    return Log(name, file, Console().show)
