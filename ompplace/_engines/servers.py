"""Starts an inference server, which starts and binds workers of its own.

The server gets its share as a mask and nothing else: a count, a place or a preload of ours would change what
it does for its workers. vLLM's plan is made by our plugin.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ompplace import _protocol as protocol
from ompplace._cpuset import CpuSet
from ompplace._engines.plans import (
    Deployment,
    engine_named,
    engine_plan,
    vllm_binds,
    within,
)
from ompplace._engines.vllm_command import read_deployment
from ompplace._engines.vllm_installation import VllmInstallation, find_vllm, is_switched_off
from ompplace._errors import PlanError
from ompplace._launch.environment import Changes, worker_changes
from ompplace._launch.job import Job
from ompplace._launch.launch import Launch
from ompplace._launch.passed import options_facts
from ompplace._options import DECLARED, KEEP, Options, parse_options
from ompplace._plan import LeftOut, Placement, Plan, with_reserved
from ompplace._programs.known import VLLM_ROW, Known, known_program
from ompplace._record import Record
from ompplace._runtime.choice import Choice, choose_runtime
from ompplace._runtime.program import Program
from ompplace._situation.near import is_relative
from ompplace._text import counted

_LAYOUTS = ("map", "strategy", "near")


class Server(Record):
    row: Known
    vllm: VllmInstallation | None = None  # None if the server is left to bind its workers by itself
    deployment: Deployment | None = None


def find_server(program: Program, options: Options) -> Server:
    row = known_program(program.words)
    assert row
    if row is not VLLM_ROW or is_switched_off(program) or not (vllm := find_vllm(program)).is_for_cpu:
        return Server(row=row)
    deployment = read_deployment(program.words[1:])
    if options.children and not deployment:
        deployment = Deployment(size=options.children)
    return Server(row=row, vllm=vllm, deployment=None if vllm.no_plugin else deployment)


def split_options(
    program: Program, options: Options, engine: str | None, substitutes: bool
) -> tuple[Options, dict[str, object], list[str]]:
    """For a server's own command: the options for the command, the layout of its ranks, and warnings."""
    row = known_program(program.words)
    assert row
    warnings = []
    if engine is not None:
        warnings.append(
            f"--from {engine_named(engine)} is not needed: {row.name} starts its own workers and obeys its "
            "variables, so no server is started for each list"
        )
    layout = {name: getattr(options, name) for name in _LAYOUTS if getattr(options, name)}
    is_for_gpus = any(map(is_relative, options.near or ())) and len(options.near or ()) == 1
    if not layout or options.workers or options.rank is not None or substitutes or is_for_gpus:
        return options, {}, warnings
    deployment = read_deployment(program.words[1:]) if row is VLLM_ROW else None
    ranks = (deployment.size or 1) * deployment.engines if deployment else 0
    entries = len(options.map or options.near or ())
    if row is VLLM_ROW and (entries == ranks if entries and ranks else ranks != 1):
        texts = {"map": "|".join(map(str, options.map or ())), "near": ",".join(options.near or ())}
        for_ranks: dict[str, object] = {name: texts.get(name, value) for name, value in layout.items()}
        return options._replace(**dict.fromkeys(layout)), for_ranks, warnings
    if entries != 1:
        warnings.append(
            f"--{next(iter(layout))} starts a {row.name} server for each share; "
            "give each its own port with --substitute and {rank}"
        )
    return options, {}, warnings


