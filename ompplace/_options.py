"""The plan options. Each is declared once, in `Options`, for the parser, the help and the integrations."""

from __future__ import annotations

import os

from ompplace._cpuset import CpuSet
from ompplace._errors import PlanError
from ompplace._mask import parse_mask
from ompplace._protocol import ALLOCATORS, DISABLE, FAMILIES, SYSTEM_ALLOCATOR, WORDS_FOR_NO, packed, unpacked
from ompplace._record import Record
from ompplace._text import brief, either, unquoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

    Convert = Callable[[str, Any], Any]  # from the flag, for messages, and the value as it was given

ALL_SIBLINGS = 65536
KEEP = "keep"
EACH_GPU = "gpu"
JOBLIB, RAY = "joblib", "ray"
_YES, _NO = ("true", "yes", "on", "1"), WORDS_FOR_NO


class Option(Record):
    """One option. Without a `value`, the placeholder in the help, it is a switch that inverts `default`."""

    flag: str
    help: str
    value: str = ""
    short: str = ""
    default: Any = None
    convert: Convert | None = None
    words: tuple[str, ...] = ()  # values that a shell can offer
    integrations: tuple[str, ...] = ()  # those that take it as a keyword
    needs_run: bool = False  # it means nothing to a verb that starts no worker


def _number(lowest: int, words: Mapping[str, Any] = {}) -> Convert:
    def convert(flag: str, value: Any) -> Any:
        number = -1
        if isinstance(value, str):
            word = unquoted(value).lower()
            if word in words:
                return words[word]
            number = int(word) if word.isdecimal() and len(word) < 20 else -1
        elif hasattr(value, "__index__") and not isinstance(value, bool):
            number = int(value)
        if not lowest <= number <= 65536:
            others = "".join(f", or {word!r}" for word in words)
            raise PlanError(f"{flag} {value!r:.40}: use a whole number from {lowest} to 65536{others}")
        return number

    return convert


def _is_a_list_of_masks(text: str) -> bool:
    """The kernel and hwloc write one mask in lower-case words of 8 digits, and hwloc shortens only a zero."""
    first, *rest = (word.strip() for word in text.strip("\ufeff \t\r\n'\"[]()").split(","))
    if not first.lower().startswith("0x"):
        return False
    digits = [word.lower().removeprefix("0x") for word in rest]
    is_capitals = all(word.startswith("0x") for word in rest) and text != text.lower()
    return any(len(each) != 8 and each not in ("", "0") for each in digits) or (is_capitals and bool(rest))


def _mask(flag: str, value: Any) -> CpuSet:
    if isinstance(value, str) and _is_a_list_of_masks(value):
        raise PlanError(
            f"{flag} {value!r:.60} is ambiguous: Slurm means a mask for each task, and the kernel one "
            f"wide mask; for the first write --map {value.replace(',', '|')!r:.60}, "
            "and for the second one hex number"
        )
    try:
        cpus = parse_mask(value) if isinstance(value, str) else CpuSet(value)
    except (ValueError, TypeError) as error:
        raise PlanError(f"{flag}: {error}") from None
    if not cpus:
        raise PlanError(f"{flag} names no CPU; write a list such as 0-3,8")
    return cpus


def parse_map(flag: str, value: Any) -> tuple[CpuSet, ...]:
    if isinstance(value, str):
        value = value.strip("\ufeff \t\r\n'\"\u2018\u2019\u201c\u201d").replace("\uff5c", "|").split("|")
    shares, seen = [], CpuSet()
    for rank, item in enumerate(value):
        shares.append(_mask(f"{flag} (worker {rank})", item))
        if not seen.isdisjoint(shares[-1]):
            raise PlanError(f"{flag} names CPU {brief(seen & shares[-1])} twice; give each to one worker")
        seen |= shares[-1]
    if not shares:
        raise PlanError(f"{flag} names no worker; write it as in '0-3|4-7'")
    return tuple(shares)


def _devices(flag: str, value: Any) -> tuple[str, ...]:
    words = (unquoted(item) for item in (value.split(",") if isinstance(value, str) else value))
    devices = tuple(
        word.lower() if word.lower().partition(":")[0] in ("gpu", "cuda") else word for word in words
    )
    if not devices or not all(devices):
        raise PlanError(f"{flag} {value!r}: name a device for each worker, as in gpu:0,gpu:1")
    return devices


def _runtime(flag: str, value: Any) -> str:
    word = unquoted(str(value)).lower()
    return word if word in ("auto", "none", *FAMILIES) else str(value)


