"""Joins the search to real trials of one command."""

import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from ompplace import _protocol as protocol
from ompplace._dispatch import prepare
from ompplace._errors import PreloadError
from ompplace._launch.spin import standing_against
from ompplace._linux import adopt_orphans
from ompplace._options import DECLARED
from ompplace._plan import Plan
from ompplace._planning.teams import as_alone
from ompplace._runtime.allocator import choose_allocator
from ompplace._runtime.chooser import choose_runtime
from ompplace._runtime.program import identify
from ompplace._runtime.survey import Survey
from ompplace._tune.bench import Bench, failure_of
from ompplace._tune.footprint import Footprint
from ompplace._tune.guard import Pauses
from ompplace._tune.search import Search
from ompplace._tune.space import candidates
from ompplace._tune.streams import refuse_piped_input
from ompplace._tune.trial import Runner
from ompplace._tune.values import FINISHED, Goal, Order, Trial, hang_limit


class Tuner:
    def __init__(self, bench: Bench, goal: Goal) -> None:
        self._bench, self._first, self._environ = bench, bench.workers[0], bench.environ
        self._fixed = {DECLARED[keyword].flag for keyword, value in bench.given.items() if value is not None}
        self._fixed |= set() if goal.has_copies else {"--workers"}
        self._has_own_workers = bool(self._first.placement.children)
        self._extra_values = self._extras(self._fixed)
        self.search = Search(candidates(bench.topology, self._fixed, self._plan, self._extra_values), goal)
        self.trials: list[Trial] = []

    def _plan(self, choices: Mapping[str, str]) -> Plan:
        job = self._bench.job(choices)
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

    def run(self, metric: re.Pattern[str] | None, tell: Callable[[Order, float], None]) -> None:
        """Fills `trials`. `tell` gets the seconds left now and then. Raises Error for a bad command."""
        adopt_orphans()
        runner, since, pauses = Runner(self.search.goal, metric), time.monotonic(), Pauses()

        def tick(order: Order) -> None:
            if not self.trials:
                footprint.look()
            spent = sum(trial.seconds for trial in self.trials) + time.monotonic() - since
            tell(order, self.search.goal.budget - spent)

        footprint = Footprint()
        while order := self.search.next(self.trials):
            tick(order)
            trial = self._bench.attempt(order, runner, partial(tick, order))
            refuse_piped_input()  # Its writer may have been slow to start.
            # The search's own time comes out of the budget too.
            before, since = since, time.monotonic()
            if pauses.take():
                continue
            self.trials.append(
                trial._replace(seconds=since - before, memory=max(trial.memory, footprint.memory))
            )
            if len(self.trials) == 1:
                if trial.outcome != FINISHED:
                    raise failure_of(trial)
                self._consider_pool(footprint.pool)
        if self._bench.is_cut:  # What the command writes must be whole afterwards.
            alone = Order(candidate=self.search.candidates[0], limit=hang_limit(self.trials[0].seconds))
            self._bench.attempt(alone, runner, partial(tick, alone))

    def _consider_pool(self, size: int) -> None:
        if size and not self._has_own_workers:
            space = candidates(self._bench.topology, self._fixed, self._plan, self._extra_values, size)
            self.search = Search(space, self.search.goal)
