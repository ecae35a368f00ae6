"""`ompplace compare`."""

import json

from ompplace._errors import Error
from ompplace._launch.command import exit_status
from ompplace._render.terminal import Painter
from ompplace._text import unquoted
from ompplace._tune.comparison import LEAST_ROUNDS, Comparison
from ompplace._tune.values import Candidate, Goal
from ompplace.cli._arguments import Arguments
from ompplace.cli._output import emit, say
from ompplace.cli._trials import run_verb, typed_bench, typed_metric, typed_options, until_signal, warn_if_cut
from ompplace.cli.render.comparison import comparison_json, comparison_text
from ompplace.cli.render.tuning import Progress, option_words

_MOST_COPIES = 1024


def main(arguments: Arguments) -> int:
    return run_verb("compare", arguments, _compare)


def _copies(arguments: Arguments) -> int:
    text = unquoted(arguments.values.get("copies", "1"))
    if not (text.isdecimal() and len(text) < 9 and 1 <= int(text) <= _MOST_COPIES):
        raise Error(f"--copies {text!r:.40}: give a number from 1 to {_MOST_COPIES}")
    if int(text) > 1 and "wait" in arguments.flags:
        raise Error("--copies starts all its copies at once, so none can wait for cores; drop --wait")
    return int(text)


def _compare(arguments: Arguments) -> int:
    budget, metric = arguments.seconds("budget", 60, 1, 7 * 86400), typed_metric(arguments)
    goal = Goal(budget=budget, has_metric=bool(metric), minimizes="minimize" in arguments.flags)
    copies, bench = _copies(arguments), typed_bench(arguments)
    comparison = Comparison(bench, goal, copies)
    say(f"compare will run the command by turns for {budget:g} s, or {LEAST_ROUNDS} rounds if that is longer")

    side = "alone"

    def tell(number: int, candidate: Candidate) -> None:
        nonlocal side
        side = "alone" if candidate.is_alone else "under ompplace"
        progress.show(f"round {number}: {side}")

    with Progress() as progress:
        ending = until_signal(lambda: comparison.run(metric, tell))
    if verdict := comparison.verdict():
        result = comparison_json(
            comparison, verdict, goal, option_words(typed_options(arguments)), not ending
        )
        emit(
            json.dumps(result, indent=1) if "json" in arguments.flags else comparison_text(result, Painter())
        )
    else:
        say(f"it was stopped before a round had been measured, while the command ran {side}")
    warn_if_cut(bench)
    return exit_status(-ending)