def _allocator(flag: str, value: Any) -> str | None:
    word = unquoted(str(value)).lower()
    if word in ("none", SYSTEM_ALLOCATOR) or word.removeprefix("lib") in ALLOCATORS:
        return None if word == "none" else word.removeprefix("lib")
    if "/" not in word and not os.path.isfile(str(value)):
        raise PlanError(
            f"{flag} {value!r:.40}: use {either([*ALLOCATORS, SYSTEM_ALLOCATOR, 'the path of a library'])}"
        )
    return os.path.abspath(os.path.expanduser(str(value)))


def is_off(text: str) -> bool:
    """For a variable that switches something off."""
    return unquoted(text).lower() in _NO and bool(unquoted(text))


def is_disabled(environ: Mapping[str, str]) -> bool:
    """Any value counts that does not say no, so that a typo cannot keep ompplace on."""
    return unquoted(environ.get(DISABLE, "")).lower() not in _NO


def truth(name: str, value: Any) -> bool:
    """Text, as from a settings file or a variable, counts by what it says."""
    if not isinstance(value, str):
        return bool(value)
    word = unquoted(value).lower()
    if word not in (*_YES, *_NO):
        raise PlanError(f"{name} {value!r:.40}: use True or False")
    return word in _YES


def _valued(flag: str, value: str, convert: Convert, help: str, **more: Any) -> Any:
    return Option(flag=flag, value=value, convert=convert, help=help, **more)


def _switch(flag: str, help: str, default: bool = False, **more: Any) -> Any:
    return Option(flag=flag, convert=truth, help=help, default=default, **more)


def _choice(flag: str, words: str, suffix: str = "", **more: Any) -> Any:
    choices = words.split()

    def convert(flag: str, value: Any) -> str:
        word = unquoted(value).lower() if isinstance(value, str) else value
        if word not in choices:
            raise PlanError(f"{flag} {value!r:.40}: use one of {', '.join(choices)}")
        return str(word)

    return _valued(flag, flag[2].upper(), convert, either(choices) + suffix, words=tuple(choices), **more)


_POOLS = (JOBLIB, RAY)


class Options(Record):
    """The options, checked and in one form, whether typed or passed. None stands for one not given."""

    workers: int | None = _valued(
        "--workers", "N", _number(1), "copies of the command (1, or one a domain of --strategy)", short="-n"
    )
    children: int | None = _valued(
        "--children", "N", _number(0), "size of the command's own pool (read from a known command)"
    )
    rank: int | None = _valued("--rank", "I", _number(0), "only worker I (all, or the launcher's local rank)")
    strategy: str | None = _choice(
        "--strategy", "auto all sockets nodes books l3 cores", integrations=(JOBLIB,)
    )
    smt: int | None = _valued(
        "--smt",
        "N|all",
        _number(1, {"all": ALL_SIBLINGS}),
        "threads a core (1; up to 4 on POWER)",
        words=("all",),
        integrations=_POOLS,
    )
    cpus: CpuSet | None = _valued(
        "--cpus", "MASK", _mask, "the pool to plan from, such as 0-15,32-47", integrations=_POOLS
    )
    map: tuple[CpuSet, ...] | None = _valued(
        "--map", "'A|B'", parse_map, "each worker's exact CPUs, in rank order"
    )
    threads: int | str | None = _valued(
        "--threads",
        "N|keep",
        _number(1, {KEEP: KEEP}),
        "team size (the whole share); keep sets no count",
        words=(KEEP,),
        integrations=_POOLS,
    )
    l3: str = _choice(
        "--l3", "packed spread", ": a small team over L3 groups", default="packed", integrations=_POOLS
    )
    equal: bool = _switch("--equal", "trim every team to the smallest", integrations=(JOBLIB,))
    reserve: int | None = _valued(
        "--reserve", "N", _number(0), "whole cores to leave free", integrations=(JOBLIB,)
    )
    kind: str = _choice("--kind", "all performance efficiency", " cores", default="all", integrations=_POOLS)
    near: tuple[str, ...] | None = _valued(
        "--near",
        "DEV,...",
        _devices,
        "gpu (each rank's own), or a list of cuda:N, gpu:N or eth0",
        words=(EACH_GPU,),
    )
    bind: str = _choice("--bind", "auto threads strict worker none", default="auto", integrations=_POOLS)
    spin: str | None = _choice(
        "--spin", "auto always never", "; auto spins unless crowded", integrations=_POOLS
    )
    memory: str = _choice("--memory", "auto bind prefer interleave none", default="auto", integrations=_POOLS)
    runtime: str = _valued(
        "--runtime",
        "R",
        _runtime,
        f"auto, none, or preload {', '.join(FAMILIES)} or a path",
        words=("auto", *FAMILIES, "none"),
        default="auto",
        integrations=_POOLS,
    )
    allocator: str | None = _valued(
        "--allocator",
        "A",
        _allocator,
        f"{SYSTEM_ALLOCATOR}, or preload {', '.join(ALLOCATORS)} or a path",
        words=(*ALLOCATORS, SYSTEM_ALLOCATOR),
        integrations=_POOLS,
    )
    claim: int | None = _valued(
        "--claim", "CORES", _number(1), "take this many cores, which no other job has claimed"
    )
    wait: bool = _switch("--wait", "with --claim, wait for free cores", needs_run=True)
    home: bool = _switch("--no-home", "do not keep the first thread on its home CPU", default=True)
    inherit: bool = _switch("--inherit", "give the worker's preload and pins to what it starts")

    # What messages call the map and the number of workers, which need not come from those flags.
    map_source: str = "--map"
    workers_source: str = "-n"

    @property
    def noun(self) -> str:
        """What messages call each process that is planned for."""
        return "child" if self.workers_source == "--children" else "worker"

    @property
    def keeps_counts(self) -> bool:
        return self.threads == KEEP

    @property
    def team_size(self) -> int | None:
        return self.threads if isinstance(self.threads, int) else None

    @property
    def follows_gpus(self) -> bool:
        return self.near == (EACH_GPU,)

    @property
    def has_layout(self) -> bool:
        """Whether the options say who the workers are, so that no launcher does."""
        return bool(self.workers or self.map or self.strategy or self.claim)

    @property
    def spells_out_plan(self) -> bool:
        """Whether they say which CPUs the job gets, or how it is bound to them."""
        named = self.cpus or self.near or self.smt or self.children or self.reserve or self.rank is not None
        chosen = (self.bind, self.kind, self.l3) != ("auto", "all", "packed")
        return bool(self.has_layout or named or chosen or self.memory not in ("auto", "none"))


