"""Reads the text files that users give. `decode` is the one place where their bytes become text."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from gpubus.model.errors import InputError

MAX_TEXT_BYTES = 2**20
# UTF-16 counts only with a byte-order mark. cp1252 is what Excel saves, and it lacks five bytes;
# Latin-1 has all 256, so any file has a reading.
_ENCODINGS = ["utf_16", "utf_8", "cp1252", "latin_1"]


class BadLine(InputError):
    """A mistake on one line, raised by code that does not know the name of the file."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


@contextmanager
def errors_in(path: str | os.PathLike[str]) -> Iterator[None]:
    """Put the name of the file before the message of any InputError that the block raises."""
    try:
        yield
    except BadLine as error:
        raise InputError(f"{path}, {error}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def decode(data: bytes) -> str:
    """Return a file's text, without its byte-order mark, in the first encoding that fits it all."""
    from charset_normalizer import from_bytes  # Not at the top: most commands read no such file.

    # The library prefers the reading whose samples look most like prose, and so takes the UTF-8 of
    # "€5" for cp1252. With one empty sample to score, only the order of the encodings decides.
    matches = from_bytes(
        data, cp_isolation=_ENCODINGS, steps=1, chunk_size=0, preemptive_behaviour=False
    )
    return str(matches.best())


def with_unix_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: str | os.PathLike[str], most_bytes: int = MAX_TEXT_BYTES) -> str:
    """Return the text of a user's file, with Unix line ends."""
    return with_unix_line_ends(read_decoded(os.path.expanduser(path), os.fspath(path), most_bytes))


def read_utf8(path: str, name: str, most_bytes: int = MAX_TEXT_BYTES) -> str:
    """Return the text of a file that another tool will read, and will take only in UTF-8."""
    try:
        return _read_bytes(path, name, most_bytes).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{name} is not in UTF-8.\nSave it in that encoding.") from None


def read_decoded(source: str | int, name: str, most_bytes: int) -> str:
    """Return the text of a path or a descriptor, with its own line ends.

    A descriptor stays open. `name` is what an error calls the file.
    """
    return decode(_read_bytes(source, name, most_bytes))


def _read_bytes(source: str | int, name: str, most_bytes: int) -> bytes:
    try:
        with open(source, "rb", closefd=isinstance(source, str)) as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}.") from None
    if len(data) > most_bytes:
        raise InputError(
            f"{name} is over the limit of {most_bytes >> 20} MiB.\nIs it the right file?"
        )
    return data
