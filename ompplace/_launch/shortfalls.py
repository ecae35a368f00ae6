"""Tells the user what a launch cannot do, and which of their own variables it replaces."""

from __future__ import annotations

import os

from ompplace import _protocol as protocol
from ompplace._launch.counts import DIVIDED, Counts
from ompplace._launch.preloads import Preloads
from ompplace._plan import Plan
from ompplace._runtime.choice import Choice
from ompplace._situation.situation import Situation

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping


def pinning_shortfalls(choice: Choice, bind: str, may_list_places: bool, is_parent: bool) -> Iterator[str]:
    if choice.accepts_preloads or bind == "none":
        return
    if not may_list_places:
        yield (
            f"{choice.reason}, so ompplace cannot keep several teams off the same CPUs, and pins "
            "no thread; for a program with one team, --bind threads pins it"
        )
    elif is_parent:
        yield f"{choice.reason}, so its children get their counts, but all share the same CPUs"
    elif bind in ("threads", "strict"):
        yield f"{choice.reason}, so any further team or child gets the same places"


def file_shortfalls(base: Mapping[str, str], preloads: Preloads) -> Iterator[str]:
    for name in filter(base.get, (protocol.DEBUG_FILE, protocol.REPORT_FILE)):
        path = base[name]
        target = path if os.path.exists(path) else os.path.dirname(path) or "."
        if not preloads.paths:
            yield f"{name} is not written, since nothing is preloaded"
        elif path != "/dev/stderr" and (os.path.isdir(path) or not os.access(target, os.W_OK)):
            yield f"{name}={path!r:.80} cannot be written; name another file"


def places_shortfalls(
    situation: Situation, plan: Plan, children: int, users: Mapping[str, str]
) -> Iterator[str]:
    binding = protocol.binding_in(users)
    have_same_mask = children > 1 or (plan.workers > 1 and not situation.masks)
    if plan[0].bind == "none" and binding and have_same_mask and situation.topology.can_pin:
        yield (
            f"under --bind none your {' and '.join(binding)} puts all {plan.workers * children} processes "
            "on the same places; unset it, or drop --bind none"
        )


def overrides(plan: Plan, counts: Counts, users: Mapping[str, str]) -> Iterator[str]:
    sizes = sorted({worker.threads for placement in plan for worker in placement.children or [placement]})
    lowers = counts.mode == DIVIDED and not counts.outer  # An outer launch has said so already.
    lowered = [name for name, count in counts.ceilings.items() if lowers and count > sizes[0]]
    removed = [] if plan[0].bind == "none" else protocol.binding_in(users)

    def spelled(names: list[str]) -> str:
        return " ".join(f"{name}={users[name]:.30}" for name in names)

    ways_to_keep = {}
    if lowered:
        ways_to_keep[f"lowers your {spelled(lowered)} to {' or '.join(map(str, sizes))}"] = "--threads keep"
    if removed:
        ways_to_keep[f"removes your {spelled(removed)}"] = "--bind none"
    if ways_to_keep:
        yield f"the plan {' and '.join(ways_to_keep)}; to keep that, add {' '.join(ways_to_keep.values())}"
