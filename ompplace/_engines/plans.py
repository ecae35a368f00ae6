"""Plans as vLLM's and SGLang's variables ask for them."""

import os
from collections.abc import Mapping, Sequence

from ompplace import _protocol as protocol
from ompplace._cpuset import CpuSet
from ompplace._errors import PlanError
from ompplace._launch.job import Job, job_with_plan
from ompplace._options import Options, parse_map
from ompplace._plan import Placement, Plan, with_reserved
from ompplace._planning.divider import Divider
from ompplace._planning.planner import make_plan, usable_cpus
from ompplace._record import Record
from ompplace._situation.grants import with_grant
from ompplace._text import counted, unquoted
from ompplace._topology import Topology

# Engine: its variable with the CPU lists, and the word in it for "choose by yourself".
_BIND_VARIABLES = {
    "vllm": (protocol.VLLM_BIND, "auto"),
    "sglang": (protocol.SGLANG_BIND, "all"),
}
_RESERVED = "VLLM_CPU_NUM_OF_RESERVED_CPU"
_SIMULATE = "VLLM_CPU_SIM_MULTI_NUMA"
VLLM_TUNING = {protocol.KMP_BLOCKTIME: "5", protocol.KMP_TPAUSE: "0"}


class Deployment(Record):
    """What vLLM's configuration adds to its variables. Each data-parallel rank is an engine.

    The host's CPUs are divided among `engines` engines. vLLM numbers them from `first`.
    """

    size: int | None = None  # ranks an engine
    engines: int = 1
    first: int = 0
    nodes: tuple[int, ...] = ()
    transfers_kv: bool = False
    uses_whole_pool: bool = False  # and not just a node a rank

    @property
    def ranks(self) -> int:
        return (self.size or 1) * self.engines


def engine_job(engine: str, topology: Topology, options: Options, environ: Mapping[str, str]) -> Job:
    """For --from. vLLM's `nobind` gives a job whose options have `bind="none"`."""
    engine, topology = engine_named(engine), with_grant(topology, environ)
    for name in ("map", "strategy", "near", "claim", "reserve"):
        if getattr(options, name):
            raise PlanError(f"--from {engine} and --{name} both say where workers go; drop one of them")
    if engine == "vllm" and not vllm_binds(environ):
        options = options._replace(bind="none")
        return job_with_plan(topology, options, make_plan(topology, options))
    plan = engine_plan(engine, topology, options, environ, Deployment(size=options.workers))
    return job_with_plan(topology, options, plan)._replace(
        kmp_defaults=VLLM_TUNING if engine == "vllm" else {}
    )


def engine_named(text: str) -> str:
    engine = text.strip().lower()
    if engine not in _BIND_VARIABLES:
        raise PlanError(f"--from {engine!r:.40}: use one of {', '.join(_BIND_VARIABLES)}")
    return engine


def engine_plan(
    engine: str, topology: Topology, options: Options, environ: Mapping[str, str], deployment: Deployment
) -> Plan:
    """The ranks of all engines together, engine by engine."""
    name, automatic = _BIND_VARIABLES[engine]
    setting = _setting(environ, name) or automatic
    ranks = deployment.size and deployment.size * deployment.engines
    options = options._replace(workers=ranks)
    if setting.lower() != automatic:
        if options.map or options.strategy or options.near:
            raise PlanError(f"{name} and the plan options both say where workers go; drop one of them")
        lists = _own_lists(name, setting, deployment)
        plan = make_plan(topology, options._replace(map=parse_map(name, lists), map_source=name))
        if engine == "vllm" and _setting(environ, _SIMULATE) not in ("", "0"):
            plan = plan._warned(f"{_SIMULATE} has no effect on lists in {name}")
    elif options.map:
        plan = make_plan(topology, options)
    else:
        plan = _Automatic(topology, options, environ if engine == "vllm" else None, deployment).plan()
    return _with_memory_bound(plan, topology, engine) if options.memory == "auto" else plan


def _with_memory_bound(plan: Plan, topology: Topology, engine: str) -> Plan:
    """SGLang binds a rank's memory to all its nodes. vLLM's worker binds its own, but only to one node."""
    if len(topology.nodes) < 2 or topology.has_memory_policy or plan[0].bind == "none":
        return plan
    fewest = 1 if engine == "sglang" else 2
    bound = [each._replace(memory="bind") if len(each.memory_nodes) >= fewest else each for each in plan]
    return plan._replace(placements=tuple(bound))


def first_nodes(placements: Sequence[Placement]) -> list[int]:
    """A memory node for each rank, as vLLM wants them."""
    return [min(placement.memory_nodes, default=0) for placement in placements]


def has_lists(environ: Mapping[str, str]) -> bool:
    return _setting(environ, protocol.VLLM_BIND).lower() not in ("", "auto", "nobind")


def vllm_binds(environ: Mapping[str, str]) -> bool:
    return _setting(environ, protocol.VLLM_BIND).lower() != "nobind"


def _setting(environ: Mapping[str, str], name: str) -> str:
    return unquoted(environ.get(name, ""))


def _own_lists(name: str, setting: str, deployment: Deployment) -> list[str]:
    """Both engines allow spare lists."""
    lists = setting.split("|")
    size = deployment.size or len(lists)
    start, stop = deployment.first * size, (deployment.first + deployment.engines) * size
    if len(lists) < stop:
        raise PlanError(
            f"{name}={setting!r:.60} has {counted(len(lists), 'list')}, but {stop} are needed; "
            "give one for each rank, with | between them"
        )
    return lists[start:stop]


