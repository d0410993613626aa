"""Turns records into plain maps, and checks plain maps against a record's annotations."""

from collections.abc import Callable
from functools import cache
from itertools import compress
from math import isfinite
from operator import is_not
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgpack

R = TypeVar("R")
Reader = Callable[[Any], Any]
Signed = Annotated[int, "signed"]
_MISSING = object()
_UNKNOWN = (0, None, None)
_AS_IS = (str, bytes, bool)  # Their type is all that there is to check.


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


def pack(value: object, *, whole: bool = False) -> bytes:
    """Unless `whole`, it leaves out each field that is at an empty default: None, False, 0, "".

    So those defaults are part of every format, and may never change.
    """
    # A message may quote a file name that is not UTF-8, and that must not stop a service.
    return msgpack.Packer(
        default=_every_field if whole else _fields_that_are_set,
        strict_types=True,
        unicode_errors="backslashreplace",
    ).pack(value)


def unpack_plain(data: bytes) -> Any:
    try:
        return msgpack.unpackb(data)
    except (ValueError, TypeError, msgpack.UnpackException):
        raise Malformed("it is not msgpack") from None


def unpack(kind: type[R], data: bytes) -> R:
    return from_plain(kind, unpack_plain(data))


def _every_field(value: Any) -> Any:
    return [*value] if type(value) is tuple else dict(zip(_layout(value.__class__)[0], value))  # noqa: B905


def _fields_that_are_set(value: Any) -> Any:
    if type(value) is tuple:
        return [*value]
    names, empties = _layout(value.__class__)
    return dict(compress(zip(names, value), map(is_not, value, empties)))  # noqa: B905


@cache
def _layout(kind: Any) -> tuple[tuple[str, ...], list[object]]:
    if not hasattr(kind, "_fields"):
        raise TypeError(f"a record cannot hold this {kind.__name__}")
    defaults = [kind._field_defaults.get(name, _MISSING) for name in kind._fields]
    return kind._fields, [_MISSING if default else default for default in defaults]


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
    required = frozenset(kind._fields) - kind._field_defaults.keys()
    fields = {}
    for position, name in enumerate(kind._fields):
        wanted = kind.__annotations__[name]
        plain_type = next((each for each in (wanted, *get_args(wanted)) if each in _AS_IS), None)
        is_a_choice = get_origin(wanted) in (None, Union, UnionType)
        fields[name] = (position, plain_type if is_a_choice else None, _reader(wanted))

    def read(plain: Any) -> Any:
        if type(plain) is not dict:
            _fail("a map")
        values = defaults.copy()
        try:
            for name, value in plain.items():
                position, plain_type, read_field = fields.get(name, _UNKNOWN)
                if type(value) is plain_type:
                    values[position] = value
                elif read_field:
                    values[position] = read_field(value)
        except Malformed as error:
            raise Malformed(f"{name}: {error}") from None
        if not required <= plain.keys():
            raise Malformed(f"{kind._fields[values.index(_MISSING)]} is missing")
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
