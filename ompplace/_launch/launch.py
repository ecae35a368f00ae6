"""A job's plan together with what is preloaded for one program."""

from __future__ import annotations

import os

from ompplace import _protocol as protocol
from ompplace._launch.environment import count_variables, place_variables, users_variables, worker_changes
from ompplace._runtime.choice import choose_runtime

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from ompplace._launch.environment import Changes
    from ompplace._launch.job import Job
    from ompplace._plan import Placement
    from ompplace._runtime.program import Program

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
# Python programs that start the real one as a child, and so would be taken for the worker.
_PYTHON_WRAPPERS = ("conda", "pdm", "hatch", "torchrun", "torch.distributed.run", "accelerate", "deepspeed")


class Launch:
    """`preloads` is what ompplace adds to LD_PRELOAD. Without it nothing keeps the rules for children."""

    def __init__(self, job: Job, program: Program, base: Mapping[str, str]) -> None:
        self.job, self.base, self.users = job, base, users_variables(base)
        request, bind = job.options.runtime, job.plan[0].bind
        only_counts = bind == "none" and request == "auto"
        choice = choose_runtime(program, "none" if only_counts else request)
        if only_counts and choice.accepts_preloads and not choice.preload:
            choice = choice._replace(reason="nothing is bound, so only the thread counts are set")
        warnings = list(choice.warnings)
        self.preloads: list[str] = []
        self.runtime_preloads: list[str] = []  # those that were proved safe for this program only
        runtime = [choice.preload] if choice.preload and not choice.is_users else []
        if choice.accepts_preloads and (bind != "none" or runtime):
            try:
                regions = [f"{_PACKAGE}/{protocol.REGIONS_LIBRARY}"] if choice.preload else []
                for_runtime = [_loadable(path) for path in (*regions, *runtime)]
                self.preloads = [_loadable(f"{_PACKAGE}/{protocol.WORKER_LIBRARY}"), *for_runtime]
                self.runtime_preloads = for_runtime
            except OSError as error:
                # All or nothing: a runtime must not go unguarded, nor the regions library go alone.
                reason = f"{error.filename or 'a library'} cannot be preloaded: {error.strerror or error}"
                choice = choice._replace(preload=None, family=None, reason=reason, accepts_preloads=False)
        self.pins = bind != "threads" or choice.accepts_preloads or job.options.bind != "auto"
        if not self.pins:
            warnings.append(
                f"{choice.reason}, so ompplace cannot keep several teams off the same CPUs, and sets only "
                "the mask and the counts; for a program with one team, --bind threads pins it"
            )
        elif bind != "none" and not choice.accepts_preloads:
            warnings.append(f"{choice.reason}, so any further team or child gets the same places and counts")
        if program.script in _PYTHON_WRAPPERS and self.preloads and not job.options.inherit:
            warnings.append(
                f"{program.script} is taken for the worker, so the programs that it starts get its CPUs but "
                f"no places; put ompplace after {program.script} on the command line, or add --inherit"
            )
        binding = protocol.binding_in(self.users)
        if bind == "none" and binding and job.workers_start_alike and job.topology.can_pin:
            warnings.append(
                f"under --bind none your {' and '.join(binding)} puts all {job.plan.workers} workers on the "
                "same places; unset it, or drop --bind none"
            )
        self.choice = choice._replace(warnings=tuple(warnings))

    def changes(self, placement: Placement, job_id: str | None = None) -> Changes:
        """Programs that have the same CPUs and the same `job_id` take turns at the places."""
        facts = {protocol.WORKERS: str(self.job.plan.workers)}
        if self.preloads:
            facts[protocol.PRELOAD] = ":".join(self.preloads)
            facts[protocol.RUNTIME] = ":".join(self.runtime_preloads)
            facts[protocol.INHERIT] = protocol.ON if self.job.options.inherit else protocol.OFF
            if job_id:
                facts[protocol.JOB] = job_id
        return worker_changes(placement, self._given(placement), facts, self.preloads, self.base)

    def _given(self, placement: Placement) -> dict[str, str]:
        choice, given = self.choice, count_variables(placement)
        if self.pins:
            given |= place_variables(placement, choice.family)
        wants_home = self.job.options.home and self.users.get(protocol.HOME) != protocol.OFF
        if placement.bind == "threads" and self.runtime_preloads and wants_home:
            given[protocol.HOME] = protocol.ON
        defaults: Mapping[str, str] = {}
        if choice.family in protocol.KMP_FAMILIES:
            # Unless it is set, joblib and scikit-learn turn this off, and a fork after work then hangs.
            defaults = {protocol.KMP_INIT_AT_FORK: "TRUE", **self.job.kmp_defaults}
        elif choice.preload and not choice.is_users:
            # By default MKL loads libiomp5, and its calls would split between that and our libgomp.
            defaults = {protocol.MKL_THREADING_LAYER: "GNU"}
        return given | {name: value for name, value in defaults.items() if not self.users.get(name)}


def _loadable(path: str) -> str:
    """A name for the file that LD_PRELOAD can hold. Raises OSError."""
    os.stat(path)
    if path.isprintable() and not any(letter in path for letter in " :$"):
        return path
    from ompplace._runtime.alias import preload_name

    return preload_name(path)
