"""Sets the calling thread's mask and memory policy, which whatever it starts inherits."""

from __future__ import annotations

import os

from ompplace._cpuset import CpuSet
from ompplace._errors import PlanError
from ompplace._linux import get_memory_policy, set_memory_policy
from ompplace._plan import MASKS_ARE_FORBIDDEN
from ompplace._text import brief

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ompplace._plan import Placement

_MODES = {"none": 0, "prefer": 1, "bind": 2, "interleave": 3}
_PREFER_MANY = 5  # since Linux 5.15


def kernel_mode(placement: Placement) -> int:
    """The number that set_mempolicy has for the placement's policy."""
    is_many = placement.memory == "prefer" and len(placement.memory_nodes) > 1
    return _PREFER_MANY if is_many else _MODES[placement.memory]


def set_mask(cpus: CpuSet, thread: int = 0) -> None:
    try:
        os.sched_setaffinity(thread, cpus)
        # The kernel drops what the cpuset forbids without a word.
        refused = cpus - os.sched_getaffinity(thread)
    except ProcessLookupError:
        raise
    except PermissionError:
        raise PlanError("this system forbids setting a CPU mask; use --bind none") from None
    except OSError:
        refused = cpus
    if refused:
        raise PlanError(
            f"the kernel refuses CPU {brief(refused)}, which is offline or outside this process's cpuset; "
            "plan again on this machine as it is now"
        )


def set_policy(placement: Placement, report: Callable[[str], None]) -> tuple[int, CpuSet] | None:
    """For the calling thread. Gives the policy from before, or None if the kernel refuses."""
    try:
        before = get_memory_policy()
        mode = kernel_mode(placement)
        set_memory_policy(mode, CpuSet(placement.memory_nodes if mode else ()))
    except OSError as error:
        hint = " (in Docker, add --cap-add SYS_NICE)" if isinstance(error, PermissionError) else ""
        report(
            f"the kernel refuses the memory policy '{placement.memory}': {error.strerror}{hint}; "
            "the CPU binding holds, and --memory none silences this"
        )
        return None
    return before


class Bound:
    """While entered, the calling thread is where a worker should be. What fails softly goes to `report`."""

    def __init__(self, placement: Placement, report: Callable[[str], None]) -> None:
        self.placement, self.report = placement, report
        self.mask: set[int] | None = None
        self.policy: tuple[int, CpuSet] | None = None

    def __enter__(self) -> None:
        placement = self.placement
        try:
            if placement.bind != "none":
                self._move()
            if placement.memory != "none":
                self.policy = set_policy(placement, self.report)
            elif placement.children and placement.children[0].memory != "none":
                with Bound(placement.children[0], self.report):  # A worker could not say that it was refused.
                    pass
        except BaseException:
            self.__exit__()
            raise

    def _move(self) -> None:
        before = os.sched_getaffinity(0)
        try:
            os.sched_setaffinity(0, before)
        except PermissionError:  # by a security module, which the plan could not foresee
            self.report(MASKS_ARE_FORBIDDEN)
            return
        self.mask = before
        set_mask(self.placement.cpus)

    def __exit__(self, *exception: object) -> None:
        if self.mask is not None:
            os.sched_setaffinity(0, self.mask)
        if self.policy is not None:
            set_memory_policy(*self.policy)
