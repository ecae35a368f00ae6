"""Frozen value classes. Importing dataclasses would take as long as planning a whole machine."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, ClassVar

    from typing_extensions import Self, dataclass_transform
else:

    def dataclass_transform(**options):
        return lambda cls: cls


_set_attribute = object.__setattr__


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Record:
    """A subclass's annotations, and its bases', are its fields. Class attributes are the defaults.

    Fields are given by keyword. Those named in `_incidental` take no part in equality, hash or repr.
    """

    _incidental: ClassVar[tuple[str, ...]] = ()
    _fields: ClassVar[tuple[str, ...]] = ()
    _accepted: ClassVar[frozenset[str]] = frozenset()
    _required: ClassVar[frozenset[str]] = frozenset()

    def __init_subclass__(cls) -> None:
        declared = dict.fromkeys([*cls._fields, *cls.__annotations__])
        cls._fields = tuple(name for name in declared if name not in cls._incidental)
        cls._accepted = cls._accepted.union(declared)
        cls._required = frozenset(name for name in cls._accepted if not hasattr(cls, name))

    def __init__(self, **fields: Any) -> None:
        if not self._accepted.issuperset(fields):
            raise TypeError(f"a {type(self).__name__} has no field {min(fields.keys() - self._accepted)!r}")
        if not self._required.issubset(fields):
            missing = min(self._required - fields.keys())
            raise TypeError(f"a {type(self).__name__} needs the field {missing!r}")
        _set_attribute(self, "__dict__", fields)

    @classmethod
    def _unchecked(cls, fields: dict[str, Any]) -> Self:
        """For the planner's loop over the workers, a tenth of whose time the checks would take."""
        record = object.__new__(cls)
        _set_attribute(record, "__dict__", fields)
        return record

    def _values(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self._fields)

    def _asdict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._fields}

    def _replace(self, **changes: Any) -> Self:
        kept = {name: value for name, value in self.__dict__.items() if name in self._accepted}
        return type(self)(**{**kept, **changes})

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a {type(self).__name__} cannot be changed")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"a {type(self).__name__} cannot be changed")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and type(other) is type(self) and self._values() == other._values()

    def __hash__(self) -> int:
        return hash(self._values())

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._fields)
        return f"{type(self).__name__}({fields})"
