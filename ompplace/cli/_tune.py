"""`ompplace tune`."""

import json
import os
import time

from ompplace import _protocol as protocol
from ompplace._launch.command import exit_status
from ompplace._render.terminal import Painter
from ompplace._text import counted
from ompplace._tune.footprint import usable_memory
from ompplace._tune.values import Goal, Order
from ompplace.cli._arguments import Arguments
from ompplace.cli._output import emit, say
from ompplace.cli._trials import run_verb, typed_bench, typed_metric, typed_options, until_signal, warn_if_cut
from ompplace.cli.render.tuning import Progress, Rendering, trial_line


def main(arguments: Arguments) -> int:
    return run_verb("tune", arguments, _tune)


def _tune(arguments: Arguments) -> int:
    begun, command, flags = time.monotonic(), arguments.operands, arguments.flags
    budget, metric = arguments.seconds("budget", 300, 1, 7 * 86400), typed_metric(arguments)
    bench = typed_bench(arguments)
    # The search uses numpy, whose threads would spin on into each trial.
    os.environ.update(dict.fromkeys([protocol.OMP_NUM_THREADS, *protocol.FOLLOWING_COUNTS], "1"))
    for name in protocol.BINDING_VARIABLES:
        os.environ.pop(name, None)
    from ompplace._tune.tuner import Tuner

    goal = Goal(
        budget=budget,
        has_metric=bool(metric),
        minimizes="minimize" in flags,
        has_copies=not flags.isdisjoint({"copies", "substitute"}),
        memory=usable_memory(),
    )
    tuner = Tuner(bench, goal)
    tuner.search.goal = goal._replace(budget=max(budget / 2, budget - (time.monotonic() - begun)))
    most = max(each.workers for each in tuner.search.candidates)
    copies = f", and up to {most} copies of it side by side," if most > 1 else ""
    plans = counted(len(tuner.search.candidates) - 1, "plan")
    say(f"tune will run the command many times{copies} for up to {budget:g} s, to choose among {plans}")

    def tell(order: Order, left: float) -> None:
        progress.show(trial_line(order, len(tuner.trials), left))

    with Progress() as progress:
        ending = until_signal(lambda: tuner.run(metric, tell))
    if tuner.trials:
        verdict = tuner.search.verdict(tuner.trials)
        result = Rendering(verdict, goal, typed_options(arguments), command, is_complete=not ending)
        emit(json.dumps(result.to_json(), indent=1) if "json" in flags else result.text(Painter()))
    else:
        say("it was stopped before any trial had ended")
    warn_if_cut(bench)
    return exit_status(-ending)
