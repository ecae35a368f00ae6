"""Joins the search to real trials of one command."""

import re
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from ompplace import _protocol as protocol
from ompplace._dispatch import prepare, prepare_workers
from ompplace._errors import Error, PreloadError
from ompplace._launch.command import CommandError, Worker
from ompplace._launch.job import Job, make_job
from ompplace._launch.spin import standing_against
from ompplace._linux import adopt_orphans
from ompplace._options import DECLARED, parse_options
from ompplace._plan import Plan
from ompplace._planning.teams import as_alone
from ompplace._runtime.allocator import choose_allocator
from ompplace._runtime.chooser import choose_runtime
from ompplace._runtime.program import identify
from ompplace._runtime.survey import Survey
from ompplace._topology import Topology
from ompplace._tune.footprint import Footprint
from ompplace._tune.metric import MetricError
from ompplace._tune.search import Search, hang_limit
from ompplace._tune.space import candidates
from ompplace._tune.streams import refuse_piped_input
from ompplace._tune.trial import Runner
from ompplace._tune.values import CUT, FAILED, FINISHED, Goal, Order, Trial

_KEYWORDS = {option.flag: keyword for keyword, option in DECLARED.items()}


class Tuner:
    """`given` has the plan options by keyword, with None for those that are left open."""

    def __init__(
        self,
        command: list[str],
        given: Mapping[str, object],
        environ: Mapping[str, str],
        goal: Goal,
        substitute: bool,
    ) -> None:
        self._command, self._given, self._environ, self._substitute = command, given, environ, substitute
        self._topology = Topology.read()
        job = self._job({})
        if job.situation.launcher or job.options.rank is not None:
            raise Error("tune starts all the workers itself; drop --rank, and start it outside any launcher")
        (self._first, *_), self.warnings = prepare_workers(job, command, environ, substitute)
        self._fixed = {DECLARED[keyword].flag for keyword, value in given.items() if value is not None}
        self._fixed |= set() if goal.has_copies else {"--workers"}
        self._has_own_workers = bool(self._first.placement.children)
        self._extra_values = self._extras(self._fixed)
        self.search = Search(candidates(self._topology, self._fixed, self._plan, self._extra_values), goal)
        self.trials: list[Trial] = []
        self.is_cut = False  # The last run has not come to its end.

    def _job(self, choices: Mapping[str, str], hold_claim: bool = False) -> Job:
        options = parse_options({**self._given, **{_KEYWORDS[flag]: choices[flag] for flag in choices}})
        return make_job(self._topology, options, self._environ, hold_claim)

    def _plan(self, choices: Mapping[str, str]) -> Plan:
        job = self._job(choices)
        if self._has_own_workers:  # Only a launch knows those that a known program starts.
            return prepare(job, self._first.argv, self._environ).plan
        return as_alone(job.topology, job.options, job.plan) if job.is_plain else job.plan

    def _extras(self, fixed: set[str]) -> dict[str, list[str]]:
        """The other ways to wait, the runtimes that are proved safe, and the installed allocators."""
        program = identify(self._first.argv, self._environ)
        usual = choose_runtime(program)

        def is_safe(family: str) -> bool:
            choice = choose_runtime(program, family)
            return choice.preload != usual.preload and not choice.warnings

        def those(names: Mapping[str, object], test: Callable[[str], object]) -> list[str]:
            passed = []
            for name in names:
                with suppress(PreloadError):
                    if test(name):
                        passed.append(name)
            return passed

        has_openmp = usual.accepts_preloads and Survey(program, None).consumers
        has_chosen_waiting = self._environ.get(protocol.SPIN) or standing_against(
            protocol.SPIN_AUTO, self._environ
        )
        values = {
            "--spin": [] if has_chosen_waiting else [protocol.SPIN_ALWAYS, protocol.SPIN_NEVER],
            "--runtime": those(protocol.FAMILIES, is_safe) if has_openmp else [],
            "--allocator": those(protocol.ALLOCATORS, lambda name: choose_allocator(program, name)),
        }
        return {flag: names for flag, names in values.items() if flag not in fixed}

    def run(
        self,
        metric: re.Pattern[str] | None,
        warn: Callable[[str], None],
        tell: Callable[[Order, float], None],
    ) -> None:
        """Fills `trials`. `tell` gets the seconds left now and then. Raises Error for a bad command."""
        adopt_orphans()
        runner, since, pauses = Runner(self.search.goal, metric, warn), time.monotonic(), []
        signal.signal(signal.SIGCONT, lambda number, frame: pauses.append(number))

        def tick(order: Order) -> None:
            if not self.trials:
                footprint.look()
            spent = sum(trial.seconds for trial in self.trials) + time.monotonic() - since
            tell(order, self.search.goal.budget - spent)

        footprint = Footprint()
        while order := self.search.next(self.trials):
            tick(order)
            trial = self._try(order, runner, partial(tick, order))
            refuse_piped_input()  # Its writer may have been slow to start.
            # The search's own time comes out of the budget too.
            before, since = since, time.monotonic()
            if pauses:  # After Ctrl-Z the trial's time means nothing.
                pauses.clear()
                continue
            self.trials.append(
                trial._replace(seconds=since - before, memory=max(trial.memory, footprint.memory))
            )
            if len(self.trials) == 1:
                if trial.outcome != FINISHED:
                    raise _no_good(trial)
                self._consider_pool(footprint.pool)
        if self.is_cut:  # What the command writes must be whole afterwards.
            alone = Order(candidate=self.search.candidates[0], limit=hang_limit(self.trials[0].seconds))
            self._try(alone, runner, partial(tick, alone))

    def _consider_pool(self, size: int) -> None:
        if size and not self._has_own_workers:
            space = candidates(self._topology, self._fixed, self._plan, self._extra_values, size)
            self.search = Search(space, self.search.goal)

    def _try(self, order: Order, runner: Runner, tick: Callable[[], None]) -> Trial:
        def run(workers: Sequence[Worker]) -> Trial:
            self.is_cut = True
            trial = runner.run(order, workers, begun, tick)
            self.is_cut = trial.outcome != FINISHED
            return trial

        begun, job = time.monotonic(), None
        try:
            if order.candidate.is_alone:
                return run([self._alone()])
            job = self._job(dict(order.candidate.choices), hold_claim=True)
            if job.options.wait:
                begun = time.monotonic()
            workers, _ = prepare_workers(job, self._command, self._environ, self._substitute)
            return run(workers)
        except (Error, OSError) as error:
            if isinstance(error, MetricError) or (isinstance(error, CommandError) and not self.trials):
                raise
            return Trial(
                candidate=order.candidate,
                outcome=FAILED,
                seconds=0,
                is_fresh=order.is_fresh,
                problem=str(error),
            )
        finally:
            if job and job.claim:
                job.claim.release()

    def _alone(self) -> Worker:
        untouched = self._first.placement._replace(bind="none", memory="none", children=())
        return self._first._replace(placement=untouched, env=dict(self._environ))


def _no_good(trial: Trial) -> Error:
    if trial.outcome == CUT:
        advice = (
            "what it was writing may be cut short, and tune needs a command that ends in a part of --budget"
        )
    else:
        advice = "correct the pattern" if trial.problem.startswith("--metric") else "make it work first"
    problem = trial.problem.replace("worker 0", "it")
    ending = "".join(f"\n  {line}" for line in trial.stderr.splitlines())
    ending = f". Its last lines:{ending}" if ending else ""
    return Error(f"with the command alone, {problem}; {advice}{ending}")