# By keyword. The class keeps just the defaults.
DECLARED: dict[str, Option] = {name: each for name, each in vars(Options).items() if isinstance(each, Option)}
for _name, _option in DECLARED.items():
    setattr(Options, _name, _option.default)


def keywords_of(integration: str) -> list[str]:
    return [name for name, option in DECLARED.items() if integration in option.integrations]


def given_in_text(options: Options) -> dict[str, str]:
    """Those that are not at their defaults, as `parse_options` takes them."""
    given = {}
    for name, option in DECLARED.items():
        value = getattr(options, name)
        if isinstance(value, tuple):
            given[name] = ("|" if name == "map" else ",").join(map(str, value))
        elif value != option.default:
            given[name] = str(value)
    return given


def option_words(given: Mapping[str, object]) -> list[str]:
    """The command line for these values by keyword. A switch is there if it has any."""
    words = []
    for name, value in given.items():
        option = DECLARED[name]
        words.append(option.short or option.flag)
        if option.value:
            words.append("all" if (name, str(value)) == ("smt", str(ALL_SIBLINGS)) else str(value))
    return words


def options_as_text(options: Options) -> str:
    return packed(given_in_text(options))


def options_from_text(text: str) -> Options:
    return parse_options(unpacked(text))


def parse_options(given: Mapping[str, Any]) -> Options:
    values = {}
    for name, value in given.items():
        option = DECLARED.get(name)
        if option is None:
            raise TypeError(f"unknown option {name!r}; the options are {', '.join(DECLARED)}")
        if value is not None and option.convert:
            values[name] = option.convert(option.flag if option.value else name, value)
    options = Options(**values)
    _refuse_contradictions(options)
    return options


def _refuse_contradictions(options: Options) -> None:
    has_map = options.map is not None
    choosers = {
        "--map": has_map,
        "--near": options.near is not None,
        "--strategy": options.strategy not in (None, "auto"),
        "--claim": has_map and options.claim is not None,
        "--kind": has_map and options.kind != "all",
    }
    clash = [flag for flag, used in choosers.items() if used]
    if len(clash) > 1:
        raise PlanError(f"{clash[0]} and {clash[1]} both say where workers go; drop one of them")
    if options.inherit and options.children:
        raise PlanError("--inherit gives all children the same places, and --children each its own; drop one")
    if options.wait and not options.claim:
        raise PlanError("--wait waits for the cores of a claim; add --claim CORES")
