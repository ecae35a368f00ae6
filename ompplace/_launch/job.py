"""Joins the pieces: from options and this process's situation to a plan."""

from __future__ import annotations

import os

from ompplace import _protocol as protocol
from ompplace._launch.known import may_be_a_server
from ompplace._launch.launch import Launch
from ompplace._launch.launchers import detect_launcher
from ompplace._planning.planner import make_plan
from ompplace._runtime.program import identify, this_interpreter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from ompplace._launch.claims import Claim
    from ompplace._launchers import Launcher
    from ompplace._options import Options
    from ompplace._plan import Plan
    from ompplace._topology import Topology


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
        # Where the command is a server: the options that describe its ranks, and what to say about them.
        self.layout_of_ranks: dict[str, object] = {}
        self.notes: list[str] = []
        self.id = os.urandom(6).hex()
        self._has_rank_masks = False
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
        if options.children:
            self._make_parents(options.children)

    def _make_parents(self, children: int) -> None:
        from ompplace._planning.children import with_children

        try:
            self.plan = with_children(self.topology, self.options, self.plan, children)
        except BaseException:
            if self.claim:
                self.claim.release()
            raise

    @property
    def workers_start_alike(self) -> bool:
        """Whether there are several workers, and no launcher has given them masks of their own."""
        return self.plan.workers > 1 and not self._has_rank_masks

    @property
    def has_chosen_cpus(self) -> bool:
        """Whether a command has only a part of what it would have had without ompplace."""
        options = self.options
        return self.plan.workers > 1 or bool(options.cpus or options.claim or options.map or options.near)

    def _plan_for_launcher(self, launcher: Launcher, environ: Mapping[str, str]) -> Plan:
        from ompplace._launch.ranks import rank_masks

        topology, options = self.topology, self.options
        warnings = list(topology.warnings)
        masks = rank_masks(topology, launcher, environ, warnings)
        self._has_rank_masks = bool(masks)
        topology = topology._replace(allowed=topology.allowed.union(*masks), warnings=tuple(warnings))
        rank = launcher.rank if options.rank is None else options.rank
        return make_plan(topology, options._replace(workers=launcher.size, rank=rank), masks)

    def prepare(self, command: Sequence[str] | None, base: Mapping[str, str], cwd: str = "") -> Launch:
        """Choose the runtime for a command, or with None for this interpreter."""
        program = identify(command, base, cwd) if command else this_interpreter(base)
        if self.options.children != 0 and may_be_a_server(program):
            from ompplace._launch.servers import ServerLaunch, find_server

            if server := find_server(program, self.options):
                return ServerLaunch(self, program, base, server)
        return Launch(self, program, base, cwd)
