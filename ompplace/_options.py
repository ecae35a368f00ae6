"""The plan options, checked and put in one form, whether typed or passed as keywords."""

from __future__ import annotations

from ompplace._cpuset import CpuSet
from ompplace._errors import PlanError
from ompplace._mask import parse_mask
from ompplace._record import Record
from ompplace._text import brief

TYPE_CHECKING = False
if TYPE_CHECKING:
    import os
    from collections.abc import Iterable, Mapping
    from typing import Any, TypedDict

    class OptionKeywords(TypedDict, total=False):
        rank: int | None
        strategy: str | None
        smt: int | str | None
        cpus: str | Iterable[int] | None
        map: str | Iterable[str | Iterable[int]] | None
        threads: int | None
        equal: bool
        reserve: int
        kind: str
        near: str | Iterable[str] | None
        bind: str
        memory: str
        runtime: str | os.PathLike[str]
        claim: int | None
        wait: bool
        home: bool
        inherit: bool


ALL_SIBLINGS = 65536
CHOICES = {
    "strategy": ("auto", "all", "sockets", "nodes", "books", "l3", "cores"),
    "kind": ("all", "performance", "efficiency"),
    "bind": ("auto", "threads", "strict", "worker", "none"),
    "memory": ("auto", "bind", "prefer", "interleave", "none"),
}
_LOWEST = {"workers": 1, "rank": 0, "smt": 1, "threads": 1, "reserve": 0, "claim": 1}


class Options(Record):
    """None stands for an option that was not given."""

    workers: int | None = None
    rank: int | None = None
    strategy: str | None = None
    smt: int | None = None
    cpus: CpuSet | None = None
    map: tuple[CpuSet, ...] | None = None
    threads: int | None = None
    equal: bool = False
    reserve: int = 0
    kind: str = "all"
    near: tuple[str, ...] | None = None
    bind: str = "auto"
    memory: str = "auto"
    runtime: str = "auto"
    claim: int | None = None
    wait: bool = False
    home: bool = True
    inherit: bool = False

    @property
    def has_layout(self) -> bool:
        """Whether the options say who the workers are, so that no launcher does."""
        return bool(self.workers or self.map or self.strategy or self.claim)


def _number(name: str, value: Any) -> int:
    if name == "smt" and value == "all":
        return ALL_SIBLINGS
    number = -1
    if isinstance(value, str):
        if value.strip().isdecimal() and len(value) < 20:
            number = int(value)
    elif hasattr(value, "__index__") and not isinstance(value, bool):
        number = int(value)
    if not _LOWEST[name] <= number <= 65536:
        other = ", or 'all'" if name == "smt" else ""
        raise PlanError(f"--{name} {value!r:.40}: use a whole number from {_LOWEST[name]} to 65536{other}")
    return number


def _mask(name: str, value: Any) -> CpuSet:
    try:
        cpus = parse_mask(value) if isinstance(value, str) else CpuSet(value)
    except (ValueError, TypeError) as error:
        raise PlanError(f"{name}: {error}") from None
    if not cpus:
        raise PlanError(f"{name} names no CPU; write a list such as 0-3,8")
    return cpus


def parse_map(value: Any, name: str = "--map") -> tuple[CpuSet, ...]:
    if isinstance(value, str):
        value = value.strip("\ufeff \t\r\n'\"\u2018\u2019\u201c\u201d").replace("\uff5c", "|").split("|")
    shares, seen = [], CpuSet()
    for rank, item in enumerate(value):
        shares.append(_mask(f"{name} (worker {rank})", item))
        if not seen.isdisjoint(shares[-1]):
            raise PlanError(f"{name} names CPU {brief(seen & shares[-1])} twice; give each to one worker")
        seen |= shares[-1]
    if not shares:
        raise PlanError(f"{name} names no worker; write it as in '0-3|4-7'")
    return tuple(shares)


def _convert(name: str, value: Any) -> Any:
    if name in _LOWEST:
        return _number(name, value)
    if name in CHOICES:
        word = value.strip().lower() if isinstance(value, str) else value
        if word not in CHOICES[name]:
            raise PlanError(f"--{name} {value!r:.40}: use one of {', '.join(CHOICES[name])}")
        return word
    if name == "cpus":
        return _mask("--cpus", value)
    if name == "map":
        return parse_map(value)
    if name == "near":
        devices = tuple(item.strip() for item in (value.split(",") if isinstance(value, str) else value))
        if not devices or not all(devices):
            raise PlanError(f"--near {value!r}: name a device for each worker, as in gpu:0,gpu:1")
        return devices
    return str(value) if name == "runtime" else bool(value)


def parse_options(given: Mapping[str, Any]) -> Options:
    for name in given:
        if name not in Options._fields:
            raise TypeError(f"unknown option {name!r}; the options are {', '.join(Options._fields)}")
    options = Options(**{name: _convert(name, value) for name, value in given.items() if value is not None})
    choosers = {
        "--map": options.map is not None,
        "--near": options.near is not None,
        "--strategy": options.strategy not in (None, "auto"),
    }
    clash = [flag for flag, used in choosers.items() if used]
    if options.map is not None:
        clash += ["--claim"] * bool(options.claim) + ["--kind"] * (options.kind != "all")
    if len(clash) > 1:
        raise PlanError(f"{clash[0]} and {clash[1]} both say where workers go; drop one of them")
    if options.wait and not options.claim:
        raise PlanError("--wait waits for the cores of a claim; add --claim N")
    return options
