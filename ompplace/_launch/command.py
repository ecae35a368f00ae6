"""Becoming a worker: the last steps before exec, and a shell's verdict when that fails."""

from __future__ import annotations

# CPython 3.10 to 3.14 keep the C half of `signal` here. The whole would import enum, a tenth of a launch.
import _signal  # type: ignore[import-not-found]
import errno
import os

from ompplace._cpuset import CpuSet
from ompplace._errors import Error
from ompplace._plan import Placement
from ompplace._protocol import RANK, WORKERS
from ompplace._record import Record
from ompplace._runtime.program import find_executable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import NoReturn


class CommandError(Error):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Worker(Record):
    placement: Placement
    path: str
    argv: list[str]
    env: dict[str, str]


def unplaced(argv: list[str], environ: Mapping[str, str], rank: int, size: int) -> Worker:
    """One of `size` bare copies. It is told its rank, since each may have its own part of the work."""
    none = CpuSet()
    nowhere = Placement(
        rank=rank, cpus=none, threads=0, bind="none", team=none, share=none, memory="none", memory_nodes=()
    )
    numbers = {RANK: str(rank), WORKERS: str(size)} if size > 1 else {}
    return Worker(placement=nowhere, path=resolve(argv[0], environ), argv=argv, env={**environ, **numbers})


def with_rank(command: list[str], rank: int) -> list[str]:
    return [word.replace("{rank}", str(rank)) for word in command]


def resolve(name: str, environ: Mapping[str, str]) -> str:
    """The file to run. Checked before any worker starts, so that none has to be stopped for it."""
    path = find_executable(name, environ)
    if path is None:
        import shutil

        path = shutil.which(name, os.F_OK, environ.get("PATH"))  # one that may not be run
    if path is None:
        raise CommandError(f"{name!r:.200}: command not found; {_way_to_find(name, environ)}", 127)
    if os.path.isdir(path):
        raise CommandError(f"{name!r} is a folder, not a command", 126)
    if not os.access(path, os.X_OK):
        raise CommandError(f"{name!r}: permission denied; chmod +x it, or put its interpreter in front", 126)
    return path


def _way_to_find(name: str, environ: Mapping[str, str]) -> str:
    variable, equals, _ = name.partition("=")
    first, *rest = name.split() or [""]
    if equals and variable.isidentifier():
        return f"to set {variable}, put that in front of `ompplace`, or put `env` in front of it"
    if rest and find_executable(first, environ):
        return "the whole command is one word, so drop its quotes, or put `sh -c` in front of it"
    if name.endswith("\r"):
        return "it ends in a carriage return, so save the script with Unix line ends"
    return "check its spelling and PATH"


def exec_failure(name: str, code: int) -> CommandError:
    if code == errno.ENOENT:
        return CommandError(f"{name!r}: its interpreter was not found; check its first line", 127)
    return CommandError(f"{name!r} cannot be run: {os.strerror(code)}", 126)


def become(worker: Worker, ignores_sigpipe: bool) -> NoReturn:
    """Replace this process. Raises OSError."""
    # Python ignores these two, and an ignored signal stays ignored across exec.
    _signal.signal(_signal.SIGPIPE, _signal.SIG_IGN if ignores_sigpipe else _signal.SIG_DFL)
    _signal.signal(_signal.SIGXFSZ, _signal.SIG_DFL)
    env = {name: value for name, value in worker.env.items() if name}  # Python cannot pass on a nameless one.
    try:
        os.execve(worker.path, worker.argv, env)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        with open(worker.path, "rb") as file:
            if b"\0" in file.read(256):
                raise
        os.execve("/bin/sh", ["sh", worker.path, *worker.argv[1:]], env)  # a script without #!


def end_as_interrupted() -> int:
    """A shell stops its script only if Ctrl-C has killed the command. PID 1 survives, with a status."""
    if os.name == "posix":
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
        os.kill(os.getpid(), _signal.SIGINT)
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_signal.SIGINT])
    return exit_status(-_signal.SIGINT)


def exit_status(code: int) -> int:
    """A shell's number for a return code that is negative after a signal."""
    return 128 - code if code < 0 else code


def describe_end(rank: int, code: int) -> str:
    import signal

    if code >= 0:
        return f"worker {rank} failed with exit status {code}"
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    return f"worker {rank} was killed by {name}"
