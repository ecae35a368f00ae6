"""`ompplace tune`."""

import json
import os
import signal
import sys
import time

from ompplace import _protocol as protocol
from ompplace._errors import Error
from ompplace._launch.command import end_as_interrupted, exit_status
from ompplace._options import DECLARED, is_disabled
from ompplace._render.terminal import Painter
from ompplace._text import counted
from ompplace._tune.footprint import usable_memory
from ompplace._tune.front import ENDINGS, behind_a_front
from ompplace._tune.metric import compile_metric
from ompplace._tune.streams import refuse_piped_input
from ompplace._tune.values import Goal
from ompplace.cli import _reporting_errors
from ompplace.cli._arguments import Arguments
from ompplace.cli._output import emit, say, warn
from ompplace.cli._planning import given_environment, given_options
from ompplace.cli.render.tuning import Progress, Rendering


class _Ended(BaseException):
    """By the signal in `args`."""


def _end(number: int, frame: object) -> None:
    _ignore_endings()
    raise _Ended(number)


def _ignore_endings() -> None:
    """The result is about to be printed."""
    for number in ENDINGS:
        signal.signal(number, signal.SIG_IGN)


def main(arguments: Arguments) -> int:
    if not arguments.operands:
        raise Error("tune needs a command, as in `ompplace tune -- python job.py`")
    if sys.platform != "linux":
        raise Error("tune needs Linux")
    if "from" in arguments.values:
        raise Error("tune cannot obey --from; give the lists with --map")
    if is_disabled(os.environ):
        raise Error(f"{protocol.DISABLE} is set, so no plan would apply; unset it")
    code = behind_a_front(lambda: _reporting_errors(lambda: _tune(arguments)))
    return end_as_interrupted() if code == exit_status(-signal.SIGINT) else exit_status(code)


def _tune(arguments: Arguments) -> int:
    begun, command, flags = time.monotonic(), arguments.operands, arguments.flags
    budget = arguments.seconds("budget", 300, 1, 7 * 86400)
    metric = compile_metric(arguments.values["metric"]) if "metric" in arguments.values else None
    if "minimize" in flags and metric is None:
        raise Error("--minimize is for the number that --metric finds; add that, or drop --minimize")
    refuse_piped_input()
    environ = given_environment()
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
    tuner = Tuner(command, given_options(arguments), environ, goal, "substitute" in flags)
    tuner.search.goal = goal._replace(budget=max(budget / 2, budget - (time.monotonic() - begun)))
    for message in tuner.warnings:
        warn(message)
    most = max(each.workers for each in tuner.search.candidates)
    copies = f", and up to {most} copies of it side by side," if most > 1 else ""
    plans = counted(len(tuner.search.candidates) - 1, "plan")
    say(f"tune will run the command many times{copies} for up to {budget:g} s, to choose among {plans}")

    ending, progress = 0, Progress()
    for number in ENDINGS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _end)
    try:
        tuner.run(metric, warn, lambda order, left: progress.show(order, len(tuner.trials), left))
    except _Ended as ended:
        (ending,) = ended.args
    finally:
        _ignore_endings()
        progress.clear()
    if tuner.trials:
        verdict = tuner.search.verdict(tuner.trials)
        result = Rendering(verdict, goal, _typed_options(arguments), command, is_complete=not ending)
        emit(json.dumps(result.to_json(), indent=1) if "json" in flags else result.text(Painter()))
    else:
        say("it was stopped before any trial had ended")
    if tuner.is_cut:
        warn("the last run of the command did not come to its end, so what it was writing may be cut short")
    return exit_status(-ending)


def _typed_options(arguments: Arguments) -> list[tuple[str, str]]:
    """Those that `run` takes too. A switch has no value."""
    names = [option.flag[2:] for option in DECLARED.values()] + ["substitute"]
    typed = [name for name in names if name in arguments.values or name in arguments.flags]
    return [(f"--{name}", arguments.values.get(name, "").strip()) for name in typed]