class ServerLaunch(Launch):
    def __init__(self, job: Job, program: Program, base: Mapping[str, str], server: Server) -> None:
        self.server = server
        super().__init__(job, program, base)

    def _choose(self, cwd: str) -> None:
        job, server = self.job, self.server
        self.known, self.preloads, self.runtime_preloads = server.row, (), ()
        self._passed = self.passed_options() | job.layout_of_ranks
        self.choice = Choice(reason=f"{server.row.name} chooses its own", program=self.program.path)
        self.preload_warnings = ()
        if server.vllm and not server.vllm.no_plugin:
            self.choice = choose_runtime(self.program, job.options.runtime)
        warnings: list[str] = [*job.topology.warnings, *job.notes]
        if (
            job.near and job.options.follows_gpus and not job.options.children
        ):  # It needs all its ranks' nodes.
            each = server.deployment and (server.deployment.size or 1) * server.deployment.engines
            self.plan = job.with_children(
                job.options, job.plan, each or -(-len(job.near.view) // job.plan.workers)
            )
        commands = self.plan
        ranks = [self._plan_ranks(placement) for placement in commands]
        parents = [self._as_parent(placement, own) for placement, own in zip(commands, ranks, strict=True)]
        self.plan = commands._replace(placements=tuple(parents))
        if ranks[0] and job.plan.workers == 1:
            self.plan = self.plan._replace(reserved=ranks[0].reserved, unused=self._unused(ranks[0]))
        elif reserved := CpuSet().union(*(own.reserved for own in ranks if own)):
            self.plan = with_reserved(self.plan, reserved | job.plan.reserved)
        self.options = job.options._replace(children=len(parents[0].children), threads=KEEP, inherit=False)
        if server.vllm and not server.vllm.no_plugin:  # The plugin puts these in vLLM's log.
            self.choice = self.choice._replace(warnings=())
        self.plan = self.plan._replace(warnings=tuple(dict.fromkeys([*warnings, *self._shortfalls()])))

    def _unused(self, ranks: Plan) -> tuple[LeftOut, ...]:
        pool = self.share_of(self.job.plan[0])
        outside = [each._replace(cpus=each.cpus - pool) for each in self.job.plan.unused]
        inside = [each._replace(cpus=each.cpus & pool) for each in ranks.unused]
        return tuple(each for each in (*outside, *inside) if each.cpus)

    def _plan_ranks(self, placement: Placement) -> Plan | None:
        """What the plugin will plan, if the command tells enough."""
        job, vllm, deployment = self.job, self.server.vllm, self.server.deployment
        if not vllm or not deployment or not vllm_binds(self.users):
            return None
        pool = self.share_of(placement)
        topology, options = within(job.topology, parse_options(self._passed), pool, job.plan.workers)
        try:
            deployment = deployment._replace(uses_whole_pool=job.has_chosen_cpus)
            plan = engine_plan("vllm", topology, options, self.users, deployment)
        except PlanError:
            if self._passed or job.has_chosen_cpus:
                raise
            return None  # vLLM, or the plugin, says what is wrong.
        return plan

    def _as_parent(self, placement: Placement, ranks: Plan | None) -> Placement:
        is_bound = placement.bind != "none"
        children = ranks.placements if ranks else ()
        return placement._replace(
            cpus=self.share_of(placement) if is_bound else placement.cpus,
            bind="worker" if is_bound else "none",
            team=CpuSet().union(*(child.team for child in children)) or placement.share,
            children=children,
            # A policy here would pass for the user's, and keep the plugin from setting each rank's.
            memory="none" if self.server.vllm else placement.memory,
        )

    def _shortfalls(self) -> Iterator[str]:
        name, vllm = self.server.row.name, self.server.vllm
        if vllm and vllm.no_plugin and vllm_binds(self.users):
            yield f"{vllm.no_plugin}, so vLLM gets only its CPUs and binds by itself; {vllm.remedy}"
        flags = [DECLARED[each].flag for each in self._passed if each not in ("memory", "allocator")]
        if flags and not vllm:
            yield f"{name} binds its own workers here, so {' and '.join(flags)} cannot be applied"

    def changes(self, placement: Placement, job_id: str | None = None, as_variables: bool = False) -> Changes:
        facts = {protocol.WORKERS: str(self.plan.workers), protocol.ROLE: protocol.PARENT}
        facts |= options_facts(self._passed, self.job.has_chosen_cpus)
        vllm = self.server.vllm
        if vllm and not vllm.no_plugin:
            return worker_changes(placement, {}, facts, (), self.base)
        if self.allocator:
            facts[protocol.PRELOAD] = ":".join(self.allocator)
        given = {}
        # Left to itself vLLM starts from node 0 whatever the mask.
        if vllm and self.job.has_chosen_cpus and not self.users.get(protocol.VLLM_NODES):
            given[protocol.VLLM_NODES] = ",".join(map(str, placement.memory_nodes))
        return worker_changes(placement, given, facts, self.allocator, self.base)

    def describe(self) -> str:
        name, vllm, ranks = self.server.row.name, self.server.vllm, len(self.plan[0].children)
        if not vllm:
            return f"{name}, which binds its own workers"
        workers = counted(ranks, "worker") if ranks else "workers"
        return f"{name}, whose {workers} " + ("it binds itself" if vllm.no_plugin else "the plugin places")
