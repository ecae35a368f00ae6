"""`ompplace show`: the machine, its limits, the plan and the runtime choice."""

import json
import string

from ompplace._cpuset import CpuSet
from ompplace._dispatch import prepare
from ompplace._launch.command import resolve
from ompplace._launch.counts import DIVIDED, PLAIN
from ompplace._launch.environment import users_variables
from ompplace._launch.job import Job
from ompplace._launch.launch import Launch
from ompplace._launch.spin import requested_spin, standing_against
from ompplace._options import is_disabled
from ompplace._plan import Placement, Plan
from ompplace._planning.visibility import visible_gpus
from ompplace._process import locks
from ompplace._protocol import DISABLE, SPIN, SPIN_ALWAYS, SPIN_AUTO, SPIN_NEVER, SYSTEM_ALLOCATOR
from ompplace._render.cpu_map import Labels, draw, summary
from ompplace._render.terminal import BOLD, COLOURS, DIM, GREEN, WIDTH, YELLOW, Painter, table, wrapped
from ompplace._runtime.choice import Choice
from ompplace._text import brief, counted, printable
from ompplace._topology import Topology
from ompplace.cli._arguments import Arguments
from ompplace.cli._env import launch_by_variables, variables_json
from ompplace.cli._output import emit, warn
from ompplace.cli._planning import given_environment, typed_job
from ompplace.cli.render.devices import device_labels, devices_json

_LETTERS = string.digits + string.ascii_lowercase + string.ascii_uppercase
_MOST_ROWS = 64
_HEADING = 10
_SPINS = {
    SPIN_AUTO: "idle threads spin, unless their team is heavily crowded",
    SPIN_ALWAYS: "idle threads wait as they do alone, and no team gives way",
    SPIN_NEVER: "idle threads sleep at once",
}


def main(arguments: Arguments) -> int:
    environ = given_environment()
    if arguments.operands:
        resolve(arguments.operands[0], environ)
    job = typed_job(arguments, environ)
    launch = prepare(job, arguments.operands, environ)
    by_variables = launch_by_variables(job, arguments.operands, environ)  # which also lists the runtimes
    plan, topology, choice = launch.as_it_runs(), job.topology, by_variables.preloads.choice
    if not choice.is_users:
        choice = choice._replace(preload=launch.preloads.choice.preload, reason=launch.preloads.choice.reason)
    warnings = (*choice.warnings, *dict.fromkeys((*launch.shortfalls, *by_variables.shortfalls)))
    claims, pinned = (locks.claims(), locks.pinned()) if topology.is_this_machine else ({}, CpuSet())
    devices = topology.devices
    topology, visible = topology._replace(device_source=devices), visible_gpus(devices, environ)
    if "json" in arguments.flags:
        machine = topology.to_json()
        machine["claims"] = [{"pid": pid, "cpus": str(cpus)} for pid, cpus in claims.items()]
        machine["pinned"] = str(pinned)
        machine["devices"] = devices_json(topology, visible)
        described = {
            "workers": [
                {**each.to_json(), **variables_json(by_variables.changes(listed, as_variables=True))}
                for each, listed in zip(plan, by_variables.plan, strict=True)
            ],
            "reserved": str(plan.reserved),
            "left_out": {reason: str(cpus) for reason, cpus in plan.left_out.items()},
            "warnings": list(plan.warnings),
        }
        known = launch.known and launch.known.name
        whole = {
            "format": 1,
            "machine": machine,
            "plan": described,
            "runtime": choice._replace(warnings=warnings).to_json(),
            "known": known,
            "plain": launch.is_plain,
            "spin": _spin(launch),
            "allocator": next(iter(launch.allocator), None),
        }
        emit(json.dumps(whole, indent=1))
    else:
        paint = Painter()
        blocks = [
            [paint(summary(topology), BOLD)],
            _map(plan, topology, claims, pinned, device_labels(topology, visible), paint),
            _workers(plan, (job.options if plan[0].children else launch.options).keeps_counts, paint),
            [
                *_limits(job, plan, claims),
                *_section("pins", [_pins(launch)]),
                *_section("spin", _waiting(launch)),
                *_section("others", [_dependence(job, launch, plan)]),
                *_section("known", _known(launch)),
                *_section("children", [_children(launch)]),
                *_runtime(choice, paint),
                *_section("allocator", _allocator(launch)),
            ],
        ]
        emit("\n\n".join("\n".join(block) for block in blocks))
    for message in (*plan.warnings, *warnings):
        warn(message)
    if is_disabled(environ):
        warn(f"{DISABLE} is set, so `run` would apply none of this")
    return 0


