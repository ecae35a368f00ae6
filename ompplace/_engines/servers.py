"""Launches an inference server, which starts and binds workers of its own.

The server gets its share as a mask and nothing else: a count, a place or a preload of ours would change what
it does for its workers. vLLM's ranks are planned here only to be shown, and again by our plugin.
"""

from collections.abc import Mapping

from ompplace import _protocol as protocol
from ompplace._cpuset import CpuSet
from ompplace._engines.commands import VLLM, engine_of
from ompplace._engines.plans import Deployment, engine_named, engine_plan, vllm_binds
from ompplace._engines.vllm_command import read_deployment
from ompplace._engines.vllm_installation import VllmInstallation, find_vllm
from ompplace._engines.vllm_server import Passed
from ompplace._errors import PlanError
from ompplace._launch.counts import KEPT, Counts
from ompplace._launch.environment import Changes, users_variables, worker_changes
from ompplace._launch.job import Job, with_children
from ompplace._launch.launch import Launch
from ompplace._launch.preloads import Preloads, allocator_preloads
from ompplace._launch.prepare import launch_facts, ordinary_launch
from ompplace._options import DECLARED, KEEP, Options, options_as_text
from ompplace._plan import Placement, Plan, with_reserved
from ompplace._programs.known import Known
from ompplace._runtime.choice import Choice
from ompplace._runtime.chooser import choose_runtime
from ompplace._runtime.program import Program
from ompplace._situation.near import is_relative
from ompplace._text import counted
from ompplace._topology import Topology


def split_options(
    words: tuple[str, ...], options: Options, obeyed_engine: str | None, substitutes: bool
) -> tuple[Options, Options, list[str]]:
    """The options for the command, the layout of its ranks, and warnings."""
    engine, warnings = engine_of(words), []
    if obeyed_engine is not None:
        warnings.append(
            f"--from {engine_named(obeyed_engine)} is not needed: {engine} starts its own workers and obeys "
            "its variables, so no server is started for each list"
        )
    layout = {name: value for name in ("map", "strategy", "near") if (value := getattr(options, name))}
    is_for_gpus = options.near and len(options.near) == 1 and is_relative(options.near[0])
    if not layout or options.workers or options.rank is not None or substitutes or is_for_gpus:
        return options, Options(), warnings
    entries = len(options.map or options.near or ())
    if engine == VLLM:
        deployment = read_deployment(words[1:])
        has_other_count = deployment and (deployment.ranks != entries if entries else deployment.ranks == 1)
        if not has_other_count:
            return options._replace(**dict.fromkeys(layout)), Options(**layout), warnings
    if entries != 1:
        warnings.append(
            f"--{next(iter(layout))} starts a {engine} server for each share; "
            "give each its own port with --substitute and {rank}"
        )
    return options, Options(), warnings


class _ServerLaunch(Launch):
    has_plugin: bool
    needs_nodes: bool  # Left to itself vLLM starts from node 0, whatever the mask.

    def changes(self, placement: Placement, as_variables: bool = False) -> Changes:
        given = {protocol.VLLM_NODES: ",".join(map(str, placement.memory_nodes))} if self.needs_nodes else {}
        allocator = () if self.has_plugin else self.allocator  # The plugin gives it to the workers.
        return worker_changes(placement, given, self.facts, allocator, self.base)


