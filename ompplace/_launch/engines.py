"""Plans as vLLM's and SGLang's variables ask for them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from ompplace import _protocol as protocol
from ompplace._cpuset import CpuSet
from ompplace._errors import PlanError
from ompplace._launch.job import Job
from ompplace._options import Options, parse_map
from ompplace._plan import Plan, with_reserved
from ompplace._planning.divider import Divider
from ompplace._planning.planner import make_plan, usable_cpus
from ompplace._record import Record
from ompplace._text import counted
from ompplace._topology import Topology

# Engine: its variable with the CPU lists, and the word in it for "choose by yourself".
_BIND_VARIABLES = {
    "vllm": (protocol.VLLM_BIND, "auto"),
    "sglang": (protocol.SGLANG_BIND, "all"),
}
_RESERVED = "VLLM_CPU_NUM_OF_RESERVED_CPU"
_VISIBLE = "CPU_VISIBLE_MEMORY_NODES"
_SIMULATE = "VLLM_CPU_SIM_MULTI_NUMA"
_VLLM_TUNING = {protocol.KMP_BLOCKTIME: "5", protocol.KMP_TPAUSE: "0"}


class Deployment(Record):
    """What vLLM's configuration adds to its variables. Each data-parallel rank is an engine."""

    engine_rank: int | None = None
    engines: int = 1
    nodes: tuple[int, ...] | None = None
    transfers_kv: bool = False


def engine_job(
    engine: str,
    topology: Topology,
    options: Options,
    environ: Mapping[str, str],
    deployment: Deployment | None = None,
) -> Job:
    """vLLM's `nobind` gives a job whose options have `bind="none"`."""
    engine, deployment = engine.strip().lower(), deployment or Deployment()
    if engine not in _BIND_VARIABLES:
        raise PlanError(f"--from {engine!r:.40}: use one of {', '.join(_BIND_VARIABLES)}")
    for name in ("map", "strategy", "near", "claim", "reserve"):
        if getattr(options, name):
            raise PlanError(f"--from {engine} and --{name} both say where workers go; drop one of them")
    name, automatic = _BIND_VARIABLES[engine]
    setting = _setting(environ, name) or automatic
    if engine == "vllm" and not vllm_binds(environ):
        options = options._replace(bind="none")
        return Job(topology, options, environ, plan=make_plan(topology, options))
    if setting.lower() == automatic:
        plan = _Automatic(topology, options, environ if engine == "vllm" else None, deployment).plan()
    else:
        plan = _as_written(topology, options, name, setting, deployment.engine_rank)
        if engine == "vllm" and environ.get(_SIMULATE, "0") != "0":
            plan = plan._replace(warnings=(*plan.warnings, f"{_SIMULATE} has no effect on lists in {name}"))
    job = Job(topology, options, environ, plan=plan)
    job.kmp_defaults = _VLLM_TUNING if engine == "vllm" else {}
    return job


def vllm_binds(environ: Mapping[str, str]) -> bool:
    return _setting(environ, protocol.VLLM_BIND).lower() != "nobind"


def _setting(environ: Mapping[str, str], name: str) -> str:
    return environ.get(name, "").strip().strip("'\"")


def _as_written(topology: Topology, options: Options, name: str, setting: str, engine: int | None) -> Plan:
    lists = setting.split("|")
    size = options.workers or len(lists)
    own = lists if engine is None else lists[engine * size : (engine + 1) * size]
    if len(own) != size:
        raise PlanError(
            f"{name}={setting!r:.60} has {counted(len(lists), 'list')}, but {size * ((engine or 0) + 1)} are "
            "needed; give one for each rank, with | between them"
        )
    return make_plan(topology, options._replace(map=parse_map(name, own), map_source=name))


