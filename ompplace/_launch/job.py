"""Joins the pieces: from options and this process's situation to a plan and each worker's variables."""

from __future__ import annotations

from ompplace import _protocol as protocol
from ompplace._launch.environment import preload_entries, worker_changes
from ompplace._launch.launchers import detect_launcher
from ompplace._planning.planner import make_plan
from ompplace._runtime.choice import Choice, choose_runtime
from ompplace._runtime.program import identify, this_interpreter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from ompplace._launch.claims import Claim
    from ompplace._launch.environment import Changes
    from ompplace._launchers import Launcher
    from ompplace._options import Options
    from ompplace._plan import Placement, Plan
    from ompplace._topology import Topology

# Python programs that start the real one as a child, and so would be taken for the worker.
_PYTHON_WRAPPERS = ("conda", "pdm", "hatch", "torchrun", "torch.distributed.run", "accelerate", "deepspeed")


class Job:
    """With `hold_claim` off, a claim is only previewed. A `plan` that is given is taken as it is."""

    def __init__(
        self,
        topology: Topology,
        options: Options,
        environ: Mapping[str, str],
        hold_claim: bool = True,
        report: Callable[[str], None] | None = None,
        plan: Plan | None = None,
    ) -> None:
        self.topology, self.options = topology, options
        self.claim: Claim | None = None
        self.kmp_defaults: Mapping[str, str] = {}  # for libomp and libiomp5, unless the user has set them
        own_layout = plan or options.has_layout
        self.launcher = None if own_layout or protocol.role_in(environ) else detect_launcher(environ)
        if plan:
            self.plan = plan
        elif self.launcher:
            self.plan = self._plan_for_launcher(self.launcher, environ)
        elif options.claim:
            from ompplace._launch.claims import plan_claim

            self.plan, self.claim = plan_claim(topology, options, hold_claim, report)
        else:
            self.plan = make_plan(topology, options)

    def _plan_for_launcher(self, launcher: Launcher, environ: Mapping[str, str]) -> Plan:
        from ompplace._launch.ranks import rank_masks

        topology, options = self.topology, self.options
        warnings = list(topology.warnings)
        masks = rank_masks(topology, launcher, environ, warnings)
        topology = topology._replace(allowed=topology.allowed.union(*masks), warnings=tuple(warnings))
        rank = launcher.rank if options.rank is None else options.rank
        return make_plan(topology, options._replace(workers=launcher.size, rank=rank), masks)

    def prepare(self, command: Sequence[str] | None, base: Mapping[str, str], cwd: str = "") -> Launch:
        """Choose the runtime for a command, or with None for this interpreter."""
        program = identify(command, base, cwd) if command else this_interpreter(base)
        request, bind = self.options.runtime, self.plan[0].bind
        unbound = bind == "none" and request == "auto"
        choice = choose_runtime(program, "none" if unbound else request)
        if unbound and choice.accepts_preloads and not choice.preload:
            choice = choice._replace(reason="nothing is bound, so only the thread counts are set")
        warnings = list(choice.warnings)
        preloads = preload_entries(choice, bind, self.options, base, warnings)
        if choice.preload and not choice.is_users and not preloads:
            choice = choice._replace(preload=None, family=None, reason=warnings[-1])
        if program.script in _PYTHON_WRAPPERS and preloads and not self.options.inherit:
            warnings.append(
                f"{program.script} is taken for the worker, so the programs that it starts get its CPUs but "
                f"no places; put ompplace after {program.script} on the command line, or add --inherit"
            )
        return Launch(self, choice._replace(warnings=tuple(warnings)), preloads, base)


class Launch:
    """A job's plan together with the runtime for one program."""

    def __init__(self, job: Job, choice: Choice, preloads: list[str], base: Mapping[str, str]) -> None:
        self.job, self.choice, self.preloads, self.base = job, choice, preloads, base

    def changes(self, placement: Placement) -> Changes:
        job = self.job
        changes = worker_changes(
            placement, job.plan.workers, self.choice.family, self.preloads, job.options.inherit, self.base
        )
        if self.choice.family in protocol.KMP_FAMILIES:
            changes.update({name: value for name, value in job.kmp_defaults.items() if name not in self.base})
        return changes
