"""Reads the text files that users give."""

import codecs
import os

from gpubus.model.errors import InputError

MAX_TEXT_BYTES = 2**20


def read_text(path: str | os.PathLike[str], most_bytes: int = MAX_TEXT_BYTES) -> str:
    """A user's text file, whatever its byte-order mark and line ends."""
    text = read_decoded(os.path.expanduser(path), os.fspath(path), most_bytes)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_decoded(source: str | int, name: str, most_bytes: int) -> str:
    """From a path, or from a descriptor, which stays open."""
    try:
        with open(source, "rb", closefd=isinstance(source, str)) as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}.") from None
    if len(data) > most_bytes:
        raise InputError(
            f"{name} is over the limit of {most_bytes >> 20} MiB.\nIs it the right file?"
        )
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    return data.decode("utf-8-sig", errors="surrogateescape")