class _Automatic:
    """Rank i takes the i-th visible node. `variables` is None for SGLang, which reserves nothing."""

    def __init__(
        self,
        topology: Topology,
        options: Options,
        variables: Mapping[str, str] | None,
        deployment: Deployment,
    ) -> None:
        self.topology, self.deployment, self.is_sglang = topology, deployment, variables is None
        self.options, self.reserve = options._replace(reserve=None), options.reserve
        self.variables = {_RESERVED: "0"} if variables is None else variables
        self.size = deployment.size or 1
        self.ranks = deployment.ranks
        self.pool = usable_cpus(topology, options)
        self.divider = Divider(topology, self.pool)
        self.warnings: list[str] = []

    def plan(self) -> Plan:
        shares = self._shares()
        reserved = self._reserved(shares)
        options = self.options._replace(strategy=None, near=None)
        plan = make_plan(self.topology, options, [share - reserved for share in shares])
        return with_reserved(plan, reserved)._warned(*self.warnings)

    def _shares(self) -> list[CpuSet]:
        if _setting(self.variables, _SIMULATE) not in ("", "0"):
            return self._even_shares()
        named = self._named_nodes()
        if self.options.strategy or self.options.near or (self.deployment.uses_whole_pool and not named):
            plan = make_plan(self.topology, self.options._replace(workers=self.ranks, threads=None))
            return [placement.share for placement in plan]
        domains = named or self._domains()
        if self.ranks <= len(domains):
            return domains[: self.ranks]
        shares = self.divider.divide_domains(domains, self.ranks)
        return [share for domain in domains for share in shares if share <= domain]

    def _even_shares(self) -> list[CpuSet]:
        """Whatever the nodes, but by whole cores while there are enough."""
        cores = [core for node in self.divider.parts(self.pool) for core in self.topology._cores_in(node)]
        each = len(cores) // self.ranks
        if not each:
            return self.divider.divide(self.pool, self.ranks)
        return [CpuSet().union(*cores[rank * each :][:each]) for rank in range(self.ranks)]

    def _domains(self) -> list[CpuSet]:
        topology = self.topology
        if self.is_sglang:
            has_more_caches = len(topology.l3) > sum(bool(node.cpus) for node in topology.nodes)
            return self.divider.domains(self.pool, "l3" if has_more_caches else "nodes", [])
        if topology.books:  # on s390x
            return self.divider.domains(self.pool, "books" if len(topology.books) > 1 else "sockets", [])
        # vLLM sees only the nodes whose memory it may use, so those come first.
        mems = topology.allowed_nodes
        seen = [cpus for number, cpus in self._usable_nodes().items() if mems is None or number in mems]
        return seen + [part for part in self.divider.parts(self.pool) if part not in seen]

    def _usable_nodes(self) -> dict[int, CpuSet]:
        return {node.id: node.cpus & self.pool for node in self.topology.nodes if node.cpus & self.pool}

    def _named_nodes(self) -> list[CpuSet]:
        """The usable CPUs of each node that the user names, in rank order. On s390x vLLM ignores them."""
        source, wanted = "--device-ids", self.deployment.nodes
        text = _setting(self.variables, protocol.VLLM_NODES)
        if not wanted and text:
            source, words = protocol.VLLM_NODES, [word.strip() for word in text.split(",") if word.strip()]
            if not all(word.isdecimal() and len(word) < 6 for word in words):
                raise PlanError(f"{source}={text!r:.40}: use node numbers with commas between, as in 0,1")
            wanted = tuple(map(int, words))
        if self.topology.books:
            return []
        usable = self._usable_nodes()
        if absent := ", ".join(str(number) for number in wanted if number not in usable):
            self.warnings.append(f"{source} names node {absent}, which has no CPU that may be used")
        return [usable[number] for number in dict.fromkeys(wanted) if number in usable]

    def _reserved(self, shares: Sequence[CpuSet]) -> CpuSet:
        """--reserve counts for all the engines together, and vLLM's variable for each."""
        if self.reserve is not None:
            return self._take(shares, self.reserve, "--reserve ")
        text = _setting(self.variables, _RESERVED)
        if text and (not text.isdecimal() or len(text) > 5):
            raise PlanError(f"{_RESERVED}={text!r:.40}: use a whole number, such as 0 or 1")
        count, setting = (int(text), f"{_RESERVED}=") if text else (self._default_reserve(), "")
        engines = [shares[at : at + self.size] for at in range(0, self.ranks, self.size)]
        return CpuSet().union(*(self._take(own, count, setting) for own in engines))

    def _default_reserve(self) -> int:
        topology = self.topology
        machine = os.uname().machine if topology.is_this_machine and hasattr(os, "uname") else ""
        just_one = topology.default_smt > 1 or topology.books or machine.startswith(("s390", "loong"))
        for_transfer = self.size if self.deployment.transfers_kv else 0
        return (1 if just_one else self.size) + for_transfer

    def _take(self, shares: Sequence[CpuSet], wanted: int, setting: str) -> CpuSet:
        """Whole cores from the ends of the shares, the last rank's first. Each rank keeps at least one."""
        cores = [self.topology._cores_in(share) for share in shares]
        taken: list[CpuSet] = []
        while len(taken) < wanted and (donors := [own for own in reversed(cores) if len(own) > 1]):
            taken += [own.pop() for own in donors[: wanted - len(taken)]]
        if len(taken) < wanted and setting:
            self.warnings.append(
                f"only {len(taken)} of {counted(wanted, 'core')} could be reserved, since each rank "
                f"needs one; use {setting}{len(taken)} to confirm"
            )
        return CpuSet().union(*taken)
