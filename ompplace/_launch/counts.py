"""The thread counts of a launch. They are set where CPUs are divided, and otherwise are the program's."""

from __future__ import annotations

import sys

from ompplace import _protocol as protocol
from ompplace._situation.launchers import TORCHRUN

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

# Linux has no Accelerate. There its count must stay unset: environment.c learns joblib's figure from it.
COUNTS = (*protocol.COUNT_VARIABLES, *(() if sys.platform == "linux" else (protocol.ACCELERATE_THREADS,)))
# Where a count is unset, its library obeys the first of these that is set.
_FALLBACKS = {
    **dict.fromkeys(protocol.FOLLOWING_COUNTS, (protocol.OMP_NUM_THREADS,)),
    protocol.OPENBLAS_NUM_THREADS: (protocol.GOTO_NUM_THREADS, protocol.OMP_NUM_THREADS),
    protocol.NUMEXPR_THREADS: (protocol.NUMEXPR_LIMIT, protocol.OMP_NUM_THREADS),
}
_NUMEXPR_DEFAULT = 16  # the most threads that it starts unasked


def users_counts(variables: Mapping[str, str]) -> dict[str, int]:
    """Each count that is set to a number. Of a list for nested teams, that is the first."""
    counts = {}
    for name in (*COUNTS, protocol.GOTO_NUM_THREADS):
        text = variables.get(name, "").partition(",")[0].strip().removeprefix("+")
        if text.isascii() and text.isdecimal() and len(text) < 10 and int(text):
            counts[name] = int(text)
    if counts.get(protocol.OMP_NUM_THREADS) == 1 and _is_torchruns_count(variables):
        del counts[protocol.OMP_NUM_THREADS]
    return counts


def _is_torchruns_count(variables: Mapping[str, str]) -> bool:
    """torchrun sets a count of 1 for several ranks if it was itself started without one."""
    if "TORCHELASTIC_RUN_ID" not in variables or variables.get("LOCAL_WORLD_SIZE") == "1":
        return False
    from ompplace._situation.ranks import launchers_variables

    return protocol.OMP_NUM_THREADS not in launchers_variables(TORCHRUN)


def counts_within(threads: int, ceilings: Mapping[str, int]) -> dict[str, str]:
    """The counts to set for a team of `threads`. A user's own that is no larger stays as it is."""
    given = {}
    for name in COUNTS:
        if ceilings.get(name, threads + 1) > threads:
            sources = [ceilings[each] for each in (name, *_FALLBACKS.get(name, ())) if each in ceilings]
            given[name] = str(min([threads, *sources[:1]]))
    return given


def limits_in(variables: Mapping[str, str]) -> list[str]:
    """The variables that would cut a team below its count."""
    names = [name for name in protocol.LIMIT_VARIABLES if name in variables]
    return names + [name for name in protocol.LEVEL_VARIABLES if variables.get(name, "").strip() == "0"]


def for_pools_in_python(threads: int, users: Mapping[str, str]) -> dict[str, str]:
    """These read only os.environ, and so miss the default that the worker library gives."""
    sources = {protocol.NUMEXPR_THREADS, *_FALLBACKS[protocol.NUMEXPR_THREADS]}
    if threads < _NUMEXPR_DEFAULT and sources.isdisjoint(users):
        return {protocol.NUMEXPR_THREADS: str(threads)}
    return {}