class _Automatic:
    """Rank i takes the i-th visible node. `variables` is None for SGLang, which reserves nothing."""

    def __init__(
        self,
        topology: Topology,
        options: Options,
        variables: Mapping[str, str] | None,
        deployment: Deployment,
    ) -> None:
        self.topology, self.options, self.deployment = topology, options, deployment
        self.variables = {_RESERVED: "0"} if variables is None else variables
        self.size = options.workers or 1
        self.pool = usable_cpus(topology, options)
        self.divider = Divider(topology, self.pool)
        self.warnings: list[str] = []

    def plan(self) -> Plan:
        shares = self._shares()
        reserved = self._reserve(shares)
        plan = make_plan(self.topology, self.options, [share - reserved for share in shares])
        return with_reserved(plan, reserved)._replace(warnings=(*plan.warnings, *self.warnings))

    def _shares(self) -> list[CpuSet]:
        engine = self.deployment.engine_rank or 0
        nodes = None if self.variables.get(_SIMULATE, "0") != "0" else self._visible_nodes()
        if not nodes:
            ranks = self.size * max(self.deployment.engines, engine + 1)
            # Evenly whatever the nodes, but by whole cores while there are enough.
            cores = [core for node in self.divider.parts(self.pool) for core in self._cores(node)]
            if ranks > len(cores):
                return self.divider.divide(self.pool, ranks)[engine * self.size :][: self.size]
            each = len(cores) // ranks
            firsts = range(engine * self.size * each, (engine + 1) * self.size * each, each)
            return [CpuSet().union(*cores[first : first + each]) for first in firsts]
        if self.size <= len(nodes):
            return nodes[: self.size]
        shares = self.divider.divide(CpuSet().union(*nodes), self.size)
        return [share for node in nodes for share in shares if share <= node]

    def _cores(self, region: CpuSet) -> list[CpuSet]:
        return [core & region for core in self.topology.cores if not core.isdisjoint(region)]

    def _visible_nodes(self) -> list[CpuSet]:
        """The usable CPUs of each node, in rank order. Nodes without any are passed over."""
        topology, source, wanted = self.topology, "assigned_physical_gpu_ids", self.deployment.nodes
        text = _setting(self.variables, _VISIBLE)
        if not wanted and text:
            words = [word.strip() for word in text.split(",") if word.strip()]
            if not all(word.isdecimal() and len(word) < 6 for word in words):
                raise PlanError(f"{_VISIBLE}={text!r:.40}: use node numbers with commas between, as in 0,1")
            source, wanted = _VISIBLE, tuple(map(int, words))
        apart = f"; to keep data-parallel engines apart, give each its own nodes, or set {_SIMULATE}=1"
        usable = {node.id: node.cpus & self.pool for node in topology.nodes if node.cpus & self.pool}
        if wanted:
            absent = [number for number in wanted if number not in usable]
            if absent:
                self.warnings.append(
                    f"{source} names node {', '.join(map(str, absent))}, which has no CPU that may be used"
                    + (apart if self.deployment.engine_rank else "")
                )
            return [usable[number] for number in dict.fromkeys(wanted) if number in usable]
        if self.deployment.engine_rank:
            self.warnings.append(f"every engine starts from the first node{apart}")
        # vLLM sees only the nodes whose memory it may use, so those come first.
        mems = topology.allowed_nodes
        seen = [cpus for number, cpus in usable.items() if mems is None or number in mems]
        return seen + [part for part in self.divider.parts(self.pool) if part not in seen]

    def _reserved_count(self) -> int:
        text = self.variables.get(_RESERVED, "").strip()
        if text:
            if not text.isdecimal() or len(text) > 5:
                raise PlanError(f"{_RESERVED}={text!r:.40}: use a whole number, such as 0 or 1")
            return int(text)
        topology = self.topology
        machine = os.uname().machine if topology.is_this_machine and hasattr(os, "uname") else ""
        just_one = topology.default_smt > 1 or topology.books or machine.startswith(("s390", "loong"))
        return (1 if just_one else self.size) + self.size * self.deployment.transfers_kv

    def _reserve(self, shares: Sequence[CpuSet]) -> CpuSet:
        """Whole cores from the ends of the shares, the last rank's first. Each rank keeps at least one."""
        cores = [self._cores(share) for share in shares]
        wanted = self._reserved_count()
        taken: list[CpuSet] = []
        while len(taken) < wanted and any(own[1:] for own in cores):
            taken += [own.pop() for own in [own for own in reversed(cores) if own[1:]][: wanted - len(taken)]]
        if len(taken) < wanted:
            self.warnings.append(
                f"only {len(taken)} of {counted(wanted, 'core')} could be reserved, since each rank "
                f"needs one; set {_RESERVED}={len(taken)} to confirm"
            )
        return CpuSet().union(*taken)
