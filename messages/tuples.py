"""`Record` is `NamedTuple`, but quicker to define and to `_replace`.

Every command defines a hundred records as it starts, and builds a few. Most of a NamedTuple's cost
is compiling its constructor, so here that waits for the first call.
"""

from collections import namedtuple
from typing import TYPE_CHECKING, Any

_MOST_FIELDS = 48
_NAMES = [f"f{position}" for position in range(_MOST_FIELDS)]
_WIDEST = namedtuple("_WIDEST", _NAMES)  # type: ignore[misc]
_GETTERS = [getattr(_WIDEST, name) for name in _NAMES]


class _RecordType(type):
    def __new__(cls, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> Any:
        kind: Any = super().__new__(cls, name, bases, {**body, "__slots__": ()})
        kind._fields = fields = tuple(kind.__annotations__)
        kind.__match_args__ = fields  # type: ignore[misc]
        kind._field_defaults = {field: body[field] for field in fields if field in body}
        kind._positions = {field: position for position, field in enumerate(fields)}
        for field, position in kind._positions.items():
            setattr(kind, field, _GETTERS[position])
        return kind


class _Record(tuple[Any, ...], metaclass=_RecordType):
    def __new__(cls: Any, /, *values: Any, **named: Any) -> Any:
        usual: Any = namedtuple(cls.__name__, cls._fields, defaults=cls._field_defaults.values())  # type: ignore[misc]
        cls.__new__ = usual.__new__
        return cls(*values, **named)

    def _replace(self: Any, /, **changes: Any) -> Any:
        values = [*self]
        for field, value in changes.items():
            values[self._positions[field]] = value
        return tuple.__new__(type(self), values)

    def _asdict(self: Any) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)

    def __repr__(self) -> str:
        fields = ", ".join(f"{field}={value!r}" for field, value in self._asdict().items())
        return f"{type(self).__name__}({fields})"


if TYPE_CHECKING:
    from typing import NamedTuple as Record
else:
    Record = _Record

__all__ = ["Record"]
