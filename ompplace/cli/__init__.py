"""The command line. A module per verb parses and prints; the library decides."""

from __future__ import annotations

import gc
import os
import sys

from ompplace._errors import Error
from ompplace._protocol import JOBS_PREFIX, PYTHONPATH

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run `ompplace ARGV` and return its exit status. `run` may replace this process instead."""
    # Imports make no garbage, and at the default of 700 the passes over them take 2 ms of a launch.
    gc.set_threshold(50_000)
    if argv is None:
        _leave_python_settings_to_job()
    return _reporting_errors(lambda: _dispatch(list(sys.argv[1:] if argv is None else argv)))


def _leave_python_settings_to_job() -> None:
    """The job's PYTHONPATH and folder may have another numpy, or a `json.py`. So those are searched last."""
    if folders := os.environ.get(JOBS_PREFIX + PYTHONPATH):
        sys.path += folders.split(os.pathsep)
    renamed = [name for name in os.environ if name.startswith(JOBS_PREFIX)]  # by command.c
    for name in renamed:
        os.environ[name.removeprefix(JOBS_PREFIX)] = os.environ.pop(name)
    if (standard_library := os.path.dirname(os.__file__)) in sys.path:
        start = sys.path.index(standard_library)
        sys.path[:] = sys.path[start:] + sys.path[:start]


def _reporting_errors(work: Callable[[], int]) -> int:
    try:
        status = work()
        if sys.stdout:
            sys.stdout.flush()
        return status
    except Error as error:
        return _fail(str(error), getattr(error, "status", 2))
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("ompplace._"):
            raise
        folder = os.path.dirname(os.path.dirname(__file__))
        return _fail(f"{folder} is not built; leave the checkout's folder, or `pip install -e` it", 2)
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        # Python flushes once more on its way out, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if isinstance(error, BrokenPipeError):
            return 141
        return _fail(f"{error.filename or 'cannot go on'}: {error.strerror or error}", 2)


def _fail(message: str, status: int) -> int:
    from ompplace.cli._output import say

    say(f"error: {message}")
    return status


def _dispatch(words: list[str]) -> int:
    from ompplace.cli._arguments import parse, unknown
    from ompplace.cli._verbs import VERBS

    # DeepSpeed and torch.distributed.launch put this first, and mean it for the script.
    rank_word = words.pop(0) if words and words[0].startswith(("--local_rank=", "--local-rank=")) else None
    verb = words.pop(0) if words else None
    if verb in ("--version", "-V"):
        from ompplace import __version__

        print(f"ompplace {__version__}")
        return 0
    if verb in (None, "-h", "--help", "help"):
        return _print_help(words[0] if words and words[0] in VERBS else None, 0 if verb else 2)
    if verb not in VERBS:
        raise unknown("verb", verb, list(VERBS), f"use one of {', '.join(VERBS)}, before any option")
    arguments = parse(verb, words)
    if rank_word:
        arguments.pass_to_script(rank_word)
    if "help" in arguments.flags:
        return _print_help(verb, 0)
    module = __import__(f"ompplace.cli._{verb}", fromlist=["main"])
    status: int = module.main(arguments)
    return status


def _print_help(verb: str | None, status: int) -> int:
    from ompplace.cli.render.help import help_text

    print(help_text(verb), file=sys.stderr if status else sys.stdout)
    return status
