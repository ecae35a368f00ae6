"""Tells the user which of their own variables a launch replaces, and how to keep them."""

from __future__ import annotations

from ompplace import _protocol as protocol
from ompplace._launch.environment import COUNTS, limits_in
from ompplace._launch.launchers import TORCHRUN

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ompplace._launch.launch import Launch


def describe_overrides(launch: Launch) -> str | None:
    plan, users = launch.plan, launch.users
    sizes = {worker.threads for placement in plan for worker in placement.children or [placement]}
    values = [users.get(name, "").strip() for name in COUNTS]
    # A helper that has every one of the counts has them from an outer launch, as its cap.
    cap = max(values, key=values.count) if all(values) and protocol.role_in(users) else ""
    counts = [
        name
        for name, value in zip(COUNTS, values, strict=True)
        if value not in ("", cap) and {value} != {*map(str, sizes)}
    ]
    if protocol.OMP_NUM_THREADS in counts and _is_torchruns_default(launch):
        counts.remove(protocol.OMP_NUM_THREADS)
    limits = [name for name in limits_in(users) if users[name].strip().lower() not in ("", "false")]
    if launch.options.keeps_counts:
        counts = limits = []
    binding = [] if plan[0].bind == "none" else protocol.binding_in(users)
    if not (counts or limits or binding):
        return None

    def spelled(names: list[str]) -> str:
        return " ".join(f"{name}={users[name]:.30}" for name in names)

    changes, ways = [], []
    wanted = {users[name].strip() for name in counts}
    fits = len(wanted) == 1 and wanted <= {*map(str, range(1, min(sizes) + 1))}
    if counts:
        changes.append(f"replaces your {spelled(counts)} with {' or '.join(map(str, sorted(sizes)))}")
    if limits or binding:
        changes.append(f"removes your {spelled([*limits, *binding])}")
    flags = ([f"--threads {min(wanted)}"] if fits else []) + (["--bind none"] if binding else [])
    if flags:
        ways.append(f"add {' '.join(flags)}")
    if others := limits if fits else [*counts, *limits]:
        ways.append(
            f"put `env {' '.join(f'{name}=...' for name in others)}` in front of the command, after the --"
        )
    return f"the plan {' and '.join(changes)}; to keep that, {' and '.join(ways)}"


def _is_torchruns_default(launch: Launch) -> bool:
    """torchrun sets a count of 1 for its ranks if it was itself started without one."""
    launcher = launch.job.launcher
    if not launcher or launcher.name != TORCHRUN or launch.users[protocol.OMP_NUM_THREADS] != "1":
        return False
    from ompplace._launch.ranks import launchers_variables

    return protocol.OMP_NUM_THREADS not in launchers_variables(TORCHRUN)
