"""What `tune` and `compare` share: their checks, and how a signal ends their trials."""

import os
import re
import signal
import sys
from collections.abc import Callable

from ompplace import _protocol as protocol
from ompplace._errors import Error
from ompplace._launch.activation import deactivation
from ompplace._launch.command import end_as_interrupted, exit_status
from ompplace._launch.environment import changed
from ompplace._options import DECLARED, is_disabled
from ompplace._tune.bench import Bench
from ompplace._tune.guard import ENDINGS, run_in_guarded_child
from ompplace._tune.metric import compile_metric
from ompplace._tune.streams import refuse_piped_input
from ompplace.cli import _reporting_errors
from ompplace.cli._arguments import Arguments
from ompplace.cli._output import warn
from ompplace.cli._planning import given_environment, given_options


class _Ended(BaseException):
    """By the signal in `args`."""


def run_verb(verb: str, arguments: Arguments, work: Callable[[Arguments], int]) -> int:
    if not arguments.operands:
        raise Error(f"{verb} needs a command, as in `ompplace {verb} -- python job.py`")
    if sys.platform != "linux":
        raise Error(f"{verb} needs Linux")
    if "from" in arguments.values:
        raise Error(f"{verb} cannot obey --from; give the lists with --map")
    if is_disabled(os.environ):
        raise Error(f"{protocol.DISABLE} is set, so no plan would apply; unset it")
    code = run_in_guarded_child(lambda: _reporting_errors(lambda: work(arguments)))
    return end_as_interrupted() if code == exit_status(-signal.SIGINT) else exit_status(code)


def typed_metric(arguments: Arguments) -> re.Pattern[str] | None:
    if "minimize" in arguments.flags and "metric" not in arguments.values:
        raise Error("--minimize is for the number that --metric finds; add that, or drop --minimize")
    return compile_metric(arguments.values["metric"]) if "metric" in arguments.values else None


def typed_bench(arguments: Arguments) -> Bench:
    refuse_piped_input()
    environ = given_environment()
    environ = changed(environ, deactivation(environ))  # or the command would never be alone
    bench = Bench(arguments.operands, given_options(arguments), environ, "substitute" in arguments.flags)
    for message in bench.warnings:
        warn(message)
    return bench


def typed_options(arguments: Arguments) -> list[tuple[str, str]]:
    """Those that `run` takes too. A switch has no value."""
    names = [option.flag[2:] for option in DECLARED.values()] + ["substitute"]
    typed = [name for name in names if name in arguments.values or name in arguments.flags]
    return [(f"--{name}", arguments.values.get(name, "").strip()) for name in typed]


def until_signal(work: Callable[[], None]) -> int:
    """Gives the number of the signal that ended the work, or 0. Later ones are ignored."""
    for number in ENDINGS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _end)
    try:
        work()
    except _Ended as ended:
        return int(ended.args[0])
    finally:
        _ignore_endings()
    return 0


def warn_if_cut(bench: Bench) -> None:
    if bench.is_cut:
        warn("the last run of the command did not come to its end, so what it was writing may be cut short")


def _end(number: int, frame: object) -> None:
    _ignore_endings()
    raise _Ended(number)


def _ignore_endings() -> None:
    for number in ENDINGS:
        signal.signal(number, signal.SIG_IGN)
