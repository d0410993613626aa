"""Turns records into plain maps, and checks plain maps against a record's annotations."""

from collections.abc import Callable
from functools import cache
from math import isfinite
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgpack

R = TypeVar("R")
Reader = Callable[[Any], Any]
Signed = Annotated[int, "signed"]
_MISSING = object()
_UNKNOWN = (0, None, None)
# By record: where its rare fields start, and their defaults.
_RARE: dict[type, tuple[int, tuple[Any, ...]]] = {}


class Malformed(ValueError):
    """Data that is not the record it should be. The message never quotes the data."""


def to_plain(value: Any) -> Any:
    """Maps and lists all the way down, as JSON needs."""
    if not isinstance(value, tuple):
        return value
    items = [to_plain(item) for item in value]
    return dict(zip(value._fields, items, strict=True)) if hasattr(value, "_fields") else items


def from_plain(kind: type[R], plain: Any) -> R:
    """Builds a record, ignoring unknown fields so that adjacent releases work together."""
    record: R = _reader(kind)(plain)  # type: ignore[arg-type]
    return record


def pack(value: object) -> bytes:
    # A message may quote a file name that is not UTF-8, and that must not stop a service.
    return msgpack.packb(
        value, default=_one_level, strict_types=True, unicode_errors="backslashreplace"
    )


def unpack_plain(data: bytes) -> Any:
    try:
        return msgpack.unpackb(data)
    except (ValueError, TypeError, msgpack.UnpackException):
        raise Malformed("it is not msgpack") from None


def unpack(kind: type[R], data: bytes) -> R:
    return from_plain(kind, unpack_plain(data))


def with_quick_replace(kind: type[R]) -> type[R]:
    """For a record of many fields: the usual `_replace` looks up each, changed or not."""
    positions = {name: n for n, name in enumerate(kind._fields)}  # type: ignore[attr-defined]

    def replace(record: Any, /, **changes: Any) -> Any:
        values = [*record]
        for name, value in changes.items():
            values[positions[name]] = value
        return tuple.__new__(type(record), values)

    kind._replace = replace  # type: ignore[attr-defined]
    return kind


def rare_from(field: str) -> Callable[[type[R]], type[R]]:
    """A record is packed without its fields from that one on, while all have their defaults.

    So those defaults are part of every format, and may never change.
    """

    def mark(kind: Any) -> Any:
        start = kind._fields.index(field)
        _RARE[kind] = (start, tuple(map(kind._field_defaults.get, kind._fields[start:])))
        return kind

    return mark


def _one_level(value: Any) -> Any:
    if not isinstance(value, tuple):
        raise TypeError(f"a record cannot hold this {type(value).__name__}")
    if type(value) is tuple:
        return [*value]
    start, defaults = _RARE.get(type(value), (0, None))
    kept = value[:start] if start and value[start:] == defaults else value
    return dict(zip(value._fields, kept, strict=False))  # type: ignore[attr-defined]


@cache
def _reader(kind: Any) -> Reader:
    origin, args = get_origin(kind), get_args(kind)
    if kind == Signed:
        return lambda value: (
            -_read_int(-value) if type(value) is int and value < 0 else _read_int(value)
        )
    if origin in (Union, UnionType):
        (inner,) = (_reader(arg) for arg in args if arg is not NoneType)
        return lambda value: None if value is None else inner(value)
    if origin is Literal:
        return lambda value: value if value in args else _fail("one of " + ", ".join(args))
    if origin is tuple:
        return _tuple_reader(_reader(args[0]), None if args[-1] is ... else len(args))
    if origin is dict:
        key, item = map(_reader, args)
        return lambda value: {key(k): item(v) for k, v in _reader(dict)(value).items()}
    if hasattr(kind, "_fields"):
        return _record_reader(kind)
    if kind is int:
        return _read_int
    if kind is float:
        return _read_float
    return lambda value: value if type(value) is kind else _fail(kind.__name__)


def _record_reader(kind: Any) -> Reader:
    defaults = [kind._field_defaults.get(name, _MISSING) for name in kind._fields]
    required = [name for name in kind._fields if name not in kind._field_defaults]
    fields = {
        name: (position, _reader(kind.__annotations__[name]), defaults[position])
        for position, name in enumerate(kind._fields)
    }

    def read(plain: Any) -> Any:
        if type(plain) is not dict:
            _fail("a map")
        values = defaults.copy()
        try:
            for name, value in plain.items():
                position, read_field, default = fields.get(name, _UNKNOWN)
                if value is not default and read_field:  # Most fields are None, False or 0.
                    values[position] = read_field(value)
        except Malformed as error:
            raise Malformed(f"{name}: {error}") from None
        for name in required:
            if name not in plain:
                raise Malformed(f"{name} is missing")
        return tuple.__new__(kind, values)

    return read


def _tuple_reader(read_item: Reader, length: int | None) -> Reader:
    def read(plain: Any) -> Any:
        if type(plain) is not list or length not in (None, len(plain)):
            _fail("a list")
        return tuple(map(read_item, plain))

    return read


def _read_int(value: Any) -> Any:
    # Only a Signed is negative. The bound leaves room to count on within SQLite's integers.
    return value if type(value) is int and 0 <= value < 2**62 else _fail("a whole number")


def _read_float(value: Any) -> Any:
    return float(value) if type(value) in (float, int) and isfinite(value) else _fail("a number")


def _fail(expected: str) -> Any:
    raise Malformed(f"expected {expected}")
