"""`ompplace run`: becomes the one worker, or supervises several."""

from __future__ import annotations

import sys

from ompplace._dispatch import prepare_workers
from ompplace._errors import Error
from ompplace._launch.command import Worker, become, end_as_interrupted, exec_failure, resolve
from ompplace._options import is_disabled
from ompplace._process.binding import Bound
from ompplace._process.signals import was_sigpipe_ignored
from ompplace._protocol import DISABLE
from ompplace.cli._output import say, warn
from ompplace.cli._planning import given_environment, typed_job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ompplace.cli._arguments import Arguments


def main(arguments: Arguments) -> int:
    try:
        status = _run(arguments)
    except KeyboardInterrupt:
        return end_as_interrupted()
    return end_as_interrupted() if status < 0 else status


def _run(arguments: Arguments) -> int:
    command, flags = arguments.operands, arguments.flags
    if not command:
        raise Error("run needs a command, as in `ompplace run -n 2 -- python worker.py`")
    grace = arguments.seconds("grace", 10, 0, 86400)
    if sys.platform != "linux" and flags & {"tag", "check", "report"}:
        raise Error("--tag, --check and --report need Linux; drop them")
    environ = given_environment()
    if "substitute" not in flags:
        resolve(command[0], environ)  # before any wait for a claim
    if is_disabled(environ):
        from ompplace.cli._run_disabled import unplaced_workers

        if "report" in flags:
            warn(f"{DISABLE} is set, so there will be no report")
        return _start(unplaced_workers(arguments, environ), grace, "tag" in flags)
    job = typed_job(arguments, environ, hold_claim=True, report=say)
    workers, warnings = prepare_workers(job, command, environ, "substitute" in flags)
    for message in warnings:
        warn(message)
    if flags.isdisjoint({"check", "report"}):
        return _start(workers, grace, "tag" in flags, holds_claim=bool(job.claim))
    from contextlib import ExitStack

    from ompplace._launch.supervisor.relay import supervise
    from ompplace.cli._run_check import CheckWhenBusy
    from ompplace.cli._run_report import reporting

    with ExitStack() as stack:
        workers = stack.enter_context(reporting(workers)) if "report" in flags else workers
        on_start = stack.enter_context(CheckWhenBusy(job.plan)).start if "check" in flags else None
        return supervise(workers, grace, "tag" in flags, say, warn, on_start)


def _start(workers: list[Worker], grace: float, tags: bool, holds_claim: bool = False) -> int:
    if len(workers) == 1 and not holds_claim and not tags and sys.platform != "win32":
        with Bound(workers[0].placement, warn):
            try:
                become(workers[0], was_sigpipe_ignored())
            except OSError as error:
                raise exec_failure(workers[0].argv[0], error.errno or 0) from None
    if sys.platform != "linux":
        from ompplace._launch.supervisor.portable import supervise_plainly

        return supervise_plainly(workers, grace, say)
    from ompplace._launch.supervisor.relay import supervise

    return supervise(workers, grace, tags, say, warn)
