"""The safe rule: a preload must serve every OpenMP call of every consumer that it captures.

Otherwise a consumer's calls split between two runtimes, and it computes wrong numbers without an error.
"""

from __future__ import annotations

from ompplace._protocol import GNU, KMP_FAMILIES
from ompplace._record import Record
from ompplace._runtime.survey import SYSTEM

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from ompplace._runtime.survey import Library

CLASH, LACKING, UNREADABLE = "clash", "lacking", "unreadable"
_parsed: dict[str, tuple[int, ...]] = {}  # functools.cache would cost an import


def _numbers(version: str) -> tuple[int, ...]:
    if version not in _parsed:
        parts = version.rpartition("_")[2].split(".")
        _parsed[version] = tuple(int(part) for part in parts if part.isdecimal() and len(part) < 9)
    return _parsed[version]


def _highest(copy: Library, prefix: str) -> str:
    if prefix not in copy.highest:
        names = [name for name in copy.elf.versions if name.startswith(prefix)]
        copy.highest[prefix] = max(names, key=_numbers, default="")
    return copy.highest[prefix]


def version_of(copy: Library) -> str:
    return _highest(copy, "GOMP_" if copy.family == GNU else "OMP_") or "unversioned"


def newness(copy: Library) -> tuple[tuple[int, ...], ...]:
    return _numbers(_highest(copy, "GOMP_")), _numbers(_highest(copy, "OMP_"))


def preference(copy: Library) -> tuple[object, ...]:
    """The newest; on a tie torch's, then any that the program brought along."""
    return newness(copy), copy.owner.startswith("torch "), copy.owner != SYSTEM, copy.path


class Objection(Record):
    """`detail` is the symbol or version that is lacking, or the error that a damaged file gave."""

    cause: str
    consumer: Library
    detail: str = ""

    def __str__(self) -> str:
        if self.cause == CLASH:
            family = self.consumer.family
            return f"{self.consumer} loads the {family} runtime, and the two abort or hang together"
        if self.cause == UNREADABLE:
            return f"it or {self.consumer} is damaged: {self.detail}"
        return f"it lacks {self.detail}, which {self.consumer} needs"


def objection(copy: Library, consumers: Iterable[Library]) -> Objection | None:
    """Why preloading `copy` would be unsafe, or None."""
    for consumer in consumers:
        if {copy.family, consumer.family} == KMP_FAMILIES:
            return Objection(cause=CLASH, consumer=consumer)
        try:
            missing = _missing(copy, consumer)
        except (OSError, ValueError) as error:
            return Objection(cause=UNREADABLE, consumer=consumer, detail=str(error))
        if missing:
            return Objection(cause=LACKING, consumer=consumer, detail=missing)
    return None


def _missing(copy: Library, consumer: Library) -> str | None:
    if copy.family == consumer.family == GNU and consumer.needs:
        lacking = consumer.needs.difference(copy.elf.versions)
        return max(sorted(lacking), key=_numbers) if lacking else None
    if not consumer.symbols():
        return None
    # libomp and libiomp5 define versions that they fill only in part, so here the symbols decide.
    defined = copy.symbols()
    names = {name for name, _ in defined}
    unserved = {
        (name, version or "")
        for name, version in consumer.symbols()
        if (name, version) not in defined and (version or name not in names)
    }
    # A consumer none of whose calls the preload captures goes on using its own runtime, whole.
    if not unserved or (consumer.family != GNU and len(unserved) == len(consumer.symbols())):
        return None
    return "@".join(filter(None, min(unserved)))