def _spin(launch: Launch) -> str | None:
    """None where the command gets no library of ours, and so waits as it does alone."""
    return launch.settings.get(SPIN) or requested_spin(launch.options.spin, users_variables(launch.base))


def _waiting(launch: Launch) -> list[str]:
    spin = _spin(launch)
    own = standing_against(spin, {**users_variables(launch.base), **launch.inner_variables})
    return [f"{spin}: " + (f"your {' and '.join(own)} stands" if own else _SPINS[spin])] if spin else []


def _allocator(launch: Launch) -> list[str]:
    if launch.options.allocator == SYSTEM_ALLOCATOR:
        return ["the system's, as it is"]
    return [*launch.allocator] or ["your own"] if launch.options.allocator else []


def _pins(launch: Launch) -> str:
    worker = launch.plan[0]._first_worker
    mask = "the program keeps its mask and memory policy; " if launch.is_plain else ""
    if worker.bind not in ("threads", "strict"):
        return f"{mask}ompplace pins no thread"
    if launch.is_plain and _spin(launch) != SPIN_ALWAYS:
        return f"{mask}a team is pinned once it is busy, and until it is idle again"
    return f"{mask}a team is pinned as it starts"


def _dependence(job: Job, launch: Launch, plan: Plan) -> str:
    """Which part of the drawing depends on who else is running."""
    worker = plan[0]._first_worker
    if job.options.claim and job.topology.is_this_machine:
        return "which cores the claim gets depends on other jobs' claims and pins"
    is_small = worker.threads < len(job.topology._cores_in(worker.cpus))
    if launch.is_plain and worker.bind == "threads" and not is_small:
        return "a team floats while another job holds any of its cores"
    if (launch.may_take_any_cores or launch.is_plain) and worker.bind == "threads" and is_small:
        return "only the team's size is fixed: it takes idle cores that no other job holds"
    if launch.may_take_any_cores and worker.bind == "strict":
        return "the team's cores are chosen at the launch, and are free ones if there are enough"
    if worker.bind == "threads":
        return "the plan is fixed; a team whose cores another job holds takes others in its mask, or floats"
    return "the plan is the same whoever else is running"


def _mark(rank: int) -> tuple[str, str]:
    return _LETTERS[rank % len(_LETTERS)], COLOURS[rank % len(COLOURS)]


def _noun(plan: Plan) -> str:
    return "child" if plan[0].children else "worker"


def _named_workers(plan: Plan) -> list[tuple[int, str, Placement]]:
    """Each worker's number on the map, and its name. With several parents that is WORKER.CHILD."""
    if not plan[0].children:
        return [(each.rank, str(each.rank), each) for each in plan]
    return [
        (
            each.rank * len(each.children) + child.rank,
            f"{each.rank}.{child.rank}" if plan.workers > 1 else str(child.rank),
            child,
        )
        for each in plan
        for child in each.children
    ]


def _map(
    plan: Plan, topology: Topology, claims: dict[int, CpuSet], pinned: CpuSet, devices: Labels, paint: Painter
) -> list[str]:
    workers = _named_workers(plan)
    teams = CpuSet().union(*(placement.team for placement in plan))
    claimed = CpuSet().union(*claims.values())
    kinds = [
        (".", DIM, "runs no thread", topology.online),
        ("-", DIM, "is not allowed", topology.online - topology.allowed - teams),
        ("+", "", "is reserved", plan.reserved),
        ("*", YELLOW, "has another job's team", pinned),
        ("#", YELLOW, "is claimed", claimed),
    ]
    marks = {cpu: (letter, style) for letter, style, _, cpus in kinds for cpu in cpus}
    marks.update({cpu: _mark(number) for number, _, each in workers for cpu in each.team - claimed - pinned})
    shown = {letter for letter, _ in marks.values()}
    number, name, _ = workers[0]
    more = ", and so on" if workers[1:] else ""
    legend = [f"{_mark(number)[0]} runs a thread of {_noun(plan)} {name}{more}"]
    legend += [f"{letter} {meaning}" for letter, _, meaning, _ in kinds if letter in shown]
    return draw(topology, marks.__getitem__, legend, paint, devices)


def _workers(plan: Plan, keeps_counts: bool, paint: Painter) -> list[str]:
    rows = [[_noun(plan), "threads", "bind", "memory", "CPUs"]]
    workers = _named_workers(plan)
    for number, name, each in workers[:_MOST_ROWS]:
        if name != _mark(number)[0]:
            name += f" ({_mark(number)[0]})"
        memory = "-" if each.memory == "none" else f"{each.memory} {brief(CpuSet(each.memory_nodes), 12)}"
        rows.append([name, "keep" if keeps_counts else str(each.threads), each.bind, memory, ""])
    lines = table(rows)
    column = len(lines[0]) - len(rows[0][-1])  # where the last column starts
    for at, (_, _, each) in enumerate(workers[:_MOST_ROWS], 1):
        lines[at] = lines[at].ljust(column) + brief(each.cpus, WIDTH - column)
    hidden = len(workers) - _MOST_ROWS
    more = [f"and {hidden:,} more; --json lists them all"] if hidden > 0 else []
    return [paint(lines[0], BOLD), *lines[1:], *more]


