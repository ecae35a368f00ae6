"""Starts one command again and again, alone or under options of `run`, for `tune` and `compare`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

from ompplace._dispatch import prepare_workers
from ompplace._errors import Error
from ompplace._launch.command import CommandError, Worker, unplaced
from ompplace._launch.job import Job, make_job
from ompplace._options import DECLARED, Options, given_in_text, option_words, parse_options
from ompplace._protocol import JOBS_PREFIX, JOBS_PYTHON_VARIABLES
from ompplace._topology import Topology
from ompplace._tune.metric import MetricError
from ompplace._tune.trial import Runner
from ompplace._tune.values import CUT, FAILED, FINISHED, Order, Trial

_KEYWORDS = {option.flag: keyword for keyword, option in DECLARED.items()}


class Bench:
    """`given` has the plan options by keyword, with None for those that are left open."""

    def __init__(
        self, command: list[str], given: Mapping[str, object], environ: Mapping[str, str], substitute: bool
    ) -> None:
        self.given, self.environ, self.topology = given, environ, Topology.read()
        self._command, self._substitute = command, substitute
        job = self.job({})
        if job.situation.launcher or job.options.rank is not None:
            raise Error(
                "all the workers are started from here; drop --rank, and start it outside any launcher"
            )
        self.workers, self.warnings = prepare_workers(job, command, environ, substitute)
        self.is_cut = False  # The last run has not come to its end.
        self._has_run = False

    def job(self, choices: Mapping[str, str], hold_claim: bool = False) -> Job:
        options = parse_options({**self.given, **{_KEYWORDS[flag]: choices[flag] for flag in choices}})
        return make_job(self.topology, options, self.environ, hold_claim)

    def attempt(self, order: Order, runner: Runner, tick: Callable[[], None], copies: int = 1) -> Trial:
        try:
            with ExitStack() as claims:
                workers = [each for _ in range(copies) for each in self._workers_for(order, claims)]
                self.is_cut = True
                trial = runner.run(order, workers, tick)
        except (Error, OSError) as error:
            if isinstance(error, MetricError) or (isinstance(error, CommandError) and not self._has_run):
                raise
            return Trial(
                candidate=order.candidate,
                outcome=FAILED,
                seconds=0,
                is_fresh=order.is_fresh,
                problem=str(error),
            )
        self.is_cut, self._has_run = trial.outcome != FINISHED, True
        return trial

    def _workers_for(self, order: Order, claims: ExitStack) -> Sequence[Worker]:
        if order.candidate.is_alone:
            size = len(self.workers)
            return [unplaced(each.argv, self.environ, each.placement.rank, size) for each in self.workers]
        job = self.job(dict(order.candidate.choices), hold_claim=True)
        options, ranks = job.options, [placement.rank for placement in job.plan]
        if job.claim:  # It is held here, for all the workers, and a wait for it is no part of the time.
            claims.callback(job.claim.release)
            options = options._replace(claim=None, wait=False, cpus=job.claim.cpus)
        return [self._run_command(options._replace(rank=rank if ranks[1:] else None)) for rank in ranks]

    def _run_command(self, options: Options) -> Worker:
        """Each worker has an `ompplace run` to itself, and so its own input, output and exit status."""
        words = [sys.executable, "-m", "ompplace", "run", *option_words(given_in_text(options))]
        words += ["--substitute"] if self._substitute else []
        environ = {
            (JOBS_PREFIX + name if name in JOBS_PYTHON_VARIABLES else name): value
            for name, value in self.environ.items()
        }
        return unplaced([*words, "--", *self._command], environ, 0, 1)


def failure_of(trial: Trial) -> Error:
    """For a trial without which nothing can be measured."""
    if trial.outcome == CUT:
        advice = (
            "what it was writing may be cut short; it may hang, and tune needs a command that ends in a "
            "tenth of --budget"
        )
    elif trial.problem.startswith("--metric"):
        advice = "correct the pattern"
    else:
        advice = "make it work first" if trial.candidate.is_alone else "try it with `ompplace run`"
    problem = trial.problem.replace("worker 0", "it")
    ending = "".join(f"\n  {line}" for line in trial.stderr.splitlines())
    ending = f". Its last lines:{ending}" if ending else ""
    how = "with the command alone" if trial.candidate.is_alone else "under ompplace"
    return Error(f"{how}, {problem}; {advice}{ending}")
