"""Runs a command by turns alone and under `run`."""

import math
import re
from collections.abc import Callable

from ompplace._linux import adopt_orphans
from ompplace._tune.bench import Bench, failure_of
from ompplace._tune.footprint import Footprint
from ompplace._tune.guard import Pauses
from ompplace._tune.streams import refuse_piped_input
from ompplace._tune.trial import Runner
from ompplace._tune.values import FINISHED, Candidate, Goal, Order, Trial, hang_limit
from ompplace._tune.verdict import Verdict, fresh_gain, judge

LEAST_ROUNDS, MOST_ROUNDS = 3, 20
_LONG_RUN = 30  # seconds. Cold caches count for little in that, so the first round counts too.
_CLEAR = 5  # times the noise


class Comparison:
    """The first round warms the caches, and is watched for the memory of the command's whole tree."""

    def __init__(self, bench: Bench, goal: Goal, copies: int) -> None:
        self._bench, self._goal, self._copies = bench, goal, copies
        size = copies * len(bench.workers)
        self.alone = Candidate(choices=(), workers=size, threads=0, is_alone=True)
        self.ours = Candidate(choices=(), workers=size, threads=0)
        self.trials: list[Trial] = []

    def run(self, metric: re.Pattern[str] | None, tell: Callable[[int, Candidate], None]) -> None:
        """Fills `trials`. `tell` gets the number of each round. Raises Error if a run fails."""
        adopt_orphans()
        runner, pauses = Runner(self._goal, metric), Pauses()
        while len(self.trials) % 2 or self._needs_another_round():
            number, place = divmod(len(self.trials), 2)
            # The two take turns at going first, so that a drift of the machine's speed favours neither.
            candidate = self.alone if place == number % 2 else self.ours
            tell(number + 1, candidate)
            trial = self._try(candidate, runner, is_first_round=not number)
            refuse_piped_input()  # Its writer may have been slow to start.
            if pauses.take():
                continue
            if trial.outcome != FINISHED:
                raise failure_of(trial)
            self.trials.append(trial)

    def _try(self, candidate: Candidate, runner: Runner, is_first_round: bool) -> Trial:
        longest = max((trial.seconds for trial in self.trials), default=math.inf)
        order, footprint = Order(candidate=candidate, limit=hang_limit(longest)), Footprint()
        trial = self._bench.attempt(
            order, runner, footprint.look if is_first_round else lambda: None, self._copies
        )
        counts = not is_first_round or (self.trials or [trial])[0].seconds > _LONG_RUN
        return trial._replace(is_fresh=counts, memory=max(trial.memory, footprint.memory))

    def _counted(self) -> list[Trial]:
        return sorted(
            (each for each in self.trials if each.is_fresh), key=lambda each: each.candidate != self.alone
        )

    def _needs_another_round(self) -> bool:
        gain = fresh_gain(self._counted(), self.ours, self._goal) if self._counted() else None
        if not gain or gain.rounds < LEAST_ROUNDS:
            return True
        is_clear = gain.rounds > LEAST_ROUNDS and abs(gain.size) > _CLEAR * gain.margin
        end = sum(trial.seconds for trial in (*self.trials, *self.trials[-2:]))
        return not is_clear and gain.rounds < MOST_ROUNDS and end <= self._goal.budget

    def verdict(self) -> Verdict | None:
        """None until each has had a run that counts."""
        counted = self._counted()
        has_both = {trial.candidate for trial in counted} == {self.alone, self.ours}
        return judge(counted, self.ours, False, self._goal) if has_both else None

    def peak_memory(self, candidate: Candidate) -> int:
        return max(trial.memory for trial in self.trials if trial.candidate == candidate)