def _section(heading: str, entries: list[str]) -> list[str]:
    return [
        line
        for at, entry in enumerate(entries)
        for line in wrapped(entry, ("" if at else heading).ljust(_HEADING), _HEADING + 2)
    ]


def _limits(job: Job, plan: Plan, claims: dict[int, CpuSet]) -> list[str]:
    topology = job.topology
    limits = [f"CPUs {brief(topology.allowed, 40)} allowed" if topology.allowed != topology.online else ""]
    if topology.quota and topology.quota_source:
        limits.append(f"a grant of {topology.quota:g} CPUs from {topology.quota_source}")
    elif topology.quota:
        limits.append(f"a quota of {topology.quota:g} CPUs")
    limits += [f"CPUs {brief(topology.isolated, 40)} isolated" if topology.isolated else ""]
    nodes = topology.allowed_nodes
    if nodes is not None and any(node.memory and node.id not in nodes for node in topology.nodes):
        limits.append(f"memory from nodes {brief(nodes, 40)} only")
    launcher = job.situation.launcher
    holders = [f"{brief(cpus, 30)}: {locks.describe_holder(pid)}" for pid, cpus in claims.items()]
    return [
        *_section("limits", ["; ".join(filter(None, limits)) or "none"]),
        *_section(
            "launcher", [f"{launcher.name}, rank {launcher.rank} of {launcher.size}"] if launcher else []
        ),
        *_section("claimed", holders),
        *_section("left out", [f"{brief(cpus, 24)}: {reason}" for reason, cpus in plan.left_out.items()]),
    ]


def _known(launch: Launch) -> list[str]:
    row, options = launch.known, launch.options
    if not row:
        return []
    if launch.server:
        return [launch.server]
    if options.children:
        return [f"{row.name}, which starts {counted(options.children, 'child')}"]
    if row.flags and options.children is None and launch.plan[0].bind != "threads":
        return [f"{row.name}, undivided; to place its children, give their number with --children"]
    if options.keeps_counts:
        return [f"{row.name}, which keeps its own thread count"]
    return [
        f"{row.name}, " + (f"whose pool obeys {row.pool_setting}" if row.pool_setting else "as the worker")
    ]


def _children(launch: Launch) -> str:
    placement = launch.plan[0]
    if launch.server:
        return "the command is a parent, and gets only its CPUs"
    if not launch.preloads.paths:
        return "inherit the worker's mask and all its variables"
    if launch.options.children:
        fate = "each takes a placement above" if placement.children else "they float"
        return f"the command is a parent of {counted(launch.options.children, 'child')}; {fate}"
    if launch.is_plain:
        return "are treated as the command itself is"
    if launch.options.inherit:
        return "get the worker's mask, counts, preload and pins"
    if launch.counts.mode == DIVIDED:
        return "forks and programs get whole cores, and the worker's counts"
    if launch.counts.mode == PLAIN and len(placement.cpus) > placement.threads:
        return "forks and programs get whole cores, and the team's size as a default"
    return "forks and programs get whole cores, and choose their own counts"


def _tail(path: str, room: int) -> str:
    path = printable(path)
    return path if len(path) <= room else "..." + path[3 - room :]


def _runtime(choice: Choice, paint: Painter) -> list[str]:
    lines = ["program".ljust(_HEADING) + _tail(choice.program, WIDTH - _HEADING)]
    if not choice.preload:
        lines += _section("preload", [f"none: {choice.reason}"])
    copies = sorted(choice.found, key=lambda found: not found.chosen)
    for at, found in enumerate(copies):
        is_preloaded = found.chosen and choice.preload
        is_first = not at or (choice.preload and copies[at - 1].chosen)
        heading = "preload" if is_preloaded else "in reach" if is_first else ""
        lines.append(
            heading.ljust(_HEADING)
            + paint(_tail(found.path, WIDTH - _HEADING), GREEN if is_preloaded else "")
        )
        facts = f"{found.owner}, {found.version}: " if found.owner else ""
        use = "; `env` and the library's manager preload it" if found.chosen and not is_preloaded else ""
        lines += wrapped(facts + found.reason + use, " " * (_HEADING + 2))
    return lines
