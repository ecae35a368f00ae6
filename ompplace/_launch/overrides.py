"""Tells the user which of their own variables a launch replaces, and how to keep them."""

from __future__ import annotations

from ompplace import _protocol as protocol

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ompplace._launch.launch import Launch


def describe_overrides(launch: Launch) -> str | None:
    plan, users = launch.plan, launch.users
    sizes = sorted({worker.threads for placement in plan for worker in placement.children or [placement]})
    lowers = launch.divides and not launch.outer_counts  # An outer launch has said so already.
    counts = [name for name, count in launch.ceilings.items() if lowers and count > sizes[0]]
    binding = [] if plan[0].bind == "none" else protocol.binding_in(users)

    def spelled(names: list[str]) -> str:
        return " ".join(f"{name}={users[name]:.30}" for name in names)

    changes, ways = [], []
    if counts:
        changes.append(f"lowers your {spelled(counts)} to {' or '.join(map(str, sizes))}")
        ways.append("--threads keep")
    if binding:
        changes.append(f"removes your {spelled(binding)}")
        ways.append("--bind none")
    return f"the plan {' and '.join(changes)}; to keep that, add {' '.join(ways)}" if changes else None
