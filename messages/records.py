"""Records: the typed, frozen values that cross the bus and are kept on disk.

A record is a msgspec struct, which is built with keywords and read by field name:

    class Lease(Record, frozen=True, kw_only=True):
        host: str
        number: Natural

The msgpack package writes a record as a map of its fields, and msgspec checks such a map against
the record's annotations. A field that the reader does not know is ignored, and one that is missing
takes its default. That is how two releases work together, so a new field must have a default.
"""

import sys
from functools import cache
from itertools import compress
from operator import is_not
from typing import Annotated, Any, Self, TypeVar

import msgpack
import msgspec
from msgspec import Meta, structs

R = TypeVar("R")

# A record's numbers use these types, and never a bare `int` or `float`, so that nothing absurd gets
# in. The bound on integers leaves room to count on within SQLite's.
MAX_NATURAL = 2**62 - 1
Natural = Annotated[int, Meta(ge=0, lt=MAX_NATURAL + 1)]
Signed = Annotated[int, Meta(gt=-(2**62), lt=2**62)]
Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
Measured = Annotated[float, Meta(description="A job's own number, which may be NaN or infinite.")]

_ALWAYS_WRITTEN = object()


class Record(msgspec.Struct, frozen=True, gc=False):
    """The base of all records. No record refers back to itself, so the collector can skip them."""

    def _replace(self, **changes: Any) -> Self:
        """Return a copy with these fields changed. The name is that of a NamedTuple's method."""
        return structs.replace(self, **changes)


class Malformed(ValueError):
    """Data that is not the record it should be."""


def to_plain(record: Record) -> Any:
    """Return the record as maps and sequences all the way down, as JSON needs."""
    return msgspec.to_builtins(record, builtin_types=(bytes,))


def from_plain(kind: type[R], plain: Any) -> R:
    """Check decoded msgpack or JSON against a record's annotations, and build the record."""
    try:
        return msgspec.convert(plain, kind, builtin_types=(bytes,))
    except msgspec.ValidationError as error:
        raise Malformed(_in_our_words(str(error))) from None


def _in_our_words(message: str) -> str:
    """Return msgspec's message with the field's path first, as in "spec: gpus: Expected `int`".

    The result has no part of the data in it, since that may be a secret.
    """
    problem, separator, path = message.rpartition(" - at `$")
    if not separator:
        problem, path = message, ""
    if problem.startswith("Invalid enum value"):
        problem = "Expected one of its choices"
    return ": ".join([*filter(None, path.rstrip("`").split(".")), problem])


def pack(value: object, *, whole: bool = False) -> bytes:
    """Return the value as msgpack.

    Unless `whole` is set, a field that has an empty default (None, False, 0 or "") is left out when
    it has that value. So those defaults are part of every format, and may never change.
    """
    # A message may quote a file name that is not UTF-8, and that must not stop a service.
    packer = msgpack.Packer(
        default=structs.asdict if whole else _fields_that_are_set,
        unicode_errors="backslashreplace",
    )
    return packer.pack(value)


def unpack_plain(data: bytes) -> Any:
    try:
        return msgpack.unpackb(data)
    except (ValueError, TypeError, msgpack.UnpackException):
        raise Malformed("it is not msgpack") from None


def unpack(kind: type[R], data: bytes) -> R:
    return from_plain(kind, unpack_plain(data))


def _fields_that_are_set(record: Any) -> dict[str, Any]:
    values = structs.astuple(record)
    is_set = map(is_not, values, _empty_defaults(record.__class__))
    return dict(compress(zip(record.__struct_fields__, values), is_set))  # noqa: B905


@cache
def _empty_defaults(kind: type[Record]) -> list[object]:
    """Return, for each field in order, the value at which `pack` leaves that field out."""
    return [
        _ALWAYS_WRITTEN if field.default is msgspec.NODEFAULT or field.default else field.default
        for field in structs.fields(kind)
    ]