def server_launch(job: Job, engine: str, program: Program, base: Mapping[str, str]) -> Launch:
    options, users = job.options, users_variables(base)
    passed = Passed(options=options, layout=job.layout_of_ranks, commands=job.plan.workers)
    vllm = find_vllm(program) if engine == VLLM else VllmInstallation()
    deployment = read_deployment(program.words[1:]) if vllm.is_for_cpu else None
    if vllm.is_for_cpu and options.children and not deployment:
        deployment = Deployment(size=options.children)
    plan = _commands(job, deployment)
    if vllm.has_plugin and deployment and vllm_binds(users):
        plan = _with_ranks(job.topology, plan, passed, deployment, users)
    if vllm.is_for_cpu:  # A policy here would pass for the user's, and keep each rank from getting its own.
        plan = plan._replace(placements=tuple(each._replace(memory="none") for each in plan))

    if vllm.has_plugin:
        ranks = len(plan[0].children)
        summary = f"{engine}, whose {counted(ranks, 'worker') if ranks else 'workers'} the plugin places"
        choice = choose_runtime(program, options.runtime)._replace(warnings=())  # The plugin logs these.
    else:
        summary = f"{engine}, which binds its own workers"
        choice = Choice(reason=f"{engine} chooses its own", program=program.path)
    flags = [
        DECLARED[name].flag for name in passed.given(job.topology) if name not in ("memory", "allocator")
    ]
    if vllm.is_for_cpu and vllm.obstacle and vllm_binds(users):
        plan = plan._warned(f"{vllm.obstacle}, so vLLM gets only its CPUs and binds by itself; {vllm.remedy}")
    elif flags and not vllm.is_for_cpu:
        plan = plan._warned(
            f"{engine} binds its own workers here, so {' and '.join(flags)} cannot be applied"
        )

    facts = launch_facts(options, job.plan) | {protocol.ROLE: protocol.PARENT}
    facts.pop(protocol.RESERVED_FIELD, None)  # They are in its mask.
    facts[protocol.VLLM_LAYOUT_FIELD] = options_as_text(job.layout_of_ranks)
    lacks_nodes = vllm.is_for_cpu and not vllm.has_plugin and not users.get(protocol.VLLM_NODES)
    return _ServerLaunch(
        topology=job.topology,
        options=options._replace(threads=KEEP),
        plan=plan,
        base=base,
        known=Known(name=engine, commands=""),
        preloads=Preloads(choice=choice),
        counts=Counts(mode=KEPT),
        allocator=allocator_preloads(program, options.allocator),
        facts=facts,
        server=summary,
        has_plugin=vllm.has_plugin,
        needs_nodes=lacks_nodes and passed.has_chosen_cpus,
    )


def script_launch(job: Job, program: Program, base: Mapping[str, str], cwd: str) -> Launch | None:
    """For a script that may start a vLLM which binds by itself. That would count on a preloaded runtime."""
    vllm = find_vllm(program)
    if vllm.has_plugin or job.options.runtime != "auto" or not (vllm.is_for_cpu or vllm.is_switched_off):
        return None
    launch = ordinary_launch(job._replace(preloads_runtime=False), program, base, cwd)
    warning = f"{vllm.obstacle}, so any vLLM in this program binds by itself; {vllm.remedy}"
    return launch._replace(shortfalls=(*launch.shortfalls, warning)) if vllm.obstacle else launch


def _commands(job: Job, deployment: Deployment | None) -> Plan:
    """Each has its whole share. Reserved cores are a lone command's to use, and among several nobody's."""
    plan, near = job.plan, job.situation.near
    if near and job.options.follows_gpus and not job.options.children:  # It needs all its ranks' nodes.
        ranks = deployment.ranks if deployment else -(-len(near.view) // plan.workers)
        plan = with_children(job.situation, job.options, plan, ranks)

    def as_server(placement: Placement) -> Placement:
        placement = placement._replace(team=placement.share, children=())
        if placement.bind == "none":
            return placement
        return placement._replace(cpus=_pool(placement, plan), bind="worker")

    return plan._replace(placements=tuple(map(as_server, plan)), warnings=job.topology.warnings)


def _pool(placement: Placement, plan: Plan) -> CpuSet:
    return placement.share | plan.reserved if plan.workers == 1 else placement.share


def _with_ranks(
    topology: Topology, plan: Plan, passed: Passed, deployment: Deployment, users: Mapping[str, str]
) -> Plan:
    """Adds what the plugin will plan."""
    deployment = deployment._replace(uses_whole_pool=passed.has_chosen_cpus)
    try:
        ranks = [
            engine_plan("vllm", *passed.within(topology, _pool(each, plan)), users, deployment)
            for each in plan
        ]
    except PlanError:
        if passed.given(topology) or passed.has_chosen_cpus:
            raise
        return plan  # vLLM, or the plugin, says what is wrong.
    parents = tuple(
        each._replace(team=CpuSet().union(*(rank.team for rank in own)), children=own.placements)
        for each, own in zip(plan, ranks, strict=True)
    )
    if plan.workers > 1:
        reserved = plan.reserved.union(*(own.reserved for own in ranks))
        return with_reserved(plan._replace(placements=parents), reserved)
    pool = _pool(plan[0], plan)
    outside = [each._replace(cpus=each.cpus - pool) for each in plan.unused]
    inside = [each._replace(cpus=each.cpus & pool) for each in ranks[0].unused]
    unused = tuple(each for each in (*outside, *inside) if each.cpus)
    return plan._replace(placements=parents, reserved=ranks[0].reserved, unused=unused)
